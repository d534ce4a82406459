//! Keeps every fp16 tensor inside the Neural Engine's range.
//!
//! Each tensor on the device is its true value times a power of two. Products add these exponents, sums need
//! equal ones, and nonlinear functions need zero. Those are linear equations ([`form`]), whose free variables
//! are knobs: turning one rescales a weight or an incoming gradient and everything computed from it, at no
//! cost inside a program. [`control`] turns them according to the magnitudes that each dispatch shows.

pub(crate) mod control;
pub(crate) mod form;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// What the engine has learnt about a model's ranges. A run that restores it continues bit for bit.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scales {
    /// The exponent of each weight's fp16 copy, by name, unless it is zero.
    pub(crate) weights: BTreeMap<String, i32>,
    /// The power of two to which the largest element of each freely scaled input is brought.
    pub(crate) inputs: BTreeMap<String, i32>,
    /// The places in the model whose real data the device could not handle.
    pub(crate) stepped_down: BTreeSet<String>,
    /// The exponent at which a gradient last went to the device.
    pub(crate) gradient: Option<i32>,
    /// Whether the optimizer has run, after which trainable weights are rounded with dither.
    pub(crate) updated: bool,
}

impl Scales {
    /// The factor by which the first layer's incoming gradient was last multiplied. Each block has its own.
    pub fn loss_scale(&self) -> Option<f32> {
        self.gradient.map(power_of_two)
    }
}

/// `2^exponent`.
pub(crate) fn power_of_two(exponent: i32) -> f32 {
    2f32.powi(exponent.clamp(-126, 126))
}

/// The least `e` with `magnitude ≤ 2^e`; zero for zero.
pub(crate) fn ceil_log2(magnitude: f32) -> i32 {
    if magnitude > 0.0 { magnitude.log2().ceil().clamp(-100.0, 100.0) as i32 } else { 0 }
}
