//! Random graphs, in which merged steps and shared buffers meet in ways that no model shows.

use anetrain_graph::{Activations, Builder, Params, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::harness::{Storage, add, check, trainable};

const SIZE: usize = 9;

/// One more square matrix, made from two earlier ones. No op lets the values grow much.
fn grow<'g>(b: &'g Builder, op: u8, x: Tensor<'g>, y: Tensor<'g>) -> Tensor<'g> {
    match op {
        0 | 1 => x.linear(y) * 0.25,
        2 => (x * 0.25).matmul(y),
        3 => x.linear(b.param("narrow")),
        4..=6 => x + y,
        7 => x - y,
        8 => x.tanh() * y,
        9 => x * -0.5,
        10 => x + b.param("row"),
        11 => x.rms_norm(b.param("row"), 0.1).checkpoint(),
        12 => x.tanh().swiglu(y),
        13 => x.transpose(),
        14 => x.softmax() + y.sum_to(&[SIZE, 1]) * 0.1,
        _ => x.linear(b.fill(0.1, &[SIZE, SIZE])),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn random_graphs_match_the_reference(
        nodes in prop::collection::vec((0..16_u8, 0..2_usize, 0..6_usize, prop::bool::weighted(0.15)), 1..14),
        recompute in any::<bool>(),
    ) {
        let mut params: Params = trainable(&[&[SIZE, SIZE], &[SIZE, SIZE]]);
        add(&mut params, "row", &[SIZE], 1.0, Storage::Trainable);
        add(&mut params, "narrow", &[SIZE, SIZE], 0.4, Storage::Bf16);
        let b = Builder::new(params.schema());
        let mut values = vec![b.param("a"), b.param("b")];
        for (index, (op, left, right, shown)) in nodes.into_iter().enumerate() {
            let recent = |back: usize| values[values.len() - 1 - back % values.len()];
            let value = grow(&b, op, recent(left), recent(right));
            if shown {
                b.output(&index.to_string(), value);
            }
            values.push(value);
        }
        let last = values[values.len() - 1];
        b.output("y", last);
        b.backward((last * b.param("a")).sum(), if recompute { Activations::Recompute } else { Activations::Keep });
        check(b.finish(), &params, &[]);
    }
}
