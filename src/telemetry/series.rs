//! Pushes values to the application's `metrics` recorder.
//!
//! A `metrics` handle stays inert if it was made before the application installed its recorder. A [`Series`] therefore
//! keeps only its key and looks the handle up at each use, which costs almost nothing when there is no recorder.

use std::sync::Arc;

use metrics::{Key, Label, Level, Metadata, with_recorder};

use super::catalogue::Metric;
use crate::collections::CollectSmall;

static METADATA: Metadata<'static> = Metadata::new("vkserve", Level::INFO, None);

/// One metric with one set of labels.
#[derive(Clone)]
pub struct Series(Key);

impl Series {
    pub fn new(metric: &Metric, labels: &[(&'static str, &str)]) -> Self {
        let labels: Vec<_> =
            labels.iter().map(|&(key, value)| Label::new(key, Arc::<str>::from(value))).collect_small();
        Self(Key::from_parts(metric.name, labels))
    }

    /// Adds 1 to a counter.
    pub fn increment(&self) {
        with_recorder(|recorder| recorder.register_counter(&self.0, &METADATA).increment(1));
    }

    /// Sets a gauge.
    pub fn set(&self, value: u64) {
        with_recorder(|recorder| recorder.register_gauge(&self.0, &METADATA).set(value as f64));
    }

    /// Adds a value to a histogram.
    pub fn record(&self, value: f64) {
        with_recorder(|recorder| recorder.register_histogram(&self.0, &METADATA).record(value));
    }
}
