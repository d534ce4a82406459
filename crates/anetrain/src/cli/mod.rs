//! The command line. Each command is a module with `Args` and `run(Args) -> anyhow::Result<()>`.
//!
//! Commands print through [`output`], and choose an exit status other than 1 through [`exit`].

mod bench;
mod cache;
mod completions;
mod config;
mod curve;
mod data;
mod device;
mod eval;
mod exit;
mod export;
mod format;
mod generate;
mod int8;
mod interrupt;
mod logs;
mod mil;
mod output;
mod progress;
mod report;
mod shape;
mod source;
mod train;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

const EXAMPLES: &str = "\
Examples:
  anetrain doctor
  anetrain train --model tiny --data input.txt --out run
  anetrain train --model HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out tuned --lora
  anetrain chat --model tuned
  anetrain export --model tuned --format gguf --out tuned.gguf

Exit status: 0 success, 1 failure, 2 bad usage, 130 interrupted.";

/// Pretrain and fine-tune Llama and Qwen models on the Apple Neural Engine
#[derive(Parser)]
#[command(name = "anetrain", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

// A command's help is the doc comment of its `Args`, and its examples are that struct's `after_help`.
#[derive(Subcommand)]
#[allow(clippy::large_enum_variant, reason = "one value exists, once")]
enum Command {
    Train(train::Args),
    Eval(eval::Args),
    Generate(generate::Args),
    Chat(generate::chat::Args),
    Export(export::Args),
    Bench(bench::Args),
    Mil(mil::Args),
    Data(data::Args),
    Report(report::Args),
    Cache(cache::Args),
    Completions(completions::Args),
}

impl Command {
    fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Generate(args) => generate::run(args),
            Self::Chat(args) => generate::chat::run(args),
            Self::Train(args) => train::run(args),
            Self::Eval(args) => eval::run(args),
            Self::Export(args) => export::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Mil(args) => mil::run(args),
            Self::Data(args) => data::run(args),
            Self::Report(args) => report::run(args),
            Self::Cache(args) => cache::run(args),
            Self::Completions(args) => completions::run(args),
        }
    }
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    exit::status(interrupt::watch().and_then(|()| parse()).and_then(Command::run))
}

/// Every command and flag.
fn definition() -> clap::Command {
    config::declare(Cli::command())
}

fn parse() -> anyhow::Result<Command> {
    let args = config::expand(&definition(), std::env::args_os().collect())?;
    Ok(Cli::from_arg_matches(&definition().get_matches_from(args))?.command)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_definitions_are_consistent() {
        super::definition().debug_assert();
    }
}
