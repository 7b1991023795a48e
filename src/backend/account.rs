//! A memory budget for a back end that has no allocator of its own to keep one.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::status::DeviceStatus;
use crate::error::{Error, Result, error};

pub struct MemoryAccount {
    budget: Option<u64>,
    used: AtomicU64,
    peak: AtomicU64,
}

/// Bytes that count as used until this is dropped.
pub struct Charge {
    account: Arc<MemoryAccount>,
    bytes: u64,
}

impl MemoryAccount {
    pub fn new(budget: Option<u64>) -> Arc<Self> {
        Arc::new(Self { budget, used: AtomicU64::new(0), peak: AtomicU64::new(0) })
    }

    pub fn charge(self: &Arc<Self>, bytes: u64) -> Result<Charge> {
        let mut charge = self.empty_charge();
        if charge.grow(bytes) { Ok(charge) } else { Err(over_budget(bytes, self.budget.unwrap_or(u64::MAX))) }
    }

    pub fn empty_charge(self: &Arc<Self>) -> Charge {
        Charge { account: self.clone(), bytes: 0 }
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

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Adds `bytes` if the budget has room for them, and says whether it had.
    pub fn grow(&mut self, bytes: u64) -> bool {
        let MemoryAccount { budget, used, peak } = &*self.account;
        let within = |used: u64| used.checked_add(bytes).filter(|&used| used <= budget.unwrap_or(u64::MAX));
        let Ok(before) = used.fetch_update(Ordering::SeqCst, Ordering::SeqCst, within) else { return false };
        peak.fetch_max(before + bytes, Ordering::SeqCst);
        self.bytes += bytes;
        true
    }

    /// Takes over another charge to the same account.
    pub fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }

    /// Moves up to `bytes` to a charge of their own.
    pub fn split_off(&mut self, bytes: u64) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { account: self.account.clone(), bytes }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.used.fetch_sub(self.bytes, Ordering::SeqCst);
    }
}

pub fn over_budget(bytes: u64, budget: u64) -> Error {
    error!(OutOfMemory, "the memory budget of {budget} bytes has no room for {bytes} more")
}
