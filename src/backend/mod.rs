//! The narrow view that actors have of a back end: a device that loads graphs, and a runner for each loaded graph.

mod account;
mod batched_input;
mod diagnostics;
mod faults;
mod host_share;
mod leaks;
mod runner;
#[cfg(feature = "testing")]
pub mod scripted;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub use account::{Account, Charge, over_budget};
pub use batched_input::BatchedInput;
pub use diagnostics::{Diagnostics, Overrides};
#[cfg(feature = "testing")]
pub use faults::Fault;
pub use faults::FaultSite;
pub use host_share::HostShare;
pub use leaks::{LiveObject, ObjectKind};
pub use runner::{HostMemory, IoSlot, Release, Runner, RunnerStatus, Shapes};

use crate::device::{Precision, Tier};
use crate::error::Result;
use crate::graph::Graph;
#[cfg(feature = "testing")]
pub use crate::stats::KernelTime;
use crate::weights::{OnRepack, SpillFile};

/// How to open a device.
#[derive(Clone, Debug)]
pub struct DeviceDesc {
    /// Where compiled pipelines are kept between processes.
    pub cache_dir: Option<PathBuf>,
    /// Use exactly this tier, or fail to open. By default a device uses the best that passes its self-check.
    pub tier: Option<Tier>,
    /// The longest that any wait on the driver may take. A device that exceeds it counts as lost.
    pub stall_limit: Duration,
    /// The most memory that a GPU reserves. By default that is most of what it has free.
    pub memory_budget: Option<u64>,
    /// For packed weights that a load has no memory for.
    pub spill: Arc<SpillFile>,
    pub diagnostics: Arc<Diagnostics>,
}

impl Default for DeviceDesc {
    fn default() -> Self {
        let stall_limit = Duration::from_secs(120);
        let spill = SpillFile::new(std::env::temp_dir());
        Self { cache_dir: None, tier: None, stall_limit, memory_budget: None, spill, diagnostics: Arc::default() }
    }
}

/// Each call starts up to a millisecond of empty work, after waiting for the last.
pub type KeepAlive = Box<dyn FnMut() -> Result<()>>;

/// An open device. Its supervisor owns it, and lends it to each model actor until that actor has been joined.
pub trait Device: Send + Sync {
    /// Prepares an optimised graph, which starts out parked. The runner stays on the calling thread, and frees all it
    /// holds when dropped. `precision` is what the user asked for, if anything.
    fn load_for(
        self: Arc<Self>,
        on_repack: OnRepack,
        graph: Arc<Graph>,
        precision: Option<Precision>,
    ) -> Result<Box<dyn Runner>>;

    /// The same, where no one else holds the graph.
    #[cfg(feature = "testing")]
    fn load(self: Arc<Self>, graph: Arc<Graph>, precision: Precision) -> Result<Box<dyn Runner>> {
        self.load_for(&drop, graph, Some(precision))
    }

    /// What keeps the device's clocks up, if it has any that fall. It stays on the calling thread.
    fn keep_alive(&self) -> Result<Option<KeepAlive>> {
        Ok(None)
    }

    /// Never blocks and never calls a driver.
    fn status(&self) -> DeviceStatus;
}

#[derive(Clone, Debug, Default)]
pub struct DeviceStatus {
    /// `None` on the CPU.
    pub tier: Option<Tier>,
    /// Why the device does less than it advertises.
    pub notes: Vec<String>,
    pub queues: usize,
    /// Bytes of device memory in use.
    pub memory_bytes: u64,
    /// Bytes that count against the budget, now and at most so far.
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    pub budget_bytes: Option<u64>,
    /// What the budget leaves to models.
    pub capacity_bytes: Option<u64>,
    /// Pipelines compiled so far, or read from the disk cache.
    pub pipelines: usize,
    /// Once true, every call fails with `DeviceLost`, and the device must be opened anew.
    pub lost: bool,
}
