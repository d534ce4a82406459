//! A real model's greedy answer, against transformers'.

use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::tools;

const FLAGS: &str =
    "generate --model HuggingFaceTB/SmolLM2-135M-Instruct --temperature 0 --max-tokens 24 --json";
const QUESTION: &str = "What is the capital of France?";
/// What `generate(do_sample=False)` gives in transformers 5.27, in fp32.
const IDS: [u32; 8] = [504, 3575, 282, 4649, 314, 7042, 30, 2];
const TEXT: &str = "The capital of France is Paris.";

/// Asks on the CPU and on the simulator, where nothing may step down.
pub fn run() -> Result<()> {
    for device in ["cpu", "sim"] {
        let mut command = Command::new(tools::anetrain()?);
        let output =
            command.args(FLAGS.split(' ')).args(["--chat", QUESTION, "--device", device]).output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success() && !log.contains("steps down"), "on {device}:\n{log}");
        let answer: Value = serde_json::from_slice(&output.stdout)?;
        ensure!(answer["ids"] == json!(IDS) && answer["text"] == TEXT, "on {device}, the answer is {answer}");
        println!("{device}: {}, with transformers' ids", answer["text"]);
    }
    Ok(())
}
