//! One lane, for processors with none of the other instruction sets.

use half::{bf16, f16};

use super::{MAX_LANES, Vector};

impl Vector for f32 {
    const LANES: usize = 1;
    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        value
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller promises one element.
        unsafe { *from }
    }

    unsafe fn load_f16(from: *const f16) -> Self {
        // SAFETY: the caller promises one element.
        unsafe { *from }.to_f32()
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        // SAFETY: the caller promises one element.
        unsafe { *from }.to_f32()
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        // SAFETY: the caller promises one element.
        unsafe { *from }.into()
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller promises one element.
        unsafe { *to = self }
    }

    unsafe fn store_f16(self, to: *mut f16) {
        // SAFETY: the caller promises one element.
        unsafe { *to = f16::from_f32(self) }
    }

    /// Not fused, as that would be a library call here.
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self * factor + term
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        if self > other { self } else { other }
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        if self < other { self } else { other }
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        f32::sqrt(self)
    }

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        f32::from_bits(self.to_bits() << 23)
    }

    #[inline(always)]
    fn sum(self) -> f32 {
        self
    }

    #[inline(always)]
    fn largest(self) -> f32 {
        self
    }

    #[inline(always)]
    fn transpose(_: &mut [Self; MAX_LANES]) {}
}
