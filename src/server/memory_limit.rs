//! A counting semaphore for bytes that never waits. One bounds the requests that are arriving, and others bound the
//! responses that have not been sent.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use prost::bytes::Bytes;

use super::api_error::{Result, require};

/// A limit that many requests share.
pub struct MemoryLimit {
    used: AtomicUsize,
    capacity: usize,
    /// The error for a request that does not fit.
    message: &'static str,
}

/// One request's share of a limit, which is returned when the permit is dropped. The default permit has no limit.
#[derive(Default)]
pub struct MemoryPermit {
    limit: Option<Arc<MemoryLimit>>,
    bytes: usize,
}

impl MemoryLimit {
    pub fn new(capacity: usize, message: &'static str) -> Arc<Self> {
        Arc::new(Self { used: AtomicUsize::new(0), capacity, message })
    }

    pub fn used_bytes(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn empty_permit(self: &Arc<Self>) -> MemoryPermit {
        MemoryPermit { limit: Some(self.clone()), bytes: 0 }
    }
}

impl MemoryPermit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Takes `bytes` more, or fails as `Unavailable`. A permit may exceed the capacity while no other holds any bytes.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let Some(limit) = self.limit.as_ref().filter(|_| bytes > 0) else { return Ok(()) };
        let capacity = limit.capacity.max(self.bytes + bytes);
        let taken = limit.used.try_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|&sum| sum <= capacity));
        require!(taken.is_ok(), Unavailable, "{}", limit.message);
        self.bytes += bytes;
        Ok(())
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        self.grow(bytes.saturating_sub(self.bytes))
    }

    /// Moves up to `bytes` of this permit into a new one.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { limit: self.limit.clone(), bytes }
    }

    /// Takes a second permit from the same limit, even if that exceeds the capacity. This is for a copy that must be made
    /// before the original can be freed.
    pub fn overdraw(&self, bytes: usize) -> Self {
        if let Some(limit) = &self.limit {
            limit.used.fetch_add(bytes, Relaxed);
        }
        Self { limit: self.limit.clone(), bytes }
    }

    /// Wraps `bytes` so that they hold this permit until their last clone is dropped.
    pub fn attach_to(self, bytes: Bytes) -> Bytes {
        keep_with(bytes, self)
    }
}

impl Drop for MemoryPermit {
    fn drop(&mut self) {
        if let Some(limit) = self.limit.as_ref().filter(|_| self.bytes > 0) {
            limit.used.fetch_sub(self.bytes, Relaxed);
        }
    }
}

/// Wraps `bytes` so that `guard` is dropped together with their last clone.
pub fn keep_with(bytes: Bytes, guard: impl Send + 'static) -> Bytes {
    struct Guarded<G> {
        bytes: Bytes,
        _guard: G,
    }
    impl<G> AsRef<[u8]> for Guarded<G> {
        fn as_ref(&self) -> &[u8] {
            &self.bytes
        }
    }
    Bytes::from_owner(Guarded { bytes, _guard: guard })
}
