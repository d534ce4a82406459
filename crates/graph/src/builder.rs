//! Writing a graph as the maths that it computes.

use std::cell::RefCell;
use std::ops::{Add, Mul, Neg, Sub};

use crate::op::broadcast;
use crate::{Binary, Graph, Kind, Op, Schema, Type, Unary, ValueId, autodiff, simplify};

/// Collects nodes. A shape mismatch is a bug in the model's code, and panics at the caller's line.
#[derive(Debug)]
pub struct Builder {
    graph: RefCell<Graph>,
    schema: Schema,
    checkpoints: RefCell<Vec<ValueId>>,
}

/// What the backward pass does about the forward values that it needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Activations {
    /// Keeps them from the forward pass.
    #[default]
    Keep,
    /// Keeps only those marked by [`Tensor::checkpoint`], and computes the rest again.
    Recompute,
}

/// A handle on a value that is being built.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'g> {
    builder: &'g Builder,
    value: ValueId,
}

/// The cosines and sines of each token's rotation.
#[derive(Clone, Copy, Debug)]
pub struct Rope<'g> {
    cos: Tensor<'g>,
    sin: Tensor<'g>,
}

impl Builder {
    /// Starts a graph over these parameters.
    pub fn new(schema: &Schema) -> Self {
        Self { graph: RefCell::default(), schema: schema.clone(), checkpoints: RefCell::default() }
    }

