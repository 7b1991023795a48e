//! A memory budget for a back end that has no allocator of its own to keep one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::DeviceStatus;
use crate::error::{Error, Result, error};

pub struct Account {
    budget: Option<u64>,
    used: AtomicU64,
    peak: AtomicU64,
}

/// Bytes that count as used until this is dropped.
pub struct Charge(Arc<Account>, u64);

impl Account {
    pub fn new(budget: Option<u64>) -> Arc<Self> {
        Arc::new(Self { budget, used: AtomicU64::new(0), peak: AtomicU64::new(0) })
    }

    pub fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge> {
        let budget = self.budget.unwrap_or(u64::MAX);
        let within = |used: u64| used.checked_add(bytes).filter(|&used| used <= budget);
        let before = self.used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, within);
        self.peak.fetch_max(before.map_err(|_| over_budget(bytes, budget))? + bytes, Ordering::SeqCst);
        Ok(Charge(self.clone(), bytes))
    }

    pub fn status(&self) -> DeviceStatus {
        let used = self.used.load(Ordering::SeqCst);
        DeviceStatus {
            memory_bytes: used,
            reserved_bytes: used,
            peak_reserved_bytes: self.peak.load(Ordering::SeqCst),
            budget_bytes: self.budget,
            capacity_bytes: self.budget,
            ..DeviceStatus::default()
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.0.used.fetch_sub(self.1, Ordering::SeqCst);
    }
}

pub fn over_budget(bytes: u64, budget: u64) -> Error {
    error!(OutOfMemory, "the memory budget of {budget} bytes has no room for {bytes} more")
}
