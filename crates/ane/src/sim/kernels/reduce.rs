//! Reductions and softmax, with sums in f32.

use half::f16;

use super::{BLOCK, LANES, Numerics, TASK, split};

/// How the elements along an axis become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reduction {
    Sum,
    Mean,
    Max,
    Min,
}

impl Reduction {
    /// Reduces the middle axis of a tensor of shape `[_, length, inner]`.
    pub fn run(self, numerics: Numerics, [length, inner]: [usize; 2], x: &[f16], to: &mut [f16]) {
        let divisor = if self == Self::Mean { length as f32 } else { 1.0 };
        let fold = Fold { numerics, length, inner, divisor, x };
        match self {
            Self::Sum | Self::Mean => fold.run(to, 0.0, |a, b| a + b),
            Self::Max => fold.run(to, f32::NEG_INFINITY, larger),
            Self::Min => fold.run(to, f32::INFINITY, |a, b| if a < b { a } else { b }),
        }
    }
}

struct Fold<'a> {
    numerics: Numerics,
    length: usize,
    inner: usize,
    divisor: f32,
    x: &'a [f16],
}

impl Fold<'_> {
    fn run(&self, to: &mut [f16], neutral: f32, join: impl Fn(f32, f32) -> f32 + Copy + Sync) {
        let results_per_task = TASK.div_ceil(self.length).next_multiple_of(self.inner.min(256));
        split(to, results_per_task, |start, to| {
            let mut totals = vec![neutral; to.len()];
            if self.inner == 1 {
                self.rows(start, &mut totals, neutral, join);
            } else {
                self.columns(start, &mut totals, join);
            }
            self.numerics.map(&mut totals, |total| total / self.divisor);
            self.numerics.store(&totals, to);
        });
    }

    fn rows(&self, start: usize, totals: &mut [f32], neutral: f32, join: impl Fn(f32, f32) -> f32 + Copy) {
        let mut values = vec![0.0; self.length];
        for (total, row) in totals.iter_mut().zip(self.x[start * self.length..].chunks(self.length)) {
            self.numerics.load(row, &mut values);
            *total = self.numerics.isa.vectorised(
                #[inline(always)]
                || fold(&values, neutral, join),
            );
        }
    }

    fn columns(&self, mut start: usize, mut totals: &mut [f32], join: impl Fn(f32, f32) -> f32 + Copy) {
        let mut values = [0.0; BLOCK];
        while !totals.is_empty() {
            let (outer, column) = (start / self.inner, start % self.inner);
            let width = (self.inner - column).min(BLOCK).min(totals.len());
            let (head, tail) = totals.split_at_mut(width);
            for row in outer * self.length..(outer + 1) * self.length {
                self.numerics.load(&self.x[row * self.inner + column..][..width], &mut values[..width]);
                self.numerics.combine(head, &values, join);
            }
            (start, totals) = (start + width, tail);
        }
    }
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn fold(values: &[f32], neutral: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [neutral; LANES];
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| join(lanes[lane], chunk[lane]));
    }
    // Hidden from the optimiser, which otherwise shapes the loop above after the narrow steps below.
    let lanes = std::hint::black_box(lanes);
    let quarter: [f32; 4] =
        std::array::from_fn(|i| join(join(lanes[i], lanes[i + 8]), join(lanes[i + 4], lanes[i + 12])));
    let total = join(join(quarter[0], quarter[2]), join(quarter[1], quarter[3]));
    rest.iter().fold(total, |total, value| join(total, *value))
}

/// Softmax over each run of `length` elements. Infinite elements share all the mass.
pub fn softmax(numerics: Numerics, length: usize, x: &[f16], to: &mut [f16]) {
    let block = BLOCK.next_multiple_of(length);
    split(to, (TASK / 2).next_multiple_of(block), |start, to| {
        let mut values = vec![0.0; block];
        for (x, to) in x[start..].chunks(block).zip(to.chunks_mut(block)) {
            let values = &mut values[..to.len()];
            numerics.load(x, values);
            numerics.isa.vectorised(
                #[inline(always)]
                || softmax_rows(values, length),
            );
            numerics.store(values, to);
        }
    });
}

#[inline(always)]
fn softmax_rows(values: &mut [f32], length: usize) {
    for row in values.chunks_mut(length) {
        let top = fold(row, f32::NEG_INFINITY, larger);
        // Below -40 every share rounds to zero, and the floor keeps f32 subnormals, which are slow, away.
        row.iter_mut().for_each(|x| *x = if *x == top { 0.0 } else { larger(*x - top, -40.0) });
    }
    for x in values.iter_mut() {
        *x = exp(*x);
    }
    for row in values.chunks_mut(length) {
        let scale = fold(row, 0.0, |a, b| a + b).recip();
        row.iter_mut().for_each(|x| *x *= scale);
    }
}

/// `e^x` for `x` in -80..=0, within 3e-7 relative: `2^n` times Taylor's series on the remainder.
#[inline(always)]
fn exp(x: f32) -> f32 {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let r = (ROUNDER - shifted).mul_add(std::f32::consts::LN_2, x);
    let high = r.mul_add(1.0 / 720.0, 1.0 / 120.0).mul_add(r, 1.0 / 24.0).mul_add(r, 1.0 / 6.0);
    let series = high.mul_add(r, 0.5).mul_add(r, 1.0).mul_add(r, 1.0);
    f32::from_bits(series.to_bits().wrapping_add(shifted.to_bits() << 23))
}
