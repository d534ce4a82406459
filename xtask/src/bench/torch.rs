//! A PyTorch process that stays warm between its turns.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, ChildStdout, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools;

pub struct Torch {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Torch {
    /// Waits until it has warmed up. Also gives PyTorch's version.
    pub fn start(workload: &str, mode: &str, shape: [usize; 2], threads: usize) -> Result<(Self, String)> {
        let mut child = tools::python_script("bench_torch.py")?
            .args([workload, mode])
            .args([shape[0], shape[1], threads].map(|n| n.to_string()))
            .env("OPENBLAS_NUM_THREADS", threads.to_string())
            .env("TORCHINDUCTOR_CACHE_DIR", tools::folder()?.join("inductor"))
            .env("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .context("cannot start Python")?;
        let (requests, answers) =
            child.stdin.take().zip(child.stdout.take()).context("Python has no pipes")?;
        let mut torch = Self { child, requests, answers: BufReader::new(answers) };
        let version = torch.answer()?["version"].as_str().context("PyTorch gave no version")?.to_owned();
        Ok((torch, version))
    }

    /// Times this many steps.
    pub fn time(&mut self, steps: u32) -> Result<Value> {
        writeln!(self.requests, "{steps}").context("PyTorch has ended")?;
        self.answer()
    }

    fn answer(&mut self) -> Result<Value> {
        let mut line = String::new();
        ensure!(self.answers.read_line(&mut line)? > 0, "PyTorch ended without an answer");
        serde_json::from_str(&line).with_context(|| format!("PyTorch printed {line:?}"))
    }
}

impl Drop for Torch {
    fn drop(&mut self) {
        // Either call fails only if the process is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
