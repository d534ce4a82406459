//! Checks and chores that need more than `cargo test`.

fn main() {}
