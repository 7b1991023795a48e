//! Counts an engine's live threads and GPU objects, so that the report of a shutdown shows any leak.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::collections::CollectSmall;

/// A kind of object whose lifetime is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ObjectKind {
    Thread,
    Runner,
    Device,
    Buffer,
    Pipeline,
    CommandPool,
    Fence,
}

impl ObjectKind {
    const ALL: [Self; 7] =
        [Self::Thread, Self::Runner, Self::Device, Self::Buffer, Self::Pipeline, Self::CommandPool, Self::Fence];
}

#[derive(Debug, Default)]
pub struct LeakCounter {
    live: [AtomicUsize; ObjectKind::ALL.len()],
}

impl LeakCounter {
    /// Counts one object as live until the token is dropped.
    pub fn track(self: &Arc<Self>, kind: ObjectKind) -> LiveObject {
        self.live[kind as usize].fetch_add(1, Ordering::SeqCst);
        LiveObject { counter: self.clone(), kind }
    }

    /// Each kind that has live objects, and how many.
    pub fn live(&self) -> Vec<(ObjectKind, usize)> {
        let count = |kind: ObjectKind| (kind, self.live[kind as usize].load(Ordering::SeqCst));
        ObjectKind::ALL.into_iter().map(count).filter(|&(_, count)| count > 0).collect_small()
    }
}

/// Keeps one object counted.
#[derive(Debug)]
pub struct LiveObject {
    counter: Arc<LeakCounter>,
    kind: ObjectKind,
}

impl Drop for LiveObject {
    fn drop(&mut self) {
        self.counter.live[self.kind as usize].fetch_sub(1, Ordering::SeqCst);
    }
}
