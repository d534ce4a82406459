//! Builds and runs one-output programs in a line or two.

use std::cell::RefCell;
use std::ops::Deref;

use anetrain_ane::{Device, Profile, Result};
use anetrain_mil::{Builder, DType, Op, Program, Var, WeightWriter};

/// A function of one value.
pub type Curve = fn(f32) -> f32;

/// A builder that keeps the values of its inputs and its weight file.
#[derive(Default)]
pub struct Sketch {
    builder: Builder,
    inputs: RefCell<Vec<(String, Vec<f32>)>>,
    pub file: RefCell<WeightWriter>,
}

impl Deref for Sketch {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl Sketch {
    /// Inputs are named in the order made, so that the device numbers them so.
    pub fn typed(&self, dtype: DType, shape: &[usize], values: &[f32]) -> Var {
        let name = format!("i{}", self.inputs.borrow().len());
        self.inputs.borrow_mut().push((name.clone(), values.to_vec()));
        self.input(&name, dtype, shape)
    }

    pub fn tensor(&self, shape: &[usize], values: &[f32]) -> Var {
        self.typed(DType::Fp16, shape, values)
    }

    pub fn row(&self, values: &[f32]) -> Var {
        self.tensor(&[1, 1, 1, values.len()], values)
    }

    pub fn filled(&self, shape: &[usize], value: f32) -> Var {
        self.tensor(shape, &vec![value; shape.iter().product()])
    }

    pub fn baked(&self, shape: &[usize], values: &[f32]) -> Var {
        self.file_constant(DType::Fp16, shape, self.file.borrow_mut().push_fp16(values))
    }

    /// The sum of `terms`, by a matrix product.
    pub fn dot(&self, terms: &[f32]) -> Var {
        self.matmul(self.row(terms), self.row(&vec![1.0; terms.len()]), false, true)
    }

    pub fn program(&self, y: Var) -> Program {
        self.finish(&[("y", y)])
    }

    pub fn weights(&self) -> Vec<u8> {
        self.file.borrow().clone().finish()
    }

    pub fn run_text(&self, device: &Device, text: &str, weights: &[u8]) -> Result<Vec<f32>> {
        let inputs = self.inputs.borrow();
        let inputs = Vec::from_iter(inputs.iter().map(|(name, values)| (name.as_str(), &values[..])));
        Ok(device.load(text, Some(weights))?.run(&inputs)?.remove("y").unwrap())
    }

    pub fn run(&self, device: &Device, y: Var) -> Result<Vec<f32>> {
        self.run_text(device, &self.program(y).to_string(), &self.weights())
    }
}

pub fn simulator(profile: impl Into<Profile>) -> Device {
    Device::simulator(profile.into(), Vec::new())
}

/// The output of the program that `build` makes.
#[track_caller]
pub fn evaluate(profile: impl Into<Profile>, build: impl FnOnce(&Sketch) -> Var) -> Vec<f32> {
    let sketch = Sketch::default();
    sketch.run(&simulator(profile), build(&sketch)).unwrap()
}

/// `op` of each value.
#[track_caller]
pub fn mapped(profile: impl Into<Profile>, op: Op, values: &[f32]) -> Vec<f32> {
    evaluate(profile, |s| s.apply(op, &[s.row(values)]))
}

/// Multiples of 1/8 from -2 to 2, whose short sums and products are exact in f32.
pub fn eighths(seed: u64, count: usize) -> Vec<f32> {
    let next = |state: &u64| {
        Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407))
    };
    std::iter::successors(Some(seed), next)
        .skip(2)
        .take(count)
        .map(|state| ((state >> 40) % 33) as f32 / 8.0 - 2.0)
        .collect()
}

/// Each value rounded to fp16, with ties to even.
pub fn rounded(values: impl IntoIterator<Item = f32>) -> Vec<f32> {
    values.into_iter().map(|x| half::f16::from_f32(x).to_f32()).collect()
}
