//! The generations of the Neural Engine.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// A generation of Apple silicon. Pro, Max and Ultra parts count as their base chip.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Chip {
    /// Engine H13, the strictest.
    #[default]
    M1,
    /// Engine H14.
    M2,
    /// Engine H15.
    M3,
    /// Engine H16.
    M4,
    /// Engine H17.
    M5,
}

impl Chip {
    /// Every chip, oldest first.
    pub const ALL: [Chip; 5] = [Chip::M1, Chip::M2, Chip::M3, Chip::M4, Chip::M5];

    /// The name as `--chip` takes it, such as `m4`.
    pub fn name(self) -> &'static str {
        ["m1", "m2", "m3", "m4", "m5"][self as usize]
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is none of [`Chip::ALL`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown chip `{0}`: expected m1, m2, m3, m4 or m5")]
pub struct UnknownChip(String);

impl FromStr for Chip {
    type Err = UnknownChip;

    fn from_str(name: &str) -> Result<Self, UnknownChip> {
        let known = Chip::ALL.into_iter().find(|chip| chip.name().eq_ignore_ascii_case(name.trim()));
        known.ok_or_else(|| UnknownChip(name.to_owned()))
    }
}
