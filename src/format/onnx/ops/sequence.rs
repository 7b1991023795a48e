//! Sequences and optionals. Both are resolved during the import, so lengths and positions must be known then.

use super::lowering::Lowering::{One, Typed};
use super::lowering::OperatorTable;
use super::movement::split_by;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::limits;
use crate::format::onnx::node::{OnnxNode, required};
use crate::format::onnx::types::{Binding, TypedValue};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[
    ("ConcatFromSequence", Typed(concat)),
    ("OptionalGetElement", Typed(|n| Ok(vec![n.binding(0)?.clone()]))),
    ("OptionalHasElement", One(|n| Ok(n.constant(Tensor::scalar(n.optional_binding(0).is_some()))))),
    ("SequenceAt", Typed(at)),
    (
        "SequenceConstruct",
        Typed(|n| make(n, (0..n.input_count()).map(|index| n.typed_input(index)).collect_small::<Result<Vec<_>>>()?)),
    ),
    ("SequenceEmpty", Typed(|n| n.element_type("dtype").and_then(|_| make(n, Vec::new())))),
    ("SequenceErase", Typed(erase)),
    ("SequenceInsert", Typed(insert)),
    ("SequenceLength", One(|n| Ok(n.literal(items(n)?.len() as i64)))),
    ("SplitToSequence", Typed(split)),
];

fn make(n: &OnnxNode, items: Vec<TypedValue>) -> Result<Vec<Binding>> {
    n.scope.model.count_node(items.len())?;
    Ok(vec![Binding::Sequence(items.into())])
}

fn items<'a>(n: &'a OnnxNode) -> Result<&'a [TypedValue]> {
    match n.binding(0)? {
        Binding::Sequence(items) => Ok(items),
        Binding::Tensor(_) => bail!(InvalidModel, "input 0 must be a sequence"),
    }
}

/// The position that input `index` names, by default the last. `past_end` allows the position after the last item.
fn position(n: &OnnxNode, index: usize, past_end: bool) -> Result<usize> {
    let length = items(n)?.len() as i64;
    let places = length + i64::from(past_end);
    let unknown = || error!(Unsupported, "a position in a sequence must be known when the model loads");
    let given = n.optional(index)?.map_or(Ok(places - 1), |position| n.known_int(position).ok_or_else(unknown))?;
    ensure!((-length..places).contains(&given), InvalidModel, "a sequence of {length} has no position {given}");
    Ok(if given < 0 { given + length } else { given } as usize)
}

fn at(n: &OnnxNode) -> Result<Vec<Binding>> {
    Ok(vec![Binding::Tensor(items(n)?[position(n, 1, false)?])])
}

fn erase(n: &OnnxNode) -> Result<Vec<Binding>> {
    let mut items = items(n)?.to_vec();
    items.remove(position(n, 1, false)?);
    make(n, items)
}

fn insert(n: &OnnxNode) -> Result<Vec<Binding>> {
    let mut items = items(n)?.to_vec();
    items.insert(position(n, 2, true)?, n.typed_input(1)?);
    make(n, items)
}

fn concat(n: &OnnxNode) -> Result<Vec<Binding>> {
    let items = items(n)?;
    let axis = required("axis", n.int("axis")?)?;
    let Some(first) = items.first() else { bail!(InvalidModel, "the sequence is empty") };
    n.scope.model.count_node(items.len())?;
    let ids: Vec<_> = items.iter().map(|item| item.id).collect_small();
    let joined = if n.flag("new_axis", false)? { n.stack(axis, &ids)? } else { n.concat(axis, &ids)? };
    Ok(vec![Binding::new(joined, first.declared)])
}

fn split(n: &OnnxNode) -> Result<Vec<Binding>> {
    let x = n.input(0)?;
    let axis = n.int_or("axis", 0)?;
    let sizes = n.optional(1)?;
    let drops_axis = !n.flag("keepdims", true)? && sizes.is_none();
    let sizes = n.cast(sizes.unwrap_or(n.literal(1)), DType::I64)?;
    let parts = if n.rank(sizes)? > 0 {
        let count = n.required_size(sizes, 0)?;
        limits::check_nodes(count)?;
        split_by(n, x, axis, sizes, count)?
    } else {
        let Some(length @ 1..) = n.known_int(sizes) else {
            bail!(Unsupported, "the parts must have a known, positive size")
        };
        let starts = (0..n.required_size(x, axis)?).step_by(length as usize);
        limits::check_nodes(starts.len())?;
        let part = |start: usize| n.slice(x, axis, [start as i64], [length.saturating_add(start as i64)]);
        starts.map(part).collect_small::<Result<Vec<_>>>()?
    };
    let item = |part| Ok(n.typed_result(if drops_axis { n.squeeze(part, [axis])? } else { part }));
    make(n, parts.into_iter().map(item).collect_small::<Result<Vec<_>>>()?)
}
