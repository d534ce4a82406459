//! Generations of the Neural Engine.

/// A generation of Apple silicon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum Chip {
    M1,
    M2,
    M3,
    M4,
    M5,
}
