//! Starts ranks on this machine, talking TCP over loopback as they would between machines.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::{compare, tools};

const MPIRUN: &str = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,tcp \
                      --mca btl_tcp_if_include 127.0.0.0/8 --mca oob_tcp_if_include 127.0.0.0/8";
/// Gives each rank a folder of its own, as on a machine of its own, and leaves its process id there.
const RANK: &str =
    r#"mkdir -p "rank$OMPI_COMM_WORLD_RANK" && cd "rank$OMPI_COMM_WORLD_RANK" && echo $$ > pid && exec "$@""#;
const PATIENCE: Duration = Duration::from_secs(600);

/// A training job under way. Dropping it ends it.
pub struct Job {
    child: Child,
    dir: PathBuf,
}

impl Job {
    /// Runs `anetrain train` in `dir`, with one rank for each list of flags. A single rank runs without `mpirun`.
    pub fn start(dir: &Path, ranks: &[Vec<String>], env: &[(&str, &str)]) -> Result<Self> {
        fs::create_dir_all(dir.join("rank0"))?;
        let anetrain = tools::anetrain()?;
        let mut command;
        if let [flags] = ranks {
            command = Command::new(anetrain);
            command.current_dir(dir.join("rank0")).arg("train").args(flags);
        } else {
            command = Command::new("mpirun");
            command.current_dir(dir).args(MPIRUN.split_whitespace());
            for (rank, flags) in ranks.iter().enumerate() {
                command.args((rank > 0).then_some(":")).args(["-n", "1", "sh", "-c", RANK, "sh"]);
                command.arg(&anetrain).arg("train").args(flags);
            }
        }
        let log = File::create(dir.join("log"))?;
        command.envs(env.iter().copied()).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command.spawn().context("cannot start mpirun; install Open MPI (Debian: openmpi-bin)")?;
        Ok(Self { child, dir: dir.to_owned() })
    }

    /// Rank 0's run folder, for jobs with `--out run`.
    pub fn folder(&self) -> PathBuf {
        self.dir.join("rank0/run")
    }

    /// All that the ranks printed.
    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap_or_default()
    }

    pub fn wait(&mut self, limit: Duration) -> Result<ExitStatus> {
        let start = Instant::now();
        while start.elapsed() < limit {
            if let Some(status) = self.child.try_wait()? {
                return Ok(status);
            }
            sleep(Duration::from_millis(10));
        }
        bail!("the job still runs after {} s:\n{}", limit.as_secs(), self.log())
    }

    /// Waits for success, and checks that only rank 0 wrote a run.
    pub fn succeeds(mut self) -> Result<Self> {
        let status = self.wait(PATIENCE)?;
        ensure!(status.success(), "the job failed ({status}):\n{}", self.log());
        ensure!(!self.dir.join("rank1/run").exists(), "rank 1 wrote a run folder");
        Ok(self)
    }

    /// Waits for a failure that says `message`, with no update made.
    pub fn refuses(mut self, message: &str) -> Result<()> {
        let (status, log) = (self.wait(PATIENCE)?, self.log());
        ensure!(!status.success() && log.contains(message), "no refusal with {message:?} ({status}):\n{log}");
        ensure!(self.updates() == 0, "the job trained before it refused");
        Ok(())
    }

    /// The updates logged so far.
    pub fn updates(&self) -> usize {
        compare::records(&self.folder(), "loss").map_or(0, |records| records.len())
    }

    /// Waits until this start of the run has made `count` more updates.
    pub fn wait_for_updates(&mut self, count: usize) -> Result<()> {
        // By the time of the summary, every rank has left its id, and the log is cut back to the checkpoint.
        self.wait_until(|job| job.log().contains("Updates"))?;
        let goal = self.updates() + count;
        self.wait_until(|job| job.updates() >= goal)
    }

    fn wait_until(&mut self, reached: impl Fn(&Self) -> bool) -> Result<()> {
        let start = Instant::now();
        while !reached(self) {
            let alive = self.child.try_wait()?.is_none() && start.elapsed() < PATIENCE;
            ensure!(alive, "the job ended or stalled:\n{}", self.log());
            sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Sends a signal to one rank, or with `None` to `mpirun`.
    pub fn signal(&self, signal: &str, rank: Option<usize>) -> Result<()> {
        let pid = match rank {
            Some(rank) => fs::read_to_string(self.dir.join(format!("rank{rank}/pid")))?,
            None => self.child.id().to_string(),
        };
        tools::run(Command::new("sh").args(["-c", r#"kill -s "$0" "$1""#, signal, pid.trim()]))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Killed outright, `mpirun` would leave its ranks behind.
        if matches!(self.child.try_wait(), Ok(None)) && self.signal("TERM", None).is_ok() {
            let _ = self.child.wait();
        }
    }
}
