//! Batched matrix products: exact products, one running f32 sum in order, one rounding.
//!
//! The engine's sums overflow for good once they reach 2^15, even if later terms would cancel (R25). To get the
//! same at no cost, the operands are scaled so that 2^15 falls on 2^128, where f32 itself overflows for good.

use std::cell::RefCell;
use std::ops::Range;

use half::f16;
use rayon::prelude::*;

use super::isa::{TILE_COLUMNS, TILE_ROWS, Tile};
use super::view::transpose;
use super::{BLOCK, Numerics, View, entering};

/// Rows and columns of the result that one task computes, and terms that it packs at a time.
const SPAN: usize = 256;
/// The fewest multiply-adds worth handing to another thread.
const TASK_PRODUCTS: usize = 1 << 21;
/// The factors of the left and right operands, whose product is 2^(128 - 15).
const OVERFLOW_SCALES: [f32; 2] = [(1u64 << 56) as f32, (1u64 << 57) as f32];
/// The smallest sum that rounds to 2^15.
const ROUNDS_TO_LIMIT: f32 = 32760.0;

/// One side of a product: a batch of matrices of lanes (the result's rows, or its columns) by terms.
#[derive(Clone, Debug)]
pub struct Operand {
    /// Which of the operand's matrices each matrix of the result uses.
    pub batch: View,
    pub lanes: usize,
    /// Whether it is stored as `[lanes, terms]`, and not as `[terms, lanes]`.
    pub terms_last: bool,
}

#[derive(Clone, Debug)]
pub struct Matmul {
    pub left: Operand,
    pub right: Operand,
    pub terms: usize,
}

/// A rectangle of one matrix of the result.
struct Task<'a> {
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    lines: Vec<&'a mut [f16]>,
}

#[derive(Default)]
struct Scratch {
    staged: Vec<f16>,
    panels: [Vec<f32>; 2],
    sums: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl Matmul {
    pub fn run(&self, numerics: Numerics, x: &[f16], y: &[f16], to: &mut [f16]) {
        let products = self.left.lanes.min(SPAN) * self.right.lanes.min(SPAN) * self.terms;
        self.tasks(to).into_par_iter().with_min_len(TASK_PRODUCTS.div_ceil(products)).for_each(|task| {
            SCRATCH.with_borrow_mut(|scratch| self.compute(numerics, [x, y], task, scratch));
        });
    }

    fn tasks<'a>(&self, to: &'a mut [f16]) -> Vec<Task<'a>> {
        let (height, width) = (self.left.lanes, self.right.lanes);
        let even = |extent: usize, unit: usize| extent.div_ceil(extent.div_ceil(SPAN)).next_multiple_of(unit);
        let (mut band_height, band_width) = (even(height, TILE_ROWS), even(width, TILE_COLUMNS));
        // A small result with long sums, such as a weight gradient, would otherwise be a single task.
        if to.len() <= 2 * SPAN * SPAN && to.len() == height * width && band_height >= 64 {
            band_height = (band_height / 2).next_multiple_of(TILE_ROWS);
        }
        let mut tasks = Vec::new();
        for (matrix, to) in to.chunks_mut(height * width).enumerate() {
            for (top, band) in (0..).step_by(band_height).zip(to.chunks_mut(band_height * width)) {
                let (first, rows) = (tasks.len(), top..top + band.len() / width);
                tasks.extend((0..width).step_by(band_width).map(|left| Task {
                    matrix,
                    rows: rows.clone(),
                    columns: left..width.min(left + band_width),
                    lines: Vec::with_capacity(rows.len()),
                }));
                for row in band.chunks_mut(width) {
                    tasks[first..]
                        .iter_mut()
                        .zip(row.chunks_mut(band_width))
                        .for_each(|(task, line)| task.lines.push(line));
                }
            }
        }
        tasks
    }

    fn compute(&self, numerics: Numerics, [x, y]: [&[f16]; 2], mut task: Task<'_>, scratch: &mut Scratch) {
        let Scratch { staged, panels: [left, right], sums } = scratch;
        let scales = if numerics.products_overflow { OVERFLOW_SCALES } else { [1.0; 2] };
        let across = task.columns.len().div_ceil(TILE_COLUMNS);
        let sums = aligned(sums, task.rows.len().div_ceil(TILE_ROWS) * across * TILE_ROWS * TILE_COLUMNS);
        sums.fill(0.0);
        let sums: &mut [Tile] = sums.as_chunks_mut().0.as_chunks_mut().0;
        for first in (0..self.terms).step_by(SPAN) {
            let terms = first..self.terms.min(first + SPAN);
            self.stage::<TILE_ROWS>(&self.left, x, task.matrix, &task.rows, &terms, staged);
            let left = widen(numerics, staged, scales[0], left).as_chunks().0;
            self.stage::<TILE_COLUMNS>(&self.right, y, task.matrix, &task.columns, &terms, staged);
            let right = widen(numerics, staged, scales[1], right).as_chunks().0;
            let (length, stride) = (terms.len(), panel_stride(&terms));
            for (a, sums) in left.chunks(stride).zip(sums.chunks_mut(across)) {
                for (b, sums) in right.chunks(stride).zip(sums) {
                    numerics.isa.tile(&a[..length], &b[..length], sums);
                }
            }
        }
        for (lines, sums) in task.lines.chunks_mut(TILE_ROWS).zip(sums.chunks_mut(across)) {
            finish(numerics, sums, (scales[0] * scales[1]).recip(), lines);
        }
    }

    /// Rearranges part of an operand as panels of `[terms, WIDTH]`. Spare lanes hold leftovers, whose sums are dropped.
    fn stage<const WIDTH: usize>(
        &self,
        operand: &Operand,
        values: &[f16],
        matrix: usize,
        lanes: &Range<usize>,
        terms: &Range<usize>,
        staged: &mut Vec<f16>,
    ) {
        let values = &values[operand.batch.source_index(matrix) * operand.lanes * self.terms..];
        let stride = panel_stride(terms) * WIDTH;
        staged.resize(lanes.len().div_ceil(WIDTH) * stride, f16::ZERO);
        if operand.terms_last {
            for (lane, panel) in lanes.clone().step_by(WIDTH).zip(staged.chunks_mut(stride)) {
                let shape = [WIDTH.min(lanes.end - lane), terms.len()];
                transpose(&values[lane * self.terms + terms.start..], self.terms, panel, WIDTH, shape);
            }
            return;
        }
        for (index, term) in terms.clone().enumerate() {
            let (whole, rest) = values[term * operand.lanes..][lanes.clone()].as_chunks::<WIDTH>();
            let mut at = index * WIDTH;
            for piece in whole {
                staged[at..][..WIDTH].copy_from_slice(piece);
                at = at.wrapping_add(stride);
            }
            if !rest.is_empty() {
                staged[at..][..rest.len()].copy_from_slice(rest);
            }
        }
    }
}

