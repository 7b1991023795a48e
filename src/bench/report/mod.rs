//! The report of a benchmark run, and its three forms: text, JSON and HTML.

mod assemble;
mod fields;
mod html;
mod plot;
mod text;

pub use fields::{
    DeviceMemory, Latency, MemorySample, ModelReport, PhaseReport, QuantilePoint, Report, SweepReport, SweepStep,
    TimelinePoint,
};
