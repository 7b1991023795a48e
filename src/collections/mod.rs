//! Collecting, sorting and an ordered map for metadata such as shapes, names and nodes, written to compile quickly.
//!
//! The standard library compiles a highly tuned copy of each of these for every use. That pays for tensor data and for
//! large queues, and only slows the build for anything else.

mod collect;
mod sort;
mod sorted_map;

pub use collect::CollectSmall;
pub use sort::{keep_best, sort, sort_by, sort_by_key};
pub use sorted_map::SortedMap;
