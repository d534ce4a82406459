//! Products with very few rows, as in decoding, which are bound by reading the weights once.

use super::{Matrix, MatrixMut, Onto};
use crate::simd::{Element, sweep, vectorized};

/// How many dot products are under way at once, to hide the latency of their sums.
const GROUP: usize = 4;

vectorized! {
    /// `c = onto + scale·a·weightsᵀ`, where both operands have dense rows.
    pub(crate) fn multiply[T: Element][T](
        a: Matrix<'_>, weights: Matrix<'_, T>, scale: f32, onto: Onto<'_>, c: &mut MatrixMut<'_>,
    ) {
        for first in (0..weights.rows).step_by(GROUP) {
            // A short last group repeats its last row.
            let rows: [&[T]; GROUP] = std::array::from_fn(|j| weights.row((first + j).min(weights.rows - 1)));
            for i in 0..a.rows {
                let (x, mut sums) = (a.row(i), [V::splat(0.0); GROUP]);
                sweep!(at in x.len() => {
                    for j in 0..GROUP {
                        sums[j] = at.load(x).mul_add(at.load(rows[j]), sums[j]);
                    }
                });
                for (j, sum) in (first..weights.rows).zip(sums) {
                    let base = match onto {
                        Onto::Nothing => 0.0,
                        Onto::Result => c.row(i)[j],
                        Onto::Other(other) => other.row(i)[j],
                    };
                    c.row(i)[j] = base + scale * sum.sum();
                }
            }
        }
    }
}
