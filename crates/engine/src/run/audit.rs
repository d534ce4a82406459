//! Holds a program's results against the CPU's, and decides when to do so during a run.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anetrain_ane::Surface;
use anetrain_cpu::{Arena, Gradients, Program};
use anetrain_graph::{Data, Input, Params, ValueId};
use half::f16;

use super::pack::Part;
use crate::Result;
use crate::kernel::Kernel;
use crate::layout::{Layout, Window, matrix};
use crate::range::power_of_two;

/// The relative error at which live results count as wrong. Real gradients cancel more than random ones,
/// and are reported to be up to 4.5 % off on hardware.
pub(super) const LIVE_TOLERANCE: f64 = 0.1;
/// An error this small, as stored, is the noise of whatever cancelled to give a result near zero.
const NOISE: f64 = 1.0 / 4096.0;
/// After an audit, the run goes on for this many times as long before the next. That keeps them under 2 %.
const REST: u32 = 64;

/// Each place in the model is audited on its first batch. After that they take turns, as time allows.
#[derive(Default)]
pub(crate) struct Audits {
    seen: HashSet<String>,
    rest_until: Option<Instant>,
    turns: usize,
    chosen: Option<usize>,
}

impl Audits {
    /// Begins a run of a plan with this many sites.
    pub fn begin(&mut self, sites: usize) {
        self.chosen = None;
        if sites > 0 && self.rest_until.is_some_and(|until| until <= Instant::now()) {
            self.chosen = Some(self.turns % sites);
            self.turns += 1;
        }
    }

    pub(super) fn is_due(&mut self, site: usize, label: &str) -> bool {
        self.chosen.take_if(|chosen| *chosen == site).is_some()
            || (!self.seen.contains(label) && self.seen.insert(label.to_owned()))
    }

    pub(super) fn done(&mut self, took: Duration) {
        let now = Instant::now();
        self.rest_until = Some(self.rest_until.map_or(now, |until| until.max(now)) + took * REST);
    }
}

/// The true values of one of a kernel's operands.
pub(super) enum Operand {
    Real(Vec<f32>),
    Index(Vec<i32>),
}

impl From<Input<'_>> for Operand {
    fn from(input: Input<'_>) -> Self {
        match input {
            Input::Real(values) => Self::Real(values.to_vec()),
            Input::Index(values) => Self::Index(values.to_vec()),
        }
    }
}

impl Operand {
    pub fn zeros(kernel: &Kernel, operand: usize) -> Self {
        Self::Real(vec![0.0; kernel.spec.graph.ty(ValueId(operand)).elements()])
    }

    /// What a surface holds.
    pub fn read(kernel: &Kernel, operand: usize, surface: &Surface, exponent: i32) -> Result<Self> {
        let (shape, layout) = (kernel.spec.graph.shape(ValueId(operand)), kernel.spec.layouts[operand]);
        Ok(Self::Real(true_values(surface.read()?.halves(), shape, layout, exponent)))
    }

    /// What a weight's surface should hold. Taking it from the parameter also shows up a stale copy.
    pub fn of_weight(kernel: &Kernel, operand: usize, window: &Window, data: &Data) -> Self {
        let (rows, cols) = matrix(kernel.spec.graph.shape(ValueId(operand)));
        let mut values = vec![0.0; rows * cols];
        for (row, out) in window.rows.clone().zip(values.chunks_mut(cols)) {
            data.read(row * window.width + window.cols.start, &mut out[..window.cols.len()]);
        }
        Self::Real(values)
    }

    pub fn input(&self) -> Input<'_> {
        match self {
            Self::Real(values) => Input::Real(values),
            Self::Index(values) => Input::Index(values),
        }
    }
}

fn true_values(stored: &[f16], shape: &[usize], layout: Layout, exponent: i32) -> Vec<f32> {
    let mut values = vec![0.0; shape.iter().product()];
    Part::new(layout, &Window::whole(shape)).unpack(stored, power_of_two(-exponent), &mut values, false);
    values
}

/// Runs a kernel's graph on the CPU. Says which of the device's `outputs` is off by more than `tolerance`.
pub(super) fn compare(
    kernel: &Kernel,
    operands: Vec<Operand>,
    outputs: &[Surface],
    exponents: &[i32],
    tolerance: f64,
) -> Result<Option<String>> {
    let (graph, mut params, mut arena) = (&kernel.spec.graph, Params::default(), Arena::default());
    let (program, mut gradients) =
        (Program::new(graph.clone(), params.schema()), Gradients::new(params.schema()));
    let names: Vec<String> = (0..operands.len()).map(|index| index.to_string()).collect();
    program.begin(
        &mut arena,
        &Vec::from_iter(names.iter().map(String::as_str).zip(operands.iter().map(Operand::input))),
    )?;
    drop(operands);
    rayon::scope(|_| {
        (0..program.tasks().len())
            .for_each(|task| program.run_task(task, &mut arena, &mut params, &mut gradients))
    });

    for port in kernel.in_order() {
        let Some(result) = kernel.outputs[port].result else { continue };
        let value = graph.outputs()[result].1;
        let found = true_values(
            outputs[port].read()?.halves(),
            graph.shape(value),
            kernel.result_layout(result),
            exponents[port],
        );
        let (mut error, mut size) = (0.0, 0.0);
        for (&found, &expected) in found.iter().zip(program.read(&arena, value)) {
            let (off, expected) = (f64::from(found) - f64::from(expected), f64::from(expected));
            (error, size) = (error + off * off, size + expected * expected);
        }
        let noise = NOISE * (found.len() as f64).sqrt() * f64::from(power_of_two(-exponents[port]));
        if error.is_nan() || error.sqrt() > tolerance * size.sqrt() + noise {
            return Ok(Some(format!(
                "output o{port:03} differs from the CPU's by {:.0} %",
                100.0 * (error / size).sqrt()
            )));
        }
    }
    Ok(None)
}
