//! A long run of the MIL crate's mutation tests, whose well-typed mutants then go through `anetrain mil run`.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::tools;

#[derive(clap::Args)]
pub struct Args {
    /// How many programs, and how many weight files, to try
    #[arg(long, default_value_t = 100_000)]
    cases: u32,
    /// Which cases
    #[arg(long, default_value_t = 1)]
    seed: u32,
}

pub fn run(args: &Args) -> Result<()> {
    let (binary, folder) = (tools::anetrain()?, tools::scratch("fuzz-mil")?);
    tools::run(
        tools::cargo()
            .args([
                "test",
                "--quiet",
                "--package",
                "anetrain-mil",
                "--test",
                "it",
                "--",
                "fuzz::",
                "--nocapture",
            ])
            .env("FUZZ_CASES", args.cases.to_string())
            .env("FUZZ_SEED", args.seed.to_string())
            .env("FUZZ_KEEP", &folder),
    )?;
    let mut outcomes = [0; 2];
    for entry in fs::read_dir(&folder)? {
        let path = entry?.path();
        let mut run = Command::new(&binary);
        let ran =
            run.args(["mil", "run", "--random", "--device", "sim", "--chip", "m4"]).arg(&path).output()?;
        let stderr = String::from_utf8_lossy(&ran.stderr);
        ensure!(
            matches!(ran.status.code(), Some(0 | 1)),
            "{} ended `mil run` with {}:\n{stderr}",
            path.display(),
            ran.status
        );
        outcomes[usize::from(ran.status.success())] += 1;
    }
    println!("mutants that the simulator refused and ran: {outcomes:?}");
    ensure!(outcomes[1] > 0, "no mutant ran; try more cases");
    Ok(())
}
