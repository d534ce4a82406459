//! The finished graph: nodes in the order in which they run.

use std::fmt;

use crate::{Op, ParamId};

/// A node's place in [`Graph::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// One output of one node. Values are numbered densely, below [`Graph::value_count`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

/// What a tensor's elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Real numbers, at whatever precision the device has.
    Real,
    /// 32-bit integers: token ids, positions and targets. Only inputs have this kind.
    Index,
}

/// A tensor's static type. Tensors are dense and row-major; a scalar has the empty shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The extent of each axis.
    pub shape: Vec<usize>,
    /// What the elements are.
    pub kind: Kind,
}

impl Type {
    /// A tensor of real numbers.
    pub fn real(shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), kind: Kind::Real }
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// An op with its operands and results.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands, in the order that [`Op`] documents.
    pub inputs: Vec<ValueId>,
    /// Its results.
    pub outputs: Vec<ValueId>,
}

/// A statically shaped computation. Every node comes after the nodes whose outputs it reads.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    values: Vec<(Type, NodeId)>,
    outputs: Vec<(String, ValueId)>,
}

impl Graph {
    /// The nodes, in an order in which they can run.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// One node.
    pub fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    /// The named results of a run.
    pub fn outputs(&self) -> &[(String, ValueId)] {
        &self.outputs
    }

    /// How many values the nodes produce.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// A value's type.
    pub fn ty(&self, value: ValueId) -> &Type {
        &self.values[value.0].0
    }

    /// A value's shape.
    pub fn shape(&self, value: ValueId) -> &[usize] {
        &self.ty(value).shape
    }

    /// The node that produces a value.
    pub fn producer(&self, value: ValueId) -> NodeId {
        self.values[value.0].1
    }

    /// The op that produces a value.
    pub fn op_of(&self, value: ValueId) -> &Op {
        &self.node(self.producer(value)).op
    }

    /// The parameter that a value is, if it is one.
    pub fn param_of(&self, value: ValueId) -> Option<ParamId> {
        match self.op_of(value) {
            Op::Param(id) => Some(*id),
            _ => None,
        }
    }

    /// For each value, the nodes that read it, in order and once each.
    pub fn consumers(&self) -> Vec<Vec<NodeId>> {
        let mut consumers = vec![Vec::new(); self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            for input in &node.inputs {
                if consumers[input.0].last() != Some(&NodeId(index)) {
                    consumers[input.0].push(NodeId(index));
                }
            }
        }
        consumers
    }

    /// Appends a node and returns its outputs. Models use [`Builder`](crate::Builder); this is for passes.
    ///
    /// # Panics
    /// If the op does not take these operands to these results.
    #[track_caller]
    pub fn push(&mut self, op: Op, inputs: &[ValueId], results: Vec<Type>) -> Vec<ValueId> {
        let operands: Vec<&Type> = inputs.iter().map(|&v| self.ty(v)).collect();
        assert!(op.accepts(&operands, &results), "{op:?} cannot take {operands:?} to {results:?}");
        let (node, first) = (NodeId(self.nodes.len()), self.values.len());
        self.values.extend(results.into_iter().map(|ty| (ty, node)));
        let outputs: Vec<ValueId> = (first..self.values.len()).map(ValueId).collect();
        self.nodes.push(Node { op, inputs: inputs.to_vec(), outputs: outputs.clone() });
        outputs
    }

    /// Makes a value a result of the run.
    pub fn add_output(&mut self, name: &str, value: ValueId) {
        self.outputs.push((name.to_owned(), value));
    }

    /// The types of a node's results.
    pub fn result_types(&self, node: &Node) -> Vec<Type> {
        node.outputs.iter().map(|&v| self.ty(v).clone()).collect()
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for node in &self.nodes {
            let results: Vec<String> =
                node.outputs.iter().map(|&v| format!("%{}{:?}", v.0, self.shape(v))).collect();
            let operands: Vec<String> = node.inputs.iter().map(|v| format!("%{}", v.0)).collect();
            writeln!(f, "({}) = {:?}({})", results.join(", "), node.op, operands.join(", "))?;
        }
        self.outputs.iter().try_for_each(|(name, value)| writeln!(f, "{name} = %{}", value.0))
    }
}
