//! The bound on the memory of all requests, from their first byte until their model's queue takes over.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::failure::{Result, require};

/// What all requests share.
pub struct Incoming {
    bytes: AtomicUsize,
    limit: usize,
}

/// One request's share, given back when it is dropped. The default counts against no limit.
#[derive(Default)]
pub struct Room {
    all: Option<Arc<Incoming>>,
    bytes: usize,
}

impl Incoming {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicUsize::new(0), limit })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn room(self: &Arc<Self>) -> Room {
        Room { all: Some(self.clone()), bytes: 0 }
    }
}

impl Room {
    /// A request that is alone may pass the limit.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let Some(all) = self.all.as_ref().filter(|_| bytes > 0) else { return Ok(()) };
        let limit = all.limit.max(self.bytes + bytes);
        let taken = all.bytes.try_update(Relaxed, Relaxed, |total| Some(total + bytes).filter(|&sum| sum <= limit));
        require!(taken.is_ok(), Unavailable, "too many large requests are arriving at once; try again");
        self.bytes += bytes;
        Ok(())
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<()> {
        self.grow(bytes.saturating_sub(self.bytes))
    }

    /// Hands on so many of its bytes, or all if it has fewer.
    pub fn split(&mut self, bytes: usize) -> Self {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        Self { all: self.all.clone(), bytes }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if let Some(all) = self.all.as_ref().filter(|_| self.bytes > 0) {
            all.bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}
