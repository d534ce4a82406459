//! The order of examples, and their layout in micro-batches.

use anetrain_data::{Example, MicroBatch, Order, PackOptions, Packer};
use proptest::prelude::*;

use crate::common::*;

fn rows(lengths: &[usize]) -> anetrain_data::Dataset {
    let row = |(at, &length): (usize, &usize)| {
        let text: String = (0..length).map(|n| char::from(b'a' + ((at + n) % 26) as u8)).collect();
        format!("{{\"text\": \"{text}\"}}\n")
    };
    read("a.jsonl", lengths.iter().enumerate().map(row).collect::<String>()).unwrap()
}

/// The sequences that a model would see, as `(input, target)` pairs. Padding is left out.
fn sequences(batches: &[MicroBatch]) -> Vec<Vec<(i32, i32)>> {
    let mut found: Vec<Vec<_>> = Vec::new();
    for batch in batches {
        for (at, &position) in batch.positions.iter().enumerate() {
            assert!(
                position == 0 || (at % batch.shape.length > 0 && position == batch.positions[at - 1] + 1)
            );
            found.extend((position == 0).then(Vec::new));
            found.last_mut().unwrap().push((batch.ids[at], batch.targets[at]));
        }
    }
    found.retain(|sequence| *sequence != [(0, -1)]);
    found.sort();
    found
}

#[test]
fn padding_is_never_a_target() {
    let example = Example { ids: (1..=9).collect(), targets: (0..9).map(|at| at >= 6).collect() };
    for length in [8, 16, 64] {
        let batches =
            Packer::for_windows(8, &PackOptions::new(1, 64), |_| length).pack(std::slice::from_ref(&example));
        assert_eq!((batches[0].target_count, batches[0].token_count, batches[0].ids.len()), (3, 8, length));
        assert_eq!(
            sequences(&batches),
            [[(1, -1), (2, -1), (3, -1), (4, -1), (5, -1), (6, 7), (7, 8), (8, 9)]]
        );
    }
}

#[test]
fn little_work_goes_to_padding() {
    let data = rows(&Vec::from_iter((0..512).map(|n: usize| 20 + (n * 7919 % 19).pow(2))));
    let packer = Packer::new(&data, &PackOptions::new(16, 1024), |n| n.next_multiple_of(32));
    let batches: Vec<_> = examples(&data).chunks(16).flat_map(|step| packer.pack(step)).collect();
    let (used, all) =
        batches.iter().fold((0, 0), |sum, batch| (sum.0 + batch.token_count, sum.1 + batch.shape.tokens()));
    assert!(used * 100 >= all * 88 && packer.shapes().len() <= 4, "{used} of {all} in {:?}", packer.shapes());
}

/// Checkpoints hold only a counter, so the order for a seed must never change.
#[test]
fn the_order_is_stable_and_differs_by_seed_and_epoch() {
    let epoch = |seed, epoch: u64| {
        Vec::from_iter((0..10).map(|place| Order::new(10, seed).index(10 * epoch + place)))
    };
    assert_eq!(epoch(None, 3), Vec::from_iter(0..10));
    assert_eq!(epoch(Some(0), 0), [9, 5, 2, 3, 4, 7, 8, 6, 0, 1]);
    assert!(epoch(Some(0), 0) != epoch(Some(0), 1) && epoch(Some(0), 0) != epoch(Some(1), 0));
}

#[test]
fn a_shuffle_of_a_trillion_examples_reaches_all_parts_at_once() {
    let order = Order::new(1 << 40, Some(0));
    let mut parts = [0; 16];
    (0..16_000).for_each(|counter| parts[order.index(counter) >> 36] += 1);
    assert!(parts.iter().all(|count| (880..1120).contains(count)), "{parts:?}");
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn each_epoch_visits_each_example_once(len in 1..3000_u64, seed: u64, epoch in 0..9_u64) {
        let order = Order::new(len as usize, Some(seed));
        let mut seen = Vec::from_iter((0..len).map(|place| order.index(epoch * len + place)));
        seen.sort_unstable();
        prop_assert_eq!(seen, Vec::from_iter(0..len as usize));
    }

    #[test]
    fn each_row_is_packed_whole_and_once(
        lengths in prop::collection::vec(1..90_usize, 1..20),
        max_tokens in 1..200_usize,
        dense_attention: bool,
    ) {
        let data = rows(&lengths);
        let mut options = PackOptions::new(8, max_tokens);
        options.dense_attention = dense_attention;
        let packer = Packer::new(&data, &options, |n| n.next_multiple_of(32));
        let batches = packer.pack(&examples(&data));
        let pairs = |row: Example| Vec::from_iter(row.ids.windows(2).map(|pair| (pair[0] as i32, pair[1] as i32)));
        let mut wanted = Vec::from_iter(examples(&data).into_iter().map(pairs));
        wanted.sort();
        prop_assert_eq!(sequences(&batches), wanted);
        prop_assert!(batches.iter().all(|batch| packer.shapes().contains(&batch.shape)));
    }
}
