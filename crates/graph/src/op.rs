//! The operations a graph is made of, and the type that each one gives.

use std::sync::Arc;

use crate::{Kind, ParamId, Type};

/// An elementwise function of one tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    /// `c·x`.
    Scale(f32),
    /// `x + c`.
    Shift(f32),
    /// `1 / (1 + e^-x)`.
    Sigmoid,
    /// The hyperbolic tangent.
    Tanh,
    /// `max(x, 0)`.
    Relu,
    /// 1 where `x > 0`, else 0. Its gradient is zero.
    Step,
    /// `e^x`.
    Exp,
    /// The natural logarithm.
    Log,
    /// `x^c`.
    Pow(f32),
    /// The nearest integer in `-127..=127`. It has no gradient.
    RoundInt8,
}

/// An elementwise function of two tensors, which broadcast as in NumPy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    /// `a + b`.
    Add,
    /// `a - b`.
    Sub,
    /// `a·b`.
    Mul,
}

/// One operation. Below, `T` counts tokens, `H` heads and `D` the size of a head.
///
/// Per-head tensors stay flat, as `[T, H·D]`. `positions` is an index tensor `[B, S]` with `B·S = T`:
/// each token's place in its own sequence. Within each of the `B` lanes a position is either zero,
/// which starts a sequence, or one more than the position before it.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// A tensor that the caller supplies on each run, under this name.
    Input(String),
    /// A tensor that outlives the run.
    Param(ParamId),
    /// A tensor with one value everywhere.
    Fill(f32),
    /// `(x) -> y`.
    Unary(Unary),
    /// `(a, b) -> y`.
    Binary(Binary),
    /// `(a, b) -> a·b` for matrices, each transposed first if its flag is set.
    MatMul {
        /// Whether `a` is stored as `[K, M]`.
        transpose_a: bool,
        /// Whether `b` is stored as `[N, K]`, as a linear layer's weight is.
        transpose_b: bool,
    },
    /// `(x) -> y`: the same row-major elements in the output's shape.
    Reshape,
    /// `(x [M, N]) -> [N, M]`.
    Transpose,
    /// `(x) -> y`: sums over the axes along which `y`'s shape would broadcast to `x`'s.
    SumTo,
    /// `(x) -> y`: repeats `x` to the output's shape.
    Broadcast,
    /// `(x) -> y`, over the last axis.
    Softmax,
    /// `(table [V, C], ids [T]) -> [T, C]`.
    Embed,
    /// `(dy [T, C], ids [T]) -> dtable [V, C]`.
    EmbedGrad,
    /// `(x [T, H·D], gain [D]) -> y`: `gain · x / √(mean(x²) + eps)` over each run of `D` values.
    RmsNorm {
        /// Added to the mean square.
        eps: f32,
    },
    /// `(x, gain, dy) -> dx`.
    RmsNormGrad {
        /// As in [`Op::RmsNorm`].
        eps: f32,
    },
    /// `(x, gain, dy) -> dgain`. Only `gain`'s shape matters.
    RmsNormGainGrad {
        /// As in [`Op::RmsNorm`].
        eps: f32,
    },
    /// `(positions) -> (cos, sin)`, each `[T, D/2]`, of the f32 product `position · frequency`.
    RopeTable(Arc<[f32]>),
    /// `(x [T, H·D], cos, sin) -> y`. The halves `(a, b)` of each head become
    /// `(a·cos - b·sin, b·cos + a·sin)`.
    Rope {
        /// Rotates the other way, which is the gradient.
        inverse: bool,
    },
    /// `(q [T, H·D], k [T, Hkv·D], v, positions) -> y [T, H·D]`: `softmax(q·kᵀ / √D)·v`, in which
    /// token `t` sees tokens `t - position ..= t` and query head `h` uses key head `h / (H / Hkv)`.
    Attention {
        /// `D`.
        head_dim: usize,
    },
    /// `(q, k, v, positions, dy) -> (dq, dk, dv)`.
    AttentionGrad {
        /// `D`.
        head_dim: usize,
    },
    /// `(cache [L, C], rows [T, C], slots [1, T]) -> ()`: writes row `t` to row `slots[t]` of a
    /// parameter, or nowhere if the slot is negative. Later nodes see the new rows.
    Store,
    /// `(q [T, H·D], keys [L, Hkv·D], values, slots [1, T]) -> y`: as [`Op::Attention`], but token
    /// `t` sees rows `0 ..= max(slots[t], 0)` of two caches.
    CachedAttention {
        /// `D`.
        head_dim: usize,
    },
    /// `(gate, up) -> gate · sigmoid(gate) · up`.
    SwiGlu,
    /// `(gate, up, dy) -> (dgate, dup)`.
    SwiGluGrad,
    /// `(x [T, C], weight [V, C], targets [T]) -> loss []`: the cross-entropy of the logits
    /// `x·weightᵀ`, summed over the tokens whose target is not negative.
    HeadLoss,
    /// `(x, weight, targets, dloss []) -> (loss, dx)`, and `dweight` as a third output if the node has
    /// one. It gives the loss too, so that training computes the logits once.
    HeadLossGrad,
    /// `(dparam) -> ()`: adds to a parameter's gradient. A parameter used twice has two of these.
    Accumulate(ParamId),
}

impl Op {
    /// Whether the op changes something that outlives the run.
    pub fn has_effect(&self) -> bool {
        matches!(self, Self::Store | Self::Accumulate(_))
    }

