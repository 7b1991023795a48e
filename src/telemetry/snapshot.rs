//! The state of a server at one scrape. The catalogue reads each metric's value from here.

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
    pub models: Vec<&'a ModelStats>,
    /// The name and the readiness of each model that is loaded or has failed to load.
    pub model_readiness: Vec<(&'a str, bool)>,
    /// The versions that are loaded or have failed to load.
    pub versions: Vec<VersionSnapshot<'a>>,
}

pub struct ProtocolSnapshot {
    pub name: &'static str,
    pub connections: u64,
    /// Each HTTP status with its number of responses.
    pub responses: Vec<(u16, u64)>,
}

pub struct VersionSnapshot<'a> {
    pub model: &'a str,
    /// The version's number, as its label.
    pub version: String,
    pub is_ready: bool,
    /// False for a model's only version, whose series would repeat the model's.
    pub is_one_of_several: bool,
    /// `None` if the version has failed to load.
    pub stats: Option<&'a ModelStats>,
}

impl ServerSnapshot<'_> {
    /// The versions that have series of their own.
    pub fn versions_of_several(&self) -> impl Iterator<Item = &VersionSnapshot<'_>> {
        self.versions.iter().filter(|version| version.is_one_of_several)
    }
}

impl VersionSnapshot<'_> {
    pub fn labels(&self) -> [(&str, &str); 2] {
        [("model", self.model), ("version", &self.version)]
    }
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
    ModelHistogram(fn(&ModelStats) -> &Histogram),
    /// A sample for each version that has a value and is one of several, with the labels `model` and `version`.
    Version(fn(&VersionSnapshot) -> Option<u64>),
    /// The buckets, the sum and the count for each loaded version that is one of several.
    VersionHistogram(fn(&ModelStats) -> &Histogram),
    /// A sample for each loaded version, with Triton's labels `model` and `version`. Only `--triton-metrics` shows these.
    Triton(fn(&ModelStats) -> u64),
    /// Samples with any other labels.
    Labelled(fn(&ServerSnapshot, SampleSink)),
}
