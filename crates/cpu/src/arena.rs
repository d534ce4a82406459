//! The memory in which a program's values live.

use std::fmt;
use std::ops::Range;

use crate::memory::Buffer;
use crate::{Error, Result};

/// Holds the values of one run at a time. It grows to fit, so programs of any shape can take turns in it.
#[derive(Default)]
pub struct Arena {
    pub(crate) reals: Buffer,
    pub(crate) indices: Vec<i32>,
}

impl Arena {
    /// The size to which it has grown.
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.reals) + size_of_val(&*self.indices)
    }

    pub(crate) fn fit(&mut self, reals: usize, indices: usize) -> Result<()> {
        if self.reals.len() < reals {
            // The old values go first, so that the two never take memory together.
            self.reals = Buffer::default();
            let bytes = reals.saturating_mul(size_of::<f32>());
            self.reals = Buffer::try_zeros(reals).ok_or(Error::OutOfMemory { bytes })?;
        }
        self.indices.resize(indices.max(self.indices.len()), 0);
        Ok(())
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Arena").field("bytes", &self.bytes()).finish()
    }
}

/// The most ranges that one step writes: three results and its scratch space.
pub(crate) const MAX_WRITES: usize = 4;

/// What is left to read of a slice from which ranges were cut for writing.
pub(crate) struct Rest<'a>([(usize, &'a [f32]); MAX_WRITES + 1]);

impl<'a> Rest<'a> {
    /// Cuts disjoint ranges out of `values`.
    pub fn cut(
        mut values: &'a mut [f32],
        ranges: [Range<usize>; MAX_WRITES],
    ) -> ([&'a mut [f32]; MAX_WRITES], Self) {
        let mut order: [usize; MAX_WRITES] = std::array::from_fn(|i| i);
        order.sort_unstable_by_key(|&i| ranges[i].start);
        let (mut cuts, mut gaps) = <([&mut [f32]; MAX_WRITES], [(usize, &[f32]); MAX_WRITES + 1])>::default();
        let mut start = 0;
        for i in order.into_iter().filter(|&i| !ranges[i].is_empty()) {
            let (gap, rest) = values.split_at_mut(ranges[i].start - start);
            (cuts[i], values) = rest.split_at_mut(ranges[i].len());
            gaps[i] = (start, gap);
            start = ranges[i].end;
        }
        gaps[MAX_WRITES] = (start, values);
        (cuts, Self(gaps))
    }

    /// A range of the original slice, unless it overlaps a cut.
    pub fn get(&self, range: &Range<usize>) -> Option<&'a [f32]> {
        self.0.iter().find_map(|&(start, gap)| gap.get(range.start.checked_sub(start)?..range.end - start))
    }
}
