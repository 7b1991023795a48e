//! The CPU behind the back-end trait.

use std::sync::Arc;
use std::time::Duration;

use super::host::Host;
use super::runner::CpuRunner;
use crate::backend::{Custodian, Device, DeviceDesc, DeviceStatus, Runner, Seams};
use crate::device::Precision;
use crate::error::Result;
use crate::graph::Graph;

/// The CPU as a device. Its memory budget is that of `host`, which the other devices' interpreters share.
pub fn open(desc: &DeviceDesc, host: Host) -> Result<Arc<dyn Device>> {
    Ok(Arc::new(CpuDevice { host, seams: desc.seams.clone(), stall_limit: desc.stall_limit }))
}

pub(super) struct CpuDevice {
    pub host: Host,
    pub seams: Arc<Seams>,
    /// How long a model waits for other runs to free their memory.
    pub stall_limit: Duration,
}

impl Device for CpuDevice {
    fn load_for(
        self: Arc<Self>,
        _: Custodian,
        graph: Arc<Graph>,
        precision: Option<Precision>,
    ) -> Result<Box<dyn Runner>> {
        Ok(Box::new(CpuRunner::new(self, graph, precision)?))
    }

    fn status(&self) -> DeviceStatus {
        self.host.budget().status()
    }
}
