//! Turns knobs until the tensors of a dispatch sit well inside fp16.
//!
//! A *level* is log2 of a tensor's largest stored magnitude. fp16 is normal from level -14, and a matrix
//! product overflows at 15 (R25).

use super::form::Form;

/// Levels above this are pushed down hard. The rest is headroom for the next batch and for partial sums.
const CEILING: f32 = 11.0;
/// From this level on it is worth rewriting a weight to make room.
const TIGHT: f32 = 14.0;
/// What an overflow is taken to have reached.
const OVERFLOWED: f32 = 19.0;
/// How far below its floor a level may fall before the dispatch is done again.
const SLACK: f32 = 5.0;
/// The level to which a tensor is drawn if a free input scales it: gradients ride high, as under classic
/// loss scaling. It is a wish, and gives way to any floor.
const SCALED_LEVEL: f32 = 8.0;
/// The floor of a weight. With the slack, what a product flushes as subnormal stays under 1 % of its peak.
const WEIGHT_FLOOR: f32 = -2.0;
/// The least fall in penalty for which weights are rewritten.
const WORTH_A_REWRITE: f32 = 8.0;

/// One tensor's magnitude in one dispatch.
#[derive(Clone, Debug)]
pub(crate) struct Watch<'a> {
    exponent: &'a Form,
    /// log2 of the largest true magnitude.
    log2_peak: f32,
    floor: f32,
    /// Whether it is drawn to [`SCALED_LEVEL`].
    scaled: bool,
    overflowed: bool,
}

impl<'a> Watch<'a> {
    /// A tensor that the host scaled, whose true `peak` it knows. A zero tensor suits any scale.
    pub fn of_input(exponent: &'a Form, peak: f32, weight: bool, knobs: &[i32]) -> Option<Self> {
        let (log2_peak, floor) = (peak.log2(), if weight { WEIGHT_FLOOR } else { 0.0 });
        let overflowed = log2_peak + exponent.value(knobs) as f32 >= 15.0;
        (peak > 0.0).then_some(Self { exponent, log2_peak, floor, scaled: false, overflowed })
    }

    /// A tensor that the device computed, with its largest `stored` magnitude.
    pub fn of_output(exponent: &'a Form, stored: f32, knobs: &[i32]) -> Option<Self> {
        let overflowed = !stored.is_finite();
        let level = if overflowed { OVERFLOWED } else { stored.log2() };
        (stored > 0.0).then_some(Self {
            exponent,
            log2_peak: level - exponent.value(knobs) as f32,
            floor: 0.0,
            scaled: false,
            overflowed,
        })
    }

    fn level(&self, knobs: &[i32]) -> f32 {
        self.log2_peak + self.exponent.value(knobs) as f32
    }

    fn follows(&self, knobs: &[usize]) -> bool {
        knobs.iter().any(|&knob| self.exponent.coefficient(knob) != 0)
    }
}

/// What to do about a dispatch. The knobs have been turned accordingly.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// The results stand. Input knobs may have moved, for next time.
    Accept,
    /// Do it again with other input scales.
    Rescale,
    /// Do it again after rewriting weights.
    Reweigh,
    /// A tensor overflowed that no knob reaches.
    Stuck,
}

/// Judges a dispatch from its tensors, in the order in which they were computed. It may turn the knobs
/// `inputs`, which scale an input of this dispatch, and `weights`. `has_overflowed` lasts over the tries of one dispatch.
pub(crate) fn review(
    mut watches: Vec<Watch<'_>>,
    inputs: &[usize],
    weights: &[usize],
    knobs: &mut [i32],
    has_overflowed: &mut bool,
) -> Verdict {
    // Whatever came after an overflow is meaningless, and may even read as zero.
    let overflow = watches.iter().position(|watch| watch.overflowed);
    watches.truncate(overflow.map_or(watches.len(), |first| first + 1));
    let before = overflow.map(|first| watches[first].level(knobs));
    let lowered = |watches: &[Watch<'_>], knobs: &[i32]| {
        overflow.is_none_or(|i| Some(watches[i].level(knobs)) < before)
    };
    let highest = |watches: &[Watch<'_>], knobs: &[i32]| {
        watches.iter().filter(|w| w.follows(inputs)).map(|w| w.level(knobs)).fold(f32::MIN, f32::max)
    };

    watches.iter_mut().filter(|watch| watch.follows(inputs)).for_each(|watch| watch.scaled = true);
    let was = highest(&watches, knobs);
    rebalance(&watches, inputs, knobs);
    *has_overflowed |= overflow.is_some();
    // What is faint just below a scale that overflowed is a sum of large terms that cancel, and cannot be raised.
    let starved = !*has_overflowed && was < SCALED_LEVEL - SLACK && highest(&watches, knobs) > was + SLACK;

    let uneasy = |w: &Watch<'_>| w.level(knobs) >= TIGHT || w.level(knobs) < w.floor - SLACK;
    if watches.iter().any(uneasy) {
        let mut trial = knobs.to_vec();
        let gain = rebalance(&watches, &[inputs, weights].concat(), &mut trial);
        if gain >= WORTH_A_REWRITE && lowered(&watches, &trial) {
            knobs.copy_from_slice(&trial);
            return Verdict::Reweigh;
        }
    }
    match (overflow, lowered(&watches, knobs)) {
        (Some(_), false) => Verdict::Stuck,
        (None, _) if !starved => Verdict::Accept,
        _ => Verdict::Rescale,
    }
}

