//! Elementwise ops: computed in f32 and rounded to fp16 once.

use std::sync::Arc;

use half::f16;

use super::{BLOCK, Numerics, Rounding, TASK, View, split};

/// A function of two tensors. Comparisons give 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Pow,
    Max,
    Min,
    Less,
    LessEqual,
    Equal,
    NotEqual,
    /// The integer nearest to the quotient.
    RoundedDiv,
}

impl Binary {
    pub fn run(self, numerics: Numerics, views: &[View; 2], x: &[f16], y: &[f16], to: &mut [f16]) {
        split(to, TASK, |start, to| {
            let (mut left, mut right) = ([0.0; BLOCK], [0.0; BLOCK]);
            for (start, to) in (start..).step_by(BLOCK).zip(to.chunks_mut(BLOCK)) {
                let (left, right) = (&mut left[..to.len()], &mut right[..to.len()]);
                views[0].load(numerics, x, start, left);
                views[1].load(numerics, y, start, right);
                self.apply(numerics, left, right);
                numerics.store(left, to);
            }
        });
    }

    fn apply(self, numerics: Numerics, left: &mut [f32], right: &[f32]) {
        match self {
            Self::Add => numerics.combine(left, right, |x, y| x + y),
            Self::Sub => numerics.combine(left, right, |x, y| x - y),
            Self::Mul => numerics.combine(left, right, |x, y| x * y),
            Self::Div => numerics.combine(left, right, |x, y| x / y),
            Self::Pow => numerics.combine(left, right, |x, y| f64::from(x).powf(y.into()) as f32),
            Self::Max => numerics.combine(left, right, f32::max),
            Self::Min => numerics.combine(left, right, f32::min),
            Self::Less => numerics.combine(left, right, |x, y| f32::from(x < y)),
            Self::LessEqual => numerics.combine(left, right, |x, y| f32::from(x <= y)),
            Self::Equal => numerics.combine(left, right, |x, y| f32::from(x == y)),
            Self::NotEqual => numerics.combine(left, right, |x, y| f32::from(x != y)),
            Self::RoundedDiv => match numerics.rounding {
                Rounding::TiesAway => numerics.combine(left, right, |x, y| (x / y).round()),
                Rounding::TiesEven => numerics.combine(left, right, |x, y| (x / y).round_ties_even()),
            },
        }
    }
}

/// A function of one tensor, as its result for each of the 65536 fp16 values.
#[derive(Clone)]
pub struct Table(Arc<[f16]>);

impl Table {
    pub fn new(numerics: Numerics, function: impl Fn(f64) -> f64) -> Self {
        let mut halves = Vec::from_iter((0..=u16::MAX).map(f16::from_bits));
        let mut values = vec![0.0; halves.len()];
        numerics.load(&halves, &mut values);
        values.iter_mut().for_each(|x| *x = function(f64::from(*x)) as f32);
        numerics.store(&mut values, &mut halves);
        Self(halves.into())
    }

    pub fn run(&self, x: &[f16], to: &mut [f16]) {
        split(to, TASK, |start, to| {
            let results = &self.0[..1 << 16];
            to.iter_mut().zip(&x[start..]).for_each(|(to, x)| *to = results[usize::from(x.to_bits())]);
        });
    }
}

/// Takes the second source's element where the first's is not zero, and else the third's.
pub fn select(views: &[View; 3], sources: &[&[f16]], to: &mut [f16]) {
    split(to, TASK, |start, to| {
        for (index, to) in (start..).zip(to) {
            let element = |source: usize| sources[source][views[source].source_index(index)];
            *to = element(if element(0) == f16::ZERO { 2 } else { 1 });
        }
    });
}

/// Shrinks each value by 25 to 70 %. The factor varies with the position, so no later normalisation undoes it.
pub fn corrupt(x: &[f16], to: &mut [f16]) {
    for (index, (to, x)) in to.iter_mut().zip(x).enumerate() {
        let scattered = (index as u32).wrapping_mul(0x9e37_79b9) >> 28;
        *to = f16::from_f32(x.to_f32() * (0.75 - 0.03 * scattered as f32));
    }
}
