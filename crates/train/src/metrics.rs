//! The run folder's logs.

/// One JSON line for each [`Update`](crate::Update) and each [`Validation`](crate::Validation).
pub const METRICS_FILE: &str = "metrics.jsonl";
/// One JSON line for each [`Sample`](crate::Sample).
pub const SAMPLES_FILE: &str = "samples.jsonl";
/// The [`Summary`](crate::Summary) of the run's latest start.
pub const SUMMARY_FILE: &str = "summary.json";
