//! The CPU back end: an interpreter over strided values, in safe Rust.
//!
//! It needs no plan. The shape rules check each node's inputs and size its outputs as the node is reached. Views only
//! change a layout, and images stay channels-last from one layer to the next. Small work runs on the caller's thread;
//! the rest runs on the [`CpuPool`]'s workers.

mod awake;
mod budget;
mod checked;
mod context;
mod device;
mod estimate;
mod interpreter;
mod memory;
mod number;
mod ops;
mod pool;
mod runner;
mod shares;
mod simd;
mod thread_pool;
mod tiles;
mod value;

pub use budget::CpuBudget;
pub use device::open;
pub use interpreter::Interpreter;
pub use thread_pool::CpuPool;