/// Descends on the squared distance of each level from its band, one or two knobs at a time, and returns by
/// how much that fell.
fn rebalance(watches: &[Watch<'_>], free: &[usize], knobs: &mut [i32]) -> f32 {
    let singles: Vec<(usize, i32)> = free.iter().flat_map(|&knob| [(knob, -1), (knob, 1)]).collect();
    let mut moves: Vec<Vec<(usize, i32)>> = singles.iter().map(|&turn| vec![turn]).collect();
    for &first in &singles {
        moves.extend(singles.iter().filter(|second| second.0 > first.0).map(|&second| vec![first, second]));
    }
    let penalty = |turns: &[(usize, i32)], knobs: &[i32]| -> f32 {
        let of = |watch: &Watch<'_>| {
            let shift: i32 = turns.iter().map(|&(knob, by)| watch.exponent.coefficient(knob) * by).sum();
            let level = watch.level(knobs) + shift as f32;
            let wish = if watch.scaled { (SCALED_LEVEL - level).max(0.0) } else { 0.0 };
            100.0 * (level - CEILING).max(0.0).powi(2)
                + (watch.floor - level).max(0.0).powi(2)
                + 0.05 * wish.powi(2)
        };
        // The small cost of each turn leaves alone the knobs that make no difference.
        watches.iter().map(of).sum::<f32>() + 0.1 * turns.len() as f32
    };
    let start = penalty(&[], knobs);
    loop {
        let current = penalty(&[], knobs);
        let best =
            moves.iter().map(|turns| (penalty(turns, knobs), turns)).min_by(|a, b| a.0.total_cmp(&b.0));
        match best {
            Some((next, turns)) if next < current => turns.iter().for_each(|&(knob, by)| knobs[knob] += by),
            _ => return start - current,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reviews `y = x·w`, where knob 0 scales `x` and knob 1 scales `w`.
    fn product(peaks: [f32; 3], inputs: &[usize], weights: &[usize]) -> (Verdict, [i32; 2]) {
        let (x, w) = (Form::variable(0), Form::variable(1));
        let (y, mut knobs) = (&x + &w, [0, 0]);
        let watches = [
            Watch::of_input(&x, peaks[0], false, &knobs),
            Watch::of_input(&w, peaks[1], true, &knobs),
            Watch::of_output(&y, peaks[2], &knobs),
        ];
        (review(watches.into_iter().flatten().collect(), inputs, weights, &mut knobs, &mut false), knobs)
    }

    #[test]
    fn comfortable_ranges_change_nothing() {
        assert_eq!(product([256.0, 0.1, 1000.0], &[0], &[1]), (Verdict::Accept, [0, 0]));
    }

    #[test]
    fn an_overflow_lowers_the_input_before_it_touches_a_weight() {
        assert_eq!(product([256.0, 0.1, f32::INFINITY], &[0], &[1]), (Verdict::Rescale, [-8, 0]));
        assert_eq!(product([256.0, 4.0, f32::INFINITY], &[], &[1]), (Verdict::Reweigh, [0, -8]));
        assert_eq!(product([256.0, 4.0, f32::INFINITY], &[], &[]).0, Verdict::Stuck);
    }

    #[test]
    fn faint_values_are_raised_and_done_again() {
        let (verdict, knobs) = product([1e-4, 0.1, 1e-4], &[0], &[1]);
        assert_eq!((verdict, knobs[1]), (Verdict::Rescale, 0));
        assert!(knobs[0] >= 20, "{knobs:?}");
    }
}
