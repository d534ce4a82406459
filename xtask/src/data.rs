//! The data crate's fixtures, its limits under a memory cap, and how preparation scales.

use anyhow::Result;

use crate::tools;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum)]
    job: Job,
}

#[derive(clap::ValueEnum, Clone, Copy)]
enum Job {
    /// Rewrite crates/data/tests/fixtures with transformers, SentencePiece and pyarrow
    Fixtures,
    /// Check that endless lines, nesting and templates are refused quickly under a 2 GB cap (Linux)
    Limits,
    /// Compare the time and memory to prepare 100 MB and 1 GB; needs 4 GB of disk and a release build (Linux)
    Scale,
}

pub fn run(args: &Args) -> Result<()> {
    let measure = |name: &str| {
        let mut script = tools::python_script("data_limits.py")?;
        tools::run(script.arg(name).arg(tools::anetrain()?).arg(tools::scratch("data")?))
    };
    match args.job {
        Job::Fixtures => tools::run(
            tools::python_script("data_fixtures.py")?.arg(tools::root().join("crates/data/tests/fixtures")),
        ),
        Job::Limits => measure("limits"),
        Job::Scale => measure("scale"),
    }
}