    /// Whether `outputs` is what the op gives for `inputs`.
    pub(crate) fn accepts(&self, inputs: &[&Type], outputs: &[Type]) -> bool {
        let index_operand = match self {
            Self::RopeTable(_) => Some(0),
            Self::Embed | Self::EmbedGrad => Some(1),
            Self::Store | Self::HeadLoss | Self::HeadLossGrad => Some(2),
            Self::Attention { .. } | Self::AttentionGrad { .. } | Self::CachedAttention { .. } => Some(3),
            _ => None,
        };
        let kinds_fit =
            inputs.iter().enumerate().all(|(i, t)| (t.kind == Kind::Index) == (Some(i) == index_operand));
        let ins: Vec<&[usize]> = inputs.iter().map(|t| t.shape.as_slice()).collect();
        let outs: Vec<&[usize]> = outputs.iter().map(|t| t.shape.as_slice()).collect();
        kinds_fit && outs.iter().all(|shape| !shape.contains(&0)) && self.shapes_fit(&ins, &outs)
    }

    fn shapes_fit(&self, ins: &[&[usize]], outs: &[&[usize]]) -> bool {
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let normed = |x: &[usize], gain: &[usize]| matches!((x, gain), ([_, c], [d]) if c % d == 0);
        let heads = |q: &[usize], k: &[usize], v: &[usize], at: &[usize], d: usize| {
            matches!((q, k, at), ([t, hd], [_, kd], [b, s]) if d > 0 && kd % d == 0 && hd % kd == 0 && b * s == *t)
                && k == v
        };
        let head = |x: &[usize], w: &[usize], targets: &[usize]| matches!((x, w, targets), ([t, c], [_, wc], [n]) if c == wc && t == n);
        match (self, ins, outs) {
            (Self::Input(_) | Self::Param(_) | Self::Fill(_), [], [_]) | (Self::Accumulate(_), [_], []) => {
                true
            }
            (Self::Unary(_), [x], [y]) => x == y,
            (Self::Softmax, [x], [y]) => x == y && !x.is_empty(),
            (Self::Binary(_), [a, b], [y]) => broadcast(a, b).as_deref() == Some(y),
            (Self::MatMul { transpose_a, transpose_b }, [[a0, a1], [b0, b1]], [[m, n]]) => {
                let (rows, ka) = if *transpose_a { (a1, a0) } else { (a0, a1) };
                let (kb, columns) = if *transpose_b { (b1, b0) } else { (b0, b1) };
                (rows, ka, columns) == (m, kb, n)
            }
            (Self::Reshape, [x], [y]) => count(x) == count(y),
            (Self::Transpose, [[m, n]], [y]) => **y == [*n, *m],
            (Self::SumTo, [big], [small]) | (Self::Broadcast, [small], [big]) => {
                broadcast(big, small).as_deref() == Some(big)
            }
            (Self::Embed, [[_, c], [t]], [rows]) | (Self::EmbedGrad, [rows, [t]], [[_, c]]) => {
                **rows == [*t, *c]
            }
            (Self::RmsNorm { .. }, [x, gain], [y]) => normed(x, gain) && x == y,
            (Self::RmsNormGrad { .. }, [x, gain, dy], [dx]) => normed(x, gain) && x == dy && x == dx,
            (Self::RmsNormGainGrad { .. }, [x, gain, dy], [dgain]) => {
                normed(x, gain) && x == dy && gain == dgain
            }
            (Self::RopeTable(frequencies), [[b, s]], [cos, sin]) => {
                **cos == [b * s, frequencies.len()] && cos == sin
            }
            (Self::Rope { .. }, [x @ [t, c], cos @ [rows, half], sin], [y]) => {
                t == rows && c % (2 * half) == 0 && cos == sin && x == y
            }
            (Self::Attention { head_dim }, [q, k, v, at], [y]) => {
                heads(q, k, v, at, *head_dim) && q[0] == k[0] && q == y
            }
            (Self::AttentionGrad { head_dim }, [q, k, v, at, dy], [dq, dk, dv]) => {
                heads(q, k, v, at, *head_dim) && q[0] == k[0] && (q, q, k, v) == (dy, dq, dk, dv)
            }
            (Self::Store, [[_, c], [t, width], [1, slots]], []) => c == width && t == slots,
            (Self::CachedAttention { head_dim }, [q, k, v, at @ [1, _]], [y]) => {
                heads(q, k, v, at, *head_dim) && q == y
            }
            (Self::SwiGlu, [gate, up], [y]) => gate == up && gate == y,
            (Self::SwiGluGrad, [gate, up, dy], [dgate, dup]) => {
                [up, dy, dgate, dup].iter().all(|s| *s == gate)
            }
            (Self::HeadLoss, [x, w, targets], [[]]) => head(x, w, targets),
            (Self::HeadLossGrad, [x, w, targets, []], [[], dx, dweight @ ..]) => {
                head(x, w, targets) && x == dx && (dweight.is_empty() || dweight == [*w])
            }
            _ => false,
        }
    }
}

/// The shape to which `a` and `b` broadcast, if they do.
pub(crate) fn broadcast(a: &[usize], b: &[usize]) -> Option<Vec<usize>> {
    let rank = a.len().max(b.len());
    let extent =
        |shape: &[usize], axis: usize| (axis + shape.len()).checked_sub(rank).map_or(1, |i| shape[i]);
    (0..rank)
        .map(|axis| match (extent(a, axis), extent(b, axis)) {
            (x, y) if x == y || y == 1 => Some(x),
            (1, y) => Some(y),
            _ => None,
        })
        .collect()
}
