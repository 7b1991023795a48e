//! Keeps a few of a call's jobs under way at a time, so that a large call holds little beside its inputs and its answer.

use std::collections::VecDeque;

/// This many jobs keep a GPU busy while the oldest one's results are collected.
const JOBS_UNDER_WAY: usize = 16;

/// Yields what an iterator that starts jobs yields, and has it start some ahead.
pub struct Window<I: Iterator> {
    started: VecDeque<I::Item>,
    rest: I,
}

impl<I: Iterator> Window<I> {
    /// Starts the first jobs at once.
    pub fn start(mut jobs: I) -> Self {
        Self { started: jobs.by_ref().take(JOBS_UNDER_WAY).collect(), rest: jobs }
    }
}

impl<I: Iterator> Iterator for Window<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        self.started.extend(self.rest.next());
        self.started.pop_front()
    }
}
