//! The CPU as an implementation of the back ends' [`Device`] trait.

use std::sync::Arc;

use super::resources::CpuResources;
use super::runner::CpuRunner;
use super::thread_pool::CpuPool;
use crate::backend::{BackendRunner, Device, DeviceDesc, DeviceStatus};
use crate::device::Precision;
use crate::error::Result;
use crate::graph::Graph;
use crate::weights::OnRepack;

/// Opens the CPU as a device. Its memory budget is that of `cpu_pool`, which the other devices' interpreters share.
pub fn open(desc: &DeviceDesc, cpu_pool: CpuPool) -> Result<Arc<dyn Device>> {
    let resources = CpuResources { cpu_pool, diagnostics: desc.diagnostics.clone(), stall_limit: desc.stall_limit };
    Ok(Arc::new(CpuDevice { resources: Arc::new(resources) }))
}

struct CpuDevice {
    resources: Arc<CpuResources>,
}

impl Device for CpuDevice {
    fn create_runner(
        self: Arc<Self>,
        graph: Arc<Graph>,
        precision: Option<Precision>,
        on_repack: OnRepack,
    ) -> Result<Box<dyn BackendRunner>> {
        Ok(Box::new(CpuRunner::new(self.resources.clone(), graph, precision, on_repack)?))
    }

    fn status(&self) -> DeviceStatus {
        self.resources.cpu_pool.budget().status()
    }
}
