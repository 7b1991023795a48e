//! The requests that wait for one model, in the order in which it serves them.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::policy::{Entry, Urgency, choose, round_up};
use super::stacking::Stacking;
use super::ticket::Ticket;

/// Every so many batches the oldest request leads, whatever its priority or deadline, so that none starves.
const ELDEST_TURN: u64 = 8;
/// How many requests are considered for one batch.
const HORIZON: usize = 1024;

/// Some or all of a request's rows.
#[derive(Clone)]
pub struct Part {
    pub ticket: Arc<Ticket>,
    pub rows: Range<usize>,
    /// The most rows of a batch that it may be in. It is lowered when a larger one has failed.
    pub limit: usize,
    /// The ticket's, as last read.
    pub urgency: Urgency,
}

/// What runs together.
pub struct Batch {
    pub parts: Vec<Part>,
    /// With those that only fill it up.
    pub rows: usize,
    pub length: usize,
}

/// What a batch is formed under.
pub struct Outlook<'a> {
    pub stacking: Option<&'a Stacking>,
    /// Whether a merged batch is filled up to one of a few sizes.
    pub rounds: bool,
    pub start: Instant,
    /// How long after `start` a batch of so many input elements is answered.
    pub time: &'a dyn Fn(u64) -> Duration,
}

#[derive(Default)]
pub struct Backlog {
    parts: Vec<Part>,
    batches: u64,
}

impl Batch {
    pub fn size(&self) -> u64 {
        self.parts.first().map_or(0, |part| part.ticket.form.size(self.rows, self.length))
    }
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn extend(&mut self, tickets: impl Iterator<Item = Arc<Ticket>>) {
        let part = |ticket: Arc<Ticket>| Part {
            rows: 0..ticket.form.rows,
            limit: usize::MAX,
            urgency: ticket.urgency(),
            ticket,
        };
        self.parts.extend(tickets.map(part));
    }

    pub fn put_back(&mut self, parts: Vec<Part>) {
        self.parts.splice(..0, parts);
    }

    pub fn clear(&mut self) -> Vec<Arc<Ticket>> {
        self.parts.drain(..).map(|part| part.ticket).collect()
    }

    /// Forgets the requests that have been answered.
    pub fn sweep(&mut self) {
        self.parts.retain(|part| part.ticket.is_open());
    }

    /// The highest priority, the earliest deadline and the earliest arrival of any request, and the next one's size.
    pub fn survey(&mut self) -> Option<(Urgency, u64)> {
        self.refresh();
        let first = self.parts.iter().min_by_key(|part| part.urgency.rank())?;
        let urgencies = self.parts.iter().map(|part| part.urgency);
        let deadline = urgencies.clone().filter_map(|urgency| urgency.deadline).min();
        let since = urgencies.map(|urgency| urgency.since).min()?;
        let size = first.ticket.form.size(first.rows.len(), first.ticket.form.lengths.1);
        Some((Urgency { deadline, since, ..first.urgency }, size))
    }

    /// Whether a batch could hold no more than what waits.
    pub fn fills_a_batch(&mut self, stacking: &Stacking) -> bool {
        self.sweep();
        let rows: usize = self.parts.iter().map(|part| part.rows.len()).sum();
        self.parts.iter().any(|Part { ticket, limit, .. }| {
            let most = stacking.limit(&ticket.form).min(stacking.tokens / ticket.form.lengths.1).min(*limit);
            ticket.form.family.is_none() || rows >= most
        })
    }

    /// Takes the next batch, and the requests that could not be on time even if they ran at once and alone.
    ///
    /// `most_rows` says how many rows like those of a request are worth running together.
    pub fn take(
        &mut self,
        outlook: &Outlook,
        most_rows: &mut dyn FnMut(&Ticket) -> usize,
    ) -> (Option<Batch>, Vec<Part>) {
        self.refresh();
        self.parts.sort_by_key(|part| part.urgency.rank());
        let limit =
            |part: &Part| part.limit.min(outlook.stacking.map_or(1, |stacking| stacking.limit(&part.ticket.form)));
        let is_hopeless = |part: &mut Part| {
            let form = &part.ticket.form;
            let end = || outlook.start + (outlook.time)(form.size(part.rows.len().min(limit(part)), form.lengths.1));
            part.urgency.deadline.is_some_and(|deadline| deadline < end())
        };
        let hopeless = self.parts.extract_if(.., is_hopeless).collect();
        self.batches += 1;
        if self.batches.is_multiple_of(ELDEST_TURN) {
            self.parts.sort_by_key(|part| part.urgency.since);
        }
        let Some(lead) = self.parts.first() else { return (None, hopeless) };

        let form = &lead.ticket.form;
        let priority = lead.urgency.priority;
        let is_akin = |part: &Part| part.urgency.priority == priority && part.ticket.form.family == form.family;
        let most = if form.family.is_some() { HORIZON } else { 1 };
        let places: Vec<_> = (0..self.parts.len()).filter(|&at| is_akin(&self.parts[at])).take(most).collect();
        let has_many_rows = places.len() > 1 || lead.rows.len() > 1;
        let most_rows = if has_many_rows { most_rows(&lead.ticket) } else { usize::MAX };
        // Longer rows than the first take more memory each.
        let most_tokens = most_rows.saturating_mul(form.lengths.1);
        let tokens = outlook.stacking.map_or(usize::MAX, |stacking| stacking.tokens).min(most_tokens);
        let entry = |part: &Part| Entry {
            rows: part.rows.len(),
            length: part.ticket.form.lengths.1,
            limit: limit(part),
            deadline: part.urgency.deadline,
        };
        let line: Vec<_> = places.iter().map(|&at| entry(&self.parts[at])).collect();
        let rounded = |rows| if outlook.rounds { round_up(rows) } else { rows };
        let time = |rows, length| (outlook.time)(form.size(rounded(rows), length));
        let choice = choose(&line, tokens, outlook.start, time);

        let cut = |&(at, rows): &(usize, usize)| {
            let rest = &mut self.parts[places[at]];
            rest.rows.start += rows;
            Part { rows: rest.rows.start - rows..rest.rows.start, ..rest.clone() }
        };
        let parts: Vec<_> = choice.picks.iter().map(cut).collect();
        self.parts.retain(|part| !part.rows.is_empty());
        let rows = if parts.len() > 1 { rounded(choice.rows).min(choice.limit) } else { choice.rows };
        (Some(Batch { parts, rows, length: choice.length }), hopeless)
    }

    /// A caller may have cancelled its request, or set a deadline, since the last look.
    fn refresh(&mut self) {
        self.sweep();
        self.parts.iter_mut().for_each(|part| part.urgency = part.ticket.urgency());
    }
}
