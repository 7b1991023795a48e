//! What any thread may know of a device without asking its supervisor.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::clocks::Activity;
use super::gate::Gate;
use super::residents::Residents;
use super::shared::Shared;
use crate::backend::{Device, DeviceStatus};
use crate::device::{Adapter, AdapterKind};
use crate::stats::{DeviceStats, Health};
use crate::telemetry::{Series, catalogue};

/// Which device this is. It stays the same when the device is rebuilt.
pub struct Identity {
    /// Its place in the director's list.
    pub slot: usize,
    pub id: String,
    /// `None` for the CPU.
    pub adapter: Option<Adapter>,
    pub stall_limit: Duration,
}

impl Identity {
    pub fn is_gpu(&self) -> bool {
        self.adapter.is_some()
    }

    /// Whether it computes without the CPU's cores, so that a thread can poll for it at no cost to it.
    pub fn is_hardware(&self) -> bool {
        self.adapter.as_ref().is_some_and(|adapter| adapter.kind != AdapterKind::Software)
    }

    pub fn name(&self) -> &str {
        self.adapter.as_ref().map_or("CPU", |adapter| &adapter.name)
    }

    pub fn series(&self, metric: &catalogue::Metric) -> Series {
        Series::new(metric, &[("device", &self.id)])
    }
}

/// One opening of a device.
pub struct Generation {
    pub serial: u64,
    pub identity: Arc<Identity>,
    pub gate: Arc<Gate>,
    pub residents: Arc<Residents>,
    pub activity: Arc<Activity>,
    /// Read under the lock and never cloned out, so that the supervisor's reference is always the last.
    device: Mutex<Option<Arc<dyn Device>>>,
    lost: AtomicBool,
}

impl Generation {
    pub fn new(serial: u64, identity: Arc<Identity>, shared: &Shared) -> Arc<Self> {
        let gate = Gate::new(identity.is_gpu(), shared.diagnostics.overrides.max_wait);
        let residents = if identity.is_gpu() { Arc::default() } else { shared.cpu_residents.clone() };
        Arc::new(Self {
            serial,
            identity,
            gate,
            residents,
            activity: Arc::default(),
            device: Mutex::new(None),
            lost: AtomicBool::new(false),
        })
    }

    pub fn show(&self, device: Option<Arc<dyn Device>>) {
        *self.device.lock() = device;
    }

    pub fn status(&self) -> DeviceStatus {
        let mut status = self.device.lock().as_ref().map(|device| device.status()).unwrap_or_default();
        status.lost |= self.lost.load(Ordering::SeqCst);
        status
    }

    /// Whoever finds out calls this before answering a caller, so that health never lags behind an error.
    pub fn mark_lost(&self) {
        self.lost.store(true, Ordering::SeqCst);
    }

    pub fn mirror_memory(&self) {
        let status = self.status();
        self.identity.series(catalogue::DEVICE_MEMORY_BYTES).set(status.memory_bytes);
        self.identity.series(catalogue::DEVICE_RESERVED_BYTES).set(status.reserved_bytes);
    }
}

/// A device's history, as the director last published it.
#[derive(Clone)]
pub struct DeviceRecord {
    pub identity: Arc<Identity>,
    pub health: Health,
    /// The opening that serves, or is about to.
    pub generation: Option<Arc<Generation>>,
    pub rebuilds: u64,
    pub last_failure: Option<String>,
}

impl DeviceRecord {
    pub fn stats(&self) -> DeviceStats {
        let status = self.generation.as_ref().map(|generation| generation.status()).unwrap_or_default();
        DeviceStats {
            id: self.identity.id.clone(),
            name: self.identity.name().into(),
            adapter: self.identity.adapter.clone(),
            health: if status.lost && self.health == Health::Ready { Health::Recovering } else { self.health },
            tier: status.tier,
            notes: status.notes,
            queues: status.queues,
            memory_bytes: status.memory_bytes,
            reserved_bytes: status.reserved_bytes,
            peak_reserved_bytes: status.peak_reserved_bytes,
            budget_bytes: status.budget_bytes,
            waiting: self.generation.as_ref().map_or(0, |generation| generation.gate.waiting()),
            pipelines: status.pipelines,
            rebuilds: self.rebuilds,
            last_failure: self.last_failure.clone(),
        }
    }
}
