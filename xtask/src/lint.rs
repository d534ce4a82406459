//! Formatting, lints and documentation, for Rust and Python.

use anyhow::{Result, ensure};

use crate::tools;

/// Runs every linter, even after one has failed.
pub fn run() -> Result<()> {
    let cargo = |arguments: &str| {
        tools::run(tools::cargo().args(arguments.split(' ')).env("RUSTDOCFLAGS", "-D warnings"))
    };
    let python = |tool, arguments: &str| {
        tools::run(
            tools::python_tool(tool)?.args(arguments.split(' ')).current_dir(tools::root().join("xtask/py")),
        )
    };
    let outcomes = [
        cargo("fmt --all --check"),
        python("ruff", "check ."),
        python("ruff", "format --check ."),
        python("mypy", "."),
        cargo("clippy --quiet --workspace --all-targets --keep-going -- -D warnings"),
        cargo("doc --quiet --workspace --no-deps --keep-going"),
    ];
    let failures =
        Vec::from_iter(outcomes.into_iter().filter_map(|outcome| Some(format!("{:#}", outcome.err()?))));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
