//! The sizes past which the parser refuses a text. They lie far above real programs.

/// The longest text, in bytes.
pub const TEXT_BYTES: usize = 64 << 20;
/// The most functions, statements, names, arguments and attributes in a text, all counted together.
pub const ITEMS: usize = 2_000_000;
/// The most axes of a type.
pub const RANK: usize = 16;
/// The longest axis.
pub const EXTENT: usize = i32::MAX as usize;
/// The deepest nesting of control-flow blocks.
pub const BLOCK_DEPTH: usize = 32;
/// The longest name or number, in bytes.
pub const WORD_BYTES: usize = 512;
/// The longest string, in bytes.
pub const STRING_BYTES: usize = 1 << 20;
