//! Each kernel against a naive loop, on every instruction set that this CPU has.

use super::*;

fn every_numerics(rounding: Rounding) -> impl Iterator<Item = Numerics> {
    let numerics = move |isa| Numerics { isa, rounding, flushes_subnormals: false, products_overflow: true };
    Isa::available().into_iter().map(numerics)
}

fn noise(seed: u64, length: usize) -> Vec<f16> {
    crate::noise::uniform(seed, length, 2.0).into_iter().map(f16::from_f32).collect()
}

#[test]
fn every_tie_and_its_neighbours_round_as_asked() {
    for rounding in [Rounding::TiesAway, Rounding::TiesEven] {
        let (mut values, mut expected) =
            (vec![f32::NAN, f32::INFINITY, f32::MAX, -0.0], vec![0, 0x7c00, 0x7c00, 0]);
        for low in 0..0x7c00u16 {
            let above = if low == 0x7bff { 65536.0 } else { f16::from_bits(low + 1).to_f32() };
            let tie = f16::from_bits(low).to_f32().midpoint(above);
            let at_tie = if rounding == Rounding::TiesAway { low + 1 } else { low + low % 2 };
            values.extend([f16::from_bits(low).to_f32(), tie.next_down(), tie, tie.next_up(), -tie]);
            expected.extend([low, low, at_tie, low + 1, at_tie | 0x8000]);
        }
        for numerics in every_numerics(rounding) {
            let mut rounded = vec![f16::ZERO; values.len()];
            numerics.store(&values, &mut rounded);
            assert!(rounded.iter().map(|x| x.to_bits()).eq(expected.iter().copied()), "{numerics:?}");
        }
    }
}

#[test]
fn products_equal_a_running_sum_in_every_layout() {
    for (case, [rows, columns, terms]) in
        [[1, 1, 1], [7, 33, 9], [64, 64, 64], [261, 35, 19], [9, 290, 270]].into_iter().enumerate()
    {
        let (x, y) = (noise(case as u64, 2 * rows * terms), noise(99, columns * terms));
        for [x_last, y_last] in [[true, true], [true, false], [false, true], [false, false]] {
            let at = |terms_last, lanes: usize, lane: usize, term: usize| {
                if terms_last { lane * terms + term } else { term * lanes + lane }
            };
            let expected = Vec::from_iter((0..2 * rows * columns).map(|index| {
                let (x, row, column) =
                    (&x[index / (rows * columns) * rows * terms..], index / columns % rows, index % columns);
                let product = |k: usize| {
                    x[at(x_last, rows, row, k)].to_f32() * y[at(y_last, columns, column, k)].to_f32()
                };
                f16::from_f32((0..terms).map(product).sum())
            }));
            let left = Operand { batch: View::broadcast(&[2], &[2]), lanes: rows, terms_last: x_last };
            let right = Operand { batch: View::broadcast(&[], &[2]), lanes: columns, terms_last: y_last };
            let matmul = Matmul { left, right, terms };
            for numerics in every_numerics(Rounding::TiesEven) {
                let mut found = vec![f16::NAN; expected.len()];
                matmul.run(numerics, &x, &y, &mut found);
                assert!(found == expected, "{matmul:?} on {numerics:?}");
            }
        }
    }
}

#[test]
fn transposes_cover_odd_and_banded_shapes() {
    for [batch, rows, columns] in [[1, 8, 8], [3, 13, 21], [2, 1100, 70], [5, 40, 300]] {
        let x = noise(1, batch * rows * columns);
        let axes = [(batch, (rows * columns) as isize), (columns, 1), (rows, columns as isize)];
        let mut found = vec![f16::NAN; x.len()];
        View::new(0, axes.into_iter()).copy(&x, &mut found);
        for (index, value) in x.iter().enumerate() {
            let (matrix, row, column) = (index / (rows * columns), index / columns % rows, index % columns);
            assert_eq!(found[(matrix * columns + column) * rows + row], *value);
        }
    }
}

#[test]
fn softmax_is_within_one_rounding_and_the_same_on_every_instruction_set() {
    for length in [1, 37, 256, 1500] {
        let x = Vec::from_iter(noise(2, 30 * length).into_iter().map(|x| x * f16::from_f32(4.0)));
        let results = Vec::from_iter(every_numerics(Rounding::TiesAway).map(|numerics| {
            let mut found = vec![f16::NAN; x.len()];
            softmax(numerics, length, &x, &mut found);
            found
        }));
        assert!(results.iter().all(|found| *found == results[0]));
        for (x, found) in x.chunks(length).zip(results[0].chunks(length)) {
            let total: f64 = x.iter().map(|x| x.to_f64().exp()).sum();
            for (x, found) in x.iter().zip(found) {
                let expected = x.to_f64().exp() / total;
                // Half a unit in the last place, or of the smallest subnormal.
                assert!((found.to_f64() - expected).abs() <= (expected / 2040.0).max(3.1e-8));
            }
        }
    }
}

#[test]
fn sums_along_rows_and_columns_are_exact_on_integers() {
    for [outer, length, inner] in [[700, 67, 1], [3, 50, 1300], [400, 9, 13]] {
        let x = Vec::from_iter(
            noise(3, outer * length * inner).into_iter().map(|x| f16::from_f32(x.to_f32().round())),
        );
        let term = |index: usize, k: usize| x[(index / inner * length + k) * inner + index % inner].to_f32();
        let expected =
            Vec::from_iter((0..outer * inner).map(|i| f16::from_f32((0..length).map(|k| term(i, k)).sum())));
        for numerics in every_numerics(Rounding::TiesAway) {
            let mut found = vec![f16::NAN; expected.len()];
            Reduction::Sum.run(numerics, [length, inner], &x, &mut found);
            assert!(found == expected, "{numerics:?}");
        }
    }
}

#[test]
fn every_instruction_set_treats_the_edges_of_fp16_as_the_portable_code_does() {
    let edges = [0, 1, 0x3ff, 0x400, 0x3c01, 0x77ff, 0x7800, 0x7bff, 0x7c00, 0x7c01, 0x7e00];
    let x = Vec::from_iter(edges.iter().flat_map(|bits| [*bits, bits | 0x8000]).map(f16::from_bits));
    let n = x.len();
    let views = [[n, 1], [1, n]].map(|shape| View::broadcast(&shape, &[n, n]));
    let side = |terms_last| Operand { batch: View::broadcast(&[], &[]), lanes: n, terms_last };
    let outer_product = Matmul { left: side(true), right: side(false), terms: 1 };
    for (rounding, flushes_subnormals) in [(Rounding::TiesEven, true), (Rounding::TiesAway, false)] {
        let results = Vec::from_iter(every_numerics(rounding).map(|numerics| {
            let numerics = Numerics { flushes_subnormals, ..numerics };
            let mut found = vec![f16::NAN; 6 * n * n];
            let (product, rest) = found.split_at_mut(n * n);
            outer_product.run(numerics, &x, &x, product);
            let functions = [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max];
            for (function, to) in functions.into_iter().zip(rest.chunks_mut(n * n)) {
                function.run(numerics, &views, &x, &x, to);
            }
            assert!(!found.iter().any(|y| y.is_nan()), "{numerics:?}");
            Vec::from_iter(found.into_iter().map(f16::to_bits))
        }));
        assert!(results.iter().all(|found| *found == results[0]));
    }
}
