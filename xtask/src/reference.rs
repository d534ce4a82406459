//! Trains each reference case with the binary, in every way that it can run, and compares with PyTorch's run.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::compare::{self, Distance, Run};
use crate::tools;

/// A device, further flags, and a word that standard error must then hold.
const WAYS: [(&str, &str, &str); 13] = [
    ("cpu", "", ""),
    ("cpu", "--recompute", ""),
    ("sim", "", ""),
    ("sim", "--chip m4", ""),
    ("sim", "--rung matmul", ""),
    ("sim", "--recompute", ""),
    ("sim", "--weight-grads host", ""),
    ("sim", "--norms ane", ""),
    ("sim", "--tokens-per-dispatch 1", ""),
    ("sim", "--sim-fault refuse:softmax", "softmax"),
    ("sim", "--sim-fault corrupt:softmax", "steps down"),
    ("sim", "--sim-fault corrupt:matmul", "steps down"),
    ("sim", "--sim-fault fail:7", "retried"),
];

/// Arguments of `cargo xtask reference`.
#[derive(clap::Args)]
pub struct Args {
    /// Folders that each hold a case.json [default: those in fixtures/reference]
    cases: Vec<PathBuf>,
    /// Run only the ways whose device and flags hold this text, such as `cpu` or `fault`
    #[arg(long, default_value = "", allow_hyphen_values = true)]
    only: String,
}

pub fn run(args: &Args) -> Result<()> {
    let mut cases = args.cases.clone();
    if cases.is_empty() {
        let entries = fs::read_dir(tools::root().join("fixtures/reference"))?;
        cases = entries.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
        cases.retain(|case| case.is_dir());
        cases.sort();
    }
    let (scratch, mut runs, mut failures) = (tools::scratch("reference")?, 0, 0);
    for case in &cases {
        let name = case.file_name().unwrap_or_default().to_string_lossy();
        let expected = Expected::read(case, &scratch).with_context(|| format!("case {name}"))?;
        for (device, flags, word) in WAYS {
            let way = format!("{device} {flags}");
            if !way.contains(&args.only) {
                continue;
            }
            runs += 1;
            let (ok, text) = match expected.measure(&scratch.join(runs.to_string()), device, flags, word) {
                Ok(distance) => (distance.is_within(Distance::limit(device)), distance.to_string()),
                Err(error) => (false, format!("{error:#}")),
            };
            failures += usize::from(!ok);
            println!("{} {name:<20} {way:<32} {text}{}", if ok { "ok  " } else { "FAIL" }, expected.footnote);
        }
    }
    ensure!(runs > 0, "there is nothing to run");
    ensure!(failures == 0, "{failures} of {runs} runs differ from PyTorch's");
    println!("all {runs} runs match PyTorch's");
    Ok(())
}

/// What PyTorch made of one case.
struct Expected {
    case: PathBuf,
    flags: Vec<String>,
    start: PathBuf,
    run: Run,
    footnote: &'static str,
}

impl Expected {
    fn read(case: &Path, scratch: &Path) -> Result<Self> {
        let json: Value = serde_json::from_slice(&fs::read(case.join("case.json"))?)?;
        let flags = json["flags"].as_object().context("it has no flags")?;
        let mut flags: Vec<_> = flags.iter().map(|(key, value)| format!("--{key}={value}")).collect();
        let start = case.join(if case.join("adapter").is_dir() { "adapter" } else { "model" });
        if start.ends_with("adapter") {
            flags.extend(["--lora".into(), format!("--adapter={}", start.display())]);
        }
        let steps = json["steps"].as_array().context("it has no steps")?.clone();
        let run = Run { steps, weights: Default::default() };
        let mut expected = Self { case: case.into(), flags, start, run, footnote: "" };
        let mut last = case.join("final.safetensors");
        if !last.exists() {
            // The repository has room for the last weights of only some cases.
            last = scratch.join("yardstick").join(case.file_name().unwrap_or_default());
            expected.train(&last, "cpu", "")?;
            expected.footnote = " (to our cpu run)";
        }
        expected.run.weights = compare::weights(&last)?;
        Ok(expected)
    }

    /// Gives standard error.
    fn train(&self, out: &Path, device: &str, flags: &str) -> Result<String> {
        let mut command = Command::new(tools::anetrain()?);
        command.arg("train").arg("--model").arg(self.case.join("model")).arg("--out").arg(out);
        command.arg("--data").arg(self.case.join("tokens.bin")).args(["--device", device]).args(&self.flags);
        command.args("--schedule constant --warmup 0 --no-shuffle --valid-fraction 0".split(' '));
        let output = command
            .args(flags.split_whitespace())
            .env("ANETRAIN_CACHE", out.with_extension("cache"))
            .output()?;
        let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
        ensure!(output.status.success(), "{}: {}", output.status, stderr.trim());
        Ok(stderr)
    }

    fn measure(&self, out: &Path, device: &str, flags: &str, word: &str) -> Result<Distance> {
        let stderr = self.train(out, device, flags)?;
        ensure!(stderr.contains(word), "standard error does not say `{word}`: {stderr}");
        ensure!(!word.is_empty() || !stderr.contains("steps down"), "work left the device: {stderr}");
        Distance::between(&Run::read(out)?, &self.run, &compare::weights(&self.start)?)
    }
}
