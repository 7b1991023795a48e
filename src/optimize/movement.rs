//! Shortens chains of transposes, reshapes and broadcasts. A node that has other readers stays for them.

use std::ops::Range;

use super::editor::GraphEditor;
use super::matcher::with_input;
use crate::collections::CollectSmall;
use crate::graph::{Dim, Node, Op, ValueId};
use crate::tensor::Tensor;

pub fn merge_transposes(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let (x, order) = transposed(editor, node.outputs[0])?;
    let (x, order) = match transposed(editor, x) {
        Some((source, inner)) => (source, order.iter().map(|&axis| inner[axis]).collect_small()),
        None if order.is_sorted() => (x, order),
        None => return None,
    };
    if order.is_sorted() { Some(x) } else { editor.add(node, Op::Transpose { order }, &[x]) }
}

/// Leading axes that are flattened into one, kept first by a transpose, and then restored, need not be flattened.
/// Flattening a strided view would copy it.
pub fn transpose_of_flattened(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let moved = reshaped(editor, node.outputs[0])?;
    let (flat, order) = transposed(editor, moved)?;
    let x = reshaped(editor, flat)?;
    let leading = editor.shape(x)?.strip_suffix(editor.shape(flat)?.get(1..)?)?;
    let restored = editor.shape(node.outputs[0])?.strip_suffix(&editor.shape(moved)?[1..])?;
    if order[0] != 0 || restored != leading {
        return None;
    }
    let order = (0..leading.len()).chain(order[1..].iter().map(|axis| axis - 1 + leading.len())).collect_small();
    editor.add(node, Op::Transpose { order }, &[x])
}

/// Skips a reshape that feeds another, and gives a reshape a constant shape where one will do. That leaves most of an
/// exporter's shape arithmetic unread.
pub fn merge_reshapes(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let x = reshaped(editor, node.outputs[0])?;
    let source = reshaped(editor, x);
    let computed = node.input(1).is_some_and(|shape| editor.constant(shape).is_none());
    for from in source.into_iter().chain(computed.then_some(x)) {
        let Some(new) = editor.shape(node.outputs[0]).map(<[_]>::to_vec) else { break };
        if let Some(merged) = reshape_to(editor, node, from, &new) {
            return Some(merged);
        }
    }
    let source = source?;
    let Op::Reshape { allow_zero } = node.op else { return None };
    let copies_no_size = allow_zero || !editor.integers(node.input(1)?)?.contains(&0);
    copies_no_size.then(|| editor.add_node(with_input(node, 0, Some(source))))?
}

/// Arithmetic on constants, one of which has been broadcast to a request's shape, is done before the broadcast.
pub fn expand_last(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    if !node.op.is_elementwise() {
        return None;
    }
    let mut inputs: Vec<_> = node.inputs.iter().flatten().copied().collect_small();
    let mut varying = inputs.iter_mut().filter(|input| editor.constant(**input).is_none());
    let (Some(input), None) = (varying.next(), varying.next()) else { return None };
    let expand = editor.producer(*input).filter(|producer| matches!(producer.op, Op::Expand))?;
    let shape = expand.input(1)?;
    *input = expand.input(0).filter(|&source| editor.constant(source).is_some())?;
    let result = editor.compute(node, node.op.clone(), &inputs)?;
    editor.add(node, Op::Expand, &[result, shape])
}

/// Returns the input and the axis order of the transpose that gives `value`.
pub fn transposed(editor: &GraphEditor, value: ValueId) -> Option<(ValueId, Vec<usize>)> {
    let node = editor.producer(value)?;
    if let Op::Transpose { order } = &node.op { Some((node.input(0)?, order.clone())) } else { None }
}

/// Returns the input of the node that gives `value`, if that only changes the shape.
pub fn reshaped(editor: &GraphEditor, value: ValueId) -> Option<ValueId> {
    editor.producer(value).filter(|node| matches!(node.op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze))?.input(0)
}

/// Returns `x` in `shape`, if a constant can express that.
pub fn reshape_to(editor: &mut GraphEditor, like: &Node, x: ValueId, shape: &[Dim]) -> Option<ValueId> {
    let old = editor.shape(x)?;
    if old == shape {
        return Some(x);
    }
    let shape = editor.add_constant(Tensor::vector(literal_shape(old, shape)?));
    editor.add(like, Op::Reshape { allow_zero: false }, &[x, shape])
}

pub fn slice(editor: &mut GraphEditor, like: &Node, x: ValueId, axis: i64, range: Range<usize>) -> Option<ValueId> {
    let [start, end, axis] =
        [range.start as i64, range.end as i64, axis].map(|number| editor.add_constant(Tensor::vector(vec![number])));
    editor.add(like, Op::Slice, &[x, start, end, axis])
}

/// If `value` is a fixed range of the last axis of another value, returns that value and the range.
pub fn last_axis_slice(editor: &GraphEditor, value: ValueId) -> Option<(ValueId, Range<usize>)> {
    let node = editor.producer(value).filter(|node| matches!(node.op, Op::Slice))?;
    let x = node.input(0)?;
    let shape = editor.shape(x)?;
    let size = shape.last()?.value()?;
    let number = |at| <[i64; 1]>::try_from(editor.integers(node.input(at)?)?).ok().map(|[number]| number);
    let position =
        |at| number(at).map(|index| if index < 0 { index.saturating_add(size) } else { index }.clamp(0, size));
    let is_last = number(3)?.rem_euclid(shape.len() as i64) + 1 == shape.len() as i64;
    let range = position(1)? as usize..position(2)? as usize;
    (is_last && !range.is_empty() && (node.input(4).is_none() || number(4)? == 1)).then_some((x, range))
}

/// Returns the constant shape that reshapes `old` to `new`, whatever their symbols stand for.
fn literal_shape(old: &[Dim], new: &[Dim]) -> Option<Vec<i64>> {
    let entry = |(axis, &dim): (usize, &Dim)| match dim {
        _ if dim.size() > Some(0) => dim.value(),
        _ if old.get(axis) == Some(&dim) => Some(0),
        // Beside another symbol, which may be 0, a -1 would have no one meaning.
        _ => (new.iter().filter(|other| other.size() <= Some(0)).count() == 1).then_some(-1),
    };
    new.iter().enumerate().map(entry).collect_small()
}
