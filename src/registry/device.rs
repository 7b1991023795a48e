//! What any thread may know of a device without asking its supervisor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::id::next_id;
use crate::backend::{Device, DeviceStatus};
use crate::device::{Adapter, AdapterKind};
use crate::scheduler::DeviceGate;
use crate::stats::{DeviceStats, Health};
use crate::telemetry::{Series, catalogue};

/// The facts about a device that stay the same when it is rebuilt.
pub struct DeviceInfo {
    /// The device's place in the engine supervisor's list.
    pub index: usize,
    /// As in `cpu` or `vulkan:0`.
    pub id: String,
    /// `None` for the CPU.
    pub adapter: Option<Adapter>,
    pub stall_limit: Duration,
}

impl DeviceInfo {
    pub fn is_gpu(&self) -> bool {
        self.adapter.is_some()
    }

    /// Says whether the device computes without the CPU's cores, so that a spin-wait for it does not slow it down.
    pub fn is_hardware_gpu(&self) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.kind != AdapterKind::Software)
    }

    pub fn name(&self) -> &str {
        self.adapter.as_ref().map_or("CPU", |adapter| &adapter.name)
    }

    pub fn series(&self, metric: &catalogue::Metric) -> Series {
        Series::new(metric, &[("device", &self.id)])
    }
}

/// One opening of a device, under one supervisor. A rebuild starts a new session.
pub struct DeviceSession {
    pub id: u64,
    pub device: Arc<DeviceInfo>,
    /// Read under the lock and never cloned out, so that the supervisor's reference to the device is always the last.
    open: Mutex<Option<OpenDevice>>,
    is_lost: AtomicBool,
}

/// The parts of a supervisor's state that statistics are read from.
struct OpenDevice {
    device: Arc<dyn Device>,
    gate: Arc<DeviceGate>,
}

impl DeviceSession {
    pub fn new(device: Arc<DeviceInfo>) -> Arc<Self> {
        Arc::new(Self { id: next_id(), device, open: Mutex::new(None), is_lost: AtomicBool::new(false) })
    }

    pub fn mark_open(&self, device: Arc<dyn Device>, gate: Arc<DeviceGate>) {
        *self.open.lock() = Some(OpenDevice { device, gate });
    }

    pub fn mark_closed(&self) {
        *self.open.lock() = None;
    }

    /// The thread that finds a loss calls this before it answers any caller, so that health never lags behind an error.
    pub fn mark_lost(&self) {
        self.is_lost.store(true, Ordering::SeqCst);
    }

    pub fn is_marked_lost(&self) -> bool {
        self.is_lost.load(Ordering::SeqCst)
    }

    pub fn status(&self) -> DeviceStatus {
        let mut status = self.open.lock().as_ref().map(|open| open.device.status()).unwrap_or_default();
        status.lost |= self.is_marked_lost();
        status
    }

    pub fn update_memory_gauges(&self) {
        let status = self.status();
        self.device.series(catalogue::DEVICE_MEMORY_BYTES).set(status.memory_bytes);
        self.device.series(catalogue::DEVICE_RESERVED_BYTES).set(status.reserved_bytes);
    }

    fn waiting_actors(&self) -> usize {
        self.open.lock().as_ref().map_or(0, |open| open.gate.waiting())
    }
}

/// A device's health and history, as the engine supervisor last published them.
#[derive(Clone)]
pub struct DeviceRecord {
    pub info: Arc<DeviceInfo>,
    pub health: Health,
    /// The session that serves, or is about to.
    pub session: Option<Arc<DeviceSession>>,
    pub rebuilds: u64,
    pub last_failure: Option<String>,
}

impl DeviceRecord {
    pub fn stats(&self) -> DeviceStats {
        let status = self.session.as_ref().map(|session| session.status()).unwrap_or_default();
        DeviceStats {
            id: self.info.id.clone(),
            name: self.info.name().into(),
            adapter: self.info.adapter.clone(),
            health: if status.lost && self.health == Health::Ready { Health::Recovering } else { self.health },
            tier: status.tier,
            notes: status.notes,
            queues: status.queues,
            memory_bytes: status.memory_bytes,
            reserved_bytes: status.reserved_bytes,
            peak_reserved_bytes: status.peak_reserved_bytes,
            budget_bytes: status.budget_bytes,
            waiting: self.session.as_ref().map_or(0, |session| session.waiting_actors()),
            pipelines: status.pipelines,
            rebuilds: self.rebuilds,
            last_failure: self.last_failure.clone(),
        }
    }
}
