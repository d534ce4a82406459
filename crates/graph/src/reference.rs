//! What each op means, as plain f64 loops: the judge of the gradient rules and of every fast kernel.

use std::collections::HashMap;

use crate::{Binary, Feed, Graph, Input, Node, Op, ParamId, Params, Unary, ValueId};

/// Everything that one run of a graph computed.
#[derive(Debug, Default)]
pub struct Run {
    values: Vec<Vec<f64>>,
    outputs: Vec<(String, ValueId)>,
    gradients: HashMap<ParamId, Vec<f64>>,
}

impl Run {
    /// Any value of the graph. A parameter reads as the run's last [`Op::Store`] left it.
    pub fn value(&self, value: ValueId) -> &[f64] {
        &self.values[value.0]
    }

    /// A named output.
    #[track_caller]
    pub fn output(&self, name: &str) -> &[f64] {
        let Some((_, value)) = self.outputs.iter().find(|(n, _)| n == name) else {
            panic!("no output is named {name}")
        };
        self.value(*value)
    }

    /// What the run accumulated for a parameter; empty if nothing.
    pub fn gradient(&self, param: ParamId) -> &[f64] {
        self.gradients.get(&param).map_or(&[], Vec::as_slice)
    }
}

/// Runs a graph slowly and exactly.
///
/// # Panics
/// If the feed lacks an input, or an index is out of range.
pub fn evaluate(graph: &Graph, params: &Params, feed: &Feed<'_>) -> Run {
    let mut run = Run { outputs: graph.outputs().to_vec(), ..Run::default() };
    for node in graph.nodes() {
        let results = match &node.op {
            Op::Input(name) => vec![match feed.iter().find(|(n, _)| n == name) {
                Some((_, Input::Real(values))) => values.iter().map(|&v| v.into()).collect(),
                Some((_, Input::Index(values))) => values.iter().map(|&v| v.into()).collect(),
                None => panic!("the feed lacks {name}"),
            }],
            Op::Param(id) => vec![params.data(*id).to_f32().into_iter().map(f64::from).collect()],
            Op::Accumulate(id) => {
                let share = &run.values[node.inputs[0].0];
                let total = run.gradients.entry(*id).or_insert_with(|| vec![0.0; share.len()]);
                total.iter_mut().zip(share).for_each(|(t, s)| *t += s);
                Vec::new()
            }
            Op::Store => {
                let width = graph.shape(node.inputs[0])[1];
                let (rows, slots) = (run.value(node.inputs[1]).to_vec(), run.value(node.inputs[2]).to_vec());
                for (row, slot) in rows.chunks(width).zip(slots).filter(|(_, slot)| *slot >= 0.0) {
                    run.values[node.inputs[0].0][slot as usize * width..][..width].copy_from_slice(row);
                }
                Vec::new()
            }
            _ => apply(graph, node, &node.inputs.iter().map(|&v| run.value(v)).collect::<Vec<_>>()),
        };
        run.values.extend(results.into_iter().take(node.outputs.len()));
    }
    run
}

