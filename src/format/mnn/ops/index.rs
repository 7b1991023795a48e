//! Indexing: gather, scatter and one-hot.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, bail, ensure};
use crate::format::builder::END;
use crate::format::mnn::node::MnnNode;
use crate::graph::{Binary, Op, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("Gather", One(gather)),
    ("GatherElements", One(gather_elements)),
    ("GatherND", One(gather_nd)),
    ("GatherV2", One(gather)),
    ("OneHot", One(one_hot)),
    ("ScatterElements", One(scatter_elements)),
    ("ScatterNd", One(scatter_nd)),
    ("Where", One(non_zero)),
];

/// The union tag of a parameter table that holds only an axis.
const AXIS: u8 = 4;

fn gather(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let indices = n.input(1)?;
    let given = n.required_int(2, 0)?;
    let axis = if n.operator.params_code == AXIS { n.params.int(0, 0)? } else { given };
    n.gather(x, axis, n.source_of_index_wrap(indices, x, axis).unwrap_or(indices))
}

fn gather_elements(n: &MnnNode) -> Result<ValueId> {
    n.apply(Op::GatherElements { axis: n.required_int(2, 0)? as isize }, &[n.input(0)?, n.input(1)?])
}

/// With batch axes, the converter adds each sample's offset to its indices. MNN then indexes the flattened samples.
fn gather_nd(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let indices = n.input(1)?;
    let batch_axes = if n.operator.params_code == AXIS { n.params.int(0, 0)? } else { 0 };
    if batch_axes == 0 {
        return n.apply(Op::GatherNd { batch_axes: 0 }, &[x, indices]);
    }
    ensure!(n.known_size(indices, -1) == Some(1), Unsupported, "with batch axes, an index must have one coordinate");
    let samples =
        n.reshape_to(x, &[n.count_elements(x, 0, batch_axes + 1)?, n.shape_slice(x, batch_axes + 1, END)?])?;
    n.apply(Op::GatherNd { batch_axes: 0 }, &[samples, indices])
}

fn one_hot(n: &MnnNode) -> Result<ValueId> {
    let indices = n.cast(n.input(0)?, DType::I64)?;
    let depth = n.sizes(1)?;
    let axis = n.params.int(1, -1)?;
    let from_end = n.add(indices, n.as_scalar(depth)?)?;
    let indices = n.select(n.less(indices, 0)?, from_end, indices)?;
    let indices = n.unsqueeze(indices, [axis])?;
    let is_hot = n.equal(indices, n.align_to_axis(n.iota(depth)?, indices, axis)?)?;
    let on_value = n.as_scalar(n.input(2)?)?;
    let off_value = n.as_scalar(n.input(3)?)?;
    n.select(is_hot, on_value, off_value)
}

fn combination(n: &MnnNode) -> Result<Option<Binary>> {
    Ok(match if n.params.is_present() { n.params.int(0, 0)? } else { -1 } {
        -1 => None,
        0 => Some(Binary::Add),
        2 => Some(Binary::Mul),
        8 => Some(Binary::Min),
        9 => Some(Binary::Max),
        code => bail!(Unsupported, "updates cannot be combined by function {code}"),
    })
}

fn scatter_elements(n: &MnnNode) -> Result<ValueId> {
    let op = Op::ScatterElements { axis: n.required_int(3, 0)? as isize, combine: combination(n)? };
    n.apply(op, &[n.input(0)?, n.input(1)?, n.input(2)?])
}

fn scatter_nd(n: &MnnNode) -> Result<ValueId> {
    let updates = n.input_with_layout(1)?;
    let shape = n.sizes(2)?;
    n.set_layout(updates.layout);
    let x = n.optional(3).map_or_else(|| n.expand(n.scalar_like(updates.id, 0.0)?, shape), Ok)?;
    n.apply(Op::ScatterNd { combine: combination(n)? }, &[x, n.input(0)?, updates.id])
}

/// The coordinates of the positive elements, one to a row.
fn non_zero(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let found = n.apply(Op::NonZero, &[n.less(n.scalar_like(x, 0.0)?, x)?])?;
    n.cast(n.transpose(found, [1, 0])?, DType::I32)
}
