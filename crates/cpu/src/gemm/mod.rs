//! Matrix products.
//!
//! The result is cut into blocks, one task each. A task packs a slab of the right operand small enough to stay
//! in its core's second-level cache, widening it if need be, and runs the rows of the left operand past it.
//! Tasks share nothing that they write, so a product forks once and has no barrier.

#[cfg(any(all(target_arch = "aarch64", target_os = "macos"), test))]
mod accelerate;
pub(crate) mod dots;
mod matrix;
pub(crate) mod pack;
pub(crate) mod tile;

use std::ops::Range;

pub(crate) use matrix::{Matrix, MatrixMut, Onto, Stored, with_elements};
use tile::{TILE_ROWS, widths};

use crate::memory::{padded, with_workspace};
use crate::parallel;
use crate::simd::Element;

/// The most of the depth that one slab covers.
const SLAB_DEPTH: usize = 384;
/// The most elements in a slab: a little over half of a 512 KB cache.
const SLAB: usize = 384 * 192;
/// How many rows of a transposed left operand are packed at a time.
const PACKED_ROWS: usize = 48;
/// Up to this many rows, dot products beat packing.
const FEW_ROWS: usize = 4;
/// The fewest multiply-adds that are worth another thread.
const WORK_PER_THREAD: usize = 1 << 19;

/// `c = onto + scale·a·b`, on all threads.
pub(crate) fn multiply<T: Element>(
    a: Matrix<'_>,
    b: Matrix<'_, T>,
    scale: f32,
    onto: Onto<'_>,
    c: MatrixMut<'_>,
) {
    assert!((a.rows, a.columns, b.columns) == (c.rows, b.rows, c.columns));
    #[cfg(all(target_arch = "aarch64", target_os = "macos"))]
    if crate::Isa::current().level() == crate::simd::Level::Accelerate && accelerate::suits(a, b, &c) {
        return accelerate::multiply(a, b, scale, onto, c);
    }
    let grid = Grid::new(a.rows, a.columns, b.columns);
    let by_dots = a.rows <= FEW_ROWS && a.has_dense_rows() && !b.has_dense_rows();
    let depth = 0..a.columns;
    parallel::for_each(grid.rows * grid.columns, &|task| {
        let rows = part(a.rows, TILE_ROWS, grid.rows, task % grid.rows);
        let columns = part(b.columns, widths().0, grid.columns, task / grid.rows);
        let (a, b) = (a.block(rows.clone(), depth.clone()), b.block(depth.clone(), columns.clone()));
        let onto = onto.block(rows.clone(), columns.clone());
        // SAFETY: each task has its own cell of the grid.
        let mut c = unsafe { c.shared_block(rows, columns) };
        if by_dots {
            dots::multiply(a, b.transposed(), scale, onto, &mut c);
        } else {
            multiply_block(a, b, scale, onto, c);
        }
    });
}

/// Part `index` of `0..len`, cut into `parts` that are as equal as whole runs of `unit` allow.
fn part(len: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let edge = |index: usize| len.min(len.div_ceil(unit) * index / parts * unit);
    edge(index)..edge(index + 1)
}

/// The depth of a product's slabs. It decides the order of the sums, so it depends on nothing else.
fn slab_depth(depth: usize) -> usize {
    padded(depth.div_ceil(depth.div_ceil(SLAB_DEPTH))).min(depth)
}

/// Into how many blocks a result is cut.
struct Grid {
    rows: usize,
    columns: usize,
}

impl Grid {
    fn new(m: usize, k: usize, n: usize) -> Self {
        // What packing costs, in rows and columns of multiply-adds.
        const EXTRA: (usize, usize) = (16, 8);
        let (lanes, width) = widths();
        let threads =
            ((m + EXTRA.0) * k * (n + EXTRA.1) / WORK_PER_THREAD).clamp(1, rayon::current_num_threads());
        let fewest = n.div_ceil((SLAB / slab_depth(k)).clamp(width, 2048) / lanes * lanes);
        let (bands, vectors) = (m.div_ceil(TILE_ROWS), n.div_ceil(lanes));
        let time = |grid: &Self| {
            let (rows, columns) =
                (bands.div_ceil(grid.rows) * TILE_ROWS, vectors.div_ceil(grid.columns) * lanes);
            (grid.rows * grid.columns).div_ceil(threads) * (rows + EXTRA.0) * (columns + EXTRA.1)
        };
        let grids = (1..=threads.min(bands)).flat_map(|rows| {
            (fewest..=vectors.min(fewest + threads - 1)).map(move |columns| Self { rows, columns })
        });
        grids.min_by_key(time).unwrap_or(Self { rows: 1, columns: fewest })
    }
}

/// One task of [`multiply`].
fn multiply_block<T: Element>(
    a: Matrix<'_>,
    b: Matrix<'_, T>,
    scale: f32,
    onto: Onto<'_>,
    mut c: MatrixMut<'_>,
) {
    let (m, k, n, step) = (a.rows, a.columns, b.columns, slab_depth(a.columns));
    with_workspace([pack::panels_len(step, n), PACKED_ROWS * padded(step)], |[slab, packed]| {
        for first in (0..k).step_by(step) {
            let depth = first..k.min(first + step);
            let onto = if first == 0 { onto } else { Onto::Result };
            let (a, b) = (a.block(0..m, depth.clone()), pack::panels(b.block(depth, 0..n), slab));
            if a.has_dense_rows() {
                tile::multiply(a, b, scale, onto, c.block(0..m, 0..n));
                continue;
            }
            for top in (0..m).step_by(PACKED_ROWS) {
                let rows = top..m.min(top + PACKED_ROWS);
                pack::transpose(a.block(rows.clone(), 0..a.columns).transposed(), packed, padded(step));
                let a = Matrix::strided(packed, rows.len(), a.columns, padded(step));
                tile::multiply(a, b, scale, onto.block(rows.clone(), 0..n), c.block(rows, 0..n));
            }
        }
    });
}
