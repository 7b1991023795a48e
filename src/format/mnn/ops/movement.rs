//! Shapes and data movement: reshape, transpose, concat, tile and layout conversion.

use super::grouped_conv;
use super::lowering::Lowering::{Many, One, WithLayouts};
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::mnn::layout::{LayoutValue, MnnLayout};
use crate::format::mnn::node::MnnNode;
use crate::graph::{Op, ValueId, resolve_axes};

pub const OPERATORS: OperatorTable = &[
    ("BroadcastTo", One(broadcast)),
    ("Concat", One(concat)),
    ("ConvertTensor", One(convert)),
    ("ExpandDims", One(|n| n.unsqueeze(n.input(0)?, [n.required_int(1, n.params.int(2, 0)?)?]))),
    ("Flatten", One(flatten)),
    ("Identity", WithLayouts(|n| n.all_inputs_with_layouts())),
    ("Pack", One(|n| n.stack(n.params.int(1, 0)?, &n.all_inputs()?))),
    ("Permute", One(|n| permute(n, n.params.ints(0)?))),
    ("Reshape", One(reshape)),
    ("Reverse", One(|n| n.flip(n.input(0)?, n.required_ints(1)?))),
    ("ReverseSequence", One(reverse_sequence)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(|n| n.tile(n.input(0)?, n.sizes(1)?))),
    ("Transpose", One(|n| permute(n, n.required_ints(1)?))),
    ("Unpack", Many(unpack)),
    ("Unsqueeze", One(|n| n.unsqueeze(n.input(0)?, n.axes(0)?.ok_or_else(|| error!(InvalidModel, "it has no axes"))?))),
];

fn convert(n: &MnnNode) -> Result<ValueId> {
    n.set_layout(MnnLayout::read(&n.params, 1, MnnLayout::Nchw)?);
    n.input_with_layout(0)?.to_layout(n.layout(), n)
}

fn broadcast(n: &MnnNode) -> Result<ValueId> {
    let mut x = n.input(0)?;
    let shape = n.sizes(1)?;
    // With this flag, broadcasting aligns the first axes and not the last.
    if n.params.int(0, 0)? != 0 {
        let rank = n.rank(x)?;
        let wanted = n.required_size(shape, 0)?;
        limits::check_rank(wanted)?;
        x = n.unsqueeze(x, Vec::from_iter(rank as i64..wanted as i64))?;
    }
    n.expand(x, shape)
}

fn concat(n: &MnnNode) -> Result<ValueId> {
    let axis = n.params.int(0, 0)?;
    let parts = n.all_inputs()?;
    let whole = n.concat(axis, &parts)?;
    Ok(if axis == 1 { grouped_conv::regrouped(n, &parts)?.unwrap_or(whole) } else { whole })
}

fn flatten(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let first = n.params.int(0, 0)?;
    let last = n.params.int(1, 0)?;
    if last == 0 {
        return n.flatten(x, first);
    }
    let first = n.axis(x, first)? as i64;
    let end = n.axis(x, last)? as i64 + 1;
    ensure!(first < end, InvalidModel, "its last axis comes before its first");
    n.merge_axes(x, first, end)
}

/// An empty `order` reverses the axes.
fn permute(n: &MnnNode, order: Vec<i64>) -> Result<ValueId> {
    let x = n.input(0)?;
    if order.is_empty() {
        return n.transpose(x, (0..n.rank(x)?).rev().collect_small::<Vec<_>>());
    }
    limits::check_rank(order.len())?;
    n.transpose(x, resolve_axes(order.iter().copied(), order.len())?)
}

/// In a model from TensorFlow, a size of 0 means an empty axis, and an image is reshaped as `NHWC`.
fn reshape(n: &MnnNode) -> Result<ValueId> {
    let input = n.input_with_layout(0)?;
    let given = n.input_with_layout(1).ok();
    let mut shape = given.map_or_else(|| Ok(n.literal(n.params.ints(0)?)), |shape| n.as_vector(shape.id))?;
    let op = Op::Reshape { allow_zero: given.is_some_and(|shape| shape.layout == MnnLayout::Nhwc) };
    let order = if n.params.is_present() { MnnLayout::read(&n.params, 1, MnnLayout::Nchw)? } else { MnnLayout::Nhwc };
    if (input.layout, order) != (MnnLayout::Nc4hw4, MnnLayout::Nhwc) {
        return n.apply(op, &[input.id, shape]);
    }
    // Sizes that come from the parameters are in `NCHW` order.
    if given.is_none() && n.required_size(shape, 0)? > 2 {
        let part = |start, end| n.slice(shape, 0, [start], [end]);
        shape = n.concat(0, &[part(0, 1)?, part(2, END)?, part(1, 2)?])?;
    }
    let id = n.apply(op, &[input.to_layout(order, n)?, shape])?;
    LayoutValue { id, layout: order }.to_layout(input.layout, n)
}

fn reverse_sequence(n: &MnnNode) -> Result<ValueId> {
    n.reverse_sequence(n.input(0)?, n.sizes(1)?, n.params.int(1, 0)?, n.params.int(0, 0)?)
}

fn squeeze(n: &MnnNode) -> Result<ValueId> {
    n.apply_optional(Op::Squeeze, &[Some(n.input(0)?), n.axes(0)?])
}

fn unpack(n: &MnnNode) -> Result<Vec<ValueId>> {
    let x = n.input(0)?;
    let axis = n.params.int(0, 0)?;
    let part = |index| n.squeeze(n.slice(x, axis, [index], [index + 1])?, [axis]);
    (0..n.operator.outputs.len() as i64).map(part).collect_small()
}
