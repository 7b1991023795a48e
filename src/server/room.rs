//! The bounds on the memory of requests until their model's queue has them, and of answers until they have been sent.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use prost::bytes::Bytes;

use super::failure::{Result, require};

/// A limit that many calls share.
pub struct ByteLimit {
    bytes: AtomicUsize,
    limit: usize,
    /// What a call is told if it does not fit.
    refusal: &'static str,
}

/// One call's share of a limit, given back when it is dropped. The default counts against no limit.
#[derive(Default)]
pub struct Room {
    all: Option<Arc<ByteLimit>>,
    bytes: usize,
}

impl ByteLimit {
    pub fn new(limit: usize, refusal: &'static str) -> Arc<Self> {
        Arc::new(Self { bytes: AtomicUsize::new(0), limit, refusal })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn room(self: &Arc<Self>) -> Room {
        Room { all: Some(self.clone()), bytes: 0 }
    }
}

impl Room {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A call that is alone may pass the limit.
    pub fn grow(&mut self, bytes: usize) -> Result<()> {
        let Some(all) = self.all.as_ref().filter(|_| bytes > 0) else { return Ok(()) };
        let limit = all.limit.max(self.bytes + bytes);
        let taken = all.bytes.try_update(Relaxed, Relaxed, |total| Some(total + bytes).filter(|&sum| sum <= limit));
        require!(taken.is_ok(), Unavailable, "{}", all.refusal);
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

    /// A further share of the same limit, for a copy that is needed to free this one. It is granted even over the limit.
    pub fn overdraw(&self, bytes: usize) -> Self {
        self.all.iter().for_each(|all| _ = all.bytes.fetch_add(bytes, Relaxed));
        Self { all: self.all.clone(), bytes }
    }

    /// The same `bytes`, which keep this room until their last holder drops them.
    pub fn attach_to(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        struct Counted<B> {
            bytes: B,
            _room: Room,
        }
        impl<B: AsRef<[u8]>> AsRef<[u8]> for Counted<B> {
            fn as_ref(&self) -> &[u8] {
                self.bytes.as_ref()
            }
        }
        Bytes::from_owner(Counted { bytes, _room: self })
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if let Some(all) = self.all.as_ref().filter(|_| self.bytes > 0) {
            all.bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}
