//! Request scheduling: admission, dynamic batching, deadlines, and which model submits to a device next.
//!
//! A request enters its model's [`Queue`] and waits in the `backlog`. The model actor takes a [`Batch`] from there,
//! as `batching` decides, and passes the device's [`DeviceGate`], as `priority` decides. All of this is plain data under
//! short locks. Nothing here starts a thread or calls a driver.

mod activity;
mod backlog;
mod batch_layout;
mod batching;
mod deadlines;
mod gate;
mod latency;
mod packing;
mod padding;
mod priority;
mod queue;
mod reply;
mod request;

pub use activity::DeviceActivity;
pub use backlog::{Batch, BatchLimits, RequestRows};
pub use batch_layout::{BatchLayout, RequestShape};
pub use deadlines::{Deadlines, Timer};
pub use gate::{DeviceGate, GatePermit};
pub use latency::{BatchGrowth, BatchTimes, LatencyModel};
pub use padding::scalar;
pub use priority::Urgency;
pub use queue::{Notifier, Queue, Refusal};
pub use reply::{Promise, Reply, engine_stopped};
pub use request::{QueuedRequest, RequestOptions};
