//! What can go wrong, and where.

use std::fmt;
use std::path::{Path, PathBuf};

/// The result of anything in this crate that reads a user's files.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A row's place in a file, shown as `file:line`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Place {
    /// The file.
    pub path: PathBuf,
    /// The line on which the row starts, from 1. In a Parquet file, the row's number.
    pub line: u64,
}

impl Place {
    pub(crate) fn new(path: &Path, line: u64) -> Self {
        Self { path: path.to_owned(), line }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.path.display(), self.line)
    }
}

/// Why data or a tokenizer could not be used. The message is complete; there is no chain of sources.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file or folder cannot be read or written, or is not what it should be.
    #[error("{}: {cause}", path.display())]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// Bad rows, each with its cause.
    #[error("{}", list_rows(rows, *more))]
    Rows {
        /// The first bad rows, in order.
        rows: Vec<(Place, String)>,
        /// Whether checking stopped before the end of the data.
        more: bool,
    },
    /// The chat template does not parse, or refuses a chat.
    #[error("chat template: {0}")]
    Template(String),
    /// The chat template runs past its limits of time or size.
    #[error("chat template: {0}")]
    TemplateLimit(String),
    /// The tokenizer cannot do what was asked of it.
    #[error("tokenizer: {0}")]
    Tokenizer(String),
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// The progress callback asked to stop.
    #[error("interrupted while preparing the data")]
    Interrupted,
}

impl Error {
    pub(crate) fn file(path: &Path, cause: impl fmt::Display) -> Self {
        Self::File { path: path.to_owned(), cause: cause.to_string() }
    }

    pub(crate) fn row(path: &Path, line: u64, cause: impl fmt::Display) -> Self {
        Self::Rows { rows: vec![(Place::new(path, line), cause.to_string())], more: false }
    }

    pub(crate) fn tokenizer(cause: impl fmt::Display) -> Self {
        Self::Tokenizer(cause.to_string())
    }
}

fn list_rows(rows: &[(Place, String)], more: bool) -> String {
    let mut lines: Vec<_> = rows.iter().map(|(place, cause)| format!("{place}: {cause}")).collect();
    if more {
        lines.push("checking stopped here; later rows may be bad too".into());
    }
    lines.join("\n")
}

/// Names the file in another library's error.
pub(crate) trait InFile<T> {
    fn in_file(self, path: &Path) -> Result<T>;
}

impl<T, E: fmt::Display> InFile<T> for Result<T, E> {
    fn in_file(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::file(path, cause))
    }
}
