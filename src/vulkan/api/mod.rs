//! Safe wrappers over Vulkan, each a small type that frees itself. All of the back end's `unsafe` code is here.
//!
//! A device's objects ([`DeviceContext`], [`Pipelines`]) are shared between threads. A model's objects ([`Buffer`],
//! [`Stream`], [`CommandBuffer`]) are not `Send`. Kernels reach memory through raw addresses, which no wrapper can
//! check, so the planner must keep them in range.
#![allow(unsafe_code)]

mod buffer;
mod cache_file;
mod caps;
mod commands;
mod context;
mod descriptor;
mod float_controls;
mod heap;
mod instance;
mod layout_and_cache;
#[cfg(feature = "testing")]
mod listing;
mod physical;
mod pipeline;
mod pipelines;
mod ptx_kernel;
mod query;
mod queues;
mod quirks;
mod selection;
mod shader;
mod staging;
mod stream;
mod thread_bound;
mod timestamps;

pub use buffer::Buffer;
pub use cache_file::CacheFile;
pub use caps::{CoopMatShape, DeviceCaps, MmaSupport};
pub use commands::{CommandBuffer, Recorder};
pub use context::DeviceContext;
pub use descriptor::Descriptor;
pub use heap::MemoryKind;
pub use physical::PhysicalDevice;
pub use pipeline::Pipeline;
pub use pipelines::Pipelines;
pub use shader::{KernelCode, PTX_PARAMETER_WORDS, PipelineDesc, PtxSource, Shader};
pub use staging::Staging;
pub use stream::Stream;
pub use timestamps::Timestamps;
#[cfg(feature = "testing")]
pub use {instance::validation_messages, listing::CompilerListing};
