//! Zero-copy sharing with the GPU: a surface viewed as a Metal buffer.
//!
//! Metal is public, so its methods need no verifying. The few that are used are sent by hand, because the crate of
//! bindings does not build where the tests run.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use anetrain_ane::{Error, Result, Surface, WriteGuard};
use block2::Block;
use half::f16;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::AnyObject;
use objc2::{Encode, Encoding, msg_send};
use objc2_foundation::NSArray;

use crate::objc::{ErrorSlot, NIL, describe, items, made, string, to_json};
use crate::surface::IoSurface;

const STORAGE_MODE_SHARED: usize = 0;
const STATUS_COMPLETED: usize = 4;

/// The same formula as [`Gpu::value`].
const KERNEL: &str = "
#include <metal_stdlib>
using namespace metal;

kernel void fill(device half *out [[buffer(0)]], constant uint &seed [[buffer(1)]],
                 uint index [[thread_position_in_grid]]) {
    out[index] = half(float(int((index + seed) % 251u) - 125) / 128.0f);
}
";

#[cfg_attr(target_vendor = "apple", link(name = "Metal", kind = "framework"))]
unsafe extern "C-unwind" {
    /// Unlike `MTLCreateSystemDefaultDevice`, this works in a program that does not link Core Graphics.
    fn MTLCopyAllDevices() -> *mut NSArray;
}

/// `MTLSize`.
#[repr(C)]
struct Size([usize; 3]);

// SAFETY: three `NSUInteger`s in an anonymous struct, which is what `MTLSize` is.
unsafe impl Encode for Size {
    const ENCODING: Encoding = Encoding::Struct("?", &[usize::ENCODING; 3]);
}

/// The GPU, with one kernel that writes a known pattern of fp16 values.
pub struct Gpu {
    device: Retained<AnyObject>,
    queue: Retained<AnyObject>,
    pipeline: Retained<AnyObject>,
}

/// A surface as an `MTLBuffer` over the same memory. The host and the Neural Engine are shut out while it lives.
pub struct SharedBuffer {
    buffer: Retained<AnyObject>,
    _guard: WriteGuard,
}

impl SharedBuffer {
    /// The `id<MTLBuffer>`. It has no claim on the memory: let the GPU finish, and release it, before `self` drops.
    pub fn as_ptr(&self) -> NonNull<c_void> {
        NonNull::from(&*self.buffer).cast()
    }
}

impl Gpu {
    /// Opens the first GPU and compiles the kernel.
    pub fn open() -> Result<Self> {
        // SAFETY: the array is ours to release, and each message is sent as Metal's headers declare it.
        let gpu = autoreleasepool(|_| unsafe {
            let devices = Retained::from_raw(MTLCopyAllDevices());
            let device = devices.and_then(|devices| items(&devices).next()).ok_or("there is no GPU")?;
            let queue = made("a command queue", |_| msg_send![&*device, newCommandQueue])?;
            let library = made(
                "a library",
                |error| msg_send![&*device, newLibraryWithSource: &*string(KERNEL), options: NIL, error: error],
            )?;
            let function =
                made("the kernel", |_| msg_send![&*library, newFunctionWithName: &*string("fill")])?;
            let pipeline = made(
                "a pipeline",
                |error| msg_send![&*device, newComputePipelineStateWithFunction: &*function, error: error],
            )?;
            Ok(Self { device, queue, pipeline })
        });
        gpu.map_err(failed)
    }

    /// The GPU's name.
    pub fn name(&self) -> String {
        autoreleasepool(|_| {
            // SAFETY: a device has a name.
            let name: Retained<AnyObject> = unsafe { msg_send![&*self.device, name] };
            to_json(&name).as_str().unwrap_or_default().into()
        })
    }

    /// What the kernel writes at `index`: a number between -1 and 1 that is exact in fp16.
    pub fn value(index: usize, seed: u32) -> f32 {
        (((index as u32).wrapping_add(seed) % 251) as f32 - 125.0) / 128.0
    }

