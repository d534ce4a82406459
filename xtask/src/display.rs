//! A real run's events in TensorBoard's own reader, and its report in Chromium.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};

use crate::tools;

const PROMPT: &str = "</b></dd><script>document.title = 'ran'</script><img src=x> & \"é\"";

/// Trains, kills the run and resumes it, and then has `py/display.py` judge what the run left.
pub fn run() -> Result<()> {
    let dir = tools::scratch("display")?;
    fs::write(dir.join("text.txt"), "<script>alert(1)</script> is only text.\n".repeat(500))?;
    let anetrain = |words: &str| -> Result<Command> {
        let mut command = Command::new(tools::anetrain()?);
        command.current_dir(&dir).args(words.split_whitespace());
        Ok(command)
    };
    let flags = "train --model tiny --data text.txt --out run --device sim --progress none --steps 60 --lr 3e-3 \
                 --batch-size 2 --seq-len 64 --eval-every 20 --save-every 20 --sample-tokens 24 --sample <scr";
    let mut first = anetrain(flags)?.args(["--sample", PROMPT]).spawn()?;
    let updates = || crate::compare::records(&dir.join("run"), "loss").map_or(0, |records| records.len());
    while first.try_wait()?.is_none() && updates() < 25 {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    first.kill()?;
    first.wait()?;
    tools::run(&mut anetrain("train --resume run --progress none")?)?;
    tools::run(&mut anetrain("report run")?)?;

    let mut chromium = Command::new(std::env::var_os("CHROMIUM").unwrap_or_else(|| "chromium".into()));
    // Its sandbox cannot start in a container, and the page is our own.
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-background-networking",
        "--log-level=3",
    ]);
    chromium.arg(format!("--user-data-dir={}", dir.join("profile").display()));
    let page = tools::output(chromium.arg("--dump-dom").arg(dir.join("run/report.html")))
        .context("this check needs Chromium (Debian: chromium), or its path in CHROMIUM")?;
    fs::write(dir.join("dom.html"), page)?;
    tools::run(tools::python_script("display.py")?.arg(dir.join("run")).arg(dir.join("dom.html")))
}
