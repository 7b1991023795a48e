//! The options for dynamic batching, and a request's priority.

use std::time::Duration;

use crate::collections::SortedMap;
use crate::device::display_in_lower_case;

/// Decides which requests run first, within a model and among the models of a device. A lower priority is delayed, but
/// never starved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Priority {
    /// For bulk work.
    Low,
    /// The default.
    #[default]
    Normal,
    /// For requests that someone is waiting for.
    High,
}

display_in_lower_case!(Priority);

impl Priority {
    pub(crate) const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];
}

/// The methods of [`ModelSpec`](crate::ModelSpec) document these fields.
#[derive(Clone, Debug, Default)]
pub(crate) struct Batching {
    pub max_rows: Option<usize>,
    pub delay: Duration,
    pub independent: bool,
    /// The padded axis and the fill value of each padded input.
    pub padded: SortedMap<String, (usize, f64)>,
    /// The length buckets, in ascending order.
    pub buckets: Vec<usize>,
    /// The token budget.
    pub tokens: Option<usize>,
}