fn apply(graph: &Graph, node: &Node, ins: &[&[f64]]) -> Vec<Vec<f64>> {
    let shape = |operand: usize| graph.shape(node.inputs[operand]);
    let width = |operand: usize| shape(operand).last().copied().unwrap_or(1);
    let out = graph.shape(node.outputs[0]);
    let count = out.iter().product::<usize>();
    let each = |f: &dyn Fn(usize) -> f64| (0..count).map(f).collect::<Vec<_>>();
    match &node.op {
        Op::Fill(value) => vec![vec![f64::from(*value); count]],
        Op::Unary(function) => vec![each(&|i| unary(*function, ins[0][i]))],
        Op::Binary(function) => vec![each(&|i| {
            let (a, b) = (ins[0][source(i, out, shape(0))], ins[1][source(i, out, shape(1))]);
            match function {
                Binary::Add => a + b,
                Binary::Sub => a - b,
                Binary::Mul => a * b,
            }
        })],
        &Op::MatMul { transpose_a, transpose_b } => {
            let at = |operand: usize, transposed: bool, row: usize, column: usize| {
                let (row, column) = if transposed { (column, row) } else { (row, column) };
                ins[operand][row * width(operand) + column]
            };
            let depth = ins[0].len() / out[0];
            vec![each(&|i| {
                (0..depth)
                    .map(|k| at(0, transpose_a, i / out[1], k) * at(1, transpose_b, k, i % out[1]))
                    .sum()
            })]
        }
        Op::Reshape => vec![ins[0].to_vec()],
        Op::Transpose => vec![each(&|i| ins[0][i % out[1] * out[0] + i / out[1]])],
        Op::Broadcast => vec![each(&|i| ins[0][source(i, out, shape(0))])],
        Op::SumTo => {
            let mut sums = vec![0.0; count];
            ins[0].iter().enumerate().for_each(|(i, x)| sums[source(i, shape(0), out)] += x);
            vec![sums]
        }
        Op::Softmax => vec![ins[0].chunks(width(0)).flat_map(softmax).collect()],
        Op::Embed => vec![each(&|i| ins[0][ins[1][i / out[1]] as usize * out[1] + i % out[1]])],
        Op::EmbedGrad => {
            let mut table = vec![0.0; count];
            ins[0]
                .iter()
                .enumerate()
                .for_each(|(i, dy)| table[ins[1][i / out[1]] as usize * out[1] + i % out[1]] += dy);
            vec![table]
        }
        Op::RmsNorm { eps } => vec![rms_norm(ins[0], ins[1], ins[0], *eps).y],
        Op::RmsNormGrad { eps } => vec![rms_norm(ins[0], ins[1], ins[2], *eps).dx],
        Op::RmsNormGainGrad { eps } => vec![rms_norm(ins[0], ins[1], ins[2], *eps).dgain],
        Op::RopeTable(frequencies) => {
            let angle = |i: usize| f64::from(ins[0][i / out[1]] as f32 * frequencies[i % out[1]]);
            vec![each(&|i| angle(i).cos()), each(&|i| angle(i).sin())]
        }
        Op::Rope { inverse } => vec![each(&|i| {
            let half = width(1);
            let table = i / out[1] * half + i % half;
            let (partner, sign) = if i % (2 * half) < half { (i + half, -1.0) } else { (i - half, 1.0) };
            ins[0][i] * ins[1][table] + ins[0][partner] * ins[2][table] * if *inverse { -sign } else { sign }
        })],
        Op::Attention { head_dim } | Op::AttentionGrad { head_dim } => {
            let mut results =
                attention(ins, (width(0), width(1), *head_dim), |t| t - ins[3][t] as usize..t + 1);
            if ins.len() == 5 { results.split_off(1) } else { results }
        }
        Op::CachedAttention { head_dim } => {
            attention(ins, (width(0), width(1), *head_dim), |t| 0..ins[3][t].max(0.0) as usize + 1)
        }
        Op::SwiGlu => vec![each(&|i| ins[0][i] * sigmoid(ins[0][i]) * ins[1][i])],
        Op::SwiGluGrad => {
            let (gate, up, dy) = (ins[0], ins[1], ins[2]);
            let slope = |g: f64| sigmoid(g) * (1.0 + g * (1.0 - sigmoid(g)));
            vec![each(&|i| dy[i] * up[i] * slope(gate[i])), each(&|i| dy[i] * gate[i] * sigmoid(gate[i]))]
        }
        Op::HeadLoss | Op::HeadLossGrad => head_loss(ins, width(0)),
        Op::Input(_) | Op::Param(_) | Op::Accumulate(_) | Op::Store => {
            unreachable!("`evaluate` handles {:?}", node.op)
        }
    }
}

fn unary(function: Unary, x: f64) -> f64 {
    match function {
        Unary::Scale(c) => f64::from(c) * x,
        Unary::Shift(c) => x + f64::from(c),
        Unary::Sigmoid => sigmoid(x),
        Unary::Tanh => x.tanh(),
        Unary::Relu => x.max(0.0),
        Unary::Step => f64::from(x > 0.0),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Pow(c) => x.powf(c.into()),
        Unary::RoundInt8 => x.round_ties_even().clamp(-127.0, 127.0),
    }
}

/// The element of a tensor of shape `small` that broadcasts to element `index` of one of shape `big`.
fn source(mut index: usize, big: &[usize], small: &[usize]) -> usize {
    let (mut offset, mut stride) = (0, 1);
    for (b, s) in big.iter().rev().zip(small.iter().rev()) {
        offset += index % b % s * stride;
        index /= b;
        stride *= s;
    }
    offset
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(x, y)| x * y).sum()
}

