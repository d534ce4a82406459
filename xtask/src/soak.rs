//! What a night can do to a run: kills, a full disk, damaged checkpoints, and memory that grows.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{compare, tools};

const PREDICTION_ERROR: f64 = 0.2;
const MEMORY_GROWTH_BYTES: f64 = 1e6;

/// Arguments of `cargo xtask soak`.
#[derive(clap::Args)]
pub struct Args {
    /// The checks to run [default: all]
    checks: Vec<Check>,
    /// The devices to run them on
    #[arg(long, value_delimiter = ',', default_value = "cpu,sim")]
    device: Vec<String>,
    /// A tenth of the kills, steps and fuzz cases, and only the smallest model
    #[arg(long)]
    quick: bool,
}

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
enum Check {
    /// 100 SIGKILLs at random moments leave the last weights the same
    Kills,
    /// A save that finds no room fails clearly, and the run goes on from the one before
    Disk,
    /// A cut or bit-flipped checkpoint is passed over
    Damage,
    /// Memory is flat over 5,000 steps
    Memory,
    /// Predicted memory is within 20 % of the measured peak
    Estimate,
    /// The checkpoint reader survives a million random files
    Fuzz,
}

pub fn run(args: &Args) -> Result<()> {
    let wanted = |check| args.checks.is_empty() || args.checks.contains(&check);
    let (scratch, scale) = (tools::scratch("soak")?, if args.quick { 1 } else { 10 });
    for device in &args.device {
        let soak = Soak { folder: scratch.join(device), device, scale };
        fs::create_dir(&soak.folder)?;
        let checks: [(Check, &dyn Fn() -> Result<String>); 5] = [
            (Check::Kills, &|| soak.kills()),
            (Check::Disk, &|| soak.disk()),
            (Check::Damage, &|| soak.damage()),
            (Check::Memory, &|| soak.memory()),
            (Check::Estimate, &|| soak.estimate()),
        ];
        for (check, run) in checks.into_iter().filter(|(check, _)| wanted(*check)) {
            println!("ok {device}: {}", run().with_context(|| format!("{check:?} on {device}"))?);
        }
    }
    if wanted(Check::Fuzz) {
        let mut test = tools::cargo();
        test.args(["test", "--quiet", "--workspace", "--lib", "run::checkpoint"]);
        tools::run(test.env("PROPTEST_CASES", (3334 * scale * scale).to_string()))?;
    }
    Ok(())
}

struct Soak<'a> {
    folder: PathBuf,
    device: &'a str,
    /// 10 in a full run.
    scale: u64,
}

