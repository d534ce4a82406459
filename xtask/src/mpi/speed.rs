//! What more ranks gain, and what they send.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::launch::Job;
use super::{token_file, with};
use crate::compare;

const LEAST_SPEED_UP: f64 = 1.7;
const ROUNDS: usize = 3;

fn train(dir: &Path, ranks: usize, flags: &str) -> Result<Job> {
    let data = ["--data".into(), token_file(&dir.join("tokens.bin"), 200_000, 32_000)?];
    let flags =
        with(&data, &format!("{flags} --out run --overwrite --device cpu --threads 1 --valid-fraction 0"));
    Job::start(dir, &vec![flags; ranks], &[])?.succeeds()
}

/// Times whole updates of one and of two ranks in turn, with one thread each.
pub fn scaling(dir: &Path) -> Result<()> {
    let speed = |ranks| -> Result<f64> {
        let job =
            train(dir, ranks, "--model stories15m --batch-size 4 --seq-len 256 --grad-accum 8 --steps 3")?;
        // The first update also touches every page for the first time.
        let steps = compare::records(&job.folder(), "loss")?.split_off(1);
        let total = |key| steps.iter().filter_map(|step| step[key].as_f64()).sum::<f64>();
        Ok(total("tokens") / total("seconds"))
    };
    let mut gains = Vec::new();
    for _ in 0..ROUNDS {
        let (one, two) = (speed(1)?, speed(2)?);
        println!("one rank {one:.0} tokens/s, two ranks {two:.0}: {:.2} times", two / one);
        gains.push(two / one);
    }
    gains.sort_by(f64::total_cmp);
    println!("median: {:.2} times", gains[ROUNDS / 2]);
    ensure!(gains[ROUNDS / 2] >= LEAST_SPEED_UP, "two ranks should be {LEAST_SPEED_UP} times as fast as one");
    Ok(())
}

/// Counts loopback's bytes for a short and a longer run, so that starting up cancels out.
pub fn traffic(dir: &Path) -> Result<()> {
    const MORE_STEPS: usize = 2;
    println!(
        "| Job | Ranks | Gradients | Sent by each rank | Against 2(N−1)/N × gradients |\n|---|---|---|---|---|"
    );
    let mut worst: f64 = 0.0;
    for job in ["stories15m", "stories15m --lora"] {
        for ranks in [2, 4] {
            let run = |steps: usize| -> Result<(f64, f64)> {
                let before = loopback_bytes()?;
                let job =
                    train(dir, ranks, &format!("--model {job} --batch-size 4 --seq-len 16 --steps {steps}"))?;
                let trained: usize = compare::weights(&job.folder())?.values().map(Vec::len).sum();
                Ok((loopback_bytes()? - before, 4.0 * trained as f64))
            };
            let ((short, gradients), (long, _)) = (run(1)?, run(1 + MORE_STEPS)?);
            let sent = (long - short) / (MORE_STEPS * ranks) as f64;
            let ratio = sent / (ring_share(ranks) * gradients);
            println!("| `{job}` | {ranks} | {:.2} MB | {:.2} MB | {ratio:.3} |", gradients / 1e6, sent / 1e6);
            worst = worst.max(ratio);
        }
    }
    predict(worst);
    Ok(())
}

/// What each rank must send in an all-reduce, as a share of the values.
fn ring_share(ranks: usize) -> f64 {
    2.0 * (ranks - 1) as f64 / ranks as f64
}

fn loopback_bytes() -> Result<f64> {
    let path = "/sys/class/net/lo/statistics/tx_bytes";
    Ok(fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?.trim().parse()?)
}

/// Prints the table of docs/mpi.md, which explains its assumptions.
fn predict(overhead: f64) {
    const LINKS_BITS_PER_S: [f64; 3] = [0.94e9, 9.4e9, 16e9];
    // Trained parameters, and one Mac's tokens a second.
    const JOBS: [(&str, f64, f64); 3] = [
        ("`stories110m`", 109.5e6, 2813.0),
        ("`qwen3-0.6b`", 596e6, 621.0),
        ("`qwen3-0.6b`, LoRA rank 8", 5.05e6, 621.0),
    ];
    println!("\n| Job | Tokens an update | 1 Gbit | 10 Gbit | Thunderbolt |\n|---|---|---|---|---|");
    for (job, parameters, tokens_per_s) in JOBS {
        for tokens in [1024, 16_384, 131_072] {
            let alone_s = f64::from(tokens) / tokens_per_s;
            let cells = LINKS_BITS_PER_S.map(|rate| {
                let link_s = |ranks| overhead * ring_share(ranks) * parameters * 32.0 / rate;
                [2, 4]
                    .map(|ranks| format!("{:.1}", alone_s / (alone_s / ranks as f64 + link_s(ranks))))
                    .join(" / ")
            });
            println!("| {job} | {tokens} | {} |", cells.join(" | "));
        }
    }
}
