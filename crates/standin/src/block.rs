//! Blocks, laid out as Clang's block ABI describes.

use std::alloc::{self, Layout};
use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::mac::System;
use crate::object::Id;

const HAS_COPY_DISPOSE: i32 = 1 << 25;

#[unsafe(no_mangle)]
static _NSConcreteStackBlock: [usize; 32] = [0; 32];

#[repr(C)]
pub(crate) struct Header {
    class: *const c_void,
    flags: i32,
    /// The ABI's reserved word: zero on the stack, and the count of references on the heap.
    references: AtomicI32,
    invoke: *const c_void,
    descriptor: &'static Descriptor,
}

#[repr(C)]
struct Descriptor {
    reserved: usize,
    bytes: usize,
    /// This and `dispose` exist only with `HAS_COPY_DISPOSE`, which block2 sets on every block made here.
    copy: unsafe extern "C-unwind" fn(NonNull<Header>, NonNull<Header>),
    dispose: unsafe extern "C-unwind" fn(NonNull<Header>),
}

impl Header {
    fn layout(&self) -> Layout {
        assert!(self.flags & HAS_COPY_DISPOSE != 0, "blocks without helpers are not implemented");
        Layout::from_size_align(self.descriptor.bytes, 16).expect("a block is small")
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _Block_copy(block: NonNull<Header>) -> NonNull<Header> {
    // SAFETY: the caller passes a live block.
    let header = unsafe { block.as_ref() };
    if header.references.load(Ordering::Relaxed) > 0 {
        header.references.fetch_add(1, Ordering::Relaxed);
        return block;
    }
    System::current().count_object(c"block", 1);
    let layout = header.layout();
    // SAFETY: the block spans `layout.size()` bytes. The ABI has it copied bitwise and then by its helper.
    unsafe {
        let copy = NonNull::new(alloc::alloc(layout)).expect("out of memory");
        copy.copy_from_nonoverlapping(block.cast(), layout.size());
        let copy = copy.cast::<Header>();
        copy.as_ref().references.store(1, Ordering::Relaxed);
        (header.descriptor.copy)(copy, block);
        copy
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn _Block_release(block: NonNull<Header>) {
    // SAFETY: the caller gives up a reference from `_Block_copy`, and nothing uses the block after the last.
    unsafe {
        if block.as_ref().references.fetch_sub(1, Ordering::AcqRel) == 1 {
            let layout = block.as_ref().layout();
            (block.as_ref().descriptor.dispose)(block);
            alloc::dealloc(block.cast().as_ptr(), layout);
            System::current().count_object(c"block", -1);
        }
    }
}

/// A block as a method receives it, or nil. Only the driver makes these, always from a live block.
#[repr(transparent)]
pub(crate) struct BlockArgument(Option<NonNull<Header>>);

impl BlockArgument {
    /// Keeps the block beyond the call, as a `copy` property does.
    pub fn copy(self) -> Option<Block> {
        // SAFETY: an argument is alive during the call.
        self.0.map(|block| Block(unsafe { _Block_copy(block) }))
    }
}

/// One reference to a block on the heap.
pub(crate) struct Block(NonNull<Header>);

// SAFETY: the count is atomic, and Apple's frameworks call blocks from their own threads in the same way.
unsafe impl Send for Block {}
// SAFETY: as above.
unsafe impl Sync for Block {}

impl Block {
    /// # Safety
    /// The block takes these two arguments and returns nothing.
    pub unsafe fn call<A, B>(&self, a: A, b: B) {
        // SAFETY: `invoke` takes the block and then its arguments, whose types the caller vouches for.
        unsafe {
            let invoke: unsafe extern "C-unwind" fn(NonNull<Header>, A, B) =
                std::mem::transmute(self.0.as_ref().invoke);
            invoke(self.0, a, b);
        }
    }

    /// Calls a completion handler.
    ///
    /// # Safety
    /// The block is a `void (^)(BOOL, NSError *)`.
    pub unsafe fn complete(&self, success: bool, error: Id) {
        // SAFETY: the caller vouches for the type.
        unsafe { self.call(u8::from(success), error) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this is the reference that `copy` took.
        unsafe { _Block_release(self.0) }
    }
}
