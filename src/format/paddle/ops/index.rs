//! Indexing: gather, scatter, embedding lookup, sorting and top-k.

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, single_tensors};
use super::movement::broadcast;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::END;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::scope::TensorLists;
use crate::graph::{Binary, Op, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("argsort", "X > Out Indices", Many(argsort)),
    ("embedding/lookup_table_v2", "Ids W", One(|n| embedding(n, n.input(0)?))),
    ("/lookup_table", "Ids W", One(|n| embedding(n, n.squeeze(n.input(0)?, [-1])?))),
    ("gather", "X Index Axis|axis", One(|n| n.gather(n.input(0)?, n.required_int(2, 0)?, rows(n, n.input(1)?)?))),
    ("gather_nd", "X Index", One(|n| n.apply(Op::GatherNd { batch_axes: 0 }, &n.inputs::<2>()?))),
    ("index_put", "x indices value > out", One(index_put)),
    ("index_sample", "X Index", One(|n| n.apply(Op::GatherElements { axis: 1 }, &n.inputs::<2>()?))),
    ("index_select", "X Index", One(|n| n.gather(n.input(0)?, n.int_or("axis|dim", 0)?, n.int_vector(1)?))),
    ("masked_select", "X Mask > Y", One(masked_select)),
    ("nonzero/where_index", "Condition", One(|n| nonzero_indices(n, n.input(0)?))),
    ("put_along_axis", "Input Index Value > Result", One(put_along_axis)),
    ("scatter", "X Ids Updates", One(scatter)),
    ("scatter_nd_add", "X Index Updates", One(|n| n.apply(scatter_nd(true), &n.inputs::<3>()?))),
    (
        "take_along_axis",
        "Input Index > Result",
        One(|n| n.apply(Op::GatherElements { axis: axis(n)? }, &n.inputs::<2>()?)),
    ),
    ("topk/top_k|top_k_v2", "X K|k > Out Indices", Many(top_k)),
];

fn axis(n: &PaddleNode) -> Result<isize> {
    Ok(n.int_or("axis|Axis", -1)? as isize)
}

/// A list of indices may come as a column.
fn rows(n: &PaddleNode, indices: ValueId) -> Result<ValueId> {
    if n.rank(indices) == Ok(2) && n.known_size(indices, 1) == Some(1) { n.squeeze(indices, [1]) } else { Ok(indices) }
}

fn scatter_nd(adds: bool) -> Op {
    Op::ScatterNd { combine: adds.then_some(Binary::Add) }
}

/// A row of indices for each element of `mask` that is not zero.
fn nonzero_indices(n: &PaddleNode, mask: ValueId) -> Result<ValueId> {
    n.transpose(n.apply(Op::NonZero, &[mask])?, [1, 0])
}

/// Looks up rows of a table. `padding_idx` gives zeros, which its row usually holds already.
fn embedding(n: &PaddleNode, ids: ValueId) -> Result<ValueId> {
    // These attributes concern gradients and distributed training.
    n.ignore_attributes(
        "sparse|is_sparse|is_distributed|remote_prefetch|entry|entry_config|table_class|trainer_id|slot|grad_inplace",
    );
    let table = n.input(1)?;
    let padding = n.int_or("padding_idx", -1)?;
    let found = n.gather(table, 0, ids)?;
    let Ok(row) = usize::try_from(padding) else { return Ok(found) };
    let row = n.known(table).and_then(|table| table.rows(row..row + 1).ok());
    if row.is_some_and(|row| row.as_bytes().iter().all(|&byte| byte == 0)) {
        return Ok(found);
    }
    let is_padding = n.unsqueeze(n.equal(n.cast(ids, DType::I64)?, padding)?, [-1])?;
    n.select(is_padding, n.scalar_like(found, 0.0)?, found)
}

