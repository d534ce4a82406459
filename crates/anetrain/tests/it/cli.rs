//! What all commands share.

use crate::common::{Finished, anetrain, command};

#[test]
fn bad_usage_exits_with_2() {
    anetrain(".", &[]).fails(2, "Usage:");
    anetrain(".", &["completion", "zsh"]).fails(2, "completions");
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(anetrain(".", &["completions", shell]).ok().stdout.contains("completions"));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(".", &["completions", "zsh"]).stdout(writer).output().unwrap();
    assert_eq!(Finished::from(output).ok().stderr, "");
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let output = command(".", &["completions", "zsh"]).stdout(full).output().unwrap();
    Finished::from(output).fails(1, "cannot write to standard output");
}
