//! Progress reports from long preparation.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Error, Result};

/// How far preparation has come, in bytes of the files as they lie on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes read so far.
    pub done_bytes: u64,
    /// Bytes in all.
    pub total_bytes: u64,
}

/// A progress callback. `ControlFlow::Break` stops the work with [`Error::Interrupted`].
pub type OnProgress<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// The callback that shows nothing and never stops: pass `&mut quiet`.
pub fn quiet(_: Progress) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

/// A count of bytes, shared between the readers that add to it and the meter that reports it.
#[derive(Clone, Default)]
pub(crate) struct Counter(Arc<AtomicU64>);

impl Counter {
    pub fn add(&self, bytes: usize) {
        self.0.fetch_add(bytes as u64, Ordering::Relaxed);
    }
}

pub(crate) struct Meter<'a> {
    pub counter: Counter,
    total_bytes: u64,
    callback: OnProgress<'a>,
}

impl<'a> Meter<'a> {
    pub fn new(total_bytes: u64, callback: OnProgress<'a>) -> Self {
        Self { counter: Counter::default(), total_bytes, callback }
    }

    pub fn report(&mut self) -> Result<()> {
        let done_bytes = self.counter.0.load(Ordering::Relaxed).min(self.total_bytes);
        match (self.callback)(Progress { done_bytes, total_bytes: self.total_bytes }) {
            ControlFlow::Continue(()) => Ok(()),
            ControlFlow::Break(()) => Err(Error::Interrupted),
        }
    }
}
