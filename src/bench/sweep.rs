//! Searches for the highest rate that holds: the rate doubles or halves until one holds and one fails, and then the
//! search bisects between them.

use super::validate::RATES;

/// A sweep ends when the rates that held and failed are within this factor.
const CLOSE_ENOUGH: f64 = 1.05;

#[derive(Default)]
pub struct RateSearch {
    pub highest_held: Option<f64>,
    lowest_failed: Option<f64>,
}

impl RateSearch {
    /// Returns the rate to try after `rate`, if any is worth trying.
    pub fn next(&mut self, rate: f64, holds: bool) -> Option<f64> {
        if holds {
            self.highest_held = Some(rate);
        } else {
            self.lowest_failed = Some(rate);
        }
        let next = match (self.highest_held, self.lowest_failed) {
            (Some(held), Some(failed)) => (failed > held * CLOSE_ENOUGH).then(|| (held * failed).sqrt()),
            _ if holds => Some(rate * 2.0),
            _ => Some(rate / 2.0),
        };
        next.filter(|next| RATES.contains(next))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn highest(capacity: f64) -> (Option<f64>, usize) {
        let mut search = RateSearch::default();
        let steps = std::iter::successors(Some(100.0), |&rate| search.next(rate, rate <= capacity)).count();
        (search.highest_held, steps)
    }

    #[test]
    fn a_sweep_closes_in_from_above_and_from_below() {
        for capacity in [7.0, 100.0, 101.0, 9000.0] {
            let (held, steps) = highest(capacity);
            assert!(
                (capacity / CLOSE_ENOUGH..=capacity).contains(&held.unwrap()) && steps <= 12,
                "{capacity}: {held:?}"
            );
        }
    }

    #[test]
    fn a_sweep_ends_if_nothing_holds_or_everything_does() {
        assert_eq!(highest(0.0).0, None);
        assert!(highest(f64::INFINITY).0.unwrap() > RATES.end() / 2.0);
    }
}
