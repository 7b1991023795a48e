//! The Vulkan back end: `api` wraps the driver, `kernels` turns a plan's steps into launches, and the rest runs them.
//!
//! What belongs to a model cannot leave its thread:
//!
#![cfg_attr(feature = "testing", doc = include_str!("thread_bound.md"))]

mod api;
#[cfg(feature = "testing")]
mod compiler;
mod copying;
mod device;
mod guard;
mod kernels;
mod planner;
mod precompute;
mod program;
mod pulse;
mod runner;
mod saturation;
mod self_check;
mod slot;
mod transfer;
mod weights;

#[cfg(feature = "testing")]
pub use api::{Buffer, Commands, Listing, PipelineDesc, Shader, Stream, validation_messages};
pub use device::open;
#[cfg(feature = "testing")]
pub use {
    compiler::Compiler,
    kernels::{LANE_VARIANTS, MOST_VARIANTS, NORMED_VARIANTS},
    runner::VulkanRunner,
};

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
    Ok(api::Physical::all()?.into_iter().map(|physical| physical.adapter).collect())
}
