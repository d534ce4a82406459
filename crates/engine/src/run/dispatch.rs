//! One site's dispatch: converting its inputs, judging its ranges, and taking its results.

use std::time::Instant;

use anetrain_ane::{Pending, Surface};
use anetrain_graph::{Input, Kind, ValueId};
use rayon::prelude::*;

use super::audit::{self, Operand};
use super::lane::Lane;
use super::pack::{Part, Values, stored_peak};
use super::programs::Bound;
use super::trace::HOST;
use super::{Accelerator, Halt, MAX_TRIES, State, blame};
use crate::kernel::{Content, Kernel, OutPort};
use crate::layout::Window;
use crate::plan::schedule::Refusal;
use crate::plan::site::{Sink, Site, Source};
use crate::range::control::{Verdict, Watch, review};
use crate::range::form::Form;
use crate::range::{ceil_log2, power_of_two};

/// The level to which a freely scaled input is brought before anything is known of it.
const FIRST_LEVEL: i32 = 4;
/// A norm squares its rows at one scale, and fp16 spans 2²⁸ between its smallest and largest normal numbers.
/// This leaves half of that to the elements within a row.
const MAX_ROW_RATIO: f32 = 64.0;

/// A dispatch that has been started.
pub(super) struct Flight {
    started: anetrain_ane::Result<Pending>,
    bound: Bound,
    /// The largest true magnitude at each input port; zero where the host has no need to know.
    peaks: Vec<f32>,
    since: Instant,
}

/// What an output port tells of its tensor's magnitude.
pub(super) fn watch<'a>(
    port: &OutPort,
    exponent: &'a Form,
    surface: &Surface,
    knobs: &[i32],
) -> anetrain_ane::Result<Option<Watch<'a>>> {
    let stored = stored_peak(&surface.read()?.halves()[..port.elements()]);
    Ok(Watch::of_output(exponent, port.root_times.map_or(stored, |factor| stored.sqrt() * factor), knobs))
}

fn knob_name(site: &Site, index: usize) -> String {
    format!("{}, input {}", site.label, index + 1)
}

impl<'a> Lane<'a> {
    fn site(&self, index: usize) -> (&'a Site, &'a Kernel) {
        let site = &self.plan.schedule.sites[index];
        (site, &self.plan.schedule.kernels[site.kernel])
    }