    /// Views a surface of the Apple driver as a Metal buffer, with no copy.
    pub fn view(&self, surface: &Surface) -> Result<SharedBuffer> {
        let bytes = IoSurface::of(surface.memory())?.bytes();
        let mut guard = surface.write()?;
        let address = guard.as_mut_ptr().cast::<c_void>();
        let no_deallocator: Option<&Block<dyn Fn(*mut c_void, usize)>> = None;
        // SAFETY: the guard keeps these whole pages alive for as long as the buffer.
        let buffer = autoreleasepool(|_| unsafe {
            made("a buffer over a surface", |_| {
                msg_send![
                    &*self.device,
                    newBufferWithBytesNoCopy: address,
                    length: bytes,
                    options: STORAGE_MODE_SHARED,
                    deallocator: no_deallocator
                ]
            })
        });
        Ok(SharedBuffer { buffer: buffer.map_err(failed)?, _guard: guard })
    }

    /// Has the kernel write the first `halves` fp16 values of the surface in place, and waits for it.
    pub fn fill(&self, surface: &Surface, halves: usize, seed: u32) -> Result<()> {
        bytes_for(surface, halves)?;
        let shared = self.view(surface)?;
        // SAFETY: the buffer spans the surface, which is large enough.
        unsafe { self.run(&shared.buffer, halves, seed) }
    }

    /// Like [`Gpu::fill`], but the kernel writes a buffer of its own, which the host then copies.
    pub fn fill_by_copy(&self, surface: &Surface, halves: usize, seed: u32) -> Result<()> {
        let bytes = bytes_for(surface, halves)?;
        let mut guard = surface.write()?;
        // SAFETY: each message is sent as declared. The buffer and the surface both hold `bytes`, and the GPU has
        // finished before the copy.
        autoreleasepool(|_| unsafe {
            let buffer = made(
                "a buffer",
                |_| msg_send![&*self.device, newBufferWithLength: bytes, options: STORAGE_MODE_SHARED],
            );
            let buffer = buffer.map_err(failed)?;
            self.run(&buffer, halves, seed)?;
            let contents: *mut c_void = msg_send![&*buffer, contents];
            ptr::copy_nonoverlapping(contents.cast(), guard.as_mut_ptr(), bytes);
            Ok(())
        })
    }

    /// # Safety
    /// `buffer` is an `MTLBuffer` with room for `halves` fp16 values.
    unsafe fn run(&self, buffer: &AnyObject, halves: usize, seed: u32) -> Result<()> {
        // SAFETY: each message is sent as declared, and the caller vouches for the buffer.
        let outcome = autoreleasepool(|_| unsafe {
            let commands = made("a command buffer", |_| msg_send![&*self.queue, commandBuffer])?;
            let encoder = made("an encoder", |_| msg_send![&*commands, computeCommandEncoder])?;
            let group: usize = msg_send![&*self.pipeline, maxTotalThreadsPerThreadgroup];
            let (grid, group) = (Size([halves, 1, 1]), Size([group.min(halves), 1, 1]));
            let seed_bytes = ptr::from_ref(&seed).cast::<c_void>();
            let () = msg_send![&*encoder, setComputePipelineState: &*self.pipeline];
            let () = msg_send![&*encoder, setBuffer: buffer, offset: 0usize, atIndex: 0usize];
            let () = msg_send![&*encoder, setBytes: seed_bytes, length: size_of::<u32>(), atIndex: 1usize];
            let () = msg_send![&*encoder, dispatchThreads: grid, threadsPerThreadgroup: group];
            let () = msg_send![&*encoder, endEncoding];
            let () = msg_send![&*commands, commit];
            let () = msg_send![&*commands, waitUntilCompleted];
            let (status, error): (usize, ErrorSlot) =
                (msg_send![&*commands, status], msg_send![&*commands, error]);
            if status == STATUS_COMPLETED { Ok(()) } else { Err(describe(error.as_deref())) }
        });
        outcome.map_err(failed)
    }
}

fn bytes_for(surface: &Surface, halves: usize) -> Result<usize> {
    let room = (surface.bytes() / size_of::<f16>()).min(u32::MAX as usize);
    if !(1..=room).contains(&halves) {
        return Err(Error::Usage(format!(
            "the kernel can write 1 to {room} values of this surface, not {halves}"
        )));
    }
    Ok(halves * size_of::<f16>())
}

fn failed(reason: String) -> Error {
    Error::Surface(format!("Metal: {reason}"))
}