/// Lines from one panel to the next. The spare ones keep panels out of each other's cache sets.
fn panel_stride(terms: &Range<usize>) -> usize {
    terms.len() + 4
}

/// `length` elements of a reused buffer, starting on a cache line.
fn aligned(buffer: &mut Vec<f32>, length: usize) -> &mut [f32] {
    if buffer.len() < length + 16 {
        buffer.resize(length + 16, 0.0);
    }
    let skip = buffer.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    &mut buffer[skip..][..length]
}

/// Below this magnitude, operands and results are zero.
fn floor(numerics: Numerics) -> f32 {
    if numerics.flushes_subnormals { f16::MIN_POSITIVE.to_f32() } else { 0.0 }
}

fn widen<'a>(numerics: Numerics, staged: &[f16], scale: f32, buffer: &'a mut Vec<f32>) -> &'a [f32] {
    let (panels, floor) = (aligned(buffer, staged.len()), floor(numerics));
    for (from, to) in staged.chunks(BLOCK).zip(panels.chunks_mut(BLOCK)) {
        numerics.isa.widen(from, to);
        numerics.map(to, move |x| if x.abs() < floor { 0.0 } else { entering(x) * scale });
    }
    panels
}

/// Rounds a row of tiles into the result's lines.
fn finish(numerics: Numerics, sums: &mut [Tile], scale: f32, lines: &mut [&mut [f16]]) {
    let floor = floor(numerics);
    let limit = if numerics.products_overflow { ROUNDS_TO_LIMIT } else { f32::INFINITY };
    let sums = sums.as_flattened_mut().as_flattened_mut();
    numerics.map(sums, move |sum| {
        let sum = sum * scale;
        let gain = if sum.abs() < limit { 1.0 } else { f32::INFINITY };
        if sum.abs() < floor { 0.0 } else { sum * gain }
    });
    let mut rounded = [f16::ZERO; TILE_ROWS * SPAN];
    numerics.store(sums, &mut rounded[..sums.len()]);
    let rounded = rounded.as_chunks::<TILE_COLUMNS>().0;
    for (row, line) in lines.iter_mut().enumerate() {
        let (whole, rest) = line.as_chunks_mut::<TILE_COLUMNS>();
        whole.iter_mut().zip(rounded[row..].iter().step_by(TILE_ROWS)).for_each(|(to, from)| *to = *from);
        if !rest.is_empty() {
            rest.copy_from_slice(&rounded[row + whole.len() * TILE_ROWS][..rest.len()]);
        }
    }
}
