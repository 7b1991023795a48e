//! The queued requests of one model, and the taking of a batch from them.
//!
//! A batch is formed while the one before it runs. So under overload that must not take longer for a longer queue: the
//! requests are kept in order, and only those at the front are looked at.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::batch_layout::BatchLayout;
use super::batching::{BatchCandidate, BatchChoice, Pick, choose_batch, round_up_batch_size};
use super::latency::BatchShape;
use super::packing::{round_up_texts, round_up_tokens};
use super::priority::Urgency;
use super::request::QueuedRequest;
use crate::collections;
use crate::options::Priority;

/// Once in this many batches the oldest request leads, whatever its priority or deadline.
const ANTI_STARVATION_PERIOD: u64 = 8;
/// The most requests that are considered for one batch.
const MAX_CANDIDATES: usize = 1024;

/// Some or all of a request's rows. A request with more rows than a batch may have is split.
#[derive(Clone)]
pub struct RequestRows {
    pub request: Arc<QueuedRequest>,
    pub rows: Range<usize>,
    /// The most rows of a batch that these may be in. The limit is lowered when a larger batch has failed.
    pub max_batch_rows: usize,
    /// The request's urgency, as last read.
    pub urgency: Urgency,
}

/// The requests that run together.
pub struct Batch {
    /// Never empty.
    pub parts: Vec<RequestRows>,
    /// The batch size, including rows that only pad it.
    pub rows: usize,
    /// The length to which every row is padded, or that of all rows together if they are packed.
    pub length: usize,
}

/// The conditions under which a batch is formed.
pub struct BatchLimits<'a> {
    /// `None` if the model's requests are not merged.
    pub layout: Option<&'a BatchLayout>,
    /// Pad a merged batch to one of a few sizes, so that it needs few plans.
    pub round_up_size: bool,
    /// When the batch can start on the device.
    pub start: Instant,
    /// How long after `start` a batch is likely to be answered.
    pub latency: &'a dyn Fn(BatchShape) -> Duration,
    /// The priority of the running batch that this one is to overtake. Only more urgent requests are then taken.
    pub overtaken: Option<Priority>,
}

/// What the next batch is likely to ask of the device.
pub struct BacklogSummary {
    /// The highest priority, the earliest deadline and the earliest arrival of any request.
    pub urgency: Urgency,
    /// The shape of the request that goes first.
    pub shape: BatchShape,
}

#[derive(Default)]
pub struct Backlog {
    /// In order of rank.
    parts: VecDeque<RequestRows>,
    /// Set if a part may have a new deadline, or may have been answered before its deadline.
    is_stale: bool,
    batches_taken: u64,
}

impl Batch {
    pub fn shape(&self) -> BatchShape {
        self.parts[0].request.shape.in_batch(self.rows, self.length)
    }
}

impl RequestRows {
    /// The shape of a batch of at most `max_rows` of these rows.
    fn shape(&self, max_rows: usize) -> BatchShape {
        let shape = &self.request.shape;
        let rows = self.rows.len().min(max_rows);
        shape.in_batch(
            rows,
            if shape.is_packed() { self.row_tokens()[..rows].iter().sum() } else { shape.padded_length },
        )
    }

    /// The tokens of each of these rows, or nothing unless they are packed.
    fn row_tokens(&self) -> &[usize] {
        self.request.shape.row_tokens.get(self.rows.clone()).unwrap_or_default()
    }

    /// The most rows of a batch that these are in, by their own limit and the model's.
    fn row_limit(&self, layout: Option<&BatchLayout>) -> usize {
        self.max_batch_rows.min(layout.map_or(1, |layout| layout.max_rows_for(&self.request.shape)))
    }

