//! The simulator's arithmetic, on dense row-major fp16. It knows nothing of MIL.
//!
//! Work is cut into pieces by size alone, and each sum has a fixed order, so results are the same for any
//! number of threads and any instruction set.

mod elementwise;
mod isa;
mod matmul;
mod reduce;
#[cfg(test)]
mod tests;
mod unfold;
mod view;

use half::f16;
use rayon::prelude::*;

pub use self::elementwise::{Binary, Table, corrupt, select};
use self::isa::Isa;
pub use self::matmul::{Matmul, Operand};
pub use self::reduce::{Reduction, softmax};
pub use self::unfold::{Unfold, Window};
pub use self::view::{View, concat};
use super::{Profile, Rounding};

/// Elements that are widened at a time, so that the f32 copies stay in the first-level cache.
const BLOCK: usize = 1024;
/// The fewest elements worth handing to another thread.
const TASK: usize = 32 * BLOCK;

/// A chip's way with numbers, and the instructions that imitate it.
#[derive(Clone, Copy, Debug)]
pub struct Numerics {
    isa: Isa,
    rounding: Rounding,
    flushes_subnormals: bool,
    products_overflow: bool,
}

impl Numerics {
    pub fn new(profile: &Profile) -> Self {
        let Profile { rounding, flushes_subnormals, products_overflow, .. } = *profile;
        Self { isa: Isa::best(), rounding, flushes_subnormals, products_overflow }
    }

    /// Reads operands. NaN is +infinity, and zero has no sign.
    pub fn load(self, from: &[f16], to: &mut [f32]) {
        self.isa.widen(from, to);
        self.map(to, |x| entering(x) + 0.0);
    }

    /// Rounds results to fp16, spoiling `from`. NaN is zero.
    pub fn store(self, from: &mut [f32], to: &mut [f16]) {
        // With its lowest bit set, a tie lies just beyond halfway and no other value crosses that point.
        let nudge = u32::from(self.rounding == Rounding::TiesAway);
        self.map(from, |x| {
            let x = if x.is_nan() { 0.0 } else { x + 0.0 };
            f32::from_bits(x.to_bits() | if x.abs() < f32::INFINITY { nudge } else { 0 })
        });
        self.isa.narrow(from, to);
    }

    /// Rounds values that come from outside the program, where NaN is +infinity.
    pub fn import(self, mut values: Vec<f32>) -> Vec<f16> {
        let mut halves = vec![f16::ZERO; values.len()];
        self.map(&mut values, entering);
        self.store(&mut values, &mut halves);
        halves
    }

    /// Copies results to a surface. A NaN that was only moved, and never read, leaves as +infinity.
    pub fn export(self, from: &[f16], to: &mut [u8]) {
        split(to.as_chunks_mut::<2>().0, 4 * TASK, |start, to| {
            self.isa.vectorised(
                #[inline(always)]
                || {
                    for (to, from) in to.iter_mut().zip(&from[start..]) {
                        *to = if from.is_nan() { f16::INFINITY } else { *from }.to_le_bytes();
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn map(self, values: &mut [f32], function: impl Fn(f32) -> f32) {
        self.isa.vectorised(
            #[inline(always)]
            move || values.iter_mut().for_each(|x| *x = function(*x)),
        );
    }

    #[inline(always)]
    fn combine(self, left: &mut [f32], right: &[f32], function: impl Fn(f32, f32) -> f32) {
        self.isa.vectorised(
            #[inline(always)]
            move || left.iter_mut().zip(right).for_each(|(x, y)| *x = function(*x, *y)),
        );
    }
}

#[inline(always)]
fn entering(x: f32) -> f32 {
    if x < f32::INFINITY { x } else { f32::INFINITY }
}

/// Calls `work` on each piece of `size` elements with the index of its first, on several threads if there are several.
fn split<T: Send>(values: &mut [T], size: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    if values.len() <= size {
        work(0, values);
    } else {
        values.par_chunks_mut(size).enumerate().for_each(|(index, piece)| work(index * size, piece));
    }
}
