//! A load generator: puts models under open-loop or closed-loop traffic, and reports throughput, goodput and latency.
//! `vkserve bench` is the command line of this module.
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
//! The module uses only the crate's public API.

mod check;
mod definition;
mod endpoint;
mod generator;
mod in_flight;
mod inputs;
mod model_set;
mod monitor;
mod perturb;
mod phase;
mod recorder;
#[cfg(feature = "server")]
mod remote;
mod report;
mod request_pool;
mod scenario;
mod schedule;
mod sweep;
mod system;
mod text;
mod threads;
mod validate;

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use check::deviation;
pub use inputs::Inputs;
#[cfg(feature = "server")]
pub use remote::Remote;
pub use report::{Latency, ModelReport, Report};
pub use scenario::Scenario;
pub use text::TextShape;
