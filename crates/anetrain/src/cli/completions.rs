//! `anetrain completions`.

use clap_complete::Shell;

use super::{definition, output};

const EXAMPLES: &str = "\
Examples:
  anetrain completions zsh > ~/.zfunc/_anetrain
  anetrain completions bash > ~/.local/share/bash-completion/completions/anetrain
  anetrain completions fish > ~/.config/fish/completions/anetrain.fish";

/// Print the script that lets a shell complete commands and flags
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut definition(), "anetrain", &mut script);
    output::text(&String::from_utf8(script)?)
}