fn add_scaled(total: &mut [f64], scale: f64, values: &[f64]) {
    total.iter_mut().zip(values).for_each(|(t, v)| *t += scale * v);
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let top = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|s| (s - top).exp()).sum();
    scores.iter().map(|s| (s - top).exp() / total).collect()
}

#[derive(Default)]
struct Norm {
    y: Vec<f64>,
    dx: Vec<f64>,
    dgain: Vec<f64>,
}

/// With `r = 1 / rms(x)` and `n = r·x`: `y = g·n`, `dx = r·(g·dy - n·mean(g·dy·n))`, `dg = Σ dy·n`.
fn rms_norm(x: &[f64], gain: &[f64], dy: &[f64], eps: f32) -> Norm {
    let d = gain.len();
    let mut out = Norm { dgain: vec![0.0; d], ..Norm::default() };
    for (x, dy) in x.chunks(d).zip(dy.chunks(d)) {
        let r = (dot(x, x) / d as f64 + f64::from(eps)).powf(-0.5);
        let mean = (0..d).map(|i| gain[i] * dy[i] * r * x[i]).sum::<f64>() / d as f64;
        for i in 0..d {
            out.y.push(gain[i] * r * x[i]);
            out.dx.push(r * (gain[i] * dy[i] - r * x[i] * mean));
            out.dgain[i] += dy[i] * r * x[i];
        }
    }
    out
}

/// `[y, dq, dk, dv]`; the gradients are zero unless `ins` ends in `dy`.
fn attention(
    ins: &[&[f64]],
    (q_width, kv_width, d): (usize, usize, usize),
    seen: impl Fn(usize) -> std::ops::Range<usize>,
) -> Vec<Vec<f64>> {
    let (q, k, v, scale) = (ins[0], ins[1], ins[2], (d as f64).powf(-0.5));
    let [mut y, mut dq, mut dk, mut dv] = [q, q, k, v].map(|like| vec![0.0; like.len()]);
    for at in (0..q.len()).step_by(d) {
        let kv_head = at % q_width / d / (q_width / kv_width);
        let rows: Vec<usize> = seen(at / q_width).map(|s| s * kv_width + kv_head * d).collect();
        let p = softmax(&rows.iter().map(|&s| scale * dot(&q[at..][..d], &k[s..][..d])).collect::<Vec<_>>());
        rows.iter().zip(&p).for_each(|(&s, &p)| add_scaled(&mut y[at..][..d], p, &v[s..][..d]));
        let Some(dy) = ins.get(4).map(|dy| &dy[at..][..d]) else { continue };
        for (&s, &p) in rows.iter().zip(&p) {
            let dscore = scale * p * (dot(dy, &v[s..][..d]) - dot(dy, &y[at..][..d]));
            add_scaled(&mut dq[at..][..d], dscore, &k[s..][..d]);
            add_scaled(&mut dk[s..][..d], dscore, &q[at..][..d]);
            add_scaled(&mut dv[s..][..d], p, dy);
        }
    }
    vec![y, dq, dk, dv]
}

/// `[loss, dx, dweight]`.
fn head_loss(ins: &[&[f64]], width: usize) -> Vec<Vec<f64>> {
    let (x, weight, dloss) = (ins[0], ins[1], ins.get(3).map_or(0.0, |d| d[0]));
    let (mut loss, mut dx, mut dweight) = (0.0, vec![0.0; x.len()], vec![0.0; weight.len()]);
    for (t, &target) in ins[2].iter().enumerate().filter(|(_, target)| **target >= 0.0) {
        let row = &x[t * width..][..width];
        let p = softmax(&weight.chunks(width).map(|w| dot(row, w)).collect::<Vec<_>>());
        loss -= p[target as usize].ln();
        for (class, p) in p.iter().enumerate() {
            let dlogit = dloss * (p - f64::from(class == target as usize));
            add_scaled(&mut dx[t * width..][..width], dlogit, &weight[class * width..][..width]);
            add_scaled(&mut dweight[class * width..][..width], dlogit, row);
        }
    }
    vec![vec![loss], dx, dweight]
}
