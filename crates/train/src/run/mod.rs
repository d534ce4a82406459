//! The run folder and its files.

pub mod checkpoint;
mod durable;
mod logs;

pub use logs::{METRICS_FILE, SAMPLES_FILE, SUMMARY_FILE};
