//! Quantities and paths in words.

use std::path::Path;

/// A path as it would be typed in a shell.
pub fn typed(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).as_deref().unwrap_or(&text).to_owned()
}

/// `1.5 GB`, in powers of ten.
pub fn bytes(count: u64) -> String {
    match count as f64 {
        x if x >= 1e12 => format!("{:.1} TB", x / 1e12),
        x if x >= 1e9 => format!("{:.1} GB", x / 1e9),
        x if x >= 1e6 => format!("{:.0} MB", x / 1e6),
        x => format!("{:.0} kB", (x / 1e3).ceil()),
    }
}
