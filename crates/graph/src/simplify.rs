//! Graph-to-graph passes that leave the results as they were.

use std::collections::HashMap;

use crate::{Graph, Node, Op, Unary, ValueId};

/// Runs every pass.
pub(crate) fn simplify(graph: &Graph) -> Graph {
    remove_dead(&fold(graph))
}

/// Drops identities, folds functions of constants, merges repeated leaves, and takes a head's loss from
/// its gradient node where that node can run as early as the loss is needed.
fn fold(graph: &Graph) -> Graph {
    let mut out = Graph::default();
    let mut renamed: HashMap<ValueId, ValueId> = HashMap::new();
    let mut leaves: HashMap<String, ValueId> = HashMap::new();
    let mut fused: HashMap<Vec<ValueId>, Vec<ValueId>> = HashMap::new();
    for node in graph.nodes() {
        let inputs: Vec<ValueId> = node.inputs.iter().map(|v| renamed[v]).collect();
        let types = graph.result_types(node);
        let results = match (&node.op, constant(graph, node)) {
            (_, Some(value)) => out.push(Op::Fill(value), &[], types),
            (Op::Input(_) | Op::Param(_), _) => {
                let leaf = *leaves
                    .entry(format!("{:?}", node.op))
                    .or_insert_with(|| out.push(node.op.clone(), &[], types.clone())[0]);
                assert_eq!(out.ty(leaf), &types[0], "{:?} is declared with two types", node.op);
                vec![leaf]
            }
            (Op::Reshape | Op::SumTo | Op::Broadcast | Op::Unary(Unary::Scale(1.0)), _)
                if out.ty(inputs[0]) == &types[0] =>
            {
                inputs
            }
            (Op::HeadLoss, _) => match head_gradient(graph, node) {
                Some((gradient, dloss)) => {
                    let dloss = out.push(Op::Fill(dloss), &[], types)[0];
                    let operands = [inputs.as_slice(), &[dloss]].concat();
                    let results = out.push(Op::HeadLossGrad, &operands, graph.result_types(gradient));
                    fused.insert(gradient.inputs.clone(), results.clone());
                    results
                }
                None => out.push(Op::HeadLoss, &inputs, types),
            },
            (Op::HeadLossGrad, _) if fused.contains_key(&node.inputs) => fused[&node.inputs].clone(),
            (op, _) => out.push(op.clone(), &inputs, types),
        };
        renamed.extend(node.outputs.iter().copied().zip(results));
    }
    graph.outputs().iter().for_each(|(name, value)| out.add_output(name, renamed[value]));
    out
}

/// The value that fills a node's result, if that is known now.
fn constant(graph: &Graph, node: &Node) -> Option<f32> {
    let operand = || constant(graph, graph.node(graph.producer(node.inputs[0])));
    match node.op {
        Op::Fill(value) => Some(value),
        Op::Unary(Unary::Scale(c)) => Some(c * operand()?),
        Op::Broadcast | Op::Reshape => operand(),
        _ => None,
    }
}

/// The gradient node of a head's loss, if the loss's own gradient is a constant; and that constant.
fn head_gradient<'g>(graph: &'g Graph, loss: &Node) -> Option<(&'g Node, f32)> {
    let gradient = graph.nodes().iter().find(|n| n.op == Op::HeadLossGrad && n.inputs[..3] == loss.inputs)?;
    Some((gradient, constant(graph, graph.node(graph.producer(gradient.inputs[3])))?))
}

/// Drops the nodes that no output or effect needs. Inputs stay, so that a feed suits every variant.
fn remove_dead(graph: &Graph) -> Graph {
    let mut needed = vec![false; graph.value_count()];
    graph.outputs().iter().for_each(|(_, value)| needed[value.0] = true);
    let mut live = Vec::new();
    for node in graph.nodes().iter().rev() {
        if node.op.has_effect() || matches!(node.op, Op::Input(_)) || node.outputs.iter().any(|v| needed[v.0])
        {
            node.inputs.iter().for_each(|v| needed[v.0] = true);
            live.push(node);
        }
    }
    let mut out = Graph::default();
    let mut renamed = HashMap::new();
    for node in live.into_iter().rev() {
        let inputs: Vec<ValueId> = node.inputs.iter().map(|v| renamed[v]).collect();
        let results = out.push(node.op.clone(), &inputs, graph.result_types(node));
        renamed.extend(node.outputs.iter().copied().zip(results));
    }
    graph.outputs().iter().for_each(|(name, value)| out.add_output(name, renamed[value]));
    out
}
