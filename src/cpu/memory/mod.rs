//! The working memory of CPU runs: buffers that are recycled between nodes and runs, and counted against the budget.

mod alloc;
mod buffer;
mod buffer_pool;
mod working;

pub use alloc::{CACHE_LINE, counted_bytes, try_filled, try_with_capacity};

pub use buffer::PooledBuffer;
pub use working::WorkingMemory;
