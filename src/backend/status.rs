//! What a device and a runner report of their memory, plans and fallbacks.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::device::{Precision, Tier};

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
    /// The part of the budget that is left to models.
    pub capacity_bytes: Option<u64>,
    /// The number of pipelines that have been compiled, or read from the disk cache.
    pub pipelines: usize,
    /// Once true, every call fails with `DeviceLost`, and the device must be opened anew.
    pub lost: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunnerStatus {
    /// The precision that the model really computes in.
    pub precision: Precision,
    /// `None` on the CPU.
    pub tier: Option<Tier>,
    /// The weights are not on the device.
    pub parked: bool,
    pub weight_bytes: u64,
    /// Activations and staging, as reserved now.
    pub working_bytes: u64,
    /// The part of `working_bytes` that counts against the CPU's budget.
    pub host_memory: HostMemory,
    /// The number of input shapes that have a plan at present.
    pub plans: usize,
    /// Those of them that have run, and whose kernels are still to be measured.
    pub untuned_plans: usize,
    /// The number of kernel launches in the latest plan.
    pub dispatches: usize,
    /// Runs in which a value was too large for the f16 that the user asked for.
    pub saturated_runs: u64,
    /// Every node that some plan left to the CPU, and every option that could not be honoured, each with its reason.
    pub fallbacks: Arc<[String]>,
}

impl RunnerStatus {
    /// All the memory that the runner holds.
    pub fn bytes(&self) -> u64 {
        self.weight_bytes + self.working_bytes
    }

    /// The working memory that only the runner itself can release.
    pub fn device_working_bytes(&self) -> u64 {
        self.working_bytes - self.host_memory.bytes
    }
}

/// An interpreter's working memory. It grows during a run, and other models take what is spare without asking.
#[derive(Clone, Debug, Default)]
pub struct HostMemory {
    /// The size when the status was taken.
    pub bytes: u64,
    gauge: Option<Arc<AtomicU64>>,
}

impl HostMemory {
    pub fn read(gauge: &Arc<AtomicU64>) -> Self {
        Self { bytes: gauge.load(Ordering::Relaxed), gauge: Some(gauge.clone()) }
    }

    pub fn bytes_now(&self) -> u64 {
        self.gauge.as_ref().map_or(0, |gauge| gauge.load(Ordering::Relaxed))
    }
}

impl PartialEq for HostMemory {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.gauge.as_ref().map(Arc::as_ptr) == other.gauge.as_ref().map(Arc::as_ptr)
    }
}
