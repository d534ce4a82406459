//! The few loops that need a CPU's own instructions. Every instruction set gives the same bits.

use half::f16;

/// Rows of a product that [`Isa::tile`] computes at once.
pub const TILE_ROWS: usize = 8;
/// Columns of a product that [`Isa::tile`] computes at once.
pub const TILE_COLUMNS: usize = 32;
/// The running sums of one tile.
pub type Tile = [[f32; TILE_COLUMNS]; TILE_ROWS];

/// An instruction set that this CPU has; there is no other way to make one.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

/// Calls a function of the module for `$isa`.
macro_rules! dispatch {
    ($isa:expr, $function:ident($($argument:expr),*)) => {
        match $isa.0 {
            Kind::Portable => portable::$function($($argument),*),
            // SAFETY: `Isa::available` saw the module's features on this CPU.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2 => unsafe { avx2::$function($($argument),*) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512 => unsafe { avx512::$function($($argument),*) },
            // SAFETY: every aarch64 target has NEON.
            #[cfg(target_arch = "aarch64")]
            Kind::Neon => unsafe { neon::$function($($argument),*) },
        }
    };
}

impl Isa {
    /// All that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        let mut found = vec![Self(Kind::Portable)];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            found.push(Self(Kind::Avx2));
            if is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw") {
                found.push(Self(Kind::Avx512));
            }
        }
        #[cfg(target_arch = "aarch64")]
        found.push(Self(Kind::Neon));
        found
    }

    /// The fastest that this CPU has.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self(Kind::Portable))
    }

    /// Runs plain loops vectorised for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorised<R>(self, loops: impl FnOnce() -> R) -> R {
        dispatch!(self, vectorised(loops))
    }

    /// Converts fp16 to f32.
    pub fn widen(self, from: &[f16], to: &mut [f32]) {
        assert_eq!(from.len(), to.len());
        dispatch!(self, widen(from, to));
    }

    /// Converts f32 to fp16, with ties to even.
    pub fn narrow(self, from: &[f32], to: &mut [f16]) {
        assert_eq!(from.len(), to.len());
        dispatch!(self, narrow(from, to));
    }

    /// `sums[i][j] += a[k][i] * b[k][j]` for each `k` in order, as fused operations.
    pub fn tile(self, a: &[[f32; TILE_ROWS]], b: &[[f32; TILE_COLUMNS]], sums: &mut Tile) {
        dispatch!(self, tile(a, b, sums));
    }
}

/// A register or an array, between which [`cast`] moves bits.
///
/// # Safety
/// The type has no padding, and every bit pattern is a value of it.
unsafe trait Bits: Copy {}

// SAFETY: every bit pattern is a float.
unsafe impl Bits for f32 {}
// SAFETY: as above.
unsafe impl Bits for f16 {}
// SAFETY: arrays have no padding.
unsafe impl<T: Bits, const N: usize> Bits for [T; N] {}
// SAFETY: a register of integers is as many plain bits as its lanes.
#[cfg(target_arch = "aarch64")]
unsafe impl Bits for std::arch::aarch64::uint16x8_t {}

#[inline(always)]
fn cast<A: Bits, B: Bits>(from: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: the sizes are equal, and `Bits` allows any content.
    unsafe { std::mem::transmute_copy(&from) }
}

mod portable {
    use super::{TILE_COLUMNS, TILE_ROWS, Tile, f16};

    pub fn vectorised<R>(loops: impl FnOnce() -> R) -> R {
        loops()
    }

    pub fn widen(from: &[f16], to: &mut [f32]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = from.to_f32());
    }

    pub fn narrow(from: &[f32], to: &mut [f16]) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = f16::from_f32(*from));
    }

    pub fn tile(a: &[[f32; TILE_ROWS]], b: &[[f32; TILE_COLUMNS]], sums: &mut Tile) {
        for (a, b) in a.iter().zip(b) {
            for (row, a) in sums.iter_mut().zip(a) {
                row.iter_mut().zip(b).for_each(|(sum, b)| *sum = a.mul_add(*b, *sum));
            }
        }
    }
}