    /// A real input.
    #[track_caller]
    pub fn input(&self, name: &str, shape: &[usize]) -> Tensor<'_> {
        self.node(Op::Input(name.into()), &[], shape)
    }

    /// An input of token ids, positions or targets.
    #[track_caller]
    pub fn indices(&self, name: &str, shape: &[usize]) -> Tensor<'_> {
        self.push(Op::Input(name.into()), &[], vec![Type { shape: shape.into(), kind: Kind::Index }])[0]
    }

    /// A tensor with one value everywhere.
    #[track_caller]
    pub fn fill(&self, value: f32, shape: &[usize]) -> Tensor<'_> {
        self.node(Op::Fill(value), &[], shape)
    }

    /// The parameter of this name, if the schema has one.
    pub fn find_param(&self, name: &str) -> Option<Tensor<'_>> {
        let id = self.schema.find(name)?;
        Some(self.node(Op::Param(id), &[], &self.schema.info(id).shape))
    }

    /// The parameter of this name.
    #[track_caller]
    pub fn param(&self, name: &str) -> Tensor<'_> {
        let Some(param) = self.find_param(name) else { panic!("no parameter is named {name}") };
        param
    }

    /// The rotations for `positions` `[B, S]`, with one frequency for each pair of channels in a head.
    #[track_caller]
    pub fn rope<'g>(&'g self, positions: Tensor<'g>, frequencies: &[f32]) -> Rope<'g> {
        let table = Type::real(&[positions.shape().iter().product(), frequencies.len()]);
        let tables = self.push(Op::RopeTable(frequencies.into()), &[positions], vec![table.clone(), table]);
        Rope { cos: tables[0], sin: tables[1] }
    }

    /// Makes a tensor a named result of the run.
    pub fn output(&self, name: &str, tensor: Tensor<'_>) {
        self.graph.borrow_mut().add_output(name, tensor.value);
    }

    /// Adds the nodes that accumulate the gradient of the scalar `objective` into every trainable
    /// parameter that it depends on.
    ///
    /// # Panics
    /// If the way from such a parameter to the objective leads through an op that has no gradient.
    #[track_caller]
    pub fn backward(&self, objective: Tensor<'_>, activations: Activations) {
        assert!(objective.shape().is_empty(), "the objective must be a scalar, not {:?}", objective.shape());
        let checkpoints = self.checkpoints.borrow();
        let keep = (activations == Activations::Recompute).then_some(checkpoints.as_slice());
        autodiff::backward(&mut self.graph.borrow_mut(), &self.schema, objective.value, keep);
    }

    /// The simplified graph, without the nodes that no output or effect needs.
    pub fn finish(&self) -> Graph {
        simplify::simplify(&self.graph.borrow())
    }

    #[track_caller]
    fn push(&self, op: Op, inputs: &[Tensor<'_>], results: Vec<Type>) -> Vec<Tensor<'_>> {
        assert!(inputs.iter().all(|t| std::ptr::eq(t.builder, self)), "a tensor belongs to another builder");
        let inputs: Vec<ValueId> = inputs.iter().map(|t| t.value).collect();
        let outputs = self.graph.borrow_mut().push(op, &inputs, results);
        outputs.into_iter().map(|value| Tensor { builder: self, value }).collect()
    }

    #[track_caller]
    fn node(&self, op: Op, inputs: &[Tensor<'_>], shape: &[usize]) -> Tensor<'_> {
        self.push(op, inputs, vec![Type::real(shape)])[0]
    }
}

impl<'g> Tensor<'g> {
    /// Its shape.
    pub fn shape(self) -> Vec<usize> {
        self.builder.graph.borrow().shape(self.value).to_vec()
    }

    /// Marks the tensor as one that [`Activations::Recompute`] keeps.
    pub fn checkpoint(self) -> Self {
        self.builder.checkpoints.borrow_mut().push(self.value);
        self
    }

    /// Applies an elementwise function.
    #[track_caller]
    pub fn map(self, function: Unary) -> Self {
        self.same_shape(Op::Unary(function), &[])
    }

    /// `1 / (1 + e^-x)`.
    #[track_caller]
    pub fn sigmoid(self) -> Self {
        self.map(Unary::Sigmoid)
    }

    /// The hyperbolic tangent.
    #[track_caller]
    pub fn tanh(self) -> Self {
        self.map(Unary::Tanh)
    }

    /// `max(x, 0)`.
    #[track_caller]
    pub fn relu(self) -> Self {
        self.map(Unary::Relu)
    }

    /// `x · sigmoid(x)`.
    #[track_caller]
    pub fn silu(self) -> Self {
        self * self.sigmoid()
    }

    /// The matrix product `[M, K] × [K, N]`.
    #[track_caller]
    pub fn matmul(self, other: Self) -> Self {
        self.product(other, false)
    }

    /// `x·weightᵀ`, for `x` `[T, in]` and `weight` `[out, in]`.
    #[track_caller]
    pub fn linear(self, weight: Self) -> Self {
        self.product(weight, true)
    }

    /// The same elements in another shape.
    #[track_caller]
    pub fn reshape(self, shape: &[usize]) -> Self {
        self.builder.node(Op::Reshape, &[self], shape)
    }

    /// A matrix's transpose.
    #[track_caller]
    pub fn transpose(self) -> Self {
        let [m, n] = self.matrix();
        self.builder.node(Op::Transpose, &[self], &[n, m])
    }

    /// Sums down to a shape that broadcasts to this tensor's: `[T, C]` to `[C]`, `[T, 1]` or `[]`.
    #[track_caller]
    pub fn sum_to(self, shape: &[usize]) -> Self {
        self.builder.node(Op::SumTo, &[self], shape)
    }

    /// The sum of all elements, as a scalar.
    #[track_caller]
    pub fn sum(self) -> Self {
        self.sum_to(&[])
    }

    /// The mean of all elements, as a scalar.
    #[track_caller]
    pub fn mean(self) -> Self {
        self.sum() * (1.0 / self.shape().iter().product::<usize>() as f32)
    }

    /// Softmax over the last axis.
    #[track_caller]
    pub fn softmax(self) -> Self {
        self.same_shape(Op::Softmax, &[])
    }

    /// The rows of this table that `ids` `[T]` names.
    #[track_caller]
    pub fn embed(self, ids: Self) -> Self {
        self.builder.node(Op::Embed, &[self, ids], &[ids.shape().iter().product(), self.matrix()[1]])
    }

    /// See [`Op::RmsNorm`].
    #[track_caller]
    pub fn rms_norm(self, gain: Self, eps: f32) -> Self {
        self.same_shape(Op::RmsNorm { eps }, &[gain])
    }

    /// Causal attention with these queries; see [`Op::Attention`].
    #[track_caller]
    pub fn attend(self, keys: Self, values: Self, positions: Self, head_dim: usize) -> Self {
        self.same_shape(Op::Attention { head_dim }, &[keys, values, positions])
    }

    /// Writes rows into this parameter, which must be held in f32; see [`Op::Store`].
    #[track_caller]
    pub fn store(self, rows: Self, slots: Self) {
        let param = self.builder.graph.borrow().param_of(self.value).map(|id| self.builder.schema.info(id));
        assert!(
            param.is_some_and(|p| p.element_bytes == 4 && !p.trainable),
            "only a frozen f32 parameter stores rows"
        );
        self.builder.push(Op::Store, &[self, rows, slots], Vec::new());
    }

    /// Attention with these queries over two caches; see [`Op::CachedAttention`].
    #[track_caller]
    pub fn attend_cached(self, keys: Self, values: Self, slots: Self, head_dim: usize) -> Self {
        self.same_shape(Op::CachedAttention { head_dim }, &[keys, values, slots])
    }

    /// `silu(self) · up`.
    #[track_caller]
    pub fn swiglu(self, up: Self) -> Self {
        self.same_shape(Op::SwiGlu, &[up])
    }

    /// The summed cross-entropy of a linear classifier on these rows; see [`Op::HeadLoss`].
    #[track_caller]
    pub fn head_loss(self, weight: Self, targets: Self) -> Self {
        self.builder.node(Op::HeadLoss, &[self, weight, targets], &[])
    }

    #[track_caller]
    fn same_shape(self, op: Op, others: &[Self]) -> Self {
        self.builder.node(op, &[&[self], others].concat(), &self.shape())
    }

    #[track_caller]
    fn matrix(self) -> [usize; 2] {
        let Ok(extents) = self.shape().try_into() else { panic!("{:?} is no matrix", self.shape()) };
        extents
    }

    #[track_caller]
    fn product(self, other: Self, transpose_b: bool) -> Self {
        let shape = [self.matrix()[0], other.matrix()[usize::from(!transpose_b)]];
        self.builder.node(Op::MatMul { transpose_a: false, transpose_b }, &[self, other], &shape)
    }

    #[track_caller]
    fn zip(self, function: Binary, other: Self) -> Self {
        let (a, b) = (self.shape(), other.shape());
        let Some(shape) = broadcast(&a, &b) else { panic!("{a:?} and {b:?} do not broadcast") };
        self.builder.node(Op::Binary(function), &[self, other], &shape)
    }
}

impl<'g> Rope<'g> {
    /// Rotates each head of `x` `[T, H·D]`; see [`Op::Rope`].
    #[track_caller]
    pub fn rotate(&self, x: Tensor<'g>) -> Tensor<'g> {
        x.same_shape(Op::Rope { inverse: false }, &[self.cos, self.sin])
    }
}

macro_rules! operator {
    ($name:ident, $method:ident, |$c:ident| $with_number:expr) => {
        impl $name for Tensor<'_> {
            type Output = Self;
            #[track_caller]
            fn $method(self, other: Self) -> Self {
                self.zip(Binary::$name, other)
            }
        }

        impl $name<f32> for Tensor<'_> {
            type Output = Self;
            #[track_caller]
            fn $method(self, $c: f32) -> Self {
                self.map($with_number)
            }
        }
    };
}

operator!(Add, add, |c| Unary::Shift(c));
operator!(Sub, sub, |c| Unary::Shift(-c));
operator!(Mul, mul, |c| Unary::Scale(c));

impl Neg for Tensor<'_> {
    type Output = Self;
    #[track_caller]
    fn neg(self) -> Self {
        self.map(Unary::Scale(-1.0))
    }
}
