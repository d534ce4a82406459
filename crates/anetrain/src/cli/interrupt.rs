//! Ctrl-C and SIGTERM, for commands that have something to finish first.

#![allow(dead_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::Context;
use signal_hook::consts::{SIGINT, SIGTERM};

use super::exit;

/// A flag that the first Ctrl-C or SIGTERM sets. A Ctrl-C while it is set ends the process at once.
pub fn flag() -> anyhow::Result<Arc<AtomicBool>> {
    let flag = Arc::new(AtomicBool::new(false));
    let watch = || {
        signal_hook::flag::register_conditional_shutdown(SIGINT, exit::INTERRUPTED.into(), flag.clone())?;
        signal_hook::flag::register(SIGINT, flag.clone())?;
        signal_hook::flag::register(SIGTERM, flag.clone())
    };
    watch().context("cannot watch for Ctrl-C")?;
    Ok(flag)
}
