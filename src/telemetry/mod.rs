//! Metrics, statistics as JSON, and tracing spans.
//!
//! [`catalogue`] defines every metric once. The engine pushes some of them to the application's `metrics` recorder, and
//! the server renders all of them for Prometheus.

pub mod catalogue;
#[cfg(any(feature = "capi", feature = "server"))]
pub mod json;
mod model;
#[cfg(feature = "server")]
pub mod prometheus;
mod series;
#[cfg(feature = "server")]
pub mod snapshot;
mod trace;

pub use model::{ModelMetrics, Outcome, StatsScope};
pub use series::Series;
pub use trace::Trace;
