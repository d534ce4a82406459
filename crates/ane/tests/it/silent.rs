//! Breaks on purpose each rule whose breach gives no error. The simulator must give wrong values, and the
//! checker must name the rule. Two rules do not show in a program's text; the engine's tests hold it to them.

use anetrain_ane::{Chip, Profile};
use anetrain_mil::{Builder, DType, Op, Program, Rule, Unary, Var, check, check_weights};
use half::f16;

use crate::common::{Sketch, evaluate, simulator};

const N: usize = 64;
const SQUARE: [usize; 4] = [1, 1, N, N];

#[track_caller]
fn assert_caught(program: &Program, chip: Chip, rule: u8) {
    let findings = check(program, chip);
    assert!(findings.iter().any(|finding| finding.rule == Rule::numbered(rule)), "{findings:#?}");
}

/// The first output is `wrong` on `faulty`, where it is `right` on `sound`.
#[track_caller]
fn assert_broken(
    rule: u8,
    [faulty, sound]: [Profile; 2],
    [wrong, right]: [f32; 2],
    build: impl Fn(&Sketch) -> Var,
) {
    assert_eq!([evaluate(faulty.clone(), &build)[0], evaluate(sound, &build)[0]], [wrong, right]);
    let sketch = Sketch::default();
    assert_caught(&sketch.program(build(&sketch)), faulty.chip, rule);
}

/// An M1 with one change, and without it.
fn m1_with(change: impl FnOnce(&mut Profile)) -> [Profile; 2] {
    let mut changed = Profile::new(Chip::M1);
    change(&mut changed);
    [changed, Chip::M1.into()]
}

/// Binds densely packed values in the order given, as a caller does who does not ask the loaded program.
fn run_blindly(program: &Program, inputs: &[&[f32]], outputs: usize) -> Vec<f32> {
    let device = simulator(Chip::M1);
    let surfaces = Vec::from_iter(inputs.iter().map(|values| {
        let surface = device.surface(1 << 16).unwrap();
        surface
            .write()
            .unwrap()
            .halves_mut()
            .iter_mut()
            .zip(*values)
            .for_each(|(to, x)| *to = f16::from_f32(*x));
        surface
    }));
    let (loaded, y) = (device.load(&program.to_string(), None).unwrap(), device.surface(1 << 16).unwrap());
    loaded.submit(&Vec::from_iter(&surfaces), &[&y]).unwrap().wait().unwrap();
    y.read().unwrap().halves()[..outputs].iter().map(|y| y.to_f32()).collect()
}

#[test]
fn r3_ports_bound_in_the_order_written_are_swapped() {
    let b = Builder::new();
    let program =
        b.finish(&[("y", b.sub(b.input("t2", DType::Fp16, &SQUARE), b.input("t10", DType::Fp16, &SQUARE)))]);
    assert_eq!(run_blindly(&program, &[&[5.0], &[3.0]], 1), [-2.0]);
    assert_caught(&program, Chip::M1, 3);
}

#[test]
fn r4_inputs_of_falling_size_give_zeros() {
    assert_broken(4, m1_with(|profile| profile.needs_ordered_port_sizes = true), [0.0, 64.0], |s| {
        s.matmul(s.filled(&[1, 1, 2 * N, N], 1.0), s.filled(&SQUARE, 1.0), false, false)
    });
}

#[test]
fn r5_densely_packed_short_rows_are_misread() {
    let b = Builder::new();
    let program = b.finish(&[("y", b.add(b.input("x", DType::Fp16, &[1, 1, 2, 2]), 10.0))]);
    let found = run_blindly(&program, &[&[1.0, 2.0, 3.0, 4.0]], 34);
    assert_eq!((&found[..4], &found[32..]), (&[11.0, 12.0, 0.0, 0.0][..], &[10.0; 2][..]));
    assert_caught(&program, Chip::M1, 5);
}

#[test]
fn r15_a_payload_offset_of_zero_takes_the_headers_for_weights() {
    let s = Sketch::default();
    let program = s.program(s.matmul(s.filled(&SQUARE, 1.0), s.baked(&SQUARE, &[1.0; N * N]), false, false));
    let mut file = s.weights();
    let run = |file: &[u8]| s.run_text(&simulator(Chip::M4), &program.to_string(), file).unwrap();
    assert_eq!(run(&file), [64.0; N * N]);
    file[64 + 16..][..8].fill(0);
    assert!(run(&file).iter().all(|y| *y != 64.0));
    assert_eq!(check_weights(&program, Builder::WEIGHT_PATH, &file)[0].rule, Rule::numbered(15));
}

