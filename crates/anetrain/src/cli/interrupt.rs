//! Ctrl-C and SIGTERM, for commands that have something to finish first.

#![allow(dead_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{exit, output};

/// `timeout` and other wrappers pass on a signal that the process also gets directly. That is one request.
const ECHO: Duration = Duration::from_millis(250);

/// A flag that the first Ctrl-C or SIGTERM sets. A Ctrl-C while it is set ends the process at once.
pub fn flag() -> anyhow::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let mut signals = Signals::new([SIGINT, SIGTERM]).context("cannot watch for Ctrl-C")?;
    let raised = flag.clone();
    std::thread::spawn(move || {
        let mut raised_at = Instant::now();
        for signal in &mut signals {
            if !raised.swap(true, Ordering::SeqCst) {
                raised_at = Instant::now();
                output::note("stopping; press Ctrl-C again to quit at once");
            } else if signal == SIGINT && raised_at.elapsed() > ECHO {
                quit();
            }
        }
    });
    Ok(flag)
}

/// Ends the process as interrupted, from any thread.
fn quit() -> ! {
    output::erase_picture();
    signal_hook::low_level::exit(exit::INTERRUPTED.into())
}
