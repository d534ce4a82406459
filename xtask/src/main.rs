//! Checks and chores that need more than `cargo test`. Run `cargo xtask --help` for the list.

#![forbid(unsafe_code)]

mod compare;
mod display;
mod mpi;
pub mod tools;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Checks and chores that need more than `cargo test`")]
enum Task {
    /// Read a run's events with TensorBoard, and its report with Chromium
    Display,
    /// Train under mpirun on loopback, and compare with one process
    Mpi(mpi::Args),
    /// Install the outside tools now, instead of on first use
    Tools(tools::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Display => display::run(),
        Task::Mpi(args) => mpi::run(&args),
        Task::Tools(args) => tools::install(&args),
    }
}
