//! Training, evaluation and generation for the Llama family. This crate knows no terminal: a run reports
//! through [`Event`]s.
#![deny(unsafe_code)]

mod error;
mod event;
mod generate;
mod group;
mod int8;
mod open;
mod run;
mod settings;
mod watch;

pub use error::{Error, Result};
pub use event::{Event, Outcome, Progress, Sample, SaveReason, Saved, Summary, Unit, Update, Validation};
pub use generate::{Generation, Generator, Race, Sampling, Stop, prompt_ids};
pub use group::{Alone, Group, GroupError};
pub use int8::{Calibration, Int8Report};
pub use open::Opened;
pub use run::{METRICS_FILE, SAMPLES_FILE, SUMMARY_FILE};
pub use settings::{Lora, Precision, Schedule, Settings, Shape, Source};
