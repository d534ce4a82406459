//! Reverse-mode differentiation: gradients are more nodes in the same graph.

use std::collections::HashMap;

use crate::{Binary, Graph, Node, Op, Schema, Type, Unary, ValueId};

/// Appends the backward pass of `objective`. With `keep`, forward values other than those are computed
/// again where the backward pass reads them.
pub(crate) fn backward(graph: &mut Graph, schema: &Schema, objective: ValueId, keep: Option<&[ValueId]>) {
    let forward = graph.nodes()[..=graph.producer(objective).0].to_vec();
    let mut active = vec![false; graph.value_count()];
    for node in &forward {
        let depends = match node.op {
            Op::Param(id) => schema.info(id).trainable,
            Op::Unary(Unary::Step) => false,
            _ => node.inputs.iter().any(|v| active[v.0]),
        };
        node.outputs.iter().for_each(|v| active[v.0] = depends);
    }
    if !active[objective.0] {
        return;
    }
    let recomputed = keep.map(|keep| keep.iter().map(|&v| (v, v)).collect());
    let mut pass = Backward { graph, active, gradients: HashMap::new(), recomputed };
    let seed = pass.emit(Op::Fill(1.0), &[], &[]);
    pass.contribute(objective, seed);
    for node in forward.iter().rev() {
        if let Some(dy) = node.outputs.first().and_then(|y| pass.gradients.remove(y)) {
            pass.vjp(node, dy);
        }
    }
}

struct Backward<'a> {
    graph: &'a mut Graph,
    /// Whether each forward value depends on a trainable parameter.
    active: Vec<bool>,
    gradients: HashMap<ValueId, ValueId>,
    /// When recomputing: the value that stands for each forward value in the backward pass.
    recomputed: Option<HashMap<ValueId, ValueId>>,
}

