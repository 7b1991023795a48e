//! Operators that give elements another shape or order.

use super::Lowering::{Many, One, Placed};
use super::{Rows, groups};
use crate::error::{Result, ensure, error};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::mnn::layout::{Layout, Value};
use crate::format::mnn::node::Node;
use crate::graph::{Op, ValueId, resolve_axes};

pub const OPERATORS: Rows = &[
    ("BroadcastTo", One(broadcast)),
    ("Concat", One(concat)),
    ("ConvertTensor", One(convert)),
    ("ExpandDims", One(|n| n.unsqueeze(n.input(0)?, [n.fixed_int(1, n.params.int(2, 0)?)?]))),
    ("Flatten", One(flatten)),
    ("Identity", Placed(|n| n.all_placed())),
    ("Pack", One(|n| n.stack(n.params.int(1, 0)?, &n.all_inputs()?))),
    ("Permute", One(|n| permute(n, n.params.ints(0)?))),
    ("Reshape", One(reshape)),
    ("Reverse", One(|n| n.flip(n.input(0)?, n.fixed_ints(1)?))),
    ("ReverseSequence", One(reverse_sequence)),
    ("Squeeze", One(squeeze)),
    ("Tile", One(|n| n.tile(n.input(0)?, n.sizes(1)?))),
    ("Transpose", One(|n| permute(n, n.fixed_ints(1)?))),
    ("Unpack", Many(unpack)),
    ("Unsqueeze", One(|n| n.unsqueeze(n.input(0)?, n.axes(0)?.ok_or_else(|| error!(InvalidModel, "it has no axes"))?))),
];

fn convert(n: &Node) -> Result<ValueId> {
    n.set_layout(Layout::read(&n.params, 1, Layout::Nchw)?);
    n.placed(0)?.to(n.layout(), n)
}

fn broadcast(n: &Node) -> Result<ValueId> {
    let mut x = n.input(0)?;
    let shape = n.sizes(1)?;
    // The axes line up from the first.
    if n.params.int(0, 0)? != 0 {
        let rank = n.rank(x)?;
        let wanted = n.fixed_size(shape, 0)?;
        limits::check_rank(wanted)?;
        x = n.unsqueeze(x, Vec::from_iter(rank as i64..wanted as i64))?;
    }
    n.expand(x, shape)
}

fn concat(n: &Node) -> Result<ValueId> {
    let axis = n.params.int(0, 0)?;
    let parts = n.all_inputs()?;
    let whole = n.concat(axis, &parts)?;
    Ok(if axis == 1 { groups::regrouped(n, &parts)?.unwrap_or(whole) } else { whole })
}

fn flatten(n: &Node) -> Result<ValueId> {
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

/// No order reverses the axes.
fn permute(n: &Node, order: Vec<i64>) -> Result<ValueId> {
    let x = n.input(0)?;
    if order.is_empty() {
        return n.transpose(x, Vec::from_iter((0..n.rank(x)?).rev()));
    }
    limits::check_rank(order.len())?;
    n.transpose(x, resolve_axes(order.iter().copied(), order.len())?)
}

/// In a model from TensorFlow a size of 0 is meant as it stands, and an image is reshaped as `NHWC`.
fn reshape(n: &Node) -> Result<ValueId> {
    let input = n.placed(0)?;
    let given = n.placed(1).ok();
    let mut shape = given.map_or_else(|| Ok(n.value(n.params.ints(0)?)), |shape| n.vector(shape.id))?;
    let op = Op::Reshape { allow_zero: given.is_some_and(|shape| shape.layout == Layout::Nhwc) };
    let order = if n.params.is_present() { Layout::read(&n.params, 1, Layout::Nchw)? } else { Layout::Nhwc };
    if (input.layout, order) != (Layout::Nc4hw4, Layout::Nhwc) {
        return n.apply(op, &[input.id, shape]);
    }
    // Sizes among the parameters are in the order of the result.
    if given.is_none() && n.fixed_size(shape, 0)? > 2 {
        let parts = [(0, 1), (2, END), (1, 2)].map(|(start, end)| n.slice(shape, 0, [start], [end]));
        shape = n.concat(0, &parts.into_iter().collect::<Result<Vec<_>>>()?)?;
    }
    Value { id: n.apply(op, &[input.to(order, n)?, shape])?, layout: order }.to(input.layout, n)
}

fn reverse_sequence(n: &Node) -> Result<ValueId> {
    n.reverse_sequence(n.input(0)?, n.sizes(1)?, n.params.int(1, 0)?, n.params.int(0, 0)?)
}

fn squeeze(n: &Node) -> Result<ValueId> {
    Ok(n.node(Op::Squeeze, &[Some(n.input(0)?), n.axes(0)?])?[0])
}

fn unpack(n: &Node) -> Result<Vec<ValueId>> {
    let x = n.input(0)?;
    let axis = n.params.int(0, 0)?;
    let part = |index| n.squeeze(n.slice(x, axis, [index], [index + 1])?, [axis]);
    (0..n.operator.outputs.len() as i64).map(part).collect()
}
