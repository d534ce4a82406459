//! The `anetrain` command.

#![deny(unsafe_code)]

mod cli;

fn main() -> std::process::ExitCode {
    anetrain::apple::serve_first_contact();
    cli::main()
}
