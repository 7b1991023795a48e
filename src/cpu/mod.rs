//! The CPU back end: an interpreter over strided tensors, in safe Rust.
//!
//! There is no execution plan. When the interpreter reaches a node, the shape rules check its inputs and size its
//! outputs. Views only change a layout, and images stay channels-last from one layer to the next. Small operators run
//! on the caller's thread, and the others on the workers of the [`CpuPool`].
//!
//! A run goes from `runner` through `interpreter`, `executor` and `checked` to a kernel in `ops`.

mod background;
mod budget;
mod checked;
mod codes;
mod context;
mod copy;
mod device;
mod estimate;
mod evaluate;
mod executor;
mod interpreter;
mod loops;
mod memory;
mod number;
mod ops;
mod preemption;
mod read_counts;
mod repetition;
mod resources;
mod runner;
mod simd;
mod spin;
mod thread_pool;
mod tiles;
mod transpose;
mod value;
mod vnni;
mod work_queues;
mod workers;

pub use budget::{CpuBudget, WeightCharge};
pub use device::open;
pub use interpreter::Interpreter;
pub use thread_pool::CpuPool;
