//! Turns a command's result into a message and an exit status.

use std::fmt;
use std::process::ExitCode;

use super::output;

/// The exit status of an interrupted command.
pub const INTERRUPTED: u8 = 130;

/// Flags that parse but make no sense together. Exit status 2.
#[derive(Debug)]
pub struct Usage(pub String);

/// The user stopped the command; the text says what was kept. Exit status 130.
#[derive(Debug)]
pub struct Interrupted(pub String);

/// An error that exits with the status of bad usage: `return Err(usage("--chip needs --device sim"))`.
pub fn usage(message: impl fmt::Display) -> anyhow::Error {
    Usage(message.to_string()).into()
}

/// An error that exits with the status of an interruption.
pub fn interrupted(message: impl fmt::Display) -> anyhow::Error {
    Interrupted(message.to_string()).into()
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}
impl std::error::Error for Interrupted {}

/// Prints the error, if there is one, and gives the exit status.
pub fn status(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let cause = error.downcast_ref();
    if error.is::<Interrupted>() || matches!(cause, Some(anetrain_train::Error::Interrupted)) {
        output::note(describe(&error));
        return ExitCode::from(INTERRUPTED);
    }
    output::error(describe(&error));
    let misused = error.is::<Usage>() || matches!(cause, Some(anetrain_train::Error::Setting(_)));
    ExitCode::from(if misused { 2 } else { 1 })
}

/// The error and its causes, leaving out a cause that an outer message already quotes.
pub fn describe(error: &anyhow::Error) -> String {
    let mut text = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cause_appears_once() {
        let error = anyhow::anyhow!("disk full").context("a.bin: disk full").context("cannot save");
        assert_eq!(describe(&error), "cannot save: a.bin: disk full");
    }

    #[test]
    fn context_keeps_the_status() {
        assert_eq!(status(Err(usage("no").context("outer"))), ExitCode::from(2));
        assert_eq!(status(Err(interrupted("saved"))), ExitCode::from(130));
        assert_eq!(status(Err(anetrain_train::Error::Setting("no".into()).into())), ExitCode::from(2));
        assert_eq!(status(Err(anetrain_train::Error::Interrupted.into())), ExitCode::from(130));
        assert_eq!(status(Err(anyhow::anyhow!("other"))), ExitCode::FAILURE);
    }
}
