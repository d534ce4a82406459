//! IOSurface's C interface.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::foundation::{Dictionary, number};
use crate::mac::{System, lock};
use crate::object::{Id, Owned, classes};

classes! { IO_SURFACE = "IOSurface" }

/// The page size of Apple silicon.
pub(crate) const PAGE_BYTES: usize = 16384;

/// Page-aligned memory that the host and the devices reach through raw pointers.
pub(crate) struct Pages {
    pub address: NonNull<u8>,
    pub bytes: usize,
}

// SAFETY: `Pages` only owns the allocation. Those who follow the pointer answer for their accesses.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    /// The memory holds a pattern, so that nothing can rely on its being zero.
    pub fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes, PAGE_BYTES).ok().filter(|_| bytes > 0)?;
        // SAFETY: the size is not zero, and the write stays inside the allocation.
        unsafe {
            let address = NonNull::new(alloc::alloc(layout))?;
            address.write_bytes(0x7b, bytes);
            Some(Self { address, bytes })
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: `new` allocated with this same layout.
        unsafe {
            alloc::dealloc(self.address.as_ptr(), Layout::from_size_align_unchecked(self.bytes, PAGE_BYTES))
        }
    }
}

#[derive(Default)]
pub(crate) struct Use {
    /// The options of the host's lock, while it holds one.
    pub lock: Option<u32>,
    /// Requests in flight that read the surface.
    pub readers: usize,
    /// Requests in flight that write it.
    pub writers: usize,
}

pub(crate) struct Surface {
    pub pages: Pages,
    pub usage: Mutex<Use>,
}

#[unsafe(no_mangle)]
extern "C-unwind" fn IOSurfaceCreate(properties: Id) -> Id {
    let properties = properties.value::<Dictionary>();
    let [width, height, element_bytes, row_bytes, bytes, format] =
        ["Width", "Height", "BytesPerElement", "BytesPerRow", "AllocSize", "PixelFormat"]
            .map(|key| number(properties.get(&format!("IOSurface{key}"))));
    let is_consistent = format == 0 && width * element_bytes <= row_bytes && height * row_bytes <= bytes;
    if !is_consistent || width > System::current().config.max_surface_width {
        return Id::NIL;
    }
    let surface = Pages::new(bytes).map(|pages| Surface { pages, usage: Mutex::default() });
    surface.map_or(Id::NIL, |surface| Owned::new(&IO_SURFACE, surface).into_id())
}

#[unsafe(no_mangle)]
extern "C-unwind" fn IOSurfaceGetBaseAddress(surface: Id) -> NonNull<u8> {
    surface.value::<Surface>().pages.address
}

#[unsafe(no_mangle)]
extern "C-unwind" fn IOSurfaceGetAllocSize(surface: Id) -> usize {
    surface.value::<Surface>().pages.bytes
}

#[unsafe(no_mangle)]
extern "C-unwind" fn IOSurfaceLock(surface: Id, options: u32, _seed: *mut u32) -> i32 {
    let surface = surface.value::<Surface>();
    let mut usage = lock(&surface.usage);
    if usage.lock.replace(options).is_some() {
        System::current().misuse("a surface was locked twice");
    }
    if usage.writers > 0 {
        System::current().misuse("a surface was locked while a request writes it");
    }
    0
}

#[unsafe(no_mangle)]
extern "C-unwind" fn IOSurfaceUnlock(surface: Id, options: u32, _seed: *mut u32) -> i32 {
    if lock(&surface.value::<Surface>().usage).lock.take() != Some(options) {
        System::current().misuse("a surface was unlocked with other options than it was locked with");
    }
    0
}
