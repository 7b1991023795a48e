//! Metrics and tracing spans, for the application's own recorder and subscriber.

mod metrics;
mod trace;

pub use self::metrics::{ModelMetrics, Outcome, Series};
pub use trace::Trace;
