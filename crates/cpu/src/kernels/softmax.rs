//! Softmax and cross-entropy of one row, in place and on the calling thread.

use crate::simd::{Vector, sweep, vectorized};

/// Turns `x` into `e^(x - top)`, and returns `top`, the largest of `x`, and the new values' sum.
#[inline(always)]
fn exponentiate<V: Vector>(x: &mut [f32]) -> (f32, f32) {
    let (mut even, mut odd) = (V::splat(f32::MIN), V::splat(f32::MIN));
    sweep!(at in x.len() => { (even, odd) = (odd, even.max(at.load_or(x, f32::MIN))) });
    let top = even.max(odd).largest();
    let mut total = 0.0;
    // Summing in blocks keeps the error small for a large vocabulary.
    for x in x.chunks_mut(256 * V::LANES) {
        let mut sum = V::splat(0.0);
        sweep!(at in x.len() => {
            let power = (at.load_or(x, f32::NEG_INFINITY) - V::splat(top)).exp();
            at.store(x, power);
            sum = sum + power;
        });
        total += sum.sum();
    }
    (top, total)
}

#[inline(always)]
fn scale<V: Vector>(x: &mut [f32], factor: f32) {
    sweep!(at in x.len() => { at.store(x, at.load(x) * V::splat(factor)) });
}

vectorized! {
    pub(crate) fn softmax(x: &mut [f32]) {
        let (_, total) = exponentiate::<V>(x);
        scale::<V>(x, total.recip());
    }

    /// Turns the gradient of probabilities `p` into that of their scores: `p·(dp - Σ p·dp)`.
    pub(crate) fn softmax_grad(p: &[f32], dp: &mut [f32]) {
        let mut mean = V::splat(0.0);
        sweep!(at in p.len() => { mean = at.load(p).mul_add(at.load(dp), mean) });
        let mean = V::splat(mean.sum());
        sweep!(at in p.len() => { at.store(dp, at.load(p) * (at.load(dp) - mean)) });
    }

    /// The cross-entropy of one row of logits. With a `gradient_scale` the row becomes
    /// `(softmax - onehot)·gradient_scale`; without one, its contents are lost.
    ///
    /// # Panics
    /// If `target` is not in the row.
    pub fn cross_entropy(logits: &mut [f32], target: usize, gradient_scale: Option<f32>) -> f32 {
        let chosen = logits[target];
        let (top, total) = exponentiate::<V>(logits);
        if let Some(factor) = gradient_scale {
            let miss = (logits[target] - total) / total;
            scale::<V>(logits, factor / total);
            logits[target] = miss * factor;
        }
        total.ln() + (top - chosen)
    }
}