#[test]
fn r17_baked_weights_stay_as_they_were_compiled() {
    let s = Sketch::default();
    let text = s.program(s.mul(s.row(&[1.0]), s.baked(&[1], &[2.0]))).to_string();
    let (device, mut file) = (simulator(Chip::M4), s.weights());
    let stale = device.load(&text, Some(&file)).unwrap();
    file[128..130].copy_from_slice(&f16::from_f32(3.0).to_le_bytes());
    assert_eq!(stale.run(&[("i0", &[1.0])]).unwrap()["y"], [2.0]);
    assert_eq!(s.run_text(&device, &text, &file).unwrap(), [3.0]);
}

#[test]
fn r19_a_concat_of_offset_slices_takes_other_elements() {
    assert_broken(19, [Chip::M3.into(), Chip::M4.into()], [1.0, 2.0], |s| {
        let x = s.row(&[1.0, 2.0, 3.0]);
        s.concat(&[1, 2].map(|start| s.slice_by_size(x, &[0, 0, 0, start], &[1; 4])), 3)
    });
}

#[test]
fn r20_an_offset_slice_overflows_above_4094() {
    assert_broken(20, [Chip::M2.into(), Chip::M4.into()], [f32::INFINITY, 5000.0], |s| {
        s.slice_by_size(s.row(&[0.0, 5000.0]), &[0, 0, 0, 1], &[1; 4])
    });
}

#[test]
fn r24_an_unaligned_contraction_gives_zeros() {
    assert_broken(24, m1_with(|profile| profile.needs_aligned_contraction = true), [0.0, 40.0], |s| {
        s.dot(&[1.0; 40])
    });
}

#[test]
fn r25_an_overflow_in_a_product_is_laundered_into_zero() {
    let difference = |s: &Sketch| s.sub(s.dot(&[1024.0; 33]), s.dot(&[1024.0; 32]));
    let found =
        m1_with(|profile| profile.products_overflow = false).map(|profile| evaluate(profile, difference)[0]);
    assert_eq!(found, [1024.0, 0.0]);
}

#[test]
fn r30_attention_ignores_its_mask() {
    let text = "program(1.3) { func main<ios18>(tensor<fp16, [1, 1, 2, 1]> i0, tensor<fp16, [1, 1, 2, 2]> i1) {
        tensor<fp16, [1, 1, 2, 1]> y = scaled_dot_product_attention(attn_mask = i1, key = i0, query = i0, value = i0);
    } -> (y); }";
    let s = Sketch::default();
    s.tensor(&[1, 1, 2, 1], &[0.0, 4.0]);
    s.tensor(&[1, 1, 2, 2], &[0.0, -10000.0, 0.0, 0.0]);
    let first = |profile| s.run_text(&simulator(profile), text, &[]).unwrap()[0];
    assert_eq!(m1_with(|profile| profile.attention_ignores_mask = false).map(first), [0.0, 2.0]);
    assert_caught(&text.parse().unwrap(), Chip::M1, 30);
}

#[test]
fn r34_an_unscaled_sum_of_squares_turns_a_norm_into_zeros() {
    let normalised = |s: &Sketch, value| {
        let x = s.row(&[value; 4]);
        s.mul(x, s.pow(s.reduce_sum(s.mul(x, x), 3), -0.5))
    };
    assert_eq!([256.0, 64.0].map(|value| evaluate(Chip::M5, |s| normalised(s, value))[0]), [0.0, 0.5]);
    let s = Sketch::default();
    assert_caught(&s.program(normalised(&s, 256.0)), Chip::M5, 34);
}

#[test]
fn r40_a_scalar_multiply_after_floor_is_fused_wrongly() {
    let floor = |s: &Sketch| s.apply(Op::Unary(Unary::Floor), &[s.row(&[1.75])]);
    assert_eq!(evaluate(Chip::M5, |s| s.mul(floor(s), s.row(&[4.0]))), [4.0]);
    let s = Sketch::default();
    let y = s.mul(floor(&s), 4.0);
    assert_eq!(s.run(&simulator(Chip::M5), y).unwrap(), [7.0]);
    assert_caught(&s.program(y), Chip::M5, 40);
}

#[test]
fn r41_activations_overflow_above_4094_beside_baked_int8_weights() {
    let [sound, faulty] = m1_with(|profile| profile.int8_activations_overflow = false);
    assert_broken(41, [faulty, sound], [f32::INFINITY, 2500.0], |s| {
        let weight = s.file_constant(DType::Int8, &[1; 4], s.file.borrow_mut().push_int8(&[1]));
        s.matmul(s.row(&[5000.0]), s.dequantize(weight, 0.5), false, false)
    });
}
