//! The interface between the actors and a back end: a [`Device`] that loads graphs, and a [`Runner`] for each loaded graph.

mod account;
mod batched_input;
mod device;
mod diagnostics;
mod faults;
mod host_share;
mod leaks;
mod run_control;
mod runner;
mod runner_traits;
#[cfg(feature = "testing")]
pub mod scripted;
mod status;

pub use account::{Charge, MemoryAccount, over_budget};
pub use batched_input::{BatchedInput, shapes_of};
pub use device::{Device, DeviceDesc, KeepAlive};
pub use diagnostics::{Diagnostics, TestOverrides};
#[cfg(feature = "testing")]
pub use faults::Fault;
pub use faults::FaultSite;
pub use host_share::HostShare;
pub use leaks::{LiveObject, ObjectKind};
pub use run_control::RunControl;
pub use runner::{Allocated, Bound, Finished, NeedsMemory, NeedsPlan, RunDriver, RunStep, Runner, Staged, Submitted};
pub use runner_traits::{BackendRunner, BatchExecution, IoSlot, ModelMemory, Planning, Release, RunProgress, Shapes};
pub use status::{DeviceStatus, HostMemory, RunnerStatus};

#[cfg(feature = "testing")]
pub use crate::stats::KernelTime;
