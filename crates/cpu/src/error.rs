//! What can be wrong with the inputs of a run.

/// Why a run could not begin.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message explains its fields")]
pub enum Error {
    #[error("the input `{name}` is missing")]
    MissingInput { name: String },
    #[error("the input `{name}` is given more than once")]
    RepeatedInput { name: String },
    #[error("the input `{name}` must hold {expected}")]
    WrongKind { name: String, expected: &'static str },
    #[error("the input `{name}` has {found} elements, but its shape {shape:?} needs {}", shape.iter().product::<usize>())]
    WrongSize { name: String, shape: Vec<usize>, found: usize },
    #[error(
        "element {at} of the input `{name}` is {found}, which is not one of the {limit} rows that it can name"
    )]
    IndexOutOfRange { name: String, at: usize, found: i32, limit: usize },
    #[error(
        "element {at} of the input `{name}` is {found}, but a position must be 0 or one more than the one before it in its lane"
    )]
    BrokenPositions { name: String, at: usize, found: i32 },
    #[error("ANETRAIN_ISA is `{requested}`, but this processor offers only: {available}")]
    UnknownIsa { requested: String, available: String },
    #[error("there is not enough memory for {bytes} bytes of activations; use a smaller batch or length")]
    OutOfMemory { bytes: usize },
}

/// The result of beginning a run.
pub type Result<T> = std::result::Result<T, Error>;
