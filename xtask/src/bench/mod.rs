//! Times whole training steps on the CPU beside PyTorch's, and prints the tables of `docs/performance.md`.

mod table;
mod torch;

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde_json::Value;

use self::table::{Figures, Row};
use self::torch::Torch;
use crate::tools;

const SEQ_LEN: usize = 256;
/// The lengths at which the growth of memory is measured.
const LENGTHS: [usize; 4] = [256, 512, 1280, 2560];
const PAGE: &str = "docs/performance.md";
const MARKS: [&str; 2] =
    ["<!-- cargo xtask bench --write: begin -->\n", "<!-- cargo xtask bench --write: end -->"];

/// Arguments of `cargo xtask bench`.
#[derive(clap::Args)]
pub struct Args {
    /// What to time [default: all, and the growth of memory with the length]
    workloads: Vec<Workload>,
    /// How many times the trainers take turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Timed steps in each turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    steps: u32,
    /// Threads for each trainer [default: all]
    #[arg(long)]
    threads: Option<std::num::NonZeroUsize>,
    /// Leave out torch.compile, which takes minutes the first time
    #[arg(long)]
    no_compile: bool,
    /// Put the tables into docs/performance.md
    #[arg(long, conflicts_with_all = ["workloads", "no_compile"])]
    write: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Workload {
    Stories15m,
    Stories110m,
    Smollm2Lora,
}

impl Workload {
    fn name(self) -> &'static str {
        match self {
            Self::Stories15m => "stories15m",
            Self::Stories110m => "stories110m",
            Self::Smollm2Lora => "smollm2-lora",
        }
    }

    fn batch(self) -> usize {
        match self {
            Self::Stories15m => 4,
            Self::Stories110m => 1,
            Self::Smollm2Lora => 2,
        }
    }

    fn model_flags(self) -> Vec<&'static str> {
        const LORA: &str = "--model HuggingFaceTB/SmolLM2-135M-Instruct --lora --lora-rank 8 --lora-alpha 16";
        if self == Self::Smollm2Lora { LORA.split(' ').collect() } else { vec!["--model", self.name()] }
    }
}

/// Runs the benchmark.
pub fn run(args: &Args) -> Result<()> {
    let threads = args.threads.map_or_else(thread::available_parallelism, Ok)?.get();
    let bench = Bench { args, threads, binary: release_binary()? };
    let (mut roof, version) = Torch::start("roof", "eager", [0, 0], threads)?;
    let workloads = if args.workloads.is_empty() { Workload::value_variants() } else { &args.workloads };
    let rows: Vec<Row> = workloads.iter().map(|&w| bench.compare(w, &mut roof)).collect::<Result<_>>()?;
    let mut text = format!(
        "Measured on {}, {threads} threads, with PyTorch {version}: {} rounds of {} steps.\n\n{}",
        processor(),
        args.rounds,
        args.steps,
        table::comparison(&rows)
    );
    if args.workloads.is_empty() {
        let peak = |length| Ok((length, bench.ours(Workload::Stories15m, [1, length], 1)?.peak_bytes));
        text += &table::growth(&LENGTHS.into_iter().map(peak).collect::<Result<Vec<_>>>()?);
    }
    print!("{text}");
    if args.write { write_page(&tools::root().join(PAGE), &text) } else { Ok(()) }
}

struct Bench<'a> {
    args: &'a Args,
    threads: usize,
    binary: PathBuf,
}

impl Bench<'_> {
    /// The trainers take turns, so that a slow spell of the machine falls on all of them.
    fn compare(&self, workload: Workload, roof: &mut Torch) -> Result<Row> {
        let (name, shape, steps) = (workload.name(), [workload.batch(), SEQ_LEN], self.args.steps);
        let start = |mode| {
            eprintln!("{name}: warming up {mode} PyTorch");
            Torch::start(name, mode, shape, self.threads).map(|(torch, _)| torch)
        };
        let mut eager = start("eager")?;
        let mut compiled = (!self.args.no_compile).then(|| start("compiled")).transpose()?;
        let mut row = Row { name: format!("`{name}`, {} × {SEQ_LEN}", shape[0]), ..Row::default() };
        for round in 1..=self.args.rounds {
            row.ours.push(self.ours(workload, shape, steps)?);
            let answer = eager.time(steps)?;
            row.flops_per_token = number(&answer, "flops_per_token")?;
            row.eager.push(figures(&answer)?);
            if let Some(compiled) = &mut compiled {
                row.compiled.push(figures(&compiled.time(steps)?)?);
            }
            row.roof_flops_per_s = row.roof_flops_per_s.max(number(&roof.time(5)?, "flops_per_s")?);
            eprintln!("{name}, round {round}: {}", row.last_round());
        }
        Ok(row)
    }

    fn ours(&self, workload: Workload, [batch, length]: [usize; 2], steps: u32) -> Result<Figures> {
        let mut command = tools::python_script("bench_peak.py")?;
        command.arg(&self.binary).args(["bench", "train", "--json", "--device", "cpu"]);
        command.args(workload.model_flags());
        let sizes = [("--batch-size", batch), ("--seq-len", length), ("--grad-accum", 1)];
        for (flag, value) in
            sizes.into_iter().chain([("--steps", steps as usize), ("--threads", self.threads)])
        {
            command.arg(flag).arg(value.to_string());
        }
        figures(&serde_json::from_str(&tools::output(&mut command)?)?)
    }
}

fn number(answer: &Value, key: &str) -> Result<f64> {
    answer[key].as_f64().with_context(|| format!("there is no number `{key}` in {answer}"))
}

fn figures(answer: &Value) -> Result<Figures> {
    Ok(Figures { tokens_per_s: number(answer, "tokens_per_s")?, peak_bytes: number(answer, "peak_bytes")? })
}

/// `$ANETRAIN_BIN`, or else this checkout's release build.
fn release_binary() -> Result<PathBuf> {
    if env::var_os("ANETRAIN_BIN").is_some() {
        return tools::anetrain();
    }
    tools::run(tools::cargo().args(["build", "--release"]))?;
    Ok(tools::target_dir().join("release/anetrain"))
}

fn processor() -> String {
    let linux = fs::read_to_string("/proc/cpuinfo").ok().and_then(|text| {
        Some(text.lines().find(|line| line.starts_with("model name"))?.split_once(':')?.1.to_owned())
    });
    let mac =
        || tools::output(std::process::Command::new("sysctl").args(["-n", "machdep.cpu.brand_string"])).ok();
    let name = linux.or_else(mac).unwrap_or_else(|| env::consts::ARCH.into());
    let isa = env::var("ANETRAIN_ISA").map_or(String::new(), |isa| format!(" (`ANETRAIN_ISA={isa}`)"));
    format!("{}{isa}", name.trim())
}

fn write_page(path: &Path, tables: &str) -> Result<()> {
    let page = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let [begin, end] = MARKS.map(|mark| page.find(mark));
    let (begin, end) = begin.zip(end).with_context(|| format!("{PAGE} lacks the marks {MARKS:?}"))?;
    ensure!(begin < end, "the marks in {PAGE} are in the wrong order");
    Ok(fs::write(path, format!("{}{}\n{tables}\n{}", &page[..begin], MARKS[0], &page[end..]))?)
}
