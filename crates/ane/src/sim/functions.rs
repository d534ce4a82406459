//! Functions of one value, with the errors and edge cases reported for the engine's tables.
//!
//! The knots are not published. A table here is the exact function plus the error of a straight line over each
//! of 32 equal segments, scaled so that the worst is the reported figure. Functions with no figure are exact.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, PI, TAU};

use anetrain_mil::{DType, GeluMode, Op, Unary};

use super::profile::{NARROW_LIMIT, SIGMOID_ERROR};

/// What a lookup table holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Function {
    /// An op with one operand.
    Of(Op),
    /// `pow` with a constant exponent.
    Power(f32),
    /// The identity, except that large magnitudes become infinite (R20, R41).
    Narrow,
}

type Curve = Box<dyn Fn(f64) -> f64>;

impl Function {
    /// The function as a chip with this `sigmoid_error` computes it, before rounding; `None` for any other op.
    pub fn curve(&self, sigmoid_error: f32) -> Option<Curve> {
        let roughness = f64::from(sigmoid_error / SIGMOID_ERROR);
        Some(match *self {
            Self::Power(exponent) => Box::new(move |x| x.powf(exponent.into())),
            Self::Narrow => Box::new(|x| if x.abs() > NARROW_LIMIT { x * f64::INFINITY } else { x }),
            Self::Of(Op::Unary(function)) => unary(function, roughness),
            Self::Of(Op::Rsqrt { epsilon }) => Box::new(move |x| (x + f64::from(epsilon)).sqrt().recip()),
            Self::Of(Op::Inverse { epsilon }) => Box::new(move |x| (x + f64::from(epsilon)).recip()),
            Self::Of(Op::Log { epsilon }) => Box::new(move |x| log(x + f64::from(epsilon))),
            Self::Of(Op::LeakyRelu { alpha }) => {
                Box::new(move |x| if x > 0.0 { x } else { x * f64::from(alpha) })
            }
            Self::Of(Op::Clip { alpha, beta }) => Box::new(move |x| x.max(alpha.into()).min(beta.into())),
            Self::Of(Op::Gelu(mode)) => {
                let table = tabled(move |x| gelu(mode, x), 4.0, 0.0059 * roughness);
                Box::new(move |x| table(x) + near_zero(x, -0.000543 * roughness))
            }
            Self::Of(Op::Cast(DType::Bool)) => Box::new(|x| f64::from(x != 0.0)),
            Self::Of(Op::Cast(dtype)) => {
                let (low, high) = dtype.int_range()?;
                Box::new(move |x| x.round().clamp(low as f64, high as f64))
            }
            Self::Of(_) => return None,
        })
    }
}

fn unary(function: Unary, roughness: f64) -> Curve {
    match function {
        Unary::Sigmoid => {
            let table = tabled(sigmoid, 8.0, f64::from(SIGMOID_ERROR) * roughness);
            Box::new(move |x| table(x.clamp(-9.938, 8.320)))
        }
        Unary::Tanh => tabled(f64::tanh, 4.0, 0.0017 * roughness),
        Unary::Silu => Box::new(move |x| x * sigmoid(x) + near_zero(x, -0.001259 * roughness)),
        Unary::Softplus => {
            Box::new(|x| if x.is_finite() { x.max(0.0) + (-x.abs()).exp().ln_1p() } else { 0.0 })
        }
        Unary::Softsign => Box::new(|x| x / (1.0 + x.abs())),
        Unary::Sign => Box::new(|x| f64::from(x > 0.0) - f64::from(x < 0.0)),
        Unary::LogicalNot => Box::new(|x| f64::from(x == 0.0)),
        Unary::Relu => Box::new(|x| x.max(0.0)),
        Unary::Square => Box::new(|x| x * x),
        Unary::Identity => Box::new(|x| x),
        Unary::Abs => Box::new(f64::abs),
        Unary::Atan => Box::new(move |x| x.atan() + near_zero(x.abs() - 1.0, 0.04 * roughness)),
        Unary::Ceil => Box::new(f64::ceil),
        Unary::Cos => Box::new(move |x| x.cos() + near_seam(x, 0.12 * roughness)),
        Unary::Erf => Box::new(erf),
        Unary::Exp => Box::new(f64::exp),
        Unary::Exp2 => Box::new(f64::exp2),
        Unary::Floor => Box::new(f64::floor),
        Unary::Round => Box::new(f64::round_ties_even),
        Unary::Sin => Box::new(move |x| x.sin() + near_seam(x, 0.12 * roughness)),
        Unary::Sqrt => Box::new(f64::sqrt),
    }
}

/// `exact` with a table's error between `-reach` and `reach`, which after rounding is at most `worst`.
fn tabled(exact: impl Fn(f64) -> f64 + Copy + 'static, reach: f64, worst: f64) -> Curve {
    /// The most that rounding adds to a result below 1.
    const ROUNDING: f64 = 1.0 / 4096.0;
    let step = reach / 16.0;
    let chord_error = move |x: f64| {
        let left = (x / step).floor() * step;
        exact(left) + (exact(left + step) - exact(left)) * (x - left) / step - exact(x)
    };
    let largest = (-1024..1024).map(|i| chord_error(f64::from(i) * reach / 1024.0).abs()).fold(0.0, f64::max);
    let scale = (worst - ROUNDING).max(0.0) / largest;
    Box::new(move |x| exact(x) + if x.abs() < reach { scale * chord_error(x) } else { 0.0 })
}

/// An error of `size` at zero that fades away from it.
fn near_zero(x: f64, size: f64) -> f64 {
    size * (1.0 - 8.0 * x.abs()).max(0.0)
}

/// An error of `size` at each odd multiple of pi, which stands for the unpublished seams of range reduction.
fn near_seam(x: f64, size: f64) -> f64 {
    near_zero(x.rem_euclid(TAU) - PI, size)
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn log(x: f64) -> f64 {
    if x == 0.0 { -45440.0 } else { x.ln() }
}

fn gelu(mode: GeluMode, x: f64) -> f64 {
    match mode {
        GeluMode::Exact => 0.5 * x * (1.0 + erf(x * FRAC_1_SQRT_2)),
        GeluMode::Tanh => {
            0.5 * x * (1.0 + (FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x.powi(3))).tanh())
        }
        GeluMode::Sigmoid => x * sigmoid(1.702 * x),
    }
}

/// The series `2 / sqrt(pi) * exp(-x^2) * sum(2^n x^(2n + 1) / (2n + 1)!!)`, whose terms do not cancel.
fn erf(x: f64) -> f64 {
    if x.abs() > 5.0 {
        return x.signum();
    }
    let (mut term, mut sum, mut divisor) = (x, x, 1.0);
    while term.abs() > 1e-12 * sum.abs() {
        divisor += 2.0;
        term *= 2.0 * x * x / divisor;
        sum += term;
    }
    FRAC_2_SQRT_PI * (-x * x).exp() * sum
}
