//! The kinds of function that lower an ncnn layer.

use crate::error::Result;
use crate::format::ncnn::layer::NcnnLayer;
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// An elementwise function of the layer's one input.
    Map(fn(&NcnnLayer, ValueId) -> Result<ValueId>),
    /// Returns one output.
    One(fn(&NcnnLayer) -> Result<ValueId>),
    /// Returns all the layer's outputs.
    Many(fn(&NcnnLayer) -> Result<Vec<ValueId>>),
}

pub type LayerTable = &'static [(&'static str, Lowering)];