    /// Removes the first `count` rows, and returns them.
    fn split_off_front(&mut self, count: usize) -> Self {
        let start = self.rows.start;
        self.rows.start += count;
        Self { rows: start..start + count, ..self.clone() }
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn summary(&mut self) -> Option<BacklogSummary> {
        self.refresh();
        let first = self.parts.front()?;
        let deadline = self.parts.iter().filter_map(|part| part.urgency.deadline).min();
        let since = self.parts.iter().map(|part| part.urgency.since).min()?;
        let urgency = Urgency { priority: first.urgency.priority, deadline, since };
        Some(BacklogSummary { urgency, shape: first.shape(usize::MAX) })
    }

    /// Says whether a batch could hold no more than what is queued, so that waiting would not make it larger.
    pub fn fills_a_batch(&mut self, layout: &BatchLayout) -> bool {
        self.remove_answered();
        let queued_rows: usize = self.parts.iter().map(|part| part.rows.len()).sum();
        let queued_tokens: usize = self.parts.iter().flat_map(RequestRows::row_tokens).sum();
        self.parts.iter().any(|part| {
            let shape = &part.request.shape;
            if shape.is_packed() {
                return queued_rows >= part.row_limit(Some(layout)) || queued_tokens >= layout.token_budget;
            }
            let limit = part.row_limit(Some(layout)).min(layout.token_budget / shape.padded_length);
            shape.batch_key.is_none() || queued_rows >= limit
        })
    }

    /// Removes and returns the requests that would miss their deadlines even if they ran at once and alone.
    /// `min_latency` is a time that a batch will hardly beat. It is never over `horizon`, so it is not worked out for the
    /// requests that have longer than that, which are most of a long queue.
    pub fn shed_late(
        &mut self,
        limits: &BatchLimits,
        horizon: Duration,
        min_latency: &dyn Fn(BatchShape) -> Duration,
    ) -> Vec<RequestRows> {
        if self.is_stale {
            self.refresh();
        }
        let latest_end = limits.start + horizon;
        let mut late = Vec::new();
        for priority in Priority::ALL.into_iter().rev() {
            let first = self.parts.partition_point(|part| part.urgency.priority > priority);
            for (index, part) in (first..).zip(self.parts.range(first..)) {
                let deadline = part.urgency.deadline.filter(|_| part.urgency.priority == priority);
                let Some(deadline) = deadline.filter(|&deadline| deadline < latest_end) else { break };
                if deadline < limits.start + min_latency(part.shape(part.row_limit(limits.layout))) {
                    late.push(index);
                }
            }
        }
        self.remove(&late)
    }

    /// Takes the next batch: the most urgent request, and those that can merge with it. Call [`Self::shed_late`] first.
    ///
    /// `max_useful_rows` says how many rows like those of a request are worth running together.
    pub fn take_batch(
        &mut self,
        limits: &BatchLimits,
        max_useful_rows: &mut dyn FnMut(&QueuedRequest) -> usize,
    ) -> Option<Batch> {
        let is_in_turn = limits.overtaken.is_none();
        self.batches_taken += u64::from(is_in_turn);
        let oldest_first = is_in_turn && self.batches_taken.is_multiple_of(ANTI_STARVATION_PERIOD);
        let mut order: Box<dyn Iterator<Item = usize>> =
            if oldest_first { Box::new(self.indices_by_age()) } else { Box::new(0..self.parts.len()) };
        let first_index = order.next()?;
        let first = &self.parts[first_index];
        if Some(first.urgency.priority) <= limits.overtaken {
            return None;
        }
        let shape = &first.request.shape;
        let indices = self.mergeable_with(first_index, &mut order);

        let has_many_rows = indices.len() > 1 || first.rows.len() > 1;
        let useful_rows = if has_many_rows { max_useful_rows(&first.request) } else { usize::MAX };
        // The limit is put in tokens, because rows that are longer than the first take more memory each.
        let useful_tokens =
            useful_rows.saturating_mul(if shape.is_packed() { shape.length } else { shape.padded_length });
        let token_budget = limits.layout.map_or(usize::MAX, |layout| layout.token_budget).min(useful_tokens);
        let choose = if shape.is_packed() { Self::choose_packed } else { Self::choose_padded };
        let choice = choose(self, &indices, token_budget, limits);

        let picks = choice.picks.iter();
        let parts: Vec<_> = picks.map(|pick| self.parts[indices[pick.index]].split_off_front(pick.rows)).collect();
        let picked = choice.picks.iter().map(|pick| indices[pick.index]);
        let mut emptied: Vec<_> = picked.filter(|&index| self.parts[index].rows.is_empty()).collect();
        collections::sort(&mut emptied);
        self.remove(&emptied);
        Some(Batch { parts, rows: choice.rows, length: choice.length })
    }

    /// Chooses among the parts at `indices`. The choice has the batch's final rows and length.
    fn choose_padded(&self, indices: &[usize], token_budget: usize, limits: &BatchLimits) -> BatchChoice {
        let shape = &self.parts[indices[0]].request.shape;
        let candidate = |part: &RequestRows| BatchCandidate {
            rows: part.rows.len(),
            length: part.request.shape.padded_length,
            max_batch_rows: part.row_limit(limits.layout),
            is_indivisible: limits.layout.is_some_and(|layout| layout.keeps_requests_whole),
            deadline: part.urgency.deadline,
        };
        let candidates: Vec<_> = indices.iter().map(|&index| candidate(&self.parts[index])).collect();
        let padded = |rows| if limits.round_up_size { round_up_batch_size(rows) } else { rows };
        let latency = |rows, length| (limits.latency)(shape.in_batch(padded(rows), length));
        let choice = choose_batch(&candidates, token_budget, limits.start, &latency);
        let rows = if choice.picks.len() > 1 { padded(choice.rows).min(choice.max_rows) } else { choice.rows };
        BatchChoice { rows, ..choice }
    }

    /// As [`Self::choose_padded`], for packed texts. The policy sees each text as a request with a row for each token.
    /// So a batch is filled to its last text, and any request may be split between two texts.
    fn choose_packed(&self, indices: &[usize], token_budget: usize, limits: &BatchLimits) -> BatchChoice {
        let mut max_rows = usize::MAX;
        let mut owners = Vec::new();
        let mut candidates = Vec::new();
        for (owner, part) in indices.iter().map(|&index| &self.parts[index]).enumerate() {
            let limit = max_rows.min(part.row_limit(limits.layout));
            let Some(room @ 1..) = limit.checked_sub(candidates.len()) else { break };
            max_rows = limit;
            for &rows in part.row_tokens().iter().take(room) {
                let deadline = part.urgency.deadline;
                owners.push(owner);
                candidates.push(BatchCandidate {
                    rows,
                    length: 1,
                    max_batch_rows: usize::MAX,
                    is_indivisible: true,
                    deadline,
                });
            }
        }
        let shape = &self.parts[indices[0]].request.shape;
        let padded = |tokens| if limits.round_up_size { round_up_tokens(tokens) } else { tokens };
        let latency = |tokens, _| (limits.latency)(shape.in_batch(1, padded(tokens)));
        let by_text = choose_batch(&candidates, token_budget, limits.start, &latency);

        let texts = by_text.picks.len();
        let of_each_part = by_text.picks.chunk_by(|a, b| owners[a.index] == owners[b.index]);
        let picks = of_each_part.map(|texts| Pick { index: owners[texts[0].index], rows: texts.len() }).collect();
        let rows = if limits.round_up_size { round_up_texts(texts).min(max_rows) } else { texts };
        BatchChoice { picks, rows, length: padded(by_text.rows).min(token_budget.max(by_text.rows)), max_rows }
    }

    pub(super) fn push(&mut self, request: Arc<QueuedRequest>) {
        let rows = 0..request.shape.rows;
        let urgency = request.urgency();
        let index = self.parts.partition_point(|part| part.urgency.rank() <= urgency.rank());
        self.parts.insert(index, RequestRows { request, rows, max_batch_rows: usize::MAX, urgency });
    }

    pub(super) fn requeue(&mut self, parts: Vec<RequestRows>) {
        parts.into_iter().rev().for_each(|part| self.parts.push_front(part));
        self.refresh();
    }

    pub(super) fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    pub(super) fn clear(&mut self) -> Vec<Arc<QueuedRequest>> {
        self.parts.drain(..).map(|part| part.request).collect()
    }

    pub(super) fn remove_answered(&mut self) {
        self.parts.retain(|part| !part.request.is_answered());
    }

    /// Removes the parts at `indices`, which ascend. Only the parts before the last of them move.
    fn remove(&mut self, indices: &[usize]) -> Vec<RequestRows> {
        let mut end = indices.last().map_or(0, |last| last + 1);
        let mut removed = indices.iter().rev().peekable();
        for index in (0..end).rev() {
            if removed.next_if_eq(&&index).is_none() {
                end -= 1;
                self.parts.swap(index, end);
            }
        }
        self.parts.drain(..end).collect()
    }

    fn indices_by_age(&self) -> impl Iterator<Item = usize> + use<> {
        let mut ages: Vec<_> = self.parts.iter().map(|part| part.urgency.since).zip(0..).collect();
        ages.sort();
        ages.into_iter().map(|(_, index)| index)
    }

    /// `first_index`, and those of the `others` whose parts can share a batch with its own.
    fn mergeable_with(&self, first_index: usize, others: &mut dyn Iterator<Item = usize>) -> Vec<usize> {
        let first = &self.parts[first_index];
        let batch_key = &first.request.shape.batch_key;
        let can_merge = |&index: &usize| {
            let part = &self.parts[index];
            part.urgency.priority == first.urgency.priority && part.request.shape.batch_key == *batch_key
        };
        let max_count = if batch_key.is_some() { MAX_CANDIDATES } else { 1 };
        std::iter::once(first_index).chain(others.filter(can_merge)).take(max_count).collect()
    }

    /// Catches up with callers that have cancelled a request or set a deadline.
    fn refresh(&mut self) {
        self.parts.retain_mut(|part| {
            part.urgency = part.request.urgency();
            !part.request.is_answered()
        });
        self.parts.make_contiguous().sort_by_key(|part| part.urgency.rank());
        self.is_stale = false;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::scheduler::batch_layout::RequestShape;
    use crate::scheduler::request::RequestOptions;
    use crate::telemetry::Trace;

    const HOUR: Duration = Duration::from_secs(3600);

    /// The oldest request has 1,000 hours from `start`, and each later one has an hour less.
    fn backlog(start: Instant) -> Backlog {
        let mut backlog = Backlog::default();
        for hours in (1..=1000).rev() {
            let options = RequestOptions { deadline: Some(start + hours * HOUR), ..RequestOptions::default() };
            let span = Trace::new(tracing::Span::none());
            backlog.push(QueuedRequest::new(Vec::new(), RequestShape::unbatched(&[]), options, span));
        }
        backlog
    }

    fn limits(start: Instant) -> BatchLimits<'static> {
        BatchLimits { layout: None, round_up_size: false, start, latency: &|_| Duration::ZERO, overtaken: None }
    }

    #[test]
    fn shedding_estimates_only_the_requests_that_are_near_their_deadlines() {
        let start = Instant::now();
        let estimates = Cell::new(0);
        let min_latency = |_| {
            estimates.set(estimates.get() + 1);
            3 * HOUR
        };
        let late = backlog(start).shed_late(&limits(start), 5 * HOUR, &min_latency);
        assert_eq!((late.len(), estimates.get()), (2, 4));
    }

    #[test]
    fn the_requests_are_read_again_only_after_a_change() {
        let start = Instant::now();
        let mut backlog = backlog(start);
        backlog.parts[500].request.set_deadline(start);
        let shed =
            |backlog: &mut Backlog| backlog.shed_late(&limits(start + HOUR / 2), Duration::ZERO, &|_| Duration::ZERO);
        assert_eq!(shed(&mut backlog).len(), 0);
        backlog.mark_stale();
        assert_eq!(shed(&mut backlog).len(), 1);
    }

    #[test]
    fn the_parts_stay_in_order_of_rank_whichever_are_taken() {
        let start = Instant::now();
        let mut backlog = backlog(start);
        let hours_left = |part: &RequestRows| (part.urgency.deadline.unwrap() - start).as_secs() / HOUR.as_secs();
        let mut removed = Vec::from_iter(backlog.remove(&[1, 2, 5]).iter().map(hours_left));
        removed.sort();
        assert_eq!(removed, [2, 3, 6]);
        let mut take = || hours_left(&backlog.take_batch(&limits(start), &mut |_| usize::MAX).unwrap().parts[0]);
        let taken = [(); ANTI_STARVATION_PERIOD as usize].map(|()| take());
        assert_eq!(taken[..7], [1, 4, 5, 7, 8, 9, 10]);
        assert!(taken[7] > 11, "the eighth batch is that of the oldest");
        assert!(backlog.parts.iter().is_sorted_by_key(|part| part.urgency.rank()));
        assert_eq!(backlog.parts.len(), 989);
    }
}
