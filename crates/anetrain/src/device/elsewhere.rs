//! The Neural Engine on a system that has none.

use std::env::consts::{ARCH, OS};

use anetrain_ane::driver::Finding;
use anetrain_ane::{Device, Error, Result};

fn missing() -> Error {
    Error::Unavailable(format!("it takes macOS on Apple silicon, and this is {OS} on {ARCH}"))
}

pub fn open() -> Result<Device> {
    Err(missing())
}

pub fn survey() -> Vec<Finding> {
    let finding = |(name, expected, observed): (&str, &str, &str)| Finding {
        topic: "system".into(),
        name: name.into(),
        expected: expected.into(),
        observed: observed.into(),
        ok: expected == observed,
    };
    [("operating system", "macos", OS), ("architecture", "aarch64", ARCH)].map(finding).into()
}
