//! Inputs, constants, and tensors that are made from shapes.

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::mnn::flatbuffer::FlatTable;
use crate::format::mnn::layout::MnnLayout;
use crate::format::mnn::node::MnnNode;
use crate::format::mnn::weights::{self, StoredArray, StoredType};
use crate::graph::{Op, Reduction, ValueId};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("Const", One(constant)),
    ("Fill", One(fill)),
    ("Input", One(input)),
    ("LinSpace", One(linspace)),
    ("Range", One(range)),
    ("Rank", One(|n| shape_result(n, n.literal(n.rank(n.input(0)?)? as i64)))),
    ("Shape", One(shape)),
    ("Size", One(|n| shape_result(n, n.reduce(Reduction::Product, n.shape(n.input(0)?)?, [0], false)?))),
    ("ZerosLike", One(|n| n.expand(n.scalar_like(n.input(0)?, 0.0)?, n.shape(n.input(0)?)?))),
];

fn input(n: &MnnNode) -> Result<ValueId> {
    ensure!(n.scope.depth == 0, InvalidModel, "the subgraph is not handed this input");
    let mut sizes = n.params.ints(0)?;
    let dtype = weights::dtype(n.params.int(1, 1)?)?;
    limits::check_rank(sizes.len())?;
    n.set_layout(MnnLayout::read(&n.params, 2, MnnLayout::Nc4hw4)?);
    if sizes.is_empty() && n.layout() == MnnLayout::Nc4hw4 {
        sizes = vec![-1; 4];
    }
    let axis = |(index, size)| match size {
        1 if index == 0 && n.scope.dynamic_batch => Axis::Dynamic(Some("batch".into())),
        1.. => Axis::Fixed(size as usize),
        _ => Axis::Dynamic(None),
    };
    let axes: Vec<_> = sizes.into_iter().enumerate().map(axis).collect_small();
    n.add_input(TensorInfo::new(n.output_name, dtype, Some(axes)))
}

fn constant(n: &MnnNode) -> Result<ValueId> {
    n.set_layout(MnnLayout::read(&n.params, 1, MnnLayout::Nchw)?);
    Ok(n.constant(blob(n, &n.params)?))
}

/// Decodes a `Blob` table, MNN's stored tensor.
pub fn blob(n: &MnnNode, table: &FlatTable) -> Result<Tensor> {
    let size = |size| usize::try_from(size).map_err(|_| error!(InvalidModel, "a constant has a size of {size}"));
    let shape = table.ints(0)?.into_iter().map(size).collect_small::<Result<Vec<_>>>()?;
    let (slot, encoding) = match table.int(2, 1)? {
        1 | 2 => (7, StoredType::F32),
        19 => (3, StoredType::F16),
        14 => (3, StoredType::Bf16),
        9 if table.span(6, 8)?.bytes > 0 => (6, StoredType::I64),
        3 | 9 | weights::BOOL => (5, StoredType::I32),
        4 => (3, StoredType::U8),
        6 => (4, StoredType::I8),
        code => bail!(Unsupported, "element type {code} is not supported"),
    };
    let array = StoredArray::inline(table, slot, encoding)?.or_external(&table.longs(9)?, 0);
    n.scope.weights.tensor(array, &shape)
}

/// Casts a rank, a size or a shape to `I32`, and gives it the operator's own layout.
fn shape_result(n: &MnnNode, number: ValueId) -> Result<ValueId> {
    n.set_layout(n.operator.layout);
    n.cast(number, DType::I32)
}

fn shape(n: &MnnNode) -> Result<ValueId> {
    let mut sizes = n.shape(n.input(0)?)?;
    if n.layout() == MnnLayout::Nc4hw4 && n.operator.layout == MnnLayout::Nhwc {
        let padded = n.concat(0, &[sizes, n.literal([1; 3])])?;
        sizes = n.gather(padded, 0, [0, 2, 3, 1])?;
    }
    let bound = |slot| n.params.flag(slot)?.then(|| n.params.int(slot + 1, 0)).transpose();
    let start = bound(0)?;
    let end = bound(2)?;
    if start.is_some() || end.is_some() {
        sizes = n.slice(sizes, 0, [start.unwrap_or(0)], [end.unwrap_or(END)])?;
    }
    shape_result(n, sizes)
}

fn fill(n: &MnnNode) -> Result<ValueId> {
    let filler = n.input_with_layout(1)?;
    n.set_layout(filler.layout);
    n.expand(n.as_scalar(filler.id)?, n.sizes(0)?)
}

fn range(n: &MnnNode) -> Result<ValueId> {
    let scalar = |index| n.as_scalar(n.input(index)?);
    n.apply(Op::Range, &[scalar(0)?, scalar(1)?, scalar(2)?])
}

fn linspace(n: &MnnNode) -> Result<ValueId> {
    let first = n.input(0)?;
    let last = n.input(1)?;
    let count = n.sizes(2)?;
    let intervals = n.max(n.sub(count, 1)?, 1)?;
    let step = n.div(n.sub(last, first)?, n.cast(intervals, DType::F32)?)?;
    let indices = n.cast(n.iota(count)?, DType::F32)?;
    n.add(n.mul(indices, step)?, first)
}