/// `x[indices] = value`, with one tensor of indices for each leading axis, or one mask over them.
fn index_put(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let indices = n.some_tensors(1)?;
    let adds = n.flag("accumulate", false)?;
    let value = n.cast(n.input(2)?, n.dtype(x))?;
    let is_mask = |&index: &ValueId| n.dtype(index) == DType::Bool;
    let indices = match indices[..] {
        // A single value is written by a select, so that no shape depends on the mask.
        [mask] if is_mask(&mask) && n.known_int(n.count_elements(value, 0, END)?) == Some(1) => {
            let mask = n.unsqueeze(mask, Vec::from_iter(n.rank(mask)? as i64..n.rank(x)? as i64))?;
            return n.select(mask, n.add_optional(n.as_scalar(value)?, adds.then_some(x))?, x);
        }
        [mask] if is_mask(&mask) => nonzero_indices(n, mask)?,
        _ => {
            ensure!(!indices.iter().any(is_mask), Unsupported, "a mask must be the only index");
            let wide = indices.iter().map(|&index| n.cast(index, DType::I64)).collect_small::<Result<Vec<_>>>()?;
            n.stack(-1, &broadcast(n, &wide)?)?
        }
    };
    let shape = [n.shape_slice(indices, 0, -1)?, n.shape_slice(x, n.required_size(indices, -1)? as i64, END)?];
    n.apply(scatter_nd(adds), &[x, indices, n.expand(value, n.concat(0, &shape)?)?])
}

fn masked_select(n: &PaddleNode) -> Result<ValueId> {
    let both = broadcast(n, &n.inputs::<2>()?)?;
    n.apply(Op::GatherNd { batch_axes: 0 }, &[both[0], nonzero_indices(n, both[1])?])
}

fn put_along_axis(n: &PaddleNode) -> Result<ValueId> {
    use Binary::*;
    let [x, indices, values] = n.inputs()?;
    let assign = ("assign", None);
    let product = Some(Mul);
    let choices =
        [assign, ("add", Some(Add)), ("mul", product), ("multiply", product), ("amin", Some(Min)), ("amax", Some(Max))];
    let combine = n.choice("reduce|Reduce", &choices)?;
    let axis = axis(n)?;
    let counts_itself = n.flag("include_self|Include_self", true)? || combine.is_none();
    ensure!(counts_itself, Unsupported, "a reduction that leaves out the old elements is not supported");
    let rank = n.rank(indices)?;
    let shape = n.shape(indices)?;
    let values = n.apply(Op::Slice, &[n.with_rank(values, rank)?, n.literal(vec![0; rank]), shape])?;
    n.apply(Op::ScatterElements { axis, combine }, &[x, indices, n.expand(values, shape)?])
}

/// Replaces each indexed row by its last update if `overwrite` is set, and else by the sum of its updates.
fn scatter(n: &PaddleNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let indices = n.unsqueeze(n.int_vector(1)?, [1])?;
    let updates = n.with_rank(n.input(2)?, n.rank(x)?)?;
    let updates = n.slice(updates, 0, [0], n.dim(indices, 0)?)?;
    if n.flag("overwrite", true)? {
        return n.apply(scatter_nd(false), &[x, indices, updates]);
    }
    let zeros = n.expand(n.scalar_like(x, 0.0)?, n.shape(updates)?)?;
    let cleared = n.apply(scatter_nd(false), &[x, indices, zeros])?;
    n.apply(scatter_nd(true), &[cleared, indices, updates])
}

fn argsort(n: &PaddleNode) -> Result<TensorLists> {
    // The sort is always stable.
    n.ignore_attributes("stable");
    let x = n.input(0)?;
    let axis = axis(n)?;
    let op = Op::TopK { axis, largest: n.flag("descending", false)? };
    single_tensors(&n.add_node(op, &[Some(x), Some(n.dim(x, axis as i64)?)])?)
}

fn top_k(n: &PaddleNode) -> Result<TensorLists> {
    // Sorted results are also valid where the order is free.
    n.ignore_attributes("sorted");
    let op = Op::TopK { axis: axis(n)?, largest: n.flag("largest", true)? };
    single_tensors(&n.add_node(op, &[Some(n.input(0)?), Some(n.int_vector(1)?)])?)
}
