//! Safe wrappers over Vulkan, each a small type that frees itself. All of the back end's `unsafe` is here.
//!
//! What belongs to a device ([`DeviceContext`], [`Pipelines`]) is shared between threads. What belongs to a model ([`Buffer`],
//! [`Stream`], [`CommandBuffer`]) is not `Send`. Kernels reach memory through raw addresses, which no wrapper can check: the
//! planner keeps them in range.
#![allow(unsafe_code)]

mod buffer;
mod cache_file;
mod commands;
mod context;
mod descriptor;
mod float_controls;
mod heap;
mod instance;
#[cfg(feature = "testing")]
mod listing;
mod physical;
mod pipelines;
mod quirks;
mod staging;
mod stream;
mod timestamps;

use std::marker::PhantomData;

pub use buffer::{Buffer, MemoryKind};
pub use commands::{CommandBuffer, Recorder};
pub use context::DeviceContext;
pub use descriptor::Descriptor;
pub use physical::{CoopMatShape, DeviceCaps, MmaSupport, PhysicalDevice};
pub use pipelines::{PUSH_WORDS, Pipeline, PipelineDesc, Pipelines, Shader};
pub use staging::Staging;
pub use stream::Stream;
pub use timestamps::Timestamps;
#[cfg(feature = "testing")]
pub use {instance::validation_messages, listing::Listing};

/// Makes a type neither `Send` nor `Sync`.
type ThreadBound = PhantomData<*const ()>;
