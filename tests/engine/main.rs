//! The engine through its public API: on the CPU, on scripted GPUs, and on a Vulkan device if there is one.

#[path = "../common/mod.rs"]
mod common;

mod bad_input;
mod batching;
mod calls;
mod chains;
mod devices;
mod faults;
mod hang_cache;
mod hangs;
mod keep_alive;
mod memory;
mod observing;
mod preemption;
mod residency;
mod rig;
mod scheduling;
mod sequences;
mod shutdown;
mod soak;
mod stages;
mod stalls;
mod threads;
mod tiling;
mod tuning;
mod versions;
