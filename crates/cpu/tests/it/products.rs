//! Matrix products of every shape, orientation and precision, and what is merged into them.

use anetrain_graph::{Builder, Graph, Op, ParamId, Params, Type};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::{STORAGES, Storage, add, check, differentiated, trainable};

fn check_product([m, k, n]: [usize; 3], transpose_a: bool, transpose_b: bool, storages: [Storage; 2]) {
    let shapes = [if transpose_a { [k, m] } else { [m, k] }, if transpose_b { [n, k] } else { [k, n] }];
    let (mut params, mut graph) = (Params::default(), Graph::default());
    let operands = [0, 1].map(|i| {
        add(&mut params, &i.to_string(), &shapes[i], 1.0, storages[i]);
        graph.push(Op::Param(ParamId(i)), &[], vec![Type::real(&shapes[i])])[0]
    });
    let y = graph.push(Op::MatMul { transpose_a, transpose_b }, &operands, vec![Type::real(&[m, n])])[0];
    graph.add_output("y", y);
    check(graph, &params, &[]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn small_products_of_any_kind(
        (m, k, n) in (1..30_usize, 1..50_usize, 1..140_usize),
        (transpose_a, transpose_b) in any::<(bool, bool)>(),
        (left, right) in (1..5_usize, 1..5_usize),
    ) {
        check_product([m, k, n], transpose_a, transpose_b, [STORAGES[left], STORAGES[right]]);
    }
}

#[test]
fn products_that_span_slabs_and_threads() {
    let shapes = [
        [53, 401, 209],
        [203, 37, 301],
        [1, 791, 403],
        [3, 130, 2111],
        [8, 811, 333],
        [333, 811, 8],
        [260, 5, 600],
        [19, 803, 150],
        [2100, 9, 20],
        [20, 9, 2100],
        [16, 131, 77],
        [2055, 43, 5],
    ];
    for (index, shape) in shapes.into_iter().enumerate() {
        for orientation in 0..4 {
            let storage = STORAGES[1 + (index + orientation) % 4];
            check_product(shape, orientation & 1 == 1, orientation & 2 == 2, [Storage::F32, storage]);
        }
    }
}

#[test]
fn sums_and_scales_around_products() {
    for (t, i, o) in [(1, 5, 19), (13, 21, 70), (7, 400, 1)] {
        let params = trainable(&[&[t, i], &[o, i], &[o], &[t, o], &[3, i], &[o, 3], &[t, 1]]);
        fn named(b: &Builder) -> [anetrain_graph::Tensor<'_>; 7] {
            ["a", "b", "c", "d", "e", "f", "g"].map(|name| b.param(name))
        }
        for case in 0..8 {
            let graph = differentiated(&params, |b| {
                let [x, w, bias, skip, down, up, column] = named(b);
                let skip = skip.tanh();
                let y = x.linear(w);
                match case {
                    0 => y + bias,
                    1 => skip + y * 0.5,
                    2 => (skip + y) * skip,
                    3 => skip + (y + bias + x.linear(down).linear(up) * 2.0),
                    4 => y + y,
                    5 => y + column,
                    6 => y + (skip * 3.0).sigmoid(),
                    _ => (y * 0.5).matmul(w * 0.25).linear(w) + y,
                }
            });
            check(graph, &params, &[]);
        }
    }
}

#[test]
fn a_product_may_be_added_to_its_own_operand() {
    let params = trainable(&[&[23, 23]]);
    let graph = differentiated(&params, |b| {
        let x = b.param("a").tanh() * 0.5;
        x + x.matmul(x)
    });
    check(graph, &params, &[]);
}
