//! The CPU's memory budget, which the weights of its models and the runs of all interpreters share.
//!
//! A run never waits while it holds working memory: if it finds no room, it frees what it has, waits here, and starts
//! again. So all working memory comes free by itself, and a wait ends unless weights are in the way.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock};

use crate::backend::{Charge, DeviceStatus, MemoryAccount, over_budget};
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::process::deadline;

/// How often a wait looks again for room that was freed without notice.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A run may overtake a waiting one if it needs at most this fraction of the memory that the waiting one leaves.
const OVERTAKING_DIVISOR: u64 = 8;

/// A buffer pool whose spare buffers may be freed to make room for another run.
pub(super) trait SpareHolder: Send + Sync {
    /// Frees the spare buffers, and returns the bytes that they took.
    fn free_spares(&self) -> u64;
}

pub struct CpuBudget {
    account: Arc<MemoryAccount>,
    bytes: Option<u64>,
    /// The part of the account that does not come free when a run ends.
    weight_bytes: AtomicU64,
    pools: Mutex<Vec<Weak<dyn SpareHolder>>>,
    /// The first waiting run holds this lock. It is handed on in order of arrival.
    first_waiter: Mutex<()>,
    /// The bytes that the first waiter waits for, or 0.
    awaited_bytes: AtomicU64,
    /// The first waiter holds this lock while it looks for room, so that it misses no notification.
    retry_lock: Mutex<()>,
    run_ended: Condvar,
    /// Evicts the weights of one model on the CPU. Returns true if the total of weights can come down to the given
    /// bytes.
    evict: Box<dyn Fn(u64) -> bool + Send + Sync>,
    /// Runs that are evicting models hold this lock shared. No weights are loaded meanwhile, or a busy model would come
    /// straight back.
    evicting: RwLock<()>,
    /// How long [`charge_or_evict`](Self::charge_or_evict) waits.
    eviction_timeout: Duration,
}

/// Weights, or a sequence's state, that count against the budget until this is dropped.
pub struct WeightCharge {
    budget: Arc<CpuBudget>,
    charge: Charge,
}

