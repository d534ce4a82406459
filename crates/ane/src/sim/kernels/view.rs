//! Data movement: broadcasts, slices, transposes and concatenation.

use half::f16;

use super::isa::transpose_square;
use super::{TASK, split};

/// Which element of a dense source each element of a result is.
#[derive(Clone, Debug)]
pub struct View {
    offset: isize,
    /// Extent and stride of each axis, innermost first, with neighbours merged where possible. Never empty.
    axes: Vec<(usize, isize)>,
}

impl View {
    /// From the first element's index and each axis's extent and stride, outermost first.
    pub fn new(offset: usize, outermost_first: impl DoubleEndedIterator<Item = (usize, isize)>) -> Self {
        let mut axes: Vec<(usize, isize)> = Vec::new();
        for (extent, stride) in outermost_first.rev().filter(|axis| axis.0 != 1) {
            match axes.last_mut() {
                Some(inner) if inner.0 as isize * inner.1 == stride => inner.0 *= extent,
                _ => axes.push((extent, stride)),
            }
        }
        if axes.is_empty() {
            axes.push((1, 1));
        }
        Self { offset: offset as isize, axes }
    }

    /// The strides of a dense tensor.
    pub fn strides(shape: &[usize]) -> Vec<isize> {
        (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
    }

    /// A tensor of shape `from` repeated to shape `to`, their last axes aligned.
    pub fn broadcast(from: &[usize], to: &[usize]) -> Self {
        let (strides, added) = (Self::strides(from), to.len() - from.len());
        let stride =
            |axis: usize| axis.checked_sub(added).filter(|&a| from[a] != 1).map_or(0, |a| strides[a]);
        Self::new(0, to.iter().enumerate().map(|(axis, &extent)| (extent, stride(axis))))
    }

    /// The source's index of the first element, if the view is one unbroken run.
    pub fn as_run(&self) -> Option<usize> {
        matches!(self.axes[..], [(_, 1)]).then_some(self.offset as usize)
    }

    /// The source's index of the result's element `index`.
    pub fn source_index(&self, mut index: usize) -> usize {
        let mut source = self.offset;
        for &(extent, stride) in &self.axes {
            source += (index % extent) as isize * stride;
            index /= extent;
        }
        source as usize
    }

    /// The stride of the innermost axis, which in a broadcast is 0 or 1.
    pub(super) fn step(&self) -> isize {
        self.axes[0].1
    }

    pub(super) fn cursor(&self, start: usize) -> Cursor<'_> {
        let digit = |rest: &mut usize, &(extent, _): &(usize, isize)| {
            Some(std::mem::replace(rest, *rest / extent) % extent)
        };
        let indices = self.axes.iter().scan(start, digit).collect();
        Cursor { axes: &self.axes, indices, source: self.source_index(start) as isize }
    }

    /// Writes out the whole view.
    pub fn copy(&self, source: &[f16], to: &mut [f16]) {
        if let [(columns, stride @ 2..), (rows, 1), ..] = self.axes[..] {
            return self.copy_transposed(source, to, [rows, columns], stride as usize);
        }
        split(to, 2 * TASK, |start, mut to| {
            let mut cursor = self.cursor(start);
            while !to.is_empty() {
                let (run, rest) = to.split_at_mut(cursor.room().min(to.len()));
                let first = cursor.take(run.len());
                match self.step() {
                    0 => run.fill(source[first]),
                    1 => run.copy_from_slice(&source[first..][..run.len()]),
                    stride => {
                        let at = |step: usize| first.wrapping_add_signed(step as isize * stride);
                        run.iter_mut().enumerate().for_each(|(step, to)| *to = source[at(step)]);
                    }
                }
                to = rest;
            }
        });
    }

    fn copy_transposed(&self, source: &[f16], to: &mut [f16], [rows, columns]: [usize; 2], stride: usize) {
        // Bands of 32 rows use the whole of each cache line that they read.
        let band = TASK.div_ceil(columns).next_multiple_of(32) * columns;
        split(to, band, |mut start, mut to| {
            while !to.is_empty() {
                let height = (rows - start / columns % rows).min(to.len() / columns).min(32);
                let (head, tail) = to.split_at_mut(height * columns);
                transpose(&source[self.source_index(start)..], stride, head, columns, [columns, height]);
                (start, to) = (start + head.len(), tail);
            }
        });
    }
}

/// A place in a [`View`], which moves on without dividing.
pub(super) struct Cursor<'a> {
    axes: &'a [(usize, isize)],
    indices: Vec<usize>,
    source: isize,
}

impl Cursor<'_> {
    /// The elements that are left along the innermost axis.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.axes[0].0 - self.indices[0]
    }

    /// Moves past `count` of those, and gives the source's index of the first.
    #[inline(always)]
    pub fn take(&mut self, mut count: usize) -> usize {
        let first = self.source as usize;
        for (index, &(extent, stride)) in self.indices.iter_mut().zip(self.axes) {
            if *index + count < extent {
                (*index, self.source) = (*index + count, self.source + count as isize * stride);
                break;
            }
            (*index, self.source, count) = (0, self.source - *index as isize * stride, 1);
        }
        first
    }
}

/// Transposes a matrix of `rows` by `columns`. The strides are those of the rows of `from` and of `to`.
pub(super) fn transpose(
    from: &[f16],
    from_stride: usize,
    to: &mut [f16],
    to_stride: usize,
    [rows, columns]: [usize; 2],
) {
    let (whole_rows, whole_columns) = (rows / 8 * 8, columns / 8 * 8);
    for top in (0..whole_rows).step_by(8) {
        let lines: [&[[f16; 8]]; 8] =
            std::array::from_fn(|i| from[(top + i) * from_stride..][..whole_columns].as_chunks().0);
        #[allow(clippy::needless_range_loop, reason = "it indexes all eight lines")]
        for square in 0..columns / 8 {
            let mut at = square * 8 * to_stride + top;
            for line in transpose_square(std::array::from_fn(|i| lines[i][square])) {
                to[at..][..8].copy_from_slice(&line);
                at = at.wrapping_add(to_stride);
            }
        }
    }
    for row in 0..rows {
        for column in if row < whole_rows { whole_columns } else { 0 }..columns {
            to[column * to_stride + row] = from[row * from_stride + column];
        }
    }
}

/// Takes one of `pieces` equal pieces from each source in turn, until all are used.
pub fn concat(sources: &[&[f16]], pieces: usize, to: &mut [f16]) {
    let width = to.len() / pieces;
    split(to, TASK.next_multiple_of(width), |start, to| {
        for (piece, mut to) in (start / width..).zip(to.chunks_mut(width)) {
            for source in sources {
                let (head, tail) = to.split_at_mut(source.len() / pieces);
                head.copy_from_slice(&source[piece * head.len()..][..head.len()]);
                to = tail;
            }
        }
    });
}