impl Soak<'_> {
    fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.folder)
            .env("ANETRAIN_CACHE", self.folder.join("cache"))
            .stdin(Stdio::null());
        command
    }

    fn start(&self, out: &str, flags: &str) -> Result<Command> {
        let (case, mut command) =
            (tools::root().join("fixtures/reference/qwen2-bias"), self.command(tools::anetrain()?));
        command
            .arg("train")
            .arg("--model")
            .arg(case.join("model"))
            .arg("--data")
            .arg(case.join("tokens.bin"));
        command.args(["--out", out, "--device", self.device, "--seq-len", "16", "--batch-size", "2"]);
        command.args(flags.split_whitespace());
        Ok(command)
    }

    fn resume(&self, out: &str, flags: &str) -> Result<Command> {
        let mut command = self.command(tools::anetrain()?);
        command.args(["train", "--resume", out]).args(flags.split_whitespace());
        Ok(command)
    }

    /// Fails unless the two runs have the same bits in their weights, and logged the same updates and validations.
    fn require_same(&self, ours: &str, unbroken: &str) -> Result<()> {
        let [ours, unbroken] = [ours, unbroken].map(|out| self.folder.join(out));
        let weights = |run: &Path| fs::read(run.join("model.safetensors"));
        ensure!(
            weights(&ours)? == weights(&unbroken)?,
            "{} has other weights than the unbroken run",
            ours.display()
        );
        for key in ["loss", "valid_loss"] {
            let logged = |run: &Path| -> Result<Vec<_>> {
                Ok(compare::records(run, key)?
                    .iter()
                    .map(|line| (line["step"].clone(), line[key].clone()))
                    .collect())
            };
            ensure!(logged(&ours)? == logged(&unbroken)?, "{} logged another {key}", ours.display());
        }
        Ok(())
    }

    fn kills(&self) -> Result<String> {
        let (kills, mut random) = (10 * self.scale, 0x2545_f491_4f6c_dd1d_u64);
        // The run is long enough to outlast the kills, and saves at each step so that many land in a save.
        let flags = format!("--steps {} --save-every 1 --eval-every 3", kills * 6 + 20);
        let began = Instant::now();
        finish(self.start("whole", &flags)?)?;
        let step = began.elapsed() / (kills as u32 * 6 + 20);
        let (run, mut in_saves) = (self.folder.join("killed"), 0);
        let mut start_up = Duration::ZERO;
        for kill in 0..kills {
            let mut command =
                if kill == 0 { self.start("killed", &flags)? } else { self.resume("killed", "")? };
            let written = |name: &str| fs::metadata(run.join(name)).and_then(|file| file.modified()).ok();
            let (before, began) = (written("summary.json"), Instant::now());
            let mut child = command
                .stdout(Stdio::null())
                .stderr(fs::File::create(self.folder.join("stderr"))?)
                .spawn()?;
            random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let share = (random >> 11) as f64 / (1u64 << 53) as f64;
            let delay = if kill % 5 == 4 {
                start_up.mul_f64(share)
            } else {
                while written("summary.json") == before && child.try_wait()?.is_none() {
                    sleep(Duration::from_millis(1));
                }
                start_up = began.elapsed();
                start_up + step.mul_f64(5.0 * share)
            };
            // However much faster the machine has become, the run must not reach its end.
            let updates = || compare::records(&run, "loss").map_or(0, |updates| updates.len() as u64);
            while began.elapsed() < delay && updates() < 5 * (kill + 1) {
                sleep(Duration::from_micros(500));
            }
            if let Some(status) = child.try_wait()? {
                let stderr = fs::read_to_string(self.folder.join("stderr"))?;
                anyhow::bail!("start {kill} ended by itself ({status}): {stderr}");
            }
            child.kill()?;
            child.wait()?;
            in_saves += u32::from(run.join("state/draft").exists());
        }
        let reached = compare::records(&run, "loss")?.len();
        finish(self.resume("killed", "")?)?;
        self.require_same("killed", "whole")?;
        Ok(format!(
            "{kills} kills over {reached} updates, {in_saves} of them with a file half written; the same bits"
        ))
    }

    /// A run of four steps that is to go on to eight, with checkpoints 2 and 4, beside an unbroken one.
    fn half_done(&self, out: &str) -> Result<PathBuf> {
        let flags = "--schedule constant --save-every 2 --eval-every 2 --steps";
        if !self.folder.join("eight").exists() {
            finish(self.start("eight", &format!("{flags} 8"))?)?;
        }
        finish(self.start(out, &format!("{flags} 4"))?)?;
        Ok(self.folder.join(out).join("state/step-00000004.ckpt"))
    }

    /// A limit on the size of files stands for the full disk, as it needs no privilege: the write fails midway.
    fn disk(&self) -> Result<String> {
        let blocks = fs::metadata(self.half_done("full")?)?.len() * 4 / 10 / 512;
        let mut limited = self.command("sh");
        limited.args(["-c", r#"ulimit -f "$1"; exec "$0" train --resume full --steps 8"#]);
        let output = limited.arg(tools::anetrain()?).arg(blocks.to_string()).output()?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        let error = stderr.lines().last().unwrap_or_default();
        let clear = error.contains("cannot save step 6") && error.contains("checkpoint of step 4 is whole");
        ensure!(output.status.code() == Some(1) && clear, "{}: {stderr}", output.status);
        ensure!(!self.folder.join("full/state/draft").exists(), "the half-written file was left");
        finish(self.resume("full", "")?)?;
        self.require_same("full", "eight")?;
        Ok(format!("no room: `{error}`; then the same bits"))
    }

    fn damage(&self) -> Result<String> {
        type Harm = fn(&mut Vec<u8>);
        let harms: [(&str, Harm); 4] = [
            ("cut", |bytes| bytes.truncate(bytes.len() / 2)),
            ("emptied", Vec::clear),
            ("header", |bytes| bytes[40] ^= 1),
            ("values", |bytes| *bytes.iter_mut().nth_back(1000).expect("it is larger") ^= 1),
        ];
        for (out, harm) in harms {
            let newest = self.half_done(out)?;
            let mut bytes = fs::read(&newest)?;
            harm(&mut bytes);
            fs::write(&newest, bytes)?;
            let stderr = finish(self.resume(out, "--steps 8")?)?;
            ensure!(
                stderr.contains("00000004.ckpt is damaged") && stderr.contains("after update 2"),
                "{out}: {stderr}"
            );
            self.require_same(out, "eight")?;
        }
        Ok("a cut, an empty and two bit-flipped checkpoints were passed over; the same bits".into())
    }

    fn memory(&self) -> Result<String> {
        let steps = 500 * self.scale as usize;
        let every = steps / 50;
        finish(self.start("long", &format!("--steps {steps} --eval-every {every} --save-every {every}"))?)?;
        let updates = compare::records(&self.folder.join("long"), "memory_bytes")?;
        ensure!(updates.len() == steps, "{} of {steps} updates logged their memory", updates.len());
        let most =
            |updates: &[Value]| updates.iter().filter_map(|u| u["memory_bytes"].as_f64()).fold(0.0, f64::max);
        let (early, late) = (most(&updates[..steps / 5]), most(&updates[steps / 5..]));
        let figures =
            format!("{:.2} MB in the first fifth of {steps} steps, {:.2} MB after", early / 1e6, late / 1e6);
        ensure!(late <= early + MEMORY_GROWTH_BYTES, "memory grows: {figures}");
        Ok(figures)
    }

    fn estimate(&self) -> Result<String> {
        let jobs = [
            "tiny",
            "stories15m --batch-size 4",
            "stories15m --batch-size 4 --grad-accum 2 --recompute",
            "stories110m --batch-size 1",
            "stories110m --batch-size 2 --lora",
        ];
        let mut lines = String::from("predicted and measured peak memory");
        for job in &jobs[..if self.scale == 1 { 1 } else { jobs.len() }] {
            let mut bench = self.command(tools::anetrain()?);
            bench.args(["bench", "train", "--json", "--steps", "1", "--device", self.device, "--model"]);
            let speed: Value = serde_json::from_str(&tools::output(bench.args(job.split(' ')))?)?;
            let figure = |key: &str| speed[key].as_f64().with_context(|| format!("there is no {key}"));
            let (predicted, peak) = (figure("memory_bytes")?, figure("peak_memory_bytes")?);
            let error = predicted / peak - 1.0;
            lines += &format!(
                "\n  {job:<56}{:>6.0} MB{:>6.0} MB {:+.0} %",
                predicted / 1e6,
                peak / 1e6,
                error * 100.0
            );
            ensure!(error.abs() <= PREDICTION_ERROR, "{lines}");
        }
        Ok(lines)
    }
}

/// Runs a command that must succeed, and gives its standard error.
fn finish(mut command: Command) -> Result<String> {
    let output = command.output()?;
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    ensure!(output.status.success(), "{command:?} failed ({}): {stderr}", output.status);
    Ok(stderr)
}
