//! Training, evaluation and generation for the Llama family. This crate knows no terminal: a run reports
//! through [`Event`]s.
#![deny(unsafe_code)]

mod event;
mod group;
mod metrics;
mod settings;

pub use event::{Event, Outcome, Progress, Sample, SaveReason, Saved, Summary, Unit, Update, Validation};
pub use group::{Alone, Group, GroupError};
pub use metrics::{METRICS_FILE, SAMPLES_FILE, SUMMARY_FILE};
pub use settings::{Lora, Precision, Schedule, Settings, Shape, Source};