    fn value(&self, value: ValueId) -> Input<'_> {
        match self.plan.cpu.graph().ty(value).kind {
            Kind::Real => Input::Real(self.plan.cpu.read(self.arena, value)),
            Kind::Index => Input::Index(self.plan.cpu.indices(self.arena, value)),
        }
    }

    /// The values that the host converts for an input port, if it does.
    fn host_input(&self, index: usize, port: usize) -> Option<(Part<'_>, &[f32])> {
        let (site, kernel) = self.site(index);
        let (Source::Host { value, window, .. }, Content::Operand(operand)) =
            (&site.inputs[port].source, &kernel.inputs[port].content)
        else {
            return None;
        };
        Some((
            Part::among(kernel.spec.layouts[*operand], window, &self.targets),
            self.plan.cpu.read(self.arena, *value),
        ))
    }

    fn row_peaks(&self, site: usize, port: usize) -> Vec<f32> {
        self.host_input(site, port).map_or(Vec::new(), |(part, values)| part.row_peaks(values).collect())
    }

    pub(super) fn submit(
        &mut self,
        index: usize,
        state: &mut State,
        accelerator: &mut Accelerator,
    ) -> Result<Flight, Halt> {
        let ((site, kernel), start) = (self.site(index), Instant::now());
        for (number, &(knob, port)) in site.input_knobs.iter().enumerate() {
            let level = state.scales.inputs.get(&knob_name(site, number)).copied().unwrap_or(FIRST_LEVEL);
            self.knobs[knob] = level - ceil_log2(self.row_peaks(index, port).into_iter().fold(0.0, f32::max));
        }
        let (mut bound, mut peaks) = (Bound::default(), Vec::new());
        for (port, (input, spec)) in site.inputs.iter().zip(&kernel.inputs).enumerate() {
            let exponent = input.exponent.value(&self.knobs);
            let (surface, peak) = match (&input.source, &spec.content) {
                (Source::Weight(key), _) => {
                    let data = state.params.data(key.param);
                    let updated = state.scales.updated && state.params.schema().info(key.param).trainable;
                    let values = if updated { Values::Updated(data) } else { Values::Stored(data) };
                    let replica = state.weights.get(&accelerator.device, key, values, exponent)?;
                    (&replica.surface, replica.peak)
                }
                (&Source::Table { slot, value, fill: true }, Content::Table(table, _)) => {
                    table.fill(
                        value.map(|value| self.value(value)),
                        power_of_two(exponent),
                        self.surface(slot).write()?.halves_mut(),
                    );
                    (self.surface(slot), 0.0)
                }
                (&(Source::Host { slot, .. } | Source::Table { slot, .. } | Source::Resident(slot)), _) => {
                    match self.host_input(index, port) {
                        Some((part, values)) => {
                            let peak = part.pack(
                                Values::Real(values),
                                power_of_two(exponent),
                                self.surface(slot).write()?.halves_mut(),
                            );
                            (self.surface(slot), peak)
                        }
                        None => (self.surface(slot), 0.0),
                    }
                }
            };
            if !peak.is_finite() {
                return Err(Halt::NotFinite);
            }
            state.counters.host_bytes += if input.source.is_written() { spec.bytes as u64 } else { 0 };
            bound.inputs.push(surface.clone());
            peaks.push(peak);
        }
        if let Some((port, name)) = &site.norm {
            let rows = self.row_peaks(index, *port);
            let ratio = peaks[*port] / rows.into_iter().filter(|&peak| peak > 0.0).fold(f32::MAX, f32::min);
            if ratio > MAX_ROW_RATIO {
                let reason = format!(
                    "its largest row is {ratio:.0} times its smallest, too wide for squares in fp16 (R34)"
                );
                return Err(Halt::StepDown(Refusal {
                    key: name.clone(),
                    local: true,
                    what: name.clone(),
                    to: "the host",
                    reason,
                }));
            }
        }
        bound.outputs.extend(site.outputs.iter().map(|output| self.surface(output.slot).clone()));
        state.trace.span(HOST, start, || format!("convert inputs: {}", site.label));

        let since = Instant::now();
        let started = accelerator.programs.start(kernel, &bound);
        state.counters.device_wait += since.elapsed();
        state.counters.dispatches += 1;
        Ok(Flight { started, bound, peaks, since })
    }

    pub(super) fn finish(
        &mut self,
        index: usize,
        mut flight: Flight,
        state: &mut State,
        accelerator: &mut Accelerator,
    ) -> Result<(), Halt> {
        let (site, kernel) = self.site(index);
        let step_down = |reason: &str| Halt::StepDown(Refusal::of_site(site, kernel, reason.to_owned()));
        let mut has_overflowed = false;
        for tries in 1.. {
            let (Flight { started, bound, peaks, since }, start) = (flight, Instant::now());
            let outcome =
                accelerator.programs.finish(started, kernel, &bound, &site.label, &mut state.notices);
            state.counters.device_wait += start.elapsed();
            state.trace.span(HOST + 1 + self.index, since, || site.label.clone());
            outcome.map_err(|error| blame(error, |reason| Refusal::of_kernel(kernel, reason)))?;

            let start = Instant::now();
            match self.judge_ranges(index, &bound, &peaks, &mut has_overflowed, state)? {
                Verdict::Accept => {
                    self.take_results(index, state)?;
                    state.trace.span(HOST, start, || format!("convert results: {}", site.label));
                    return self
                        .audit(index, &bound, state)?
                        .map_or(Ok(()), |reason| Err(step_down(&reason)));
                }
                Verdict::Reweigh if self.paired => return Err(Halt::Reweighed),
                Verdict::Rescale | Verdict::Reweigh if tries < MAX_TRIES => state.counters.redone += 1,
                _ => break,
            }
            flight = self.submit(index, state, accelerator)?;
        }
        Err(step_down("a tensor overflows fp16 at every scale (R25)"))
    }

    /// Looks at the magnitudes of a finished dispatch, and remembers the scales that would suit them.
    fn judge_ranges(
        &mut self,
        index: usize,
        bound: &Bound,
        peaks: &[f32],
        has_overflowed: &mut bool,
        state: &mut State,
    ) -> Result<Verdict, Halt> {
        let (site, kernel) = self.site(index);
        let inputs = site.inputs.iter().zip(peaks);
        let mut watches: Vec<Watch<'_>> = inputs
            .filter_map(|(input, &peak)| {
                Watch::of_input(&input.exponent, peak, matches!(input.source, Source::Weight(_)), &self.knobs)
            })
            .collect();
        for port in kernel.in_order().filter(|&port| !matches!(site.outputs[port].sink, Sink::Resident)) {
            watches.extend(watch(
                &kernel.outputs[port],
                &site.outputs[port].exponent,
                &bound.outputs[port],
                &self.knobs,
            )?);
            state.counters.host_bytes += kernel.outputs[port].bytes() as u64;
        }
        let (mut turned, free) =
            (self.knobs.clone(), Vec::from_iter(site.input_knobs.iter().map(|&(knob, _)| knob)));
        let verdict = review(watches, &free, &site.weight_knobs, &mut turned, has_overflowed);
        for (number, &(knob, port)) in
            site.input_knobs.iter().enumerate().filter(|&(_, &(_, port))| peaks[port] > 0.0)
        {
            state.scales.inputs.insert(knob_name(site, number), turned[knob] + ceil_log2(peaks[port]));
            if site.backward {
                state.scales.gradient = Some(self.knobs[knob]);
            }
        }
        if verdict == Verdict::Reweigh {
            self.knobs = turned;
            let exponents = self.plan.schedule.weights.iter().map(|(param, _, form)| {
                (state.params.schema().info(*param).name.clone(), form.value(&self.knobs))
            });
            state.scales.weights.extend(exponents);
            state.scales.weights.retain(|_, exponent| *exponent != 0);
        }
        Ok(verdict)
    }

    fn take_results(&mut self, index: usize, state: &mut State) -> Result<(), Halt> {
        for port in 0..self.site(index).0.outputs.len() {
            let Sink::Host { value, window, add } = &self.site(index).0.outputs[port].sink else { continue };
            // The arena is lent out for the call, as the lane cannot be borrowed beside it.
            let mut arena = std::mem::take(self.arena);
            let outcome = self.unpack(index, port, window, self.plan.cpu.write(&mut arena, *value), *add);
            *self.arena = arena;
            state.counters.host_bytes += outcome?;
        }
        Ok(())
    }

    pub(super) fn accumulate(&self, index: usize, state: &mut State) -> Result<(), Halt> {
        for (port, output) in self.site(index).0.outputs.iter().enumerate() {
            let Sink::Gradient { param, window } = &output.sink else { continue };
            let whole = *window == Window::whole(&state.params.schema().info(*param).shape);
            let (sum, fresh) =
                if whole { state.gradients.target(*param) } else { (state.gradients.get_mut(*param), false) };
            state.counters.host_bytes += self.unpack(index, port, window, sum, !fresh)?;
        }
        Ok(())
    }

    /// Unscales a result into a matrix, and returns the bytes read.
    fn unpack(
        &self,
        index: usize,
        port: usize,
        window: &Window,
        matrix: &mut [f32],
        add: bool,
    ) -> anetrain_ane::Result<u64> {
        let (site, kernel) = self.site(index);
        let (output, spec) = (&site.outputs[port], &kernel.outputs[port]);
        let part = Part::among(
            kernel.result_layout(spec.result.expect("only results have a place to go")),
            window,
            &self.targets,
        );
        part.unpack(
            self.surface(output.slot).read()?.halves(),
            power_of_two(-output.exponent.value(&self.knobs)),
            matrix,
            add,
        );
        Ok(spec.bytes() as u64)
    }

    /// If it is this site's turn, computes its results on the CPU too, and says what is wrong with the device's.
    fn audit(&self, index: usize, bound: &Bound, state: &mut State) -> Result<Option<String>, Halt> {
        let ((site, kernel), start) = (self.site(index), Instant::now());
        if !state.audits.is_due(index, &site.label) {
            return Ok(None);
        }
        let mut operands: Vec<Operand> =
            (0..kernel.spec.roles.len()).map(|operand| Operand::zeros(kernel, operand)).collect();
        for ((input, port), surface) in site.inputs.iter().zip(&kernel.inputs).zip(&bound.inputs) {
            match (&port.content, &input.source) {
                (&Content::Operand(operand), Source::Weight(key)) => {
                    operands[operand] =
                        Operand::of_weight(kernel, operand, &key.window, state.params.data(key.param))
                }
                (&Content::Operand(operand), _) => {
                    operands[operand] =
                        Operand::read(kernel, operand, surface, input.exponent.value(&self.knobs))?
                }
                (&Content::Table(_, Some(operand)), &Source::Table { value: Some(value), .. }) => {
                    operands[operand] = self.value(value).into()
                }
                _ => {}
            }
        }
        let exponents: Vec<i32> =
            site.outputs.iter().map(|output| output.exponent.value(&self.knobs)).collect();
        let fault = audit::compare(kernel, operands, &bound.outputs, &exponents, audit::LIVE_TOLERANCE)?;
        state.audits.done(start.elapsed());
        state.counters.audit += start.elapsed();
        state.trace.span(HOST, start, || format!("audit: {}", site.label));
        Ok(fault.map(|fault| format!("an audit on live data found that {fault}")))
    }
}
