//! The kernels that the engine calls on slices.

use anetrain_cpu::{AdamW, add_from_f16, cross_entropy, from_f16, peak, peak_f16, to_f16};
use half::f16;

use crate::harness::{assert_close, on_each_isa, random};

#[test]
fn every_f16_converts_both_ways() {
    let all: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|h| !h.is_nan()).collect();
    // Halfway cases, and values too large or too small, come from the scale.
    on_each_isa(|isa| {
        let (mut wide, mut narrow) = (vec![f32::NAN; all.len()], vec![f16::NAN; all.len()]);
        from_f16(&all, 2.0, &mut wide);
        add_from_f16(&all, 1.0, &mut wide);
        assert!(wide.iter().zip(&all).all(|(w, h)| *w == 3.0 * h.to_f32_const()), "{isa}");
        to_f16(&wide, 0.5, &mut narrow);
        assert!(
            narrow.iter().zip(&wide).all(|(h, w)| h.to_bits() == f16::from_f32_const(w * 0.5).to_bits()),
            "{isa}"
        );
        to_f16(&[f32::NAN], 1.0, &mut narrow[..1]);
        assert!(narrow[0].is_nan());
    });
}

#[test]
fn peaks_are_found_in_any_place() {
    on_each_isa(|isa| {
        assert_eq!((peak(&[]), peak_f16(&[])), (0.0, 0.0));
        for place in 0..151 {
            for (value, expected) in
                [(-7.0, 7.0), (f32::NAN, f32::INFINITY), (f32::NEG_INFINITY, f32::INFINITY)]
            {
                let mut values = random(151, 0);
                values[place] = value;
                let narrow: Vec<f16> = values.iter().map(|&x| f16::from_f32(x)).collect();
                assert_eq!((peak(&values), peak_f16(&narrow)), (expected, expected), "{isa}");
            }
        }
    });
}

#[test]
fn cross_entropy_of_a_large_vocabulary() {
    let logits: Vec<f32> = random(151_937, 0).iter().map(|x| 12.0 * x).collect();
    let total: f64 = logits.iter().map(|&x| f64::from(x).exp()).sum();
    let mut gradient: Vec<f64> = logits.iter().map(|&x| 3.0 * f64::from(x).exp() / total).collect();
    gradient[5] -= 3.0;
    on_each_isa(|isa| {
        let mut row = logits.clone();
        let losses = [cross_entropy(&mut logits.clone(), 5, None), cross_entropy(&mut row, 5, Some(3.0))];
        assert_close(&losses, &[total.ln() - f64::from(logits[5]); 2], "the loss");
        assert!(
            row.iter().zip(&gradient).all(|(&found, g)| (f64::from(found) / g - 1.0).abs() < 3e-6),
            "{isa}"
        );
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(!cross_entropy(&mut [1.0, bad, 2.0], 0, Some(1.0)).is_finite(), "{isa}");
        }
    });
}

/// With a gradient scale of 1 and one logit far ahead, the row becomes the bare exponentials.
#[test]
fn exp_is_within_two_ulps() {
    on_each_isa(|isa| {
        for i in 0..20_000 {
            let x = -20.0 - 67.0 * i as f32 / 20_000.0;
            let mut row = [0.0, x];
            cross_entropy(&mut row, 0, Some(1.0));
            let exact = f64::from(x).exp() as f32;
            assert!(
                row[1].to_bits().abs_diff(exact.to_bits()) <= 2,
                "{isa}: e^{x} is {exact}, not {}",
                row[1]
            );
        }
    });
}

#[test]
fn adamw_follows_its_definition() {
    const LEN: usize = 40_003;
    on_each_isa(|isa| {
        let mut serial = [random(LEN, 0), vec![0.0; LEN], vec![0.0; LEN]];
        let mut threaded = serial.clone();
        let mut exact = serial.clone().map(|values| values.into_iter().map(f64::from).collect::<Vec<_>>());
        for step in 1..=4 {
            let adamw = AdamW {
                lr: 0.05,
                beta1: 0.9,
                beta2: 0.95,
                eps: 1e-3,
                weight_decay: 0.1,
                step,
                grad_scale: 0.25,
            };
            let gradient = random(LEN, step);
            let [w, m, v] = &mut serial;
            adamw.apply(w, &gradient, m, v);
            let [w, m, v] = &mut threaded;
            adamw.apply_parallel(w, &gradient, m, v);
            let [w, m, v] = &mut exact;
            for i in 0..LEN {
                let g = f64::from(gradient[i]) * 0.25;
                m[i] = 0.9 * m[i] + 0.1 * g;
                v[i] = 0.95 * v[i] + 0.05 * g * g;
                let (mean, square) =
                    (m[i] / (1.0 - 0.9_f64.powi(step as i32)), v[i] / (1.0 - 0.95_f64.powi(step as i32)));
                w[i] -= 0.05 * (0.1 * w[i] + mean / (square.sqrt() + 1e-3));
            }
        }
        assert!(serial == threaded, "{isa}");
        serial.iter().zip(&exact).for_each(|(found, exact)| assert_close(found, exact, &isa.to_string()));
    });
}

#[test]
fn moments_never_decay_into_subnormal_numbers() {
    on_each_isa(|isa| {
        let (mut w, mut m, mut v) = ([1.0; 2], [1e-3, -1e-3], [1e-6; 2]);
        for step in 1..3000 {
            let adamw = AdamW {
                lr: 1e-3,
                beta1: 0.9,
                beta2: 0.95,
                eps: 1e-8,
                weight_decay: 0.0,
                step,
                grad_scale: 1.0,
            };
            adamw.apply(&mut w, &[0.0; 2], &mut m, &mut v);
            assert!(!m.iter().chain(&v).any(|x| x.is_subnormal()), "{isa}: step {step}");
        }
        assert!(m.iter().chain(&v).all(|x| x.abs() < 1e-35), "{isa}");
    });
}
