//! Puts models under load, and reports what their callers saw. `vkserve bench` is this module behind flags.
//!
//! ```
//! use std::time::Duration;
//! use vkserve::bench::{Inputs, Scenario};
//! use vkserve::{Engine, ModelSpec};
//!
//! let scenario = Scenario::open_loop(200.0)
//!     .model("wine", ModelSpec::file("src/cli/demo/models/wine.onnx"), 3.0)
//!     .model("biopsy", ModelSpec::file("src/cli/demo/models/biopsy.onnx"), 1.0)
//!     .inputs(Inputs::new().shape("x", [4, 13]))
//!     .warm_up(Duration::ZERO)
//!     .duration(Duration::from_millis(200));
//! let report = scenario.run(&Engine::builder().start()?, |progress| eprintln!("{progress}"))?;
//! println!("{report}");
//! assert!(report.models.iter().all(|model| model.wrong + model.failed == 0));
//! # Ok::<(), vkserve::Error>(())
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
