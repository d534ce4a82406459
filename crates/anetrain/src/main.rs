//! The `anetrain` command.

fn main() {}
