//! Vectors of 16 floats on each instruction set. Every one gives the same bits.

#[cfg(target_arch = "aarch64")]
use std::arch::aarch64::*;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use half::f16;

/// The floats in a vector. It is the same everywhere, so that nothing depends on the width of a register.
pub const LANES: usize = 16;
/// A vector in memory.
pub type Line = [f32; LANES];

/// An instruction set. A value of it is proof that this CPU has it.
///
/// Code that is generic over it must be `#[inline(always)]` all the way up to [`with_simd`].
pub trait Simd: Copy {
    type Vector: Copy;
    /// Whether a vector is one register, of which there are 32.
    const IS_WIDE: bool;

    /// Runs `work` with these instructions enabled.
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;
    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, line: Line) -> Self::Vector;
    fn unload(self, x: Self::Vector) -> Line;
    fn widen(self, halves: [f16; LANES]) -> Self::Vector;
    /// Rounds with ties to even.
    fn narrow(self, x: Self::Vector) -> [f16; LANES];
    fn add(self, x: Self::Vector, y: Self::Vector) -> Self::Vector;
    fn sub(self, x: Self::Vector, y: Self::Vector) -> Self::Vector;
    fn mul(self, x: Self::Vector, y: Self::Vector) -> Self::Vector;
    /// `x * y + z`, rounded once.
    fn mul_add(self, x: Self::Vector, y: Self::Vector, z: Self::Vector) -> Self::Vector;
    fn abs(self, x: Self::Vector) -> Self::Vector;
    /// The bits of both.
    fn or(self, x: Self::Vector, y: Self::Vector) -> Self::Vector;
    /// `yes` where `x < y`, and else `no`.
    fn if_less(self, x: Self::Vector, y: Self::Vector, yes: Self::Vector, no: Self::Vector) -> Self::Vector;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// `with_simd!(isa, |simd| work)` compiles `work` for each instruction set, and runs it for `isa`.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $work:expr) => {{
        use $crate::sim::kernels::isa::{Isa, Simd};
        match $isa {
            Isa::Portable($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon($simd) => Simd::enable(
                $simd,
                #[inline(always)]
                || $work,
            ),
        }
    }};
}
pub(super) use with_simd;

impl Isa {
    /// All that this CPU has, slowest first.
    pub fn available() -> Vec<Self> {
        let mut found = vec![Self::Portable(Portable(()))];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            found.push(Self::Avx2(Avx2(())));
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
            {
                found.push(Self::Avx512(Avx512(())));
            }
        }
        #[cfg(target_arch = "aarch64")]
        found.push(Self::Neon(Neon(())));
        found
    }

    /// The fastest that this CPU has.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::Portable(Portable(())))
    }

    /// Runs plain loops vectorised for this instruction set. Mark the closure `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorised<R>(self, loops: impl FnOnce() -> R) -> R {
        with_simd!(self, |_simd| loops())
    }
}

/// A register or an array, between which [`cast`] moves bits.
///
/// # Safety
/// The type has no padding, and every bit pattern is a value of it.
unsafe trait Bits: Copy {}

// SAFETY: arrays have no padding.
unsafe impl<T: Bits, const N: usize> Bits for [T; N] {}

macro_rules! plain_bits {
    ($($type:ty),*) => {$(
        // SAFETY: every bit pattern is a number, or a register of numbers.
        unsafe impl Bits for $type {}
    )*};
}

plain_bits!(f32, f16);
#[cfg(target_arch = "x86_64")]
plain_bits!(__m128i, __m256i, __m256, __m512);
#[cfg(target_arch = "aarch64")]
plain_bits!(uint16x4_t, uint16x8_t, float32x4_t);

#[inline(always)]
fn cast<A: Bits, B: Bits>(from: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: the sizes are equal, and `Bits` allows any content.
    unsafe { std::mem::transmute_copy(&from) }
}

