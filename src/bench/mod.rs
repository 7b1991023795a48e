//! Puts models under load, and reports what their callers saw. `vkserve bench` is this module behind flags.
//!
//! ```no_run
//! use std::time::Duration;
//! use vkserve::bench::{Inputs, Scenario};
//! use vkserve::{Engine, ModelSpec};
//!
//! # fn main() -> vkserve::Result<()> {
//! let scenario = Scenario::open_loop(500.0)
//!     .model("minilm", ModelSpec::file("minilm.onnx"), 3.0)
//!     .model("resnet", ModelSpec::file("resnet50.onnx"), 1.0)
//!     .inputs(Inputs::new().shape("input_ids", [1, 128]))
//!     .timeout(Duration::from_millis(20));
//! let report = scenario.run(&Engine::builder().start()?, |progress| eprintln!("{progress}"))?;
//! println!("{report}");
//! # Ok(())
//! # }
//! ```
//!
//! It is built on the crate's public API alone.

mod check;
mod copies;
mod endpoint;
mod fleet;
mod flight;
mod host;
mod inputs;
mod monitor;
mod phase;
mod plan;
mod pool;
#[cfg(feature = "server")]
mod remote;
mod report;
mod scenario;
mod schedule;
mod stream;
mod sweep;
mod tally;
mod validate;

pub use inputs::Inputs;
#[cfg(feature = "server")]
pub use remote::Remote;
pub use report::{Latency, ModelReport, Report};
pub use scenario::Scenario;

use std::thread::{Builder, Scope, ScopedJoinHandle};

use crate::Result;
use crate::error::error;

fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    let thread = Builder::new().name("vkserve-bench".into()).spawn_scoped(scope, work);
    thread.map_err(|failure| error!(OutOfMemory, "cannot start a thread: {failure}"))
}

fn join<T>(thread: ScopedJoinHandle<'_, Result<T>>) -> Result<T> {
    thread.join().map_err(|_| error!(Internal, "a thread of the benchmark panicked"))?
}
