//! The innermost loops of a matrix product: a tile of the result that stays in registers.
//!
//! Each element of the result is one chain of multiply-adds in the order of the depth, whichever tile it is
//! in. So results do not depend on how a product is cut up by rows and columns.

use super::{Matrix, MatrixMut, Onto};
use crate::memory::padded;
use crate::simd::{Vector, prefetch, vectorized};

/// The rows of a whole tile.
pub(super) const TILE_ROWS: usize = 6;

vectorized! {
    /// The lanes of a vector, and the columns of a whole tile.
    pub(super) fn widths() -> (usize, usize) {
        (V::LANES, V::LANES * V::TILE_VECTORS)
    }
}

/// The right operand, as panels one tile wide in which each row can be read as whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a> {
    values: &'a [f32],
    row_step: usize,
    panel_step: usize,
}

impl<'a> Panels<'a> {
    /// Rows that start `row_step` apart, and are followed by enough values to fill their last vector.
    pub fn rows(values: &'a [f32], row_step: usize) -> Self {
        Self { values, row_step, panel_step: widths().1 }
    }

    /// Panels of `depth` rows, one after another.
    pub(super) fn packed(values: &'a [f32], depth: usize) -> Self {
        let width = widths().1;
        Self { values, row_step: width, panel_step: depth * width }
    }
}

/// A band of up to [`TILE_ROWS`] rows of a product. Steps count elements.
#[derive(Clone, Copy)]
struct Band {
    a: *const f32,
    a_row: usize,
    a_step: usize,
    b: *const f32,
    b_step: usize,
    b_panel: usize,
    c: *mut f32,
    c_row: usize,
    /// Null for nothing.
    onto: *const f32,
    onto_row: usize,
    depth: usize,
    columns: usize,
    scale: f32,
}

/// `c = onto + scale·a·b` on this thread, for operands that are in cache.
pub(crate) fn multiply(a: Matrix<'_>, b: Panels<'_>, scale: f32, onto: Onto<'_>, c: MatrixMut<'_>) {
    let (lanes, width) = widths();
    let (depth, columns) = (a.columns, c.columns);
    let last = (columns - 1) / width;
    let read =
        last * b.panel_step + (depth - 1) * b.row_step + (columns - last * width).next_multiple_of(lanes);
    assert!(a.rows == c.rows && read <= b.values.len() && b.panel_step >= width);
    let (onto, onto_row) = match onto {
        Onto::Nothing => (std::ptr::null(), 0),
        Onto::Result => (c.first.cast_const(), c.row_step),
        Onto::Other(other) => {
            assert!((other.rows, other.columns) == (c.rows, columns) && other.has_dense_rows());
            (other.values.as_ptr(), other.row_step)
        }
    };
    for row in (0..a.rows).step_by(TILE_ROWS) {
        let band = Band {
            a: a.values[row * a.row_step..].as_ptr(),
            a_row: a.row_step,
            a_step: a.column_step,
            b: b.values.as_ptr(),
            b_step: b.row_step,
            b_panel: b.panel_step,
            c: c.first.wrapping_add(row * c.row_step),
            c_row: c.row_step,
            onto: onto.wrapping_add(row * onto_row),
            onto_row,
            depth,
            columns,
            scale,
        };
        match a.rows - row {
            1 => tiles::<1>(&band),
            2 => tiles::<2>(&band),
            3 => tiles::<3>(&band),
            4 => tiles::<4>(&band),
            5 => tiles::<5>(&band),
            _ => tiles::<TILE_ROWS>(&band),
        }
    }
}

vectorized! {
    fn tiles[const ROWS: usize][ROWS](band: &Band) {
        let width = V::LANES * V::TILE_VECTORS;
        let (mut b, mut column) = (band.b, 0);
        while column < band.columns {
            // SAFETY: only `multiply` makes a band, from views that hold `ROWS` more rows, after checking
            // that the panels hold these vectors.
            unsafe {
                match (band.columns - column).div_ceil(V::LANES).min(V::TILE_VECTORS) {
                    1 => tile::<V, ROWS, 1>(band, b, column),
                    2 => tile::<V, ROWS, 2>(band, b, column),
                    3 => tile::<V, ROWS, 3>(band, b, column),
                    _ => tile::<V, ROWS, 4>(band, b, column),
                }
            }
            (b, column) = (b.wrapping_add(band.b_panel), column + width);
        }
    }
}

/// Computes `ROWS` rows of `VECTORS` vectors from `column` on, of which the last may be short.
///
/// # Safety
/// The band's pointers must be valid for those rows and columns, and `b` for whole vectors.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    band: &Band,
    mut b: *const f32,
    column: usize,
) {
    let c = |row: usize| band.c.wrapping_add(row * band.c_row + column);
    let onto = |row: usize| band.onto.wrapping_add(row * band.onto_row + column);
    for row in 0..ROWS {
        for line in (0..padded(VECTORS * V::LANES)).step_by(16) {
            prefetch(c(row).wrapping_add(line));
        }
    }
    let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
    let mut a = band.a;
    for _ in 0..band.depth {
        let mut right = [V::splat(0.0); VECTORS];
        for j in 0..VECTORS {
            // SAFETY: by the caller's promise.
            right[j] = unsafe { V::load(b.wrapping_add(j * V::LANES)) };
        }
        for row in 0..ROWS {
            // SAFETY: by the caller's promise.
            let left = V::splat(unsafe { a.wrapping_add(row.wrapping_mul(band.a_row)).read_unaligned() });
            for j in 0..VECTORS {
                sums[row][j] = left.mul_add(right[j], sums[row][j]);
            }
        }
        (a, b) = (a.wrapping_add(band.a_step), b.wrapping_add(band.b_step));
    }
    let (scale, last) = (V::splat(band.scale), band.columns - column - (VECTORS - 1) * V::LANES);
    if last >= V::LANES {
        for row in 0..ROWS {
            for j in 0..VECTORS {
                // SAFETY: by the caller's promise, as all vectors are whole.
                unsafe {
                    let base = if band.onto.is_null() {
                        V::splat(0.0)
                    } else {
                        V::load(onto(row).wrapping_add(j * V::LANES))
                    };
                    sums[row][j].mul_add(scale, base).store(c(row).wrapping_add(j * V::LANES));
                }
            }
        }
        return;
    }
    // A copy, so that the loop above can keep its sums in registers.
    let sums = std::hint::black_box(sums);
    for row in 0..ROWS {
        for j in 0..VECTORS {
            let (at, count) = (j * V::LANES, if j + 1 == VECTORS { last } else { V::LANES });
            // SAFETY: the slices end with the row, and the first is gone before the second is made.
            unsafe {
                let base = match band.onto.is_null() {
                    true => V::splat(0.0),
                    false => V::load_some(std::slice::from_raw_parts(onto(row).add(at), count), 0.0),
                };
                sums[row][j]
                    .mul_add(scale, base)
                    .store_some(std::slice::from_raw_parts_mut(c(row).add(at), count));
            }
        }
    }
}