/// Implements [`Simd`] from what each operation does to one register, of which a vector takes `$count`.
macro_rules! instruction_set {
    ($name:ident $(enabling $features:literal)?: $count:literal x $floats:ty, $halves:ty;
     widen($half:ident) = $widen:expr; narrow($float:ident) = $narrow:expr;
     $($method:ident($($operand:ident),*) = $body:expr;)*) => {
        #[derive(Clone, Copy, Debug)]
        pub struct $name(());

        #[allow(unused_unsafe, clippy::needless_range_loop, reason = "a closure would lose the instruction set")]
        impl Simd for $name {
            type Vector = [$floats; $count];
            const IS_WIDE: bool = $count == 1;

            #[inline(always)]
            fn enable<R>(self, work: impl FnOnce() -> R) -> R {
                $(#[target_feature(enable = $features)])?
                fn enabled<R>(work: impl FnOnce() -> R) -> R {
                    work()
                }
                // SAFETY: `self` exists only on a CPU with these features.
                unsafe { enabled(work) }
            }

            #[inline(always)]
            fn splat(self, value: f32) -> Self::Vector {
                cast([value; LANES])
            }

            #[inline(always)]
            fn load(self, line: Line) -> Self::Vector {
                cast(line)
            }

            #[inline(always)]
            fn unload(self, x: Self::Vector) -> Line {
                cast(x)
            }

            #[inline(always)]
            fn widen(self, halves: [f16; LANES]) -> Self::Vector {
                let (halves, mut result): ([$halves; $count], _) = (cast(halves), self.splat(0.0));
                for index in 0..$count {
                    let $half = halves[index];
                    // SAFETY: as in `enable`.
                    result[index] = unsafe { $widen };
                }
                result
            }

            #[inline(always)]
            fn narrow(self, x: Self::Vector) -> [f16; LANES] {
                let mut result: [$halves; $count] = cast([f16::ZERO; LANES]);
                for index in 0..$count {
                    let $float = x[index];
                    // SAFETY: as in `enable`.
                    result[index] = unsafe { $narrow };
                }
                cast(result)
            }

            $(#[inline(always)]
            fn $method(self, $($operand: Self::Vector),*) -> Self::Vector {
                let mut result = self.splat(0.0);
                for index in 0..$count {
                    $(let $operand = $operand[index];)*
                    // SAFETY: as in `enable`.
                    result[index] = unsafe { $body };
                }
                result
            })*
        }
    };
}

instruction_set! {
    Portable: 16 x f32, f16;
    widen(x) = x.to_f32();
    narrow(x) = f16::from_f32(x);
    add(x, y) = x + y;
    sub(x, y) = x - y;
    mul(x, y) = x * y;
    mul_add(x, y, z) = x.mul_add(y, z);
    abs(x) = x.abs();
    or(x, y) = f32::from_bits(x.to_bits() | y.to_bits());
    if_less(x, y, yes, no) = if x < y { yes } else { no };
}

#[cfg(target_arch = "x86_64")]
instruction_set! {
    Avx2 enabling "avx2,fma,f16c": 2 x __m256, __m128i;
    widen(x) = _mm256_cvtph_ps(x);
    narrow(x) = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x);
    add(x, y) = _mm256_add_ps(x, y);
    sub(x, y) = _mm256_sub_ps(x, y);
    mul(x, y) = _mm256_mul_ps(x, y);
    mul_add(x, y, z) = _mm256_fmadd_ps(x, y, z);
    abs(x) = _mm256_andnot_ps(_mm256_set1_ps(-0.0), x);
    or(x, y) = _mm256_or_ps(x, y);
    if_less(x, y, yes, no) = _mm256_blendv_ps(no, yes, _mm256_cmp_ps::<_CMP_LT_OQ>(x, y));
}

#[cfg(target_arch = "x86_64")]
instruction_set! {
    Avx512 enabling "avx512f,avx512bw,avx512dq": 1 x __m512, __m256i;
    widen(x) = _mm512_cvtph_ps(x);
    narrow(x) = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(x);
    add(x, y) = _mm512_add_ps(x, y);
    sub(x, y) = _mm512_sub_ps(x, y);
    mul(x, y) = _mm512_mul_ps(x, y);
    mul_add(x, y, z) = _mm512_fmadd_ps(x, y, z);
    abs(x) = _mm512_abs_ps(x);
    or(x, y) = _mm512_or_ps(x, y);
    if_less(x, y, yes, no) = _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(x, y), no, yes);
}

#[cfg(target_arch = "aarch64")]
instruction_set! {
    Neon enabling "neon": 4 x float32x4_t, uint16x4_t;
    widen(x) = vcvt_f32_f16(vreinterpret_f16_u16(x));
    narrow(x) = vreinterpret_u16_f16(vcvt_f16_f32(x));
    add(x, y) = vaddq_f32(x, y);
    sub(x, y) = vsubq_f32(x, y);
    mul(x, y) = vmulq_f32(x, y);
    mul_add(x, y, z) = vfmaq_f32(z, x, y);
    abs(x) = vabsq_f32(x);
    or(x, y) = vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(x), vreinterpretq_u32_f32(y)));
    if_less(x, y, yes, no) = vbslq_f32(vcltq_f32(x, y), yes, no);
}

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
    return cast(unsafe { [_mm_unpacklo_epi16(cast(a), cast(b)), _mm_unpackhi_epi16(cast(a), cast(b))] });
    #[cfg(target_arch = "aarch64")]
    // SAFETY: every aarch64 target has NEON.
    return cast(unsafe { [vzip1q_u16(cast(a), cast(b)), vzip2q_u16(cast(a), cast(b))] });
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return cast(std::array::from_fn::<f16, 16, _>(|i| [a, b][i % 2][i / 2]));
}