impl Backward<'_> {
    /// The gradient rules: given `dy` for a node's result, contributes to each operand that needs it.
    fn vjp(&mut self, node: &Node, dy: ValueId) {
        let (ins, y) = (node.inputs.as_slice(), node.outputs[0]);
        match (&node.op, ins) {
            (Op::Input(_) | Op::Fill(_) | Op::Param(_) | Op::RopeTable(_), _) => {}
            (&Op::Unary(function), &[x]) => {
                let dx = self.unary(function, x, y, dy);
                self.contribute(x, dx);
            }
            (Op::Binary(Binary::Add), &[a, b]) => {
                self.rule(a, |_| dy);
                self.rule(b, |_| dy);
            }
            (Op::Binary(Binary::Sub), &[a, b]) => {
                self.rule(a, |_| dy);
                self.rule(b, |s| s.map(Unary::Scale(-1.0), dy));
            }
            (Op::Binary(Binary::Mul), &[a, b]) => {
                for (operand, other) in [(a, b), (b, a)] {
                    self.rule(operand, |s| {
                        let other = s.saved(other);
                        s.zip(Binary::Mul, dy, other)
                    });
                }
            }
            // For y = A·B: dA = dy·Bᵀ and dB = Aᵀ·dy. An operand stored transposed takes the transpose.
            (&Op::MatMul { transpose_a: ta, transpose_b: tb }, &[a, b]) => {
                let product = |transpose_a, transpose_b| Op::MatMul { transpose_a, transpose_b };
                self.rule(a, |s| {
                    let b = s.saved(b);
                    if ta {
                        s.like(product(tb, true), &[b, dy], a)
                    } else {
                        s.like(product(false, !tb), &[dy, b], a)
                    }
                });
                self.rule(b, |s| {
                    let a = s.saved(a);
                    if tb {
                        s.like(product(true, ta), &[dy, a], b)
                    } else {
                        s.like(product(!ta, false), &[a, dy], b)
                    }
                });
            }
            (Op::Reshape | Op::Transpose, &[x]) => self.rule(x, |s| s.like(node.op.clone(), &[dy], x)),
            (Op::SumTo, &[x]) => self.rule(x, |s| s.like(Op::Broadcast, &[dy], x)),
            (Op::Broadcast, &[x]) => self.rule(x, |_| dy),
            // dx = y·(dy - Σ dy·y)
            (Op::Softmax, &[x]) => self.rule(x, |s| {
                let y = s.saved(y);
                let weighted = s.zip(Binary::Mul, dy, y);
                let mut rows = s.graph.shape(y).to_vec();
                rows.pop();
                rows.push(1);
                let total = s.emit(Op::SumTo, &[weighted], &rows);
                let centred = s.zip(Binary::Sub, dy, total);
                s.zip(Binary::Mul, y, centred)
            }),
            (Op::Embed, &[table, ids]) => self.rule(table, |s| s.like(Op::EmbedGrad, &[dy, ids], table)),
            (&Op::RmsNorm { eps }, &[x, gain]) => {
                let operands = [self.saved(x), self.saved(gain), dy];
                self.rule(gain, |s| s.like(Op::RmsNormGainGrad { eps }, &operands, gain));
                self.rule(x, |s| s.like(Op::RmsNormGrad { eps }, &operands, x));
            }
            // A rotation is orthogonal, so its transpose is its inverse.
            (&Op::Rope { inverse }, &[x, cos, sin]) => {
                self.rule(x, |s| s.like(Op::Rope { inverse: !inverse }, &[dy, cos, sin], x));
            }
            (&Op::Attention { head_dim }, &[q, k, v, positions]) => {
                let operands = [self.saved(q), self.saved(k), self.saved(v), positions, dy];
                self.joint(Op::AttentionGrad { head_dim }, &operands, &[q, k, v]);
            }
            (Op::SwiGlu, &[gate, up]) => {
                let operands = [self.saved(gate), self.saved(up), dy];
                self.joint(Op::SwiGluGrad, &operands, &[gate, up]);
            }
            (Op::HeadLoss, &[x, weight, targets]) => {
                // The head is the last thing that ran, so its input is never recomputed.
                let wanted = if self.active[weight.0] { vec![x, weight] } else { vec![x] };
                let types = [y].iter().chain(&wanted).map(|&v| self.graph.ty(v).clone()).collect();
                let results = self.graph.push(Op::HeadLossGrad, &[x, weight, targets, dy], types);
                wanted
                    .iter()
                    .zip(&results[1..])
                    .for_each(|(&value, &gradient)| self.rule(value, |_| gradient));
            }
            (op, _) => panic!("{op:?} has no gradient, but a trainable parameter needs one through it"),
        }
    }

    fn unary(&mut self, function: Unary, x: ValueId, y: ValueId, dy: ValueId) -> ValueId {
        let slope = match function {
            Unary::Scale(_) => return self.map(function, dy),
            Unary::Shift(_) => return dy,
            // y·(1 - y) and 1 - y²
            Unary::Sigmoid | Unary::Tanh => {
                let y = self.saved(y);
                let square = self.zip(Binary::Mul, y, y);
                if function == Unary::Sigmoid {
                    self.zip(Binary::Sub, y, square)
                } else {
                    let negated = self.map(Unary::Scale(-1.0), square);
                    self.map(Unary::Shift(1.0), negated)
                }
            }
            Unary::Relu => {
                let y = self.saved(y);
                self.map(Unary::Step, y)
            }
            Unary::Exp => self.saved(y),
            Unary::Log => {
                let x = self.saved(x);
                self.map(Unary::Pow(-1.0), x)
            }
            Unary::Pow(c) => {
                let x = self.saved(x);
                let power = self.map(Unary::Pow(c - 1.0), x);
                self.map(Unary::Scale(c), power)
            }
            Unary::Step | Unary::RoundInt8 => {
                panic!("{function:?} has no gradient, but a trainable parameter needs one through it")
            }
        };
        self.zip(Binary::Mul, dy, slope)
    }

    /// Contributes `gradient`'s result to `value`, if `value` needs a gradient.
    fn rule(&mut self, value: ValueId, gradient: impl FnOnce(&mut Self) -> ValueId) {
        if self.active[value.0] {
            let gradient = gradient(self);
            self.contribute(value, gradient);
        }
    }

    /// A rule whose one node gives the gradients of all of `values`.
    fn joint(&mut self, op: Op, operands: &[ValueId], values: &[ValueId]) {
        let types = values.iter().map(|&v| self.graph.ty(v).clone()).collect();
        let gradients = self.graph.push(op, operands, types);
        values.iter().zip(gradients).for_each(|(&value, gradient)| self.rule(value, |_| gradient));
    }

    /// Adds to a value's gradient, undoing any broadcast. A parameter takes each share as it comes, so
    /// no tensor of its size has to wait for the next.
    fn contribute(&mut self, value: ValueId, mut gradient: ValueId) {
        if self.graph.shape(gradient) != self.graph.shape(value) {
            gradient = self.like(Op::SumTo, &[gradient], value);
        }
        if let Some(param) = self.graph.param_of(value) {
            self.graph.push(Op::Accumulate(param), &[gradient], Vec::new());
            return;
        }
        if let Some(&earlier) = self.gradients.get(&value) {
            gradient = self.zip(Binary::Add, earlier, gradient);
        }
        self.gradients.insert(value, gradient);
    }

    /// A forward value as the backward pass reads it.
    fn saved(&mut self, value: ValueId) -> ValueId {
        let Some(recomputed) = &self.recomputed else { return value };
        if let Some(&again) = recomputed.get(&value) {
            return again;
        }
        let node = self.graph.node(self.graph.producer(value)).clone();
        if node.inputs.is_empty() || matches!(node.op, Op::RopeTable(_)) {
            return value;
        }
        let inputs: Vec<ValueId> = node.inputs.iter().map(|&v| self.saved(v)).collect();
        let results = self.graph.push(node.op.clone(), &inputs, self.graph.result_types(&node));
        let recomputed = self.recomputed.get_or_insert_default();
        recomputed.extend(node.outputs.iter().copied().zip(results));
        recomputed[&value]
    }

    fn emit(&mut self, op: Op, inputs: &[ValueId], shape: &[usize]) -> ValueId {
        self.graph.push(op, inputs, vec![Type::real(shape)])[0]
    }

    /// A node whose result has `model`'s shape.
    fn like(&mut self, op: Op, inputs: &[ValueId], model: ValueId) -> ValueId {
        let shape = self.graph.shape(model).to_vec();
        self.emit(op, inputs, &shape)
    }

    fn map(&mut self, function: Unary, x: ValueId) -> ValueId {
        self.like(Op::Unary(function), &[x], x)
    }

    /// An elementwise node in which `b` broadcasts to `a`.
    fn zip(&mut self, function: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.like(Op::Binary(function), &[a, b], a)
    }
}