impl CpuBudget {
    pub fn new(
        bytes: Option<u64>,
        eviction_timeout: Duration,
        evict: impl Fn(u64) -> bool + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self {
            account: MemoryAccount::new(bytes),
            bytes,
            weight_bytes: AtomicU64::new(0),
            pools: Mutex::default(),
            first_waiter: Mutex::default(),
            awaited_bytes: AtomicU64::new(0),
            retry_lock: Mutex::default(),
            run_ended: Condvar::new(),
            evict: Box::new(evict),
            evicting: RwLock::default(),
            eviction_timeout,
        })
    }

    pub fn unlimited() -> Arc<Self> {
        Self::new(None, Duration::ZERO, |_| false)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes.unwrap_or(u64::MAX)
    }

    pub(super) fn is_limited(&self) -> bool {
        self.bytes.is_some()
    }

    pub(super) fn status(&self) -> DeviceStatus {
        self.account.status()
    }

    /// Lets others take the spare buffers of `pool` when they find no room.
    pub(super) fn register(&self, pool: Weak<dyn SpareHolder>) {
        let mut pools = self.pools.lock();
        pools.retain(|pool| pool.strong_count() > 0);
        pools.push(pool);
    }

    pub(super) fn empty_charge(&self) -> Charge {
        self.account.empty_charge()
    }

    /// Charges `bytes` if there is room, or if freeing the pools' spare buffers makes room. The caller must not hold a
    /// pool's lock.
    pub(super) fn try_charge(&self, bytes: u64) -> Result<Charge> {
        let charged = self.account.charge(bytes);
        if charged.is_ok() || bytes > self.room_beside_weights() {
            return charged;
        }
        let pools: Vec<_> = self.pools.lock().iter().filter_map(Weak::upgrade).collect_small();
        let mut attempts = pools.iter().filter(|pool| pool.free_spares() > 0).map(|_| self.account.charge(bytes));
        attempts.find(Result::is_ok).unwrap_or_else(|| self.account.charge(bytes))
    }

    /// Returns true if a run that needs `bytes` may start now. A run that would delay a waiting one must wait behind
    /// it.
    pub(super) fn admits(&self, bytes: u64) -> bool {
        let awaited = self.awaited_bytes.load(Ordering::SeqCst);
        awaited == 0 || bytes <= self.room_beside_weights().saturating_sub(awaited) / OVERTAKING_DIVISOR
    }

    /// Charges `bytes`, after waiting up to `timeout` for other runs to end. Fails at once if weights are in the way.
    pub(super) fn charge(&self, bytes: u64, timeout: Duration) -> Result<Charge> {
        if self.admits(bytes)
            && let Ok(charge) = self.try_charge(bytes)
        {
            return Ok(charge);
        }
        self.ensure_room_beside_weights(bytes)?;
        let end = deadline(Instant::now(), timeout);
        let timed_out =
            || error!(OutOfMemory, "other runs on the CPU left no room for {bytes} bytes within {timeout:?}");
        let turn = self.first_waiter.try_lock_until(end).ok_or_else(timed_out)?;
        self.awaited_bytes.store(bytes, Ordering::SeqCst);
        let outcome = self.wait_for_room(bytes, end);
        self.awaited_bytes.store(0, Ordering::SeqCst);
        MutexGuard::unlock_fair(turn);
        outcome?.ok_or_else(timed_out)
    }

    /// Like [`charge`](Self::charge), but parks models on the CPU if their weights are in the way. Only models on other
    /// devices may call this: a model on the CPU could be the one that is asked to park.
    pub(super) fn charge_or_evict(&self, bytes: u64) -> Result<Charge> {
        let budget = self.bytes();
        ensure!(bytes <= budget, OutOfMemory, "it needs {bytes} bytes on the CPU, whose memory budget is {budget}");
        let end = deadline(Instant::now(), self.eviction_timeout);
        let mut evicting = None;
        loop {
            let charged = self.charge(bytes, end.saturating_duration_since(Instant::now()));
            if charged.is_ok() || Instant::now() >= end {
                return charged;
            }
            evicting.get_or_insert_with(|| self.evicting.read_recursive());
            if (self.evict)(budget - bytes) {
                std::thread::sleep(POLL_INTERVAL);
            } else {
                // The last model may have been parked just now.
                self.ensure_room_beside_weights(bytes)?;
            }
        }
    }

    /// Like [`charge`](Self::charge), for a model's weights and the working memory of its first run together.
    pub(super) fn charge_with_weights(
        self: &Arc<Self>,
        weight_bytes: u64,
        working_bytes: u64,
        timeout: Duration,
    ) -> Result<(WeightCharge, Charge)> {
        drop(self.evicting.try_write_for(self.eviction_timeout));
        let mut working = self.charge(weight_bytes.saturating_add(working_bytes), timeout)?;
        self.weight_bytes.fetch_add(weight_bytes, Ordering::SeqCst);
        Ok((WeightCharge { budget: self.clone(), charge: working.split_off(weight_bytes) }, working))
    }

    /// Wakes the first waiter, if there is one. The caller must not hold a pool's lock.
    pub(super) fn notify(&self) {
        if self.awaited_bytes.load(Ordering::SeqCst) > 0 {
            let _retrying = self.retry_lock.lock();
            self.run_ended.notify_one();
        }
    }

    /// Returns `None` if there is no room by `end`.
    fn wait_for_room(&self, bytes: u64, end: Instant) -> Result<Option<Charge>> {
        let mut retry_lock = self.retry_lock.lock();
        loop {
            self.ensure_room_beside_weights(bytes)?;
            let charge = self.try_charge(bytes).ok();
            if charge.is_some() || Instant::now() >= end {
                return Ok(charge);
            }
            self.run_ended.wait_for(&mut retry_lock, POLL_INTERVAL);
        }
    }

    fn room_beside_weights(&self) -> u64 {
        self.bytes().saturating_sub(self.weight_bytes.load(Ordering::SeqCst))
    }

    fn ensure_room_beside_weights(&self, bytes: u64) -> Result<()> {
        if bytes <= self.room_beside_weights() { Ok(()) } else { Err(over_budget(bytes, self.bytes())) }
    }
}

impl WeightCharge {
    pub fn empty(budget: &Arc<CpuBudget>) -> Self {
        Self { budget: budget.clone(), charge: budget.empty_charge() }
    }

    pub fn bytes(&self) -> u64 {
        self.charge.bytes()
    }

    /// Changes the charge to `bytes`. This never waits, and changes nothing if there is no room.
    pub fn resize(&mut self, bytes: u64) -> Result<()> {
        let earlier = self.charge.bytes();
        match bytes.checked_sub(earlier) {
            Some(more) => self.charge.absorb(self.budget.try_charge(more)?),
            None => drop(self.charge.split_off(earlier - bytes)),
        }
        self.budget.weight_bytes.fetch_add(bytes.wrapping_sub(earlier), Ordering::SeqCst);
        Ok(())
    }
}

impl Drop for WeightCharge {
    fn drop(&mut self) {
        self.budget.weight_bytes.fetch_sub(self.charge.bytes(), Ordering::SeqCst);
    }
}
