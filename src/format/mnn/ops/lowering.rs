//! The kinds of function that lower an MNN operator.

use crate::error::Result;
use crate::format::mnn::layout::LayoutValue;
use crate::format::mnn::node::{MnnNode, ValueFunction};
use crate::graph::ValueId;

#[derive(Clone, Copy)]
pub enum Lowering {
    /// An elementwise function of the first input.
    Map(ValueFunction),
    /// A function of the first input as `[N,C,...]`, whatever its layout is.
    Image(ValueFunction),
    /// Returns one output.
    One(fn(&MnnNode) -> Result<ValueId>),
    /// Returns several outputs in one layout.
    Many(fn(&MnnNode) -> Result<Vec<ValueId>>),
    /// Returns outputs that each have their own layout.
    WithLayouts(fn(&MnnNode) -> Result<Vec<LayoutValue>>),
}

pub type OperatorTable = &'static [(&'static str, Lowering)];
