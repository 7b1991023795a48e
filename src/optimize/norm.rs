//! Layer norm and RMS norm, with their scale and bias.

use super::draft::Draft;
use super::matcher::{varying_axes, with_input};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Node, Op, Reduction, Unary, ValueId, reduced_axes};

/// `d / sqrt(mean(d²) + epsilon)`, where `d` is either `x` or `x - mean(x)`.
pub fn spelt_out(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    let output = node.outputs[0];
    let divided = draft.operands_of(Binary::Div, output).map(|(d, root)| (d, square_root_of(draft, root)));
    let multiplied = draft.operands_of(Binary::Mul, output).map(|(d, inverse)| (d, inverse_root_of(draft, inverse)));
    let (deviation, axes, epsilon) = divided.chain(multiplied).find_map(|(deviation, padded)| {
        let (variance, epsilon) = draft.with_scalar(Binary::Add, padded?)?;
        let (square, axes) = mean_of(draft, variance)?;
        let is_square = draft.with_scalar(Binary::Pow, square) == Some((deviation, 2.0))
            || draft.operands_of(Binary::Mul, square).next() == Some((deviation, deviation));
        is_square.then_some((deviation, axes, epsilon))
    })?;
    let centered =
        draft.operands_of(Binary::Sub, deviation).find(|&(x, mean)| mean_of(draft, mean) == Some((x, axes.clone())));
    let mut candidates = centered.map(|(x, _)| x).into_iter().chain([deviation]);
    let x = candidates.find(|&x| draft.encloses(node, &[x]))?;
    draft.add(node, Op::Normalize { axes, epsilon, center: x != deviation }, &[x])
}

/// A `Mul` or an `Add` by a constant after a `Normalize`.
pub fn scale_and_bias(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    let Op::Binary(function @ (Binary::Mul | Binary::Add)) = node.op else { return None };
    let (norm, term) = draft.operands_of(function, node.outputs[0]).find_map(|(normalized, term)| {
        let norm = draft.exclusive(normalized)?;
        takes_term(draft, norm, term)?.then(|| (norm.clone(), term))
    })?;
    let mut combine =
        |old: Option<ValueId>| old.map_or(Some(term), |old| draft.compute(node, node.op.clone(), &[old, term]));
    let (scale, bias) = match (function, norm.input(1), norm.input(2)) {
        (Binary::Mul, scale, None) => (Some(combine(scale)?), None),
        (Binary::Mul, scale, bias) => (Some(combine(scale)?), Some(combine(bias)?)),
        (_, scale, bias) => (scale, Some(combine(bias)?)),
    };
    let norm = Node { precision: node.precision, ..norm };
    draft.add_node(with_input(&with_input(&norm, 1, scale), 2, bias))
}

/// Whether `term` and the scale and bias that `norm` has are constants which together vary along the normalised axes
/// only, or along one axis only. Kernels are quick for those.
fn takes_term(draft: &Draft, norm: &Node, term: ValueId) -> Option<bool> {
    let Op::Normalize { axes, .. } = &norm.op else { return None };
    let shape = draft.shape(norm.outputs[0])?;
    let mut varying = Vec::new();
    for term in [norm.input(1), norm.input(2), Some(term)].into_iter().flatten() {
        varying.extend(varying_axes(draft.constant(term)?.shape(), shape)?);
    }
    let is_normalized =
        |&axis: &usize| axes.iter().any(|named| named.rem_euclid(shape.len() as isize) == axis as isize);
    Some(varying.iter().all(is_normalized) || varying.iter().all(|&axis| axis == varying[0]))
}

/// The operand of a mean that keeps its axes, and those axes, counted from the end.
fn mean_of(draft: &Draft, value: ValueId) -> Option<(ValueId, Vec<isize>)> {
    let node = draft.producer(value)?;
    let Op::Reduce { kind: Reduction::Mean, keep_axes: true } = node.op else { return None };
    let rank = draft.fact(value).rank()?;
    let named = node.input(1).map_or(Some(None), |axes| draft.constant(axes).map(Some))?;
    let axes = reduced_axes(rank, named).ok()?;
    Some((node.input(0)?, axes.into_iter().map(|axis| axis as isize - rank as isize).collect_small()))
}

fn square_root_of(draft: &Draft, value: ValueId) -> Option<ValueId> {
    draft.operand_of(Unary::Sqrt, value).or_else(|| power_of(draft, value, 0.5))
}

fn inverse_root_of(draft: &Draft, value: ValueId) -> Option<ValueId> {
    let under_one = draft.operands_of(Binary::Div, value).find(|&(one, root)| draft.scalar(one, root) == Some(1.0));
    let root = draft.operand_of(Unary::Reciprocal, value).or(under_one.map(|(_, root)| root));
    root.map_or_else(|| power_of(draft, value, -0.5), |root| square_root_of(draft, root))
}

fn power_of(draft: &Draft, value: ValueId, exponent: f32) -> Option<ValueId> {
    draft.with_scalar(Binary::Pow, value).filter(|&(_, found)| found == exponent).map(|(base, _)| base)
}
