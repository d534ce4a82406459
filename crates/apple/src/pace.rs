//! Notices when a program has become slow. One trainer saw that after some 100,000 evaluations on an M3 Ultra.

use std::time::Duration;

/// Evaluations are judged by the fastest of this many, which a busy host does not move.
const WINDOW: u32 = 256;
const SLOW_FACTOR: u32 = 3;
/// Less than this can be the engine waking from idleness.
const SLOW_MARGIN: Duration = Duration::from_millis(2);

/// The times of one program's evaluations.
#[derive(Default)]
pub(crate) struct Pace {
    best: Option<Duration>,
    fastest_in_window: Option<Duration>,
    count: u32,
}

impl Pace {
    /// Returns the time before and the time now, once for each slowdown.
    pub fn record(&mut self, time: Duration) -> Option<(Duration, Duration)> {
        let now = self.fastest_in_window.take().map_or(time, |fastest| fastest.min(time));
        self.count = (self.count + 1) % WINDOW;
        if self.count != 0 {
            self.fastest_in_window = Some(now);
            return None;
        }
        let best = self.best.take().unwrap_or(now);
        if now > best * SLOW_FACTOR + SLOW_MARGIN {
            return Some((best, now));
        }
        self.best = Some(best.min(now));
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lasting_slowdown_is_reported_once_and_noise_never() {
        let mut pace = Pace::default();
        let mut reports = |time_ms: &dyn Fn(u32) -> u64| {
            Vec::from_iter(
                (0..4 * WINDOW).filter_map(|index| pace.record(Duration::from_millis(time_ms(index)))),
            )
        };
        assert_eq!(reports(&|index| if index % 100 == 0 { 2 } else { 90 }), []);
        assert_eq!(reports(&|_| 9), [(Duration::from_millis(2), Duration::from_millis(9))]);
    }
}
