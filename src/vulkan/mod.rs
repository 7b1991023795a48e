//! The Vulkan back end. `api` wraps the driver, and `kernels` chooses a kernel for each step of a plan. `ptx` writes
//! the Hopper tier's kernels. `program_builder` prepares a model for a set of input shapes, and `runner` runs it.
//!
//! A model's Vulkan objects cannot leave its thread:
//!
#![cfg_attr(feature = "testing", doc = include_str!("thread_bound.md"))]

mod api;
#[cfg(feature = "testing")]
mod compiler;
mod counters;
mod device;
mod device_weights;
mod dispatch;
mod gpu_run;
mod guard;
mod header;
mod host_copy;
mod io_map;
mod keep_alive;
mod kernels;
mod measured_tiles;
mod precompute;
mod program;
mod program_builder;
mod program_cache;
mod ptx;
mod resources;
mod runner;
mod self_check;
mod tuner;
mod weight_uploader;
mod workspace;

#[cfg(feature = "testing")]
pub use api::{Buffer, CommandBuffer, CompilerListing, KernelCode, PipelineDesc, Shader, Stream, validation_messages};
pub use device::open;
#[cfg(feature = "testing")]
pub use {
    compiler::Compiler,
    kernels::{
        ATTENTION_VARIANTS, FUSED_NORM_VARIANTS, INTEGER_VARIANTS, MAX_VARIANTS, MMA_VARIANTS, WGMMA_VARIANTS,
        ptx_samples,
    },
    runner::VulkanRunner,
};

use crate::collections::CollectSmall;
use crate::device::Adapter;
use crate::error::Result;
use crate::process::DriverCall;

/// Every Vulkan device of this machine. Fails with `DeviceUnavailable` if there is no loader or no driver.
pub fn adapters() -> Result<Vec<Adapter>> {
    let _call = DriverCall::begin()?;
    list_adapters()
}

/// [`adapters`] for an engine's own thread, which the exit hook already waits for.
pub(crate) fn list_adapters() -> Result<Vec<Adapter>> {
    Ok(api::PhysicalDevice::all()?.into_iter().map(|physical| physical.adapter).collect_small())
}
