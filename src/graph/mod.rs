//! The intermediate representation (IR) that every format lowers to, and type and shape inference for it.
//!
//! This module is plain data. Nothing here knows a file format or a device, and nothing recurses over nodes.

mod attributes;
mod captures;
#[cfg(any(feature = "pictures", feature = "text"))]
mod evaluate;
mod fact;
mod footprint;
mod geometry;
mod infer;
mod ir;
mod op;
mod packing;
mod picture;
mod precision;
mod prune;
mod quantization;
mod resample;
mod symbols;

pub use attributes::*;
pub use fact::{Contents, Dim, Fact};
pub use geometry::{
    SliceRange, WindowAxis, pad_amounts, reduced_axes, resolve_axes, resolve_axis, resolve_index, slice_ranges,
};
pub use infer::infer;
pub use ir::{Evaluator, Graph, Node, Port, ValueId};
pub use op::{MAX_LOOP_STEPS, Op, fresh_seed};
pub use packing::TokenPacking;
pub use picture::{PicturePass, PictureResize, ResizeFilter, WEIGHT_BITS};
pub use quantization::Quantization;
pub use resample::Taps;
pub use symbols::Symbols;
