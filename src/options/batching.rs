//! How a model's requests are merged, and how urgent one is.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::device::display_in_lower_case;

/// Which requests go first, within a model and among the models of a device. Lower ones are slowed, never starved.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Priority {
    /// For bulk work.
    Low,
    /// What a request has unless it says otherwise.
    #[default]
    Normal,
    /// For requests that someone is waiting for.
    High,
}

display_in_lower_case!(Priority);

impl Priority {
    pub(crate) const ALL: [Self; 3] = [Self::Low, Self::Normal, Self::High];
}

/// [`ModelSpec`](super::ModelSpec) says what each means.
#[derive(Clone, Debug)]
pub(crate) struct Batching {
    pub max_rows: usize,
    pub delay: Duration,
    pub independent: bool,
    /// The axis and the fill value, by input.
    pub padded: BTreeMap<String, (usize, f64)>,
    /// Ascending.
    pub buckets: Vec<usize>,
    pub tokens: usize,
}

impl Default for Batching {
    fn default() -> Self {
        let (delay, independent, padded, buckets) = Default::default();
        Self { max_rows: 32, delay, independent, padded, buckets, tokens: usize::MAX }
    }
}
