//! The CPU back end: an interpreter over strided values, in safe Rust.
//!
//! It needs no plan. The shape rules check each node's inputs and size its outputs as the node is reached. Views only
//! change a layout, and images stay channels-last from one layer to the next. Small work runs on the caller's thread;
//! the rest runs on the [`Host`]'s workers.

mod awake;
mod checked;
mod context;
mod device;
mod host;
mod interpreter;
mod memory;
mod number;
mod ops;
mod shares;
mod simd;
mod value;

pub use device::open;
pub use host::Host;
pub use interpreter::Interpreter;
