//! Ctrl-C, SIGTERM and a closed terminal, for commands that have something to finish first.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Context;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level;

use super::{exit, output};

/// `timeout` and other wrappers pass on a signal that the process also gets directly. That is one request.
const ECHO: Duration = Duration::from_millis(250);

static FLAG: OnceLock<Arc<AtomicBool>> = OnceLock::new();
static CANCELLABLE: AtomicBool = AtomicBool::new(false);
static CANCELLED: AtomicBool = AtomicBool::new(false);

/// Starts watching. Until a command takes the [`flag`], a signal ends the process at once.
///
/// SIGUSR1 counts too, as it is the signal that `mpirun` passes on without killing its ranks.
pub fn watch() -> anyhow::Result<()> {
    let watched = [SIGINT, SIGTERM, SIGUSR1].into_iter().chain((!ignores_hangups()).then_some(SIGHUP));
    let mut signals = Signals::new(watched).context("cannot watch for Ctrl-C")?;
    let watcher = move || {
        let mut raised_at = Instant::now();
        for signal in &mut signals {
            match FLAG.get() {
                _ if signal == SIGINT && CANCELLABLE.swap(false, Ordering::SeqCst) => {
                    CANCELLED.store(true, Ordering::SeqCst);
                }
                None => quit(),
                Some(flag) if !flag.swap(true, Ordering::SeqCst) => {
                    raised_at = Instant::now();
                    output::note(if signal == SIGINT {
                        "stopping; Ctrl-C again quits at once"
                    } else {
                        "stopping"
                    });
                }
                Some(_) if signal == SIGINT && raised_at.elapsed() > ECHO => quit(),
                Some(_) => {}
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(watcher).context("cannot watch for Ctrl-C")?;
    Ok(())
}

/// Whether the process was started to outlive its terminal, as `nohup` does.
#[allow(unsafe_code)]
fn ignores_hangups() -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action this only reads the present one into `action`, which is valid when zeroed too.
    unsafe {
        libc::sigaction(SIGHUP, std::ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

/// A flag that the first signal sets. A Ctrl-C while it is set ends the process at once.
pub fn flag() -> anyhow::Result<Arc<AtomicBool>> {
    Ok(FLAG.get_or_init(Arc::default).clone())
}

/// Does `work`, during which the first Ctrl-C only sets the flag that `work` is given.
pub fn cancellable<T>(work: impl FnOnce(&AtomicBool) -> T) -> T {
    CANCELLED.store(false, Ordering::SeqCst);
    CANCELLABLE.store(true, Ordering::SeqCst);
    let result = work(&CANCELLED);
    CANCELLABLE.store(false, Ordering::SeqCst);
    result
}

/// Ends the process as interrupted, from any thread.
fn quit() -> ! {
    output::erase_picture();
    // `chat` may be editing a line.
    let _ = ratatui::crossterm::terminal::disable_raw_mode();
    low_level::exit(exit::INTERRUPTED.into())
}
