//! Random graphs give the same values and gradients on the CPU, on the simulator and in the reference.

use anetrain_engine::{Engine, Place, Rung};
use anetrain_graph::Activations::{Keep, Recompute};
use anetrain_graph::{Builder, Data, Graph, Input, Params, Tensor, Unary};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::common::*;

const SIZES: [usize; 3] = [6, 24, 70];

/// A matrix for each pair of sizes, and a vector for each size.
fn params(rng: &mut impl Rng) -> Params {
    let mut params = Params::default();
    for rows in SIZES {
        let vector = noise(rng, rows, 0.3).iter().map(|value| value + 1.0).collect();
        params.insert(&format!("v{rows}"), &[rows], Data::F32(vector), true);
        for cols in SIZES {
            let matrix = noise(rng, rows * cols, (cols as f32).sqrt().recip());
            params.insert(&format!("w{rows}x{cols}"), &[rows, cols], Data::F32(matrix), rng.random_bool(0.8));
        }
    }
    params
}

/// A chain of ops, each of which may also read an earlier tensor. Returns it with its result's size.
fn graph(params: &Params, rng: &mut impl Rng) -> (Graph, usize) {
    let b = Builder::new(params.schema());
    let mut made: Vec<Tensor<'_>> = vec![b.input("x", &[24, 70]).linear(b.param("w24x70"))];
    for _ in 0..rng.random_range(3..12) {
        let x = *made.last().unwrap();
        let (rows, cols, size) = (x.shape()[0], x.shape()[1], *SIZES.choose(rng).unwrap());
        let other =
            **Vec::from_iter(made.iter().filter(|other| other.shape() == x.shape())).choose(rng).unwrap();
        let (vector, weight) = (b.param(&format!("v{cols}")), b.param(&format!("w{size}x{cols}")));
        made.push(match rng.random_range(0..17) {
            0..3 => x.linear(weight),
            3 => x.matmul(b.param(&format!("w{cols}x{size}"))),
            4 => x.transpose(),
            5 => x + other,
            6 => x - other * 0.25,
            7 => x * other.tanh(),
            8 => x + vector,
            9 => x * vector,
            10 => x.silu() + 0.5,
            11 => x.swiglu(other),
            12 => x.rms_norm(vector, 1e-2),
            13 => (x.softmax() + 0.5).map(Unary::Log) + x,
            14 => x.linear(other) * (1.0 / cols as f32),
            15 => x + other.sum_to(&[cols]) * (0.5 / rows as f32),
            _ => {
                let positions = b.indices(&format!("positions{rows}"), &[2, rows / 2]);
                let rope = b.rope(positions, &vec![0.3; cols / 2 / if cols == 24 { 2 } else { 1 }]);
                x + rope.rotate(x * 0.5).attend(
                    rope.rotate(other * 0.5),
                    other,
                    positions,
                    if cols == 24 { 12 } else { cols },
                )
            }
        });
        if rng.random_bool(0.2) {
            b.output(&format!("y{}", made.len()), made.last().unwrap().checkpoint());
        }
    }
    let y = *made.last().unwrap();
    b.output("y", y);
    b.backward((y * b.input("direction", &y.shape())).sum(), if rng.random() { Keep } else { Recompute });
    (b.finish(), y.shape().iter().product())
}

#[test]
fn random_graphs_agree() {
    let mut stepped_down = Vec::new();
    for seed in 0..200 {
        let mut rng = rng(seed);
        let params = params(&mut rng);
        let (graph, size) = graph(&params, &mut rng);
        let (x, direction) = (noise(&mut rng, 24 * 70, 1.0), noise(&mut rng, size, 1.0));
        let positions = SIZES.map(|rows| {
            (format!("positions{rows}"), Vec::from_iter((0..rows as i32).map(|row| row % (rows as i32 / 2))))
        });
        let mut feed = vec![("x", Input::Real(&x)), ("direction", Input::Real(&direction))];
        feed.extend(positions.iter().map(|(name, values)| (name.as_str(), Input::Index(values))));
        let options = options(|o| {
            o.rung = if rng.random_bool(0.8) { Rung::Block } else { Rung::Matmul };
            [o.weight_grads, o.norms] = [(); 2].map(|()| if rng.random() { Place::Ane } else { Place::Host });
        });
        let outcome = std::panic::catch_unwind(|| {
            check(&mut Engine::new(params.clone(), None, options.clone()), graph.clone(), &feed, 1e-4);
            let mut engine = Engine::new(params.clone(), Some(precise_simulator()), options.clone());
            let notices = check(&mut engine, graph.clone(), &feed, 0.02);
            assert!(engine.counters().dispatches > 0);
            told(&notices)
        });
        stepped_down.extend(
            outcome
                .unwrap_or_else(|_| panic!("seed {seed}, {options:?}:\n{graph}"))
                .lines()
                .next()
                .map(str::to_owned),
        );
    }
    // Powers of powers can leave fp16's range where no scale reaches them. The results stay right.
    assert!(stepped_down.len() <= 2, "{stepped_down:#?}");
}
