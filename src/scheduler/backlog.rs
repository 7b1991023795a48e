//! The queued requests of one model, and the taking of a batch from them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::batch_layout::BatchLayout;
use super::batching::{BatchCandidate, choose_batch, round_up_batch_size};
use super::latency::BatchShape;
use super::priority::Urgency;
use super::request::QueuedRequest;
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
    /// The length to which every row is padded.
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
    parts: Vec<RequestRows>,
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
        shape.in_batch(self.rows.len().min(max_rows), shape.padded_length)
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
        let first = self.parts.iter().min_by_key(|part| part.urgency.rank())?;
        let deadline = self.parts.iter().filter_map(|part| part.urgency.deadline).min();
        let since = self.parts.iter().map(|part| part.urgency.since).min()?;
        let urgency = Urgency { priority: first.urgency.priority, deadline, since };
        Some(BacklogSummary { urgency, shape: first.shape(usize::MAX) })
    }

    /// Says whether a batch could hold no more than what is queued, so that waiting would not make it larger.
    pub fn fills_a_batch(&mut self, layout: &BatchLayout) -> bool {
        self.remove_answered();
        let queued_rows: usize = self.parts.iter().map(|part| part.rows.len()).sum();
        self.parts.iter().any(|part| {
            let shape = &part.request.shape;
            let limit = part.row_limit(Some(layout)).min(layout.token_budget / shape.padded_length);
            shape.batch_key.is_none() || queued_rows >= limit
        })
    }

    /// Removes and returns the requests that would miss their deadlines even if they ran at once and alone.
    /// `min_latency` is a time that a batch will hardly beat.
    pub fn shed_late(
        &mut self,
        limits: &BatchLimits,
        min_latency: &dyn Fn(BatchShape) -> Duration,
    ) -> Vec<RequestRows> {
        self.refresh();
        let is_late = |part: &mut RequestRows| {
            let end = || limits.start + min_latency(part.shape(part.row_limit(limits.layout)));
            part.urgency.deadline.is_some_and(|deadline| deadline < end())
        };
        self.parts.extract_if(.., is_late).collect()
    }

    /// Takes the next batch: the most urgent request, and those that can merge with it.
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
        self.parts.sort_by_key(|part| (oldest_first.then_some(part.urgency.since), part.urgency.rank()));
        let first = self.parts.first().filter(|first| Some(first.urgency.priority) > limits.overtaken)?;
        let shape = &first.request.shape;
        let indices = self.mergeable_with(first);

        let has_many_rows = indices.len() > 1 || first.rows.len() > 1;
        let useful_rows = if has_many_rows { max_useful_rows(&first.request) } else { usize::MAX };
        // The limit is put in tokens, because rows that are longer than the first take more memory each.
        let useful_tokens = useful_rows.saturating_mul(shape.padded_length);
        let token_budget = limits.layout.map_or(usize::MAX, |layout| layout.token_budget).min(useful_tokens);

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

        let picks = choice.picks.iter();
        let parts: Vec<_> = picks.map(|pick| self.parts[indices[pick.index]].split_off_front(pick.rows)).collect();
        self.parts.retain(|part| !part.rows.is_empty());
        let rows = if parts.len() > 1 { padded(choice.rows).min(choice.max_rows) } else { choice.rows };
        Some(Batch { parts, rows, length: choice.length })
    }

    pub(super) fn push(&mut self, request: Arc<QueuedRequest>) {
        let rows = 0..request.shape.rows;
        let urgency = request.urgency();
        self.parts.push(RequestRows { request, rows, max_batch_rows: usize::MAX, urgency });
    }

    pub(super) fn requeue(&mut self, parts: Vec<RequestRows>) {
        self.parts.splice(..0, parts);
    }

    pub(super) fn clear(&mut self) -> Vec<Arc<QueuedRequest>> {
        self.parts.drain(..).map(|part| part.request).collect()
    }

    pub(super) fn remove_answered(&mut self) {
        self.parts.retain(|part| !part.request.is_answered());
    }

    /// The indices of the parts that can share a batch with `first`, which is among them.
    fn mergeable_with(&self, first: &RequestRows) -> Vec<usize> {
        let batch_key = &first.request.shape.batch_key;
        let can_merge = |&index: &usize| {
            let part = &self.parts[index];
            part.urgency.priority == first.urgency.priority && part.request.shape.batch_key == *batch_key
        };
        let max_count = if batch_key.is_some() { MAX_CANDIDATES } else { 1 };
        (0..self.parts.len()).filter(can_merge).take(max_count).collect()
    }

    /// Catches up with callers that have cancelled a request or set a deadline.
    fn refresh(&mut self) {
        self.remove_answered();
        for part in &mut self.parts {
            part.urgency = part.request.urgency();
        }
    }
}