/// Writes one instruction set's module. Registers hold `rows` by `vectors` sums of a tile at a time.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! instruction_set {
    ($name:ident, $arch:ident, $features:literal, $floats:ty, $halves:ty, lanes: $lanes:literal, rows: $rows:literal,
     vectors: $vectors:literal, splat: $splat:expr, fused: $fused:expr, widen: $widen:expr, narrow: $narrow:expr) => {
        mod $name {
            use std::arch::$arch::*;

            use super::{Bits, TILE_COLUMNS, TILE_ROWS, Tile, cast, f16, portable};

            // SAFETY: a register of floats is as many plain bits as its lanes.
            unsafe impl Bits for $floats {}
            // SAFETY: likewise for a register of integers.
            unsafe impl Bits for $halves {}

            #[target_feature(enable = $features)]
            pub fn vectorised<R>(loops: impl FnOnce() -> R) -> R {
                loops()
            }

            #[target_feature(enable = $features)]
            pub fn widen(from: &[f16], to: &mut [f32]) {
                let ((from, from_rest), (to, to_rest)) =
                    (from.as_chunks::<$lanes>(), to.as_chunks_mut::<$lanes>());
                for (to, from) in to.iter_mut().zip(from) {
                    *to = cast($widen(cast(*from)));
                }
                portable::widen(from_rest, to_rest);
            }

            #[target_feature(enable = $features)]
            pub fn narrow(from: &[f32], to: &mut [f16]) {
                let ((from, from_rest), (to, to_rest)) =
                    (from.as_chunks::<$lanes>(), to.as_chunks_mut::<$lanes>());
                for (to, from) in to.iter_mut().zip(from) {
                    *to = cast($narrow(cast(*from)));
                }
                portable::narrow(from_rest, to_rest);
            }

            #[target_feature(enable = $features)]
            pub fn tile(a: &[[f32; TILE_ROWS]], b: &[[f32; TILE_COLUMNS]], sums: &mut Tile) {
                for top in (0..TILE_ROWS).step_by($rows) {
                    for left in (0..TILE_COLUMNS / $lanes).step_by($vectors) {
                        let mut held = [[$splat(0.0); $vectors]; $rows];
                        for (held, row) in held.iter_mut().zip(&sums[top..]) {
                            for (held, sum) in held.iter_mut().zip(&row.as_chunks::<$lanes>().0[left..]) {
                                *held = cast(*sum);
                            }
                        }
                        for (a, b) in a.iter().zip(b) {
                            let (a, b) = (&a[top..][..$rows], &b.as_chunks::<$lanes>().0[left..][..$vectors]);
                            for (held, a) in held.iter_mut().zip(a) {
                                for (held, b) in held.iter_mut().zip(b) {
                                    *held = $fused($splat(*a), cast(*b), *held);
                                }
                            }
                        }
                        for (held, row) in held.iter().zip(&mut sums[top..]) {
                            for (held, sum) in held.iter().zip(&mut row.as_chunks_mut::<$lanes>().0[left..]) {
                                *sum = cast(*held);
                            }
                        }
                    }
                }
            }
        }
    };
}

#[cfg(target_arch = "x86_64")]
instruction_set!(avx2, x86_64, "avx2,fma,f16c", __m256, __m128i, lanes: 8, rows: 4, vectors: 2, splat: _mm256_set1_ps,
    fused: _mm256_fmadd_ps, widen: _mm256_cvtph_ps, narrow: _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);

#[cfg(target_arch = "x86_64")]
instruction_set!(avx512, x86_64, "avx512f,avx512bw", __m512, __m256i, lanes: 16, rows: 8, vectors: 2, splat: _mm512_set1_ps,
    fused: _mm512_fmadd_ps, widen: _mm512_cvtph_ps, narrow: _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>);

#[cfg(target_arch = "aarch64")]
instruction_set!(neon, aarch64, "neon", float32x4_t, uint16x4_t, lanes: 4, rows: 4, vectors: 4, splat: vdupq_n_f32,
    fused: (|a, b, sum| vfmaq_f32(sum, a, b)),
    widen: (|bits| vcvt_f32_f16(vreinterpret_f16_u16(bits))),
    narrow: (|values| vreinterpret_u16_f16(vcvt_f16_f32(values))));

/// Transposes a square of 8 by 8 values, with the instructions that every CPU of the architecture has.
#[inline(always)]
pub fn transpose_square(rows: [[f16; 8]; 8]) -> [[f16; 8]; 8] {
    // Interleaving the first half of the rows with the second rotates each index by one bit.
    let shuffle = |rows: [[f16; 8]; 8]| {
        let ([a, b], [c, d]) = (interleave(rows[0], rows[4]), interleave(rows[1], rows[5]));
        let ([e, f], [g, h]) = (interleave(rows[2], rows[6]), interleave(rows[3], rows[7]));
        [a, b, c, d, e, f, g, h]
    };
    shuffle(shuffle(shuffle(rows)))
}

#[inline(always)]
fn interleave(a: [f16; 8], b: [f16; 8]) -> [[f16; 8]; 2] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE2.
    return cast(unsafe {
        use std::arch::x86_64::{_mm_unpackhi_epi16, _mm_unpacklo_epi16};
        [_mm_unpacklo_epi16(cast(a), cast(b)), _mm_unpackhi_epi16(cast(a), cast(b))]
    });
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every aarch64 target has NEON.
    return cast(unsafe {
        use std::arch::aarch64::{vzip1q_u16, vzip2q_u16};
        [vzip1q_u16(cast(a), cast(b)), vzip2q_u16(cast(a), cast(b))]
    });
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return cast(std::array::from_fn::<f16, 16, _>(|i| [a, b][i % 2][i / 2]));
}
