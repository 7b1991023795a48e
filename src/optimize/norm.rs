//! Fuses LayerNorm and RMSNorm, with their scale and bias, into one `Normalize` node.

use super::editor::GraphEditor;
use super::matcher::{varying_axes, with_input};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Node, Op, Reduction, Unary, ValueId, reduced_axes};

/// Fuses `d / sqrt(mean(d²) + epsilon)`, where `d` is either `x` or `x - mean(x)`.
pub fn fuse(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let output = node.outputs[0];
    // Each candidate is a `d`, and the sum under the root.
    let mut candidates = Vec::new();
    for (d, root) in editor.operands_of(Binary::Div, output) {
        candidates.push((d, square_root_of(editor, root)));
    }
    for (d, inverse) in editor.operands_of(Binary::Mul, output) {
        candidates.push((d, inverse_root_of(editor, inverse)));
    }
    let (deviation, axes, epsilon) = candidates.iter().find_map(|&(deviation, sum)| {
        let (variance, epsilon) = editor.with_scalar(Binary::Add, sum?)?;
        let (square, axes) = mean_of(editor, variance)?;
        let is_square = editor.with_scalar(Binary::Pow, square) == Some((deviation, 2.0))
            || editor.operands_of(Binary::Mul, square).next() == Some((deviation, deviation));
        is_square.then_some((deviation, axes, epsilon))
    })?;
    let centered =
        editor.operands_of(Binary::Sub, deviation).find(|&(x, mean)| mean_of(editor, mean) == Some((x, axes.clone())));
    let is_closed = |&x: &ValueId| editor.is_closed_pattern(node, &[x]);
    let x = centered.map(|(x, _)| x).filter(is_closed).or_else(|| Some(deviation).filter(is_closed))?;
    editor.add(node, Op::Normalize { axes, epsilon, center: x != deviation }, &[x])
}

/// Folds a `Mul` or an `Add` by a constant into the `Normalize` before it.
pub fn scale_and_bias(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let Op::Binary(function @ (Binary::Mul | Binary::Add)) = node.op else { return None };
    let (norm, term) = editor.operands_of(function, node.outputs[0]).find_map(|(normalized, term)| {
        let norm = editor.exclusive_producer(normalized)?;
        takes_term(editor, norm, term)?.then(|| (norm.clone(), term))
    })?;
    let mut combine =
        |old: Option<ValueId>| old.map_or(Some(term), |old| editor.compute(node, node.op.clone(), &[old, term]));
    let (scale, bias) = match (function, norm.input(1), norm.input(2)) {
        (Binary::Mul, scale, None) => (Some(combine(scale)?), None),
        (Binary::Mul, scale, bias) => (Some(combine(scale)?), Some(combine(bias)?)),
        (_, scale, bias) => (scale, Some(combine(bias)?)),
    };
    let norm = Node { precision: node.precision, ..norm };
    editor.add_node(with_input(&with_input(&norm, 1, scale), 2, bias))
}

/// Checks that `term` and the scale and bias of `norm` are constants which together vary along the normalised axes
/// only, or along one axis only. Kernels are quick for those cases.
fn takes_term(editor: &GraphEditor, norm: &Node, term: ValueId) -> Option<bool> {
    let Op::Normalize { axes, .. } = &norm.op else { return None };
    let shape = editor.shape(norm.outputs[0])?;
    let mut varying = Vec::new();
    for term in [norm.input(1), norm.input(2), Some(term)].into_iter().flatten() {
        varying.extend(varying_axes(editor.constant(term)?.shape(), shape)?);
    }
    let is_normalized =
        |&axis: &usize| axes.iter().any(|named| named.rem_euclid(shape.len() as isize) == axis as isize);
    Some(varying.iter().all(is_normalized) || varying.iter().all(|&axis| axis == varying[0]))
}

/// Returns the operand of a mean that keeps its axes, and those axes, counted from the end.
fn mean_of(editor: &GraphEditor, value: ValueId) -> Option<(ValueId, Vec<isize>)> {
    let node = editor.producer(value)?;
    let Op::Reduce { kind: Reduction::Mean, keep_axes: true } = node.op else { return None };
    let rank = editor.fact(value).rank()?;
    let named = node.input(1).map_or(Some(None), |axes| editor.constant(axes).map(Some))?;
    let axes = reduced_axes(rank, named).ok()?;
    Some((node.input(0)?, axes.into_iter().map(|axis| axis as isize - rank as isize).collect_small()))
}

fn square_root_of(editor: &GraphEditor, value: ValueId) -> Option<ValueId> {
    editor.operand_of(Unary::Sqrt, value).or_else(|| power_of(editor, value, 0.5))
}

fn inverse_root_of(editor: &GraphEditor, value: ValueId) -> Option<ValueId> {
    let under_one = editor.operands_of(Binary::Div, value).find(|&(one, root)| editor.scalar(one, root) == Some(1.0));
    let root = editor.operand_of(Unary::Reciprocal, value).or(under_one.map(|(_, root)| root));
    root.map_or_else(|| power_of(editor, value, -0.5), |root| square_root_of(editor, root))
}

fn power_of(editor: &GraphEditor, value: ValueId, exponent: f32) -> Option<ValueId> {
    editor.with_scalar(Binary::Pow, value).filter(|&(_, found)| found == exponent).map(|(base, _)| base)
}
