//! A whole small transformer, in which buffers are reused and steps are merged.

use std::sync::Arc;

use anetrain_cpu::Program;
use anetrain_graph::{Activations, Builder, Graph, Input, Params, Tensor};

use crate::harness::{Storage, add, check, indices, on_each_isa, positions, results};

const CLASSES: usize = 67;
const WIDTH: usize = 36;
const HEAD: usize = 10;

/// With frozen weights, each linear layer has a low-rank adapter.
pub fn parameters(storage: Storage) -> Params {
    let mut params = Params::default();
    add(&mut params, "embed", &[CLASSES, WIDTH], 0.5, storage);
    for layer in 0..2 {
        let linears =
            [("q", 4 * HEAD, WIDTH), ("k", 2 * HEAD, WIDTH), ("v", 2 * HEAD, WIDTH), ("o", WIDTH, 4 * HEAD)];
        for (name, rows, columns) in
            linears.into_iter().chain([("gate", 50, WIDTH), ("up", 50, WIDTH), ("down", WIDTH, 50)])
        {
            add(&mut params, &format!("{layer}.{name}"), &[rows, columns], 0.2, storage);
            if storage != Storage::Trainable {
                add(&mut params, &format!("{layer}.{name}.a"), &[4, columns], 0.2, Storage::Trainable);
                add(&mut params, &format!("{layer}.{name}.b"), &[rows, 4], 0.2, Storage::Trainable);
            }
        }
        for (name, len) in [("norm1", WIDTH), ("norm2", WIDTH), ("q_norm", HEAD), ("v_bias", 2 * HEAD)] {
            add(&mut params, &format!("{layer}.{name}"), &[len], 1.0, storage);
        }
    }
    params
}

fn linear<'g>(b: &'g Builder, name: &str, x: Tensor<'g>) -> Tensor<'g> {
    let y = x.linear(b.param(name));
    let Some(down) = b.find_param(&format!("{name}.a")) else { return y };
    y + x.linear(down).linear(b.param(&format!("{name}.b"))) * 2.0
}

pub fn graph(params: &Params, tokens: usize, activations: Activations) -> Graph {
    let b = Builder::new(params.schema());
    let at = b.indices("positions", &[1, tokens]);
    let rope = b.rope(at, &[1.0, 0.3, 0.1, 0.03, 0.01]);
    let mut x = b.param("embed").embed(b.indices("ids", &[tokens]));
    for layer in 0..2 {
        let param = |name: &str| b.param(&format!("{layer}.{name}"));
        let linear = |name: &str, x| linear(&b, &format!("{layer}.{name}"), x);
        let h = x.checkpoint().rms_norm(param("norm1"), 1e-5);
        let q = rope.rotate(linear("q", h).rms_norm(param("q_norm"), 1e-5));
        x = x + linear(
            "o",
            q.attend(rope.rotate(linear("k", h)), linear("v", h) + param("v_bias"), at, HEAD),
        );
        let h = x.rms_norm(param("norm2"), 1e-5);
        x = x + linear("down", linear("gate", h).swiglu(linear("up", h)));
    }
    let loss = x.head_loss(b.param("embed"), b.indices("targets", &[tokens]));
    b.output("loss", loss);
    b.backward(loss, activations);
    b.finish()
}

/// Two sequences and a little padding, in 70 tokens.
pub struct Batch([Vec<i32>; 3]);

impl Batch {
    pub const TOKENS: usize = 70;

    pub fn new() -> Self {
        let targets = indices(67, CLASSES, 1).into_iter().chain([-1; 3]).collect();
        Self([indices(Self::TOKENS, CLASSES, 0), positions(&[40, 27, 1, 1, 1]), targets])
    }

    pub fn feed(&self) -> [(&str, Input<'_>); 3] {
        [0, 1, 2].map(|i| (["ids", "positions", "targets"][i], Input::Index(&self.0[i])))
    }
}

#[test]
fn full_and_adapter_training_match_the_reference() {
    for storage in [Storage::Trainable, Storage::Bf16] {
        for activations in [Activations::Keep, Activations::Recompute] {
            let params = parameters(storage);
            check(graph(&params, Batch::TOKENS, activations), &params, &Batch::new().feed());
        }
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_the_loss() {
    let params = parameters(Storage::Trainable);
    let program = Program::new(Arc::new(graph(&params, Batch::TOKENS, Activations::Keep)), params.schema());
    on_each_isa(|isa| {
        for (id, info) in params.schema().iter() {
            for bad in [f32::NAN, f32::INFINITY] {
                let mut params = params.clone();
                params.f32_mut(id).unwrap()[3] = bad;
                let loss = results(&program, &params, &Batch::new().feed())[0][0];
                assert!(!loss.is_finite(), "{isa}: {bad} in {} gives a loss of {loss}", info.name);
            }
        }
    });
}

#[test]
fn the_arena_is_linear_in_the_length() {
    let params = parameters(Storage::Trainable);
    let bytes = |tokens, activations| {
        Program::new(graph(&params, tokens, activations).into(), params.schema()).arena_bytes()
    };
    assert!(bytes(2560, Activations::Keep) <= 10 * bytes(256, Activations::Keep));
    assert!(bytes(2560, Activations::Recompute) < bytes(2560, Activations::Keep));
}
