//! Checks and chores that need more than `cargo test`. Run `cargo xtask --help` for the list.

#![forbid(unsafe_code)]

mod compare;
mod coreml;
mod data;
mod display;
mod fuzz_mil;
mod mpi;
pub mod tools;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(name = "cargo xtask", about = "Checks and chores that need more than `cargo test`")]
enum Task {
    /// Have coremltools judge the emitted programs, the weight files and the simulator's ops
    Coreml(coreml::Args),
    /// Feed mutated MIL text and weight files to the parser, the checker and the simulator
    FuzzMil(fuzz_mil::Args),
    /// Rewrite the data fixtures, or measure the data readers' limits and scaling
    Data(data::Args),
    /// Read a run's events with TensorBoard, and its report with Chromium
    Display,
    /// Train under mpirun on loopback, and compare with one process
    Mpi(mpi::Args),
    /// Install the outside tools now, instead of on first use
    Tools(tools::Args),
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Coreml(args) => coreml::run(&args),
        Task::FuzzMil(args) => fuzz_mil::run(&args),
        Task::Data(args) => data::run(&args),
        Task::Display => display::run(),
        Task::Mpi(args) => mpi::run(&args),
        Task::Tools(args) => tools::install(&args),
    }
}
