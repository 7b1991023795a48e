//! The public handles: [`Engine`], [`Model`] and their calls. They route by name and check requests, and leave the rest to
//! the actors.
//!
//! A request starts in `request`, finds its model's version in `route` and a replica in `version`, and enters that
//! replica's [queue](crate::scheduler::Queue). A `sequence` and a `chain` make such requests on a caller's behalf.

mod builder;
mod chain;
mod core;
mod handle;
mod inline_task;
mod model;
mod outputs;
mod pending;
mod request;
mod rollout;
mod route;
mod route_table;
mod sequence;
#[cfg(any(feature = "pictures", feature = "text"))]
mod task_call;
mod version;

pub use builder::EngineBuilder;
pub use handle::Engine;
pub use model::Model;
pub use outputs::Outputs;
pub use pending::Pending;
pub use request::{Inference, Request};
pub use sequence::Sequence;
#[cfg(any(feature = "pictures", feature = "text"))]
pub(crate) use task_call::TaskCall;
