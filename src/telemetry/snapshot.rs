//! The state of a server at one scrape. The catalogue reads each metric's value from here.

use std::time::Duration;

use crate::stats::{DeviceStats, EngineStats, Histogram, ModelStats};

pub struct ServerSnapshot<'a> {
    pub is_ready: bool,
    pub engine: &'a EngineStats,
    pub loads_succeeded: u64,
    pub loads_failed: u64,
    pub incoming_bytes: usize,
    pub outgoing_bytes: usize,
    pub protocols: Vec<ProtocolSnapshot>,
    /// The models that are loaded.
    pub models: Vec<ModelSnapshot<'a>>,
    /// The name and the readiness of each model that is loaded or has failed to load.
    pub model_readiness: Vec<(&'a str, bool)>,
}

pub struct ProtocolSnapshot {
    pub name: &'static str,
    pub connections: u64,
    /// Each HTTP status with its number of responses.
    pub responses: Vec<(u16, u64)>,
}

pub struct ModelSnapshot<'a> {
    pub stats: &'a ModelStats,
    /// The latencies of successful requests, from their headers to their outputs.
    pub request_seconds: &'a Histogram,
    /// The exact sum of those latencies.
    pub request_time: Duration,
}

/// Receives a metric's samples, each as its labels and its value.
pub type SampleSink<'a> = &'a mut dyn FnMut(&[(&str, &str)], u64);

/// How a metric's value is read from a [`ServerSnapshot`], which also decides its labels.
#[derive(Clone, Copy)]
pub enum Reading {
    /// One sample without labels.
    Server(fn(&ServerSnapshot) -> u64),
    /// A sample for each device that has a value, with the label `device`.
    Device(fn(&DeviceStats) -> Option<u64>),
    /// A sample for each loaded model, with the label `model`.
    Model(fn(&ModelStats) -> u64),
    /// The buckets, the sum and the count for each loaded model, with the label `model`.
    ModelHistogram(for<'a> fn(&ModelSnapshot<'a>) -> &'a Histogram),
    /// A sample for each loaded model, with Triton's labels `model` and `version`. Only `--triton-metrics` shows these.
    Triton(fn(&ModelSnapshot) -> u64),
    /// Samples with any other labels.
    Labelled(fn(&ServerSnapshot, SampleSink)),
}
