//! Removes identities, and simplifies nodes that do less than they seem to.

use super::editor::GraphEditor;
use crate::graph::{Binary, Node, Op, Unary, ValueId};

/// Removes `x + 0`, `x - 0`, `x * 1` and `x / 1`, also where the number fills a tensor, as in a mask that hides
/// nothing.
pub fn neutral_operand(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let (function, neutral) = match node.op {
        Op::Binary(function @ (Binary::Add | Binary::Sub)) => (function, 0.0),
        Op::Binary(function @ (Binary::Mul | Binary::Div)) => (function, 1.0),
        _ => return None,
    };
    let is_neutral = |value| {
        let expanded = editor.producer(value).filter(|producer| matches!(producer.op, Op::Expand));
        editor.uniform(expanded.and_then(|expand| expand.input(0)).unwrap_or(value)) == Some(neutral)
    };
    let mut pairs = editor.operands_of(function, node.outputs[0]);
    pairs.find(|&(x, other)| is_neutral(other) && keeps_shape(editor, node, x)).map(|(x, _)| x)
}

/// Removes a cast to the same type, a slice of everything, and the like.
pub fn no_op(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let x = node.input(0)?;
    let all_are = |index, number| {
        node.input(index).is_none_or(|list| editor.integers(list).is_some_and(|list| list.iter().all(|&n| n == number)))
    };
    let is_no_op = match node.op {
        Op::Cast(dtype) => dtype == editor.fact(x).dtype,
        Op::Concat { .. } => node.inputs.len() == 1,
        Op::Pad(_) => all_are(1, 0),
        Op::Slice => keeps_shape(editor, node, x) && all_are(4, 1),
        Op::Expand | Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Reduce { .. } => {
            keeps_shape(editor, node, x)
        }
        _ => false,
    };
    is_no_op.then_some(x)
}

/// A `PRelu` with one slope is a `LeakyRelu`, which an epilogue can hold.
pub fn uniform_slope(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let (x, alpha) = editor.with_scalar(Binary::PRelu, node.outputs[0])?;
    editor.add(node, Op::Unary(Unary::LeakyRelu { alpha }), &[x])
}

fn keeps_shape(editor: &GraphEditor, node: &Node, x: ValueId) -> bool {
    editor.shape(x).is_some() && editor.shape(x) == editor.shape(node.outputs[0])
}
