//! An open device, as its supervisor and its model actors see it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::diagnostics::Diagnostics;
use super::runner_traits::BackendRunner;
use super::status::DeviceStatus;
use crate::device::{Precision, Tier};
use crate::error::Result;
use crate::graph::Graph;
use crate::weights::{OnRepack, SpillFile};

/// How to open a device.
#[derive(Clone, Debug)]
pub struct DeviceDesc {
    /// Where compiled pipelines are kept between processes.
    pub cache_dir: Option<PathBuf>,
    /// Use exactly this tier, or fail to open. By default a device uses the best that passes its self-check.
    pub tier: Option<Tier>,
    /// Measure the tiles of a GPU's kernels, instead of trusting the cost model.
    pub tunes_kernels: bool,
    /// The longest that any wait on the driver may take. A device that exceeds it counts as lost.
    pub stall_limit: Duration,
    /// The most memory that a GPU reserves. By default that is most of what it has free.
    pub memory_budget: Option<u64>,
    /// Takes the packed weights that a load has no memory for.
    pub spill: Arc<SpillFile>,
    pub diagnostics: Arc<Diagnostics>,
}

impl Default for DeviceDesc {
    fn default() -> Self {
        let stall_limit = Duration::from_secs(120);
        let spill = SpillFile::new(std::env::temp_dir());
        Self {
            cache_dir: None,
            tier: None,
            tunes_kernels: false,
            stall_limit,
            memory_budget: None,
            spill,
            diagnostics: Arc::default(),
        }
    }
}

/// Each call starts up to a millisecond of empty work, after waiting for the last.
pub type KeepAlive = Box<dyn FnMut() -> Result<()>>;

/// An open device. Its supervisor owns it, and lends it to each model actor until that actor has been joined.
pub trait Device: Send + Sync {
    /// Prepares an optimised graph, whose weights start out parked. `precision` is what the user asked for, if anything.
    ///
    /// The runner stays on the calling thread, and frees all that it holds when dropped.
    fn create_runner(
        self: Arc<Self>,
        graph: Arc<Graph>,
        precision: Option<Precision>,
        on_repack: OnRepack,
    ) -> Result<Box<dyn BackendRunner>>;

    /// A runner for a graph that no one else holds.
    #[cfg(feature = "testing")]
    fn load(self: Arc<Self>, graph: Arc<Graph>, precision: Precision) -> Result<super::runner::Runner> {
        self.create_runner(graph, Some(precision), &drop).map(super::runner::Runner::new)
    }

    /// The means to keep the device's clocks up, if it has clocks that fall. The result stays on the calling thread.
    fn keep_alive(&self) -> Result<Option<KeepAlive>> {
        Ok(None)
    }

    /// Must not block or call a driver.
    fn status(&self) -> DeviceStatus;
}
