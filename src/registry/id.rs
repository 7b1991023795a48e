//! The numbers by which messages name models, replicas, device sessions and actors.

use std::sync::atomic::{AtomicU64, Ordering};

/// A number that is unique in the process, and larger than all earlier ones.
pub fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
