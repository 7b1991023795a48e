//! The dynamic batching policy: which of the queued requests make the next batch.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

/// A queued request, or the rows that are left of one.
#[derive(Clone, Copy, Debug)]
pub struct BatchCandidate {
    pub rows: usize,
    /// The least length to which its rows are padded; 1 for a model that does not pad.
    pub length: usize,
    /// The most rows of a batch that the request may be in. A request with more rows than this is split, or if it
    /// `is_indivisible` runs alone.
    pub max_batch_rows: usize,
    pub is_indivisible: bool,
    pub deadline: Option<Instant>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BatchChoice {
    /// In the order of the candidates.
    pub picks: Vec<Pick>,
    pub rows: usize,
    pub length: usize,
    /// The most rows to which the batch may be padded.
    pub max_rows: usize,
}

/// The first `rows` rows of the candidate at `index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    pub index: usize,
    pub rows: usize,
}

/// Rounds up to one of a few batch sizes, so that a model needs few plans: 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on.
pub fn round_up_batch_size(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    if power >= 16 && rows <= power / 4 * 3 { power / 4 * 3 } else { power }
}

/// Takes from the front of `candidates`, which is not empty, as far as their limits and the `token_budget` allow. A
/// batch has its rows times its length in tokens.
///
/// A large batch takes longer, and may make the first requests miss their deadlines. The size is then chosen for the
/// best goodput: a small batch if the rest can wait, and under overload a full one of the requests that still have time.
/// `latency(rows, length)` says how long after `start` such a batch is answered.
pub fn choose_batch(
    candidates: &[BatchCandidate],
    token_budget: usize,
    start: Instant,
    latency: &dyn Fn(usize, usize) -> Duration,
) -> BatchChoice {
    // The margin is wide because runs vary, and a batch that is just too late is wasted whole.
    let safe_end = |rows, length| start + 2 * latency(rows, length);
    let full = fill_batch(candidates, usize::MAX, token_budget, None);
    let earliest_deadline = full.picks.iter().filter_map(|pick| candidates[pick.index].deadline).min();
    if earliest_deadline.is_none_or(|deadline| deadline >= safe_end(full.rows, full.length)) {
        return full;
    }

    // The number of requests that are on time if `choice` runs now, and full batches follow. Times are in seconds after
    // `start`, because arithmetic on an `Instant` is too slow for a loop over every candidate for every size.
    let full_latency = latency(full.rows, full.length).as_secs_f64();
    let row_time = full_latency / full.rows as f64;
    let latest_starts: Vec<_> = candidates.iter().map(|it| it.seconds_left(start) - 2.0 * full_latency).collect();
    let goodput = |choice: &BatchChoice| {
        let mut clock = latency(choice.rows, choice.length).as_secs_f64();
        let mut on_time = choice.picks.len();
        let mut picked = choice.picks.iter().map(|pick| pick.index).peekable();
        for (index, candidate) in candidates.iter().enumerate() {
            if picked.next_if_eq(&index).is_none() && clock <= latest_starts[index] {
                clock += row_time * candidate.rows as f64;
                on_time += 1;
            }
        }
        on_time
    };
    let first_alone = fill_batch(&candidates[..1], usize::MAX, token_budget, None);
    let sizes = std::iter::successors(Some(1), |&rows| (rows < full.rows).then(|| round_up_batch_size(rows + 1)));
    let by_size = sizes.map(|rows| fill_batch(candidates, rows, token_budget, Some(safe_end(rows, full.length))));
    let choices = std::iter::once(first_alone).chain(by_size).filter(|choice| !choice.picks.is_empty());
    // Among equals, the batch that begins with the earliest candidate wins, and then the largest.
    let best = choices.max_by_key(|choice| (goodput(choice), Reverse(choice.picks[0].index), choice.rows));
    best.unwrap_or(full)
}

/// Takes candidates in order until one does not fit. Those that cannot wait until `end` are skipped.
fn fill_batch(
    candidates: &[BatchCandidate],
    max_rows: usize,
    token_budget: usize,
    end: Option<Instant>,
) -> BatchChoice {
    let mut choice = BatchChoice { max_rows: usize::MAX, ..BatchChoice::default() };
    for (index, candidate) in candidates.iter().enumerate() {
        if end.is_some_and(|end| !candidate.can_wait_until(end)) {
            continue;
        }
        let length = choice.length.max(candidate.length);
        let limit = choice.max_rows.min(candidate.max_batch_rows).min(token_budget / length.max(1)).max(1);
        let limit = if choice.picks.is_empty() && candidate.is_indivisible { limit.max(candidate.rows) } else { limit };
        let rows = if choice.picks.is_empty() { candidate.rows.min(limit) } else { candidate.rows };
        if choice.rows + rows > limit.min(max_rows) {
            break;
        }
        choice.picks.push(Pick { index, rows });
        choice.rows += rows;
        choice.length = length;
        choice.max_rows = limit;
    }
    choice
}

