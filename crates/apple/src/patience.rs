//! Time limits that a suspended process does not use up.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

/// The limit is waited out in parts, so that an hour stopped by Ctrl-Z costs only one of them.
const PARTS: u32 = 8;

/// The next message, if one comes within `limit`.
pub(crate) fn receive<T>(receiver: &Receiver<T>, limit: Duration) -> Result<T, RecvTimeoutError> {
    let mut outcomes = (0..PARTS).map(|_| receiver.recv_timeout(limit / PARTS));
    let is_final = |outcome: &_| !matches!(outcome, Err(RecvTimeoutError::Timeout));
    outcomes.find(is_final).unwrap_or(Err(RecvTimeoutError::Timeout))
}

/// Runs `work` on a thread, and leaves it behind if it takes longer than `limit`.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, receiver) = mpsc::channel();
    // A result that comes too late is dropped.
    thread::spawn(move || drop(sender.send(work())));
    receive(&receiver, limit).ok()
}
