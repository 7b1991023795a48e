//! Which of the waiting requests make the next batch.

use std::time::{Duration, Instant};

/// A request, or what is left of one.
#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub rows: usize,
    /// What it is padded to at least; 1 for a model that does not pad.
    pub length: usize,
    /// The most rows of a batch that it is in. With more rows of its own, it is split.
    pub limit: usize,
    pub deadline: Option<Instant>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// Places in the line, ascending, each with the number of its rows.
    pub picks: Vec<(usize, usize)>,
    pub rows: usize,
    pub length: usize,
    /// The most rows that the batch may be filled up to.
    pub limit: usize,
}

/// The few sizes that merged batches have, so that they need few plans: 1, 2, 4, 8, 12, 16, 24, 32, 48 and so on.
pub fn round_up(rows: usize) -> usize {
    let power = rows.next_power_of_two();
    if power >= 16 && rows <= power / 4 * 3 { power / 4 * 3 } else { power }
}

/// Takes from the front of `line`, which is not empty, as far as the limits and `tokens` (rows times length) allow.
///
/// A large batch takes longer, and may make the first requests late. Then the size is chosen by which most of the line
/// is on time: a small batch if the rest can wait, and under overload a full one of the requests that still have time.
/// `time` gives how long after `start` a batch of so many rows and such a length is answered.
pub fn choose(line: &[Entry], tokens: usize, start: Instant, time: impl Fn(usize, usize) -> Duration) -> Choice {
    // Runs vary, and a batch that is just too late is wasted whole.
    let safe = |rows, length| start + 2 * time(rows, length);
    let full = fill(line, usize::MAX, tokens, |_| true);
    let earliest = full.picks.iter().filter_map(|&(at, _)| line[at].deadline).min();
    if earliest.is_none_or(|deadline| deadline >= safe(full.rows, full.length)) {
        return full;
    }

    let full_time = time(full.rows, full.length);
    let on_time = |choice: &Choice| {
        let mut clock = start + time(choice.rows, choice.length);
        let mut served = choice.picks.len();
        let mut picked = choice.picks.iter().map(|pick| pick.0).peekable();
        for (_, entry) in line.iter().enumerate().filter(|(at, _)| picked.next_if_eq(at).is_none()) {
            if entry.deadline.is_none_or(|deadline| deadline >= clock + 2 * full_time) {
                clock += full_time.mul_f64(entry.rows as f64 / full.rows as f64);
                served += 1;
            }
        }
        served
    };
    let sizes = std::iter::successors(Some(1), |&rows| (rows < full.rows).then(|| round_up(rows + 1)));
    let others = sizes.map(|rows| {
        let end = safe(rows, full.length);
        fill(line, rows, tokens, |entry| entry.deadline.is_none_or(|deadline| deadline >= end))
    });
    let choices = [fill(&line[..1], usize::MAX, tokens, |_| true)].into_iter().chain(others);
    // Of equals, the one that begins earliest in the line, and then the largest.
    let rank = |choice: &Choice| (on_time(choice), std::cmp::Reverse(choice.picks[0].0), choice.rows);
    choices.filter(|choice| !choice.picks.is_empty()).max_by_key(rank).unwrap_or(full.clone())
}

fn fill(line: &[Entry], most: usize, tokens: usize, eligible: impl Fn(&Entry) -> bool) -> Choice {
    let mut choice = Choice { limit: usize::MAX, ..Choice::default() };
    for (at, entry) in line.iter().enumerate().filter(|(_, entry)| eligible(entry)) {
        let length = choice.length.max(entry.length);
        let limit = choice.limit.min(entry.limit).min(tokens / length.max(1)).max(1);
        let rows = if choice.picks.is_empty() { entry.rows.min(limit) } else { entry.rows };
        if choice.rows + rows > limit.min(most) {
            break;
        }
        choice.picks.push((at, rows));
        choice.rows += rows;
        choice.length = length;
        choice.limit = limit;
    }
    choice
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Entry = Entry { rows: 1, length: 1, limit: 32, deadline: None };

    /// Like ResNet-50 on a large card.
    fn time(rows: usize, _: usize) -> Duration {
        Duration::from_micros(400 + 100 * rows as u64)
    }

    fn picks(line: &[Entry], tokens: usize) -> Vec<(usize, usize)> {
        choose(line, tokens, Instant::now(), time).picks
    }

    #[test]
    fn sizes_round_up_to_a_few() {
        assert_eq!([1, 2, 3, 5, 9, 13, 17, 25, 33, 64].map(round_up), [1, 2, 4, 8, 12, 16, 24, 32, 48, 64]);
    }

    #[test]
    fn requests_are_taken_whole_and_in_order_and_only_an_oversized_one_is_split() {
        let rows = |rows| Entry { rows, ..ONE };
        assert_eq!(picks(&[rows(10), rows(2), rows(21), rows(1)], usize::MAX), [(0, 10), (1, 2)]);
        assert_eq!(picks(&[rows(70), rows(1)], usize::MAX), [(0, 32)]);
        assert_eq!(picks(&[ONE, Entry { limit: 2, ..ONE }, ONE], usize::MAX), [(0, 1), (1, 1)]);
    }

    #[test]
    fn the_token_budget_counts_every_row_at_the_longest_length() {
        let text = |rows, length| Entry { rows, length, ..ONE };
        assert_eq!(picks(&[text(1, 10), text(1, 30), text(1, 5), text(1, 5)], 100), [(0, 1), (1, 1), (2, 1)]);
        assert_eq!(picks(&[text(8, 30)], 100), [(0, 3)]);
        assert_eq!(picks(&[text(2, 500)], 100), [(0, 1)]);
    }

    #[test]
    fn an_urgent_request_gets_a_small_batch_if_the_rest_can_wait() {
        let mut line = [ONE; 40];
        let now = Instant::now();
        line[0].deadline = Some(now + Duration::from_micros(1700));
        assert_eq!(choose(&line, usize::MAX, now, time).picks, [(0, 1), (1, 1), (2, 1), (3, 1)]);
        line[0].deadline = Some(now + Duration::from_micros(600));
        assert_eq!(choose(&line, usize::MAX, now, time).picks, [(0, 1)]);
    }

    #[test]
    fn at_twice_the_sustainable_rate_goodput_stays_at_its_peak() {
        let start = Instant::now();
        let patience = Duration::from_millis(50);
        let peak = time(32, 1) / 32;
        let mut arrivals = (0..).map(|index| start + peak * index / 2).peekable();
        let mut now = start;
        let mut line = Vec::new();
        let mut served = 0;
        while now < start + Duration::from_secs(1) {
            let arrived = std::iter::from_fn(|| arrivals.next_if(|&made| made <= now));
            line.extend(arrived.map(|made| Entry { deadline: Some(made + patience), ..ONE }));
            line.retain(|entry| entry.deadline >= Some(now + time(1, 1)));
            let choice = choose(&line, usize::MAX, now, time);
            now += time(choice.rows, 1);
            served += choice.picks.iter().rev().filter(|pick| line.remove(pick.0).deadline >= Some(now)).count() as u32;
        }
        assert!(peak * served > (now - start).mul_f64(0.98), "{served}");
    }
}
