//! The routes for operators: `/metrics` for Prometheus, and the status page with its JSON.
//!
//! Both are built from the models that exist at the time of the request. They therefore need no `metrics` recorder, a
//! model's series disappear when it is unloaded, and no request can create a series.

mod metrics;
mod status;

pub use self::metrics::metrics;
pub use status::{StatusPage, status_json, status_page};
