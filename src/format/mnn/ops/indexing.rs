//! Gathers and scatters.

use super::Lowering::One;
use super::Rows;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::mnn::node::Node;
use crate::graph::{Binary, Op, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Rows = &[
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("GatherV2", One(gather)),
    ("OneHot", One(one_hot)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterNd", One(scatter_nd)),
    ("Where", One(non_zero)),
];

/// The code of the parameters that are just an axis.
const AXIS: u8 = 4;

fn gather(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let indices = n.input(1)?;
    let given = n.fixed_int(2, 0)?;
    let axis = if n.operator.params_code == AXIS { n.params.int(0, 0)? } else { given };
    n.gather(x, axis, n.before_wrapping(indices, x, axis).unwrap_or(indices))
}

fn gather_elements(n: &Node) -> Result<ValueId> {
    n.apply(Op::GatherElements { axis: n.fixed_int(2, 0)? as isize }, &[n.input(0)?, n.input(1)?])
}

/// With batch axes, the converter adds the place of its sample to every coordinate, and MNN then reads as if there were
/// none, from the start of the first sample.
fn gather_nd(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let indices = n.input(1)?;
    let batch_axes = if n.operator.params_code == AXIS { n.params.int(0, 0)? } else { 0 };
    if batch_axes == 0 {
        return n.apply(Op::GatherNd { batch_axes: 0 }, &[x, indices]);
    }
    ensure!(n.size(indices, -1) == Some(1), Unsupported, "with batch axes, an index must have one coordinate");
    let samples = n.reshape_to(x, &[n.count(x, 0, batch_axes + 1)?, n.shape_part(x, batch_axes + 1, END)?])?;
    n.apply(Op::GatherNd { batch_axes: 0 }, &[samples, indices])
}

fn one_hot(n: &Node) -> Result<ValueId> {
    let indices = n.cast(n.input(0)?, DType::I64)?;
    let depth = n.sizes(1)?;
    let axis = n.params.int(1, -1)?;
    let indices = n.unsqueeze(n.select(n.less(indices, 0)?, n.add(indices, n.scalar(depth)?)?, indices)?, [axis])?;
    let is_hot = n.equal(indices, n.along(n.iota(depth)?, indices, axis)?)?;
    n.select(is_hot, n.scalar(n.input(2)?)?, n.scalar(n.input(3)?)?)
}

fn combination(n: &Node) -> Result<Option<Binary>> {
    Ok(match if n.params.is_present() { n.params.int(0, 0)? } else { -1 } {
        -1 => None,
        0 => Some(Binary::Add),
        2 => Some(Binary::Mul),
        8 => Some(Binary::Min),
        9 => Some(Binary::Max),
        code => bail!(Unsupported, "updates cannot be combined by function {code}"),
    })
}

fn scatter_elements(n: &Node) -> Result<ValueId> {
    let op = Op::ScatterElements { axis: n.fixed_int(3, 0)? as isize, combine: combination(n)? };
    n.apply(op, &[n.input(0)?, n.input(1)?, n.input(2)?])
}

fn scatter_nd(n: &Node) -> Result<ValueId> {
    let updates = n.placed(1)?;
    let shape = n.sizes(2)?;
    n.set_layout(updates.layout);
    let x = n.optional(3).map_or_else(|| n.expand(n.like(updates.id, 0.0)?, shape), Ok)?;
    n.apply(Op::ScatterNd { combine: combination(n)? }, &[x, n.input(0)?, updates.id])
}

/// The coordinates of the positive elements, one to a row.
fn non_zero(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let found = n.apply(Op::NonZero, &[n.less(n.like(x, 0.0)?, x)?])?;
    n.cast(n.transpose(found, [1, 0])?, DType::I32)
}
