//! Checks and chores that need more than `cargo test`. Run `cargo xtask --help` for the list.

#![forbid(unsafe_code)]

pub mod tools;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Checks and chores that need more than `cargo test`")]
enum Task {
    /// Install the outside tools now, instead of on first use
    Tools(tools::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Tools(args) => tools::install(&args),
    }
}
