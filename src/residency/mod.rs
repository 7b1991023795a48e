//! Which models are resident: sharing a device's memory budget, LRU eviction, and the weights of parked models.
//!
//! A back end refuses an allocation that is over its budget. The device's [`MemoryArbiter`] then asks other models for
//! memory, in the order that `eviction` gives. A model that gives up its weights is parked, and [`ParkedWeights`] keeps
//! them in host memory or on disk.

mod arbiter;
mod eviction;
mod parked;

pub use arbiter::{Allocator, MemoryArbiter, MemoryHolder, Registration};
pub use parked::{ParkedEntry, ParkedWeights};
