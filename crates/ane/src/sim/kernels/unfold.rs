//! Turns a convolution's input into the right operand of a matrix product.

use half::f16;

use super::{TASK, split};

/// How a kernel moves along one axis.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub input: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub pad_before: usize,
    pub output: usize,
}

impl Window {
    /// Whether each output reads exactly the input at its own position.
    pub fn is_pointwise(&self) -> bool {
        self.kernel == 1 && self.stride == 1 && self.input == self.output
    }

    /// The position that a tap reads for an output, unless it is padding.
    fn source(&self, output: usize, tap: usize) -> Option<usize> {
        (output * self.stride + tap * self.dilation)
            .checked_sub(self.pad_before)
            .filter(|&at| at < self.input)
    }
}

/// From `[planes, height, width]` to `[planes, kernel rows, kernel columns, output rows, output columns]`.
#[derive(Clone, Debug)]
pub struct Unfold {
    pub rows: Window,
    pub columns: Window,
}

impl Unfold {
    pub fn run(&self, x: &[f16], to: &mut [f16]) {
        let Self { rows, columns } = self;
        split(to, TASK.next_multiple_of(columns.output), |start, to| {
            for (line, to) in (start / columns.output..).zip(to.chunks_mut(columns.output)) {
                let (tap, output_row) = (line / rows.output, line % rows.output);
                let plane = tap / (rows.kernel * columns.kernel);
                let Some(row) = rows.source(output_row, tap / columns.kernel % rows.kernel) else {
                    to.fill(f16::ZERO);
                    continue;
                };
                let (x, tap) = (&x[(plane * rows.input + row) * columns.input..], tap % columns.kernel);
                for (output, to) in to.iter_mut().enumerate() {
                    *to = columns.source(output, tap).map_or(f16::ZERO, |column| x[column]);
                }
            }
        });
    }
}
