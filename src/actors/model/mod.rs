//! The model actor. One replica is imported, loaded, run and freed here, on a thread that does nothing else.
//!
//! | File | Job |
//! |---|---|
//! | `actor` | handles the messages |
//! | `executor` | takes one batch through `batch` (forming it), `submit` (running it) and `respond` (answering it) |
//! | `loaded_model` | makes every call into the back end, and gets memory from the device's arbiter |

mod actor;
mod batch;
mod context;
mod executor;
mod loaded_model;
mod respond;
mod submit;
mod warm_up;

pub use actor::ModelActor;
pub use context::{DeviceLease, ModelActorContext};
