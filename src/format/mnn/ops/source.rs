//! Inputs, constants, and tensors that are made from shapes.

use super::Lowering::One;
use super::Rows;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::END;
use crate::format::limits;
use crate::format::mnn::flat::Table;
use crate::format::mnn::layout::Layout;
use crate::format::mnn::node::Node;
use crate::format::mnn::weights::{self, Array, Encoding};
use crate::graph::{Op, Reduction, ValueId};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: Rows = &[
    ("Const", One(constant)),
    ("Fill", One(fill)),
    ("Input", One(input)),
    ("LinSpace", One(evenly_spaced)),
    ("Range", One(range)),
    ("Rank", One(|n| fact(n, n.value(n.rank(n.input(0)?)? as i64)))),
    ("Shape", One(shape)),
    ("Size", One(|n| fact(n, n.reduce(Reduction::Product, n.shape(n.input(0)?)?, [0], false)?))),
    ("ZerosLike", One(|n| n.expand(n.like(n.input(0)?, 0.0)?, n.shape(n.input(0)?)?))),
];

fn input(n: &Node) -> Result<ValueId> {
    ensure!(n.scope.depth == 0, InvalidModel, "the subgraph is not handed this input");
    let mut sizes = n.params.ints(0)?;
    let dtype = weights::dtype(n.params.int(1, 1)?)?;
    limits::check_rank(sizes.len())?;
    n.set_layout(Layout::read(&n.params, 2, Layout::Nc4hw4)?);
    if sizes.is_empty() && n.layout() == Layout::Nc4hw4 {
        sizes = vec![-1; 4];
    }
    let axis = |(index, size)| match size {
        1 if index == 0 && n.scope.frees_batch => Axis::Dynamic(Some("batch".into())),
        1.. => Axis::Fixed(size as usize),
        _ => Axis::Dynamic(None),
    };
    n.add_input(TensorInfo::new(n.output_name, dtype, Some(sizes.into_iter().enumerate().map(axis).collect())))
}

fn constant(n: &Node) -> Result<ValueId> {
    n.set_layout(Layout::read(&n.params, 1, Layout::Nchw)?);
    Ok(n.constant(blob(n, &n.params)?))
}

/// A tensor as the file holds one.
pub fn blob(n: &Node, table: &Table) -> Result<Tensor> {
    let size = |size| usize::try_from(size).map_err(|_| error!(InvalidModel, "a constant has a size of {size}"));
    let shape: Vec<_> = table.ints(0)?.into_iter().map(size).collect::<Result<_>>()?;
    let (slot, encoding) = match table.int(2, 1)? {
        1 | 2 => (7, Encoding::F32),
        19 => (3, Encoding::F16),
        14 => (3, Encoding::Bf16),
        9 if table.span(6, 8)?.bytes > 0 => (6, Encoding::I64),
        3 | 9 | weights::BOOL => (5, Encoding::I32),
        4 => (3, Encoding::U8),
        6 => (4, Encoding::I8),
        code => bail!(Unsupported, "element type {code} is not supported"),
    };
    n.scope.weights.tensor(Array::inline(table, slot, encoding)?.or_external(&table.longs(9)?, 0), &shape)
}

/// A number that describes the input, as MNN's integer.
fn fact(n: &Node, number: ValueId) -> Result<ValueId> {
    n.set_layout(n.operator.layout);
    n.cast(number, DType::I32)
}

fn shape(n: &Node) -> Result<ValueId> {
    let mut sizes = n.shape(n.input(0)?)?;
    if (n.layout(), n.operator.layout) == (Layout::Nc4hw4, Layout::Nhwc) {
        let padded = n.concat(0, &[sizes, n.value([1; 3])])?;
        sizes = n.gather(padded, 0, [0, 2, 3, 1])?;
    }
    let bound = |slot| n.params.flag(slot)?.then(|| n.params.int(slot + 1, 0)).transpose();
    if let (start @ Some(_), end) | (start, end @ Some(_)) = (bound(0)?, bound(2)?) {
        sizes = n.slice(sizes, 0, [start.unwrap_or(0)], [end.unwrap_or(END)])?;
    }
    fact(n, sizes)
}

fn fill(n: &Node) -> Result<ValueId> {
    let filler = n.placed(1)?;
    n.set_layout(filler.layout);
    n.expand(n.scalar(filler.id)?, n.sizes(0)?)
}

fn range(n: &Node) -> Result<ValueId> {
    let [start, limit, step] = [0, 1, 2].map(|index| n.scalar(n.input(index)?));
    n.apply(Op::Range, &[start?, limit?, step?])
}

fn evenly_spaced(n: &Node) -> Result<ValueId> {
    let first = n.input(0)?;
    let last = n.input(1)?;
    let count = n.sizes(2)?;
    let step = n.div(n.sub(last, first)?, n.cast(n.max(n.sub(count, 1)?, 1)?, DType::F32)?)?;
    n.add(n.mul(n.cast(n.iota(count)?, DType::F32)?, step)?, first)
}
