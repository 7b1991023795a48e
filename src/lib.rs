//! Hosts many neural networks at once on any Vulkan GPU, with a CPU fallback.
//!
//! An [`Engine`] opens the machine's devices and loads models onto them. A [`Model`] takes named [`Tensor`]s and gives
//! [`Outputs`]. Both are cheap handles for use on any thread.
//!
//! ```
//! use std::time::Duration;
//! use vkserve::{Engine, ModelSpec, Tensor};
//!
//! # tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
//! let engine = Engine::builder().start()?; // every GPU, else the CPU
//! let digits = engine.load("digits", ModelSpec::file("src/cli/demo/models/digits.onnx")).await?;
//!
//! // An upright stroke in a picture of 8x8 pixels.
//! let picture = Tensor::new([1, 1, 8, 8], [0.0_f32, 0.0, 0.0, 1.0, 1.0, 0.0, 0.0, 0.0].repeat(8))?;
//! let outputs = digits.infer([("x", picture)]).timeout(Duration::from_secs(10)).await?;
//! let probabilities: &[f32] = outputs["probabilities"].as_slice()?;
//! assert!(probabilities[1] > 0.5);
//!
//! engine.unload("digits").await?;
//! # vkserve::Result::<()>::Ok(())
//! # }).unwrap();
//! ```
//!
//! # Calls
//!
//! A call starts when it is made. `.await` it on any executor, or `.wait()` for it on any thread. Every call gets
//! exactly one answer, also across an unload, a panic, the loss of a device or a shutdown, and [`Error::kind`] tells
//! bad input, overload, a missed deadline and an unavailable model apart. Dropping an inference or a load cancels it.
//!
//! # Threads and exit
//!
//! Each model has a thread of its own, on which it is loaded, run and freed. Handles hold no GPU objects, so they may
//! be dropped anywhere, in any order, or never: when the process exits, the engine stops before the driver does.
//!
//! The library installs no logger, recorder, signal handler or global thread pool, prints nothing, and uses no CPU
//! while idle. [`Engine::stats`] says where each model runs and why; the same goes to the host's `metrics` recorder and
//! `tracing` subscriber, if it has them.
//!
//! # Cargo features
//!
//! With `default-features = false` it reads ONNX and ncnn. `mnn` and `paddle` add those formats, `bench`, `hub`,
//! `server` and `text` the modules of their names, `pictures` the decoding of pictures,
//! `capi` the C API, and `cli` the `vkserve` command.

// `testing` makes the insides public.
#![cfg_attr(not(feature = "testing"), warn(missing_docs, missing_debug_implementations))]

mod actors;
mod backend;
#[cfg(feature = "bench")]
pub mod bench;
#[cfg(feature = "capi")]
mod capi;
mod charset;
mod collections;
#[cfg(any(feature = "bench", feature = "capi", feature = "server"))]
mod config;
mod cpu;
mod device;
mod engine;
mod error;
mod format;
mod graph;
#[cfg(feature = "hub")]
pub mod hub;
mod letter_case;
mod optimize;
mod options;
mod plan;
mod process;
#[cfg(feature = "server")]
mod protocol;
mod registry;
mod residency;
mod scheduler;
#[cfg(feature = "server")]
pub mod server;
mod signature;
mod stats;
#[cfg(any(feature = "pictures", feature = "text"))]
mod tasks;
mod telemetry;
mod tensor;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod vulkan;
mod weights;

pub use device::{Adapter, AdapterKind, Precision, Tier, WeightFormat};
pub use engine::{Engine, EngineBuilder, Inference, Model, Outputs, Pending, Request, Sequence};
pub use error::{Error, ErrorKind, Result};
#[cfg(all(feature = "hub", feature = "text"))]
pub(crate) use format::checkpoint::check_architecture;
pub use graph::ResizeFilter;
#[doc(no_inline)]
pub use half::f16;
pub use options::{ChainStep, CropRounding, DeviceChoice, Letterbox, ModelSpec, Picture, Pooling, Priority, State};
pub use signature::{Axis, TensorInfo};
pub use stats::{
    DeviceStats, EngineStats, Health, KernelTime, ModelStats, PassedOver, RequestCounts, Residency, ShutdownReport,
    Timing,
};
#[cfg(feature = "text")]
pub use tasks::text;
pub use tensor::{DType, Element, Tensor};
pub use vulkan::adapters;

/// What the `vkserve` command needs beside the public API. Outside the compatibility promise.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli_support {
    pub use crate::bench::deviation;
    pub use crate::config::{ENGINE_OPTIONS, MODEL_OPTIONS, OptionDef, Overrides, ValueKind, parse_named_shape};
    pub use crate::process::{is_repeat, raise_open_file_limit};
    pub use crate::stats::summarize_fallbacks;
    pub use crate::telemetry::json;

    pub fn quantizes_weights(spec: &crate::ModelSpec) -> bool {
        spec.options.weights != crate::WeightFormat::File
    }
}

#[cfg(doctest)]
#[doc = include_str!("../docs/embedding.md")]
mod manual {}
