//! `anetrain cache`.

use std::path::Path;

use anetrain::apple;
use anetrain_ane::{Cache, CacheUsage};
use anyhow::Context;
use serde_json::json;

use super::{format, output};

const EXAMPLES: &str = "\
Examples:
  anetrain cache show
  anetrain cache clear

The cache lies in $ANETRAIN_CACHE, or else in the user's cache folder. It keeps itself within bounds, and
clearing it costs only time. Downloaded models are not in it: they are in the Hugging Face cache.";

/// Show or clear the cache of compiled programs and their verdicts
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to do
    #[arg(default_value = "show")]
    action: Action,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Say where the cache is and what it holds
    Show,
    /// Remove all that is not in use, so that every program is compiled and checked anew
    Clear,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let folder = Cache::default_folder().context("there is no cache: set ANETRAIN_CACHE or HOME")?;
    match args.action {
        Action::Show => show(&folder, args.json).with_context(|| format!("cannot read {}", folder.display())),
        Action::Clear => {
            clear(&folder, args.json).with_context(|| format!("cannot clear {}", folder.display()))
        }
    }
}

fn show(folder: &Path, as_json: bool) -> anyhow::Result<()> {
    let (verdicts, programs) = (Cache::at(folder).usage()?, apple::stored_programs(folder)?);
    if as_json {
        let part = |usage: CacheUsage| json!({ "entries": usage.entries, "bytes": usage.bytes });
        let folder = folder.to_string_lossy();
        return output::json(
            &json!({ "folder": folder, "verdicts": part(verdicts), "programs": part(programs) }),
        );
    }
    let part = |usage: CacheUsage| {
        format!("{} ({})", format::count(usage.entries as u64), format::bytes(usage.bytes))
    };
    output::line(format!(
        "folder    {}\nverdicts  {}\nprograms  {}",
        folder.display(),
        part(verdicts),
        part(programs)
    ))
}

fn clear(folder: &Path, as_json: bool) -> anyhow::Result<()> {
    let verdicts = Cache::at(folder).clear()?.entries;
    let (programs, warnings) = apple::clear_programs(folder)?;
    warnings.iter().for_each(output::warn);
    let in_use = apple::stored_programs(folder)?.entries;
    if as_json {
        return output::json(
            &json!({ "verdicts": verdicts, "programs": programs, "programs_in_use": in_use }),
        );
    }
    if in_use > 0 {
        output::note(format!("programs kept because another process is using them: {in_use}"));
    }
    output::line(format!("removed from {}: verdicts {verdicts}, programs {programs}", folder.display()))
}