impl BatchCandidate {
    fn can_wait_until(&self, time: Instant) -> bool {
        self.deadline.is_none_or(|deadline| deadline >= time)
    }

    fn seconds_left(&self, now: Instant) -> f64 {
        self.deadline.map_or(f64::INFINITY, |deadline| deadline.saturating_duration_since(now).as_secs_f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: BatchCandidate =
        BatchCandidate { rows: 1, length: 1, max_batch_rows: 32, is_indivisible: false, deadline: None };

    /// Like ResNet-50 on a large card.
    fn latency(rows: usize, _: usize) -> Duration {
        Duration::from_micros(400 + 100 * rows as u64)
    }

    /// The index and the rows of each pick.
    fn picks_at(now: Instant, candidates: &[BatchCandidate], token_budget: usize) -> Vec<(usize, usize)> {
        let choice = choose_batch(candidates, token_budget, now, &latency);
        choice.picks.iter().map(|pick| (pick.index, pick.rows)).collect()
    }

    fn picks(candidates: &[BatchCandidate], token_budget: usize) -> Vec<(usize, usize)> {
        picks_at(Instant::now(), candidates, token_budget)
    }

    #[test]
    fn sizes_round_up_to_a_few() {
        let sizes = [1, 2, 3, 5, 9, 13, 17, 25, 33, 64];
        assert_eq!(sizes.map(round_up_batch_size), [1, 2, 4, 8, 12, 16, 24, 32, 48, 64]);
    }

    #[test]
    fn requests_are_taken_whole_and_in_order_and_only_an_oversized_one_is_split() {
        let rows = |rows| BatchCandidate { rows, ..ONE };
        assert_eq!(picks(&[rows(10), rows(2), rows(21), rows(1)], usize::MAX), [(0, 10), (1, 2)]);
        assert_eq!(picks(&[rows(70), rows(1)], usize::MAX), [(0, 32)]);
        assert_eq!(picks(&[ONE, BatchCandidate { max_batch_rows: 2, ..ONE }, ONE], usize::MAX), [(0, 1), (1, 1)]);
    }

    #[test]
    fn an_oversized_request_that_cannot_be_split_runs_alone() {
        let whole = |rows| BatchCandidate { rows, is_indivisible: true, ..ONE };
        assert_eq!(picks(&[whole(70), whole(1)], usize::MAX), [(0, 70)]);
        assert_eq!(picks(&[whole(1), whole(70)], usize::MAX), [(0, 1)]);
        assert_eq!(picks(&[BatchCandidate { length: 30, ..whole(8) }], 100), [(0, 8)]);
    }

    #[test]
    fn the_token_budget_counts_every_row_at_the_longest_length() {
        let text = |rows, length| BatchCandidate { rows, length, ..ONE };
        assert_eq!(picks(&[text(1, 10), text(1, 30), text(1, 5), text(1, 5)], 100), [(0, 1), (1, 1), (2, 1)]);
        assert_eq!(picks(&[text(8, 30)], 100), [(0, 3)]);
        assert_eq!(picks(&[text(2, 500)], 100), [(0, 1)]);
    }

    #[test]
    fn an_urgent_request_gets_a_small_batch_if_the_rest_can_wait() {
        let mut candidates = [ONE; 40];
        let now = Instant::now();
        candidates[0].deadline = Some(now + Duration::from_micros(1700));
        assert_eq!(picks_at(now, &candidates, usize::MAX), [(0, 1), (1, 1), (2, 1), (3, 1)]);
        candidates[0].deadline = Some(now + Duration::from_micros(600));
        assert_eq!(picks_at(now, &candidates, usize::MAX), [(0, 1)]);
    }

    #[test]
    fn at_twice_the_sustainable_rate_goodput_stays_at_its_peak() {
        let start = Instant::now();
        let timeout = Duration::from_millis(50);
        let peak_time_per_request = latency(32, 1) / 32;
        let mut arrivals = (0..).map(|index| start + peak_time_per_request * index / 2).peekable();
        let mut now = start;
        let mut queued = Vec::new();
        let mut on_time = 0;
        while now < start + Duration::from_secs(1) {
            let arrived = std::iter::from_fn(|| arrivals.next_if(|&arrival| arrival <= now));
            queued.extend(arrived.map(|arrival| BatchCandidate { deadline: Some(arrival + timeout), ..ONE }));
            queued.retain(|request| request.deadline >= Some(now + latency(1, 1)));
            let choice = choose_batch(&queued, usize::MAX, now, &latency);
            now += latency(choice.rows, 1);
            for pick in choice.picks.iter().rev() {
                on_time += u32::from(queued.remove(pick.index).deadline >= Some(now));
            }
        }
        assert!(peak_time_per_request * on_time > (now - start).mul_f64(0.98), "{on_time}");
    }
}
