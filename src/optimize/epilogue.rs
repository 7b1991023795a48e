//! Folds what surrounds a convolution or a matrix product into it: padding, batch norm, bias, residual, activation.

use super::draft::Draft;
use super::matcher::{varying_axes, with_input};
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::graph::{Binary, Dim, Node, Op, PadMode, Padding, Unary, ValueId, pad_amounts};
use crate::tensor::Tensor;

const WEIGHT: usize = 1;
const BIAS: usize = 2;
const RESIDUAL: usize = 3;

/// Zeros around the spatial axes of a convolution's input.
pub fn padding(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    let pad = draft.exclusive(node.input(0)?).filter(|pad| matches!(pad.op, Op::Pad(PadMode::Constant)))?;
    let mut conv = with_input(node, 0, pad.input(0));
    let Op::Conv { window, .. } = &mut conv.op else { return None };
    let Padding::Explicit(pads) = &mut window.padding else { return None };
    let axes = pad.input(3).map_or(Some(None), |axes| draft.constant(axes).map(Some))?;
    let amounts = pad_amounts(pads.len() + 2, draft.constant(pad.input(1)?)?, axes).ok()?;
    if amounts[..2] != [(0, 0); 2] || pad.input(2).is_some_and(|fill| draft.uniform(fill) != Some(0.0)) {
        return None;
    }
    let grow = |own: isize, more: i64| own.checked_add_unsigned(usize::try_from(more).ok()?);
    for (own, more) in pads.iter_mut().zip(&amounts[2..]) {
        *own = (grow(own.0, more.0)?, grow(own.1, more.1)?);
    }
    draft.add_node(conv)
}

/// A factor or a divisor for each output channel goes into the weights and the bias.
pub fn channel_scale(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    let Op::Binary(function @ (Binary::Mul | Binary::Div)) = node.op else { return None };
    let (layer, factors) = per_channel(draft, function, node)?;
    let weight = draft.constant(layer.input(WEIGHT)?).filter(|weight| !weight.is_empty())?.clone();
    let is_tame = |factor: &f32| if function == Binary::Mul { factor.is_finite() } else { factor.is_normal() };
    if layer.input(RESIDUAL).is_some() || !factors.iter().all(is_tame) {
        return None;
    }
    // The weights as `[groups, outer, channels of a group, inner]`.
    let channels = factors.len();
    let (groups, outer) = match layer.op {
        Op::ConvTranspose { groups, .. } => (groups, weight.shape()[0] / groups),
        Op::Conv { .. } => (1, 1),
        _ => (1, weight.len() / channels),
    };
    let view = weight.reshape([groups, outer, channels / groups, weight.len() / (outer * channels)]).ok()?;
    let factors = Tensor::vector(factors);
    let operands = [view, factors.reshape([groups, 1, channels / groups, 1]).ok()?].map(|x| draft.add_constant(x));
    let scaled = draft.compute(node, node.op.clone(), &operands)?;
    draft.fits_weights_of(&layer, scaled).then_some(())?;
    let shape = draft.add_constant(Tensor::vector(weight.shape().iter().map(|&size| size as i64).collect_small()));
    let scaled = draft.compute(node, Op::Reshape { allow_zero: true }, &[scaled, shape])?;
    let factors = draft.add_constant(factors);
    let bias = layer
        .input(BIAS)
        .map_or(Some(None), |bias| draft.compute(node, node.op.clone(), &[bias, factors]).map(Some))?;
    draft.add_node(with_input(&with_input(&layer, WEIGHT, Some(scaled)), BIAS, bias))
}

/// A term for each output channel goes into the bias.
pub fn bias(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    let Op::Binary(function @ (Binary::Add | Binary::Sub)) = node.op else { return None };
    let (layer, terms) = per_channel(draft, function, node)?;
    let sign = if function == Binary::Sub { -1.0 } else { 1.0 };
    let terms = draft.add_constant(Tensor::vector(terms.into_iter().map(|term| sign * term).collect_small()));
    let bias =
        layer.input(BIAS).map_or(Some(terms), |old| draft.compute(node, Op::Binary(Binary::Add), &[old, terms]))?;
    draft.add_node(with_input(&layer, BIAS, Some(bias)))
}

/// Any other term becomes the residual. If both terms are layers, the later takes the earlier.
pub fn residual(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    let candidates = draft.operands_of(Binary::Add, node.outputs[0]).filter_map(|(product, term)| {
        let layer = open_layer(draft, node, product).filter(|layer| !matches!(layer.op, Op::ConvTranspose { .. }))?;
        let fits = layer.input(RESIDUAL).is_none() && !enlarges(draft.shape(term)?, draft.shape(product)?);
        fits.then(|| (draft.turn(product), with_input(layer, RESIDUAL, Some(term))))
    });
    let (_, layer) = candidates.max_by_key(|&(turn, _)| turn)?;
    draft.add_node(layer)
}

pub fn activation(draft: &mut Draft, node: &Node) -> Option<ValueId> {
    use Unary::*;
    let (function, x) = draft.unary(node.outputs[0])?;
    let is_activation = matches!(function, Relu | Sigmoid | Tanh | Softplus | Gelu | GeluTanh | Silu | Mish)
        || matches!(function, LeakyRelu { .. } | Elu { .. } | HardSigmoid { .. } | HardSwish { .. } | Clip { .. });
    let mut layer = open_layer(draft, node, x).filter(|_| is_activation)?.clone();
    let (Op::Conv { activation, .. } | Op::MatMul { activation }) = &mut layer.op else { return None };
    *activation = Some(function);
    draft.add_node(layer)
}

/// Whether a term of shape `term` has more axes than `shape`, or may be longer where `shape` is fixed at 1.
fn enlarges(term: &[Dim], shape: &[Dim]) -> bool {
    let one = Dim::Fixed(1);
    term.len() > shape.len() || term.iter().rev().zip(shape.iter().rev()).any(|(&a, &b)| a != one && b == one)
}

/// The layer that gives `value`, if it can take in `reader`: it has no activation yet, no other reader, and a result
/// that is no narrower than `reader` needs.
fn open_layer<'d>(draft: &'d Draft, reader: &Node, value: ValueId) -> Option<&'d Node> {
    let is_open = |op: &Op| {
        matches!(op, Op::Conv { activation: None, .. } | Op::MatMul { activation: None } | Op::ConvTranspose { .. })
    };
    let is_wide_enough = |layer: &Node| layer.precision == Precision::F32 || reader.precision == Precision::F16;
    draft.exclusive(value).filter(|layer| is_open(&layer.op) && is_wide_enough(layer))
}

/// The open layer and the number for each of its output channels, where `node` is `function(layer, numbers)`.
fn per_channel(draft: &Draft, function: Binary, node: &Node) -> Option<(Node, Vec<f32>)> {
    /// A lone number is not written out for more channels than this.
    const MAX_REPEATS: usize = 1 << 16;
    draft.operands_of(function, node.outputs[0]).find_map(|(product, term)| {
        let layer = open_layer(draft, node, product)?;
        let term = draft.constant(term)?;
        let shape = draft.shape(product)?;
        let weight = draft.shape(layer.input(WEIGHT)?)?;
        // Counted from the end, as a residual may have added axes. It may also have repeated a lone channel.
        let (axis, channels) = match (&layer.op, weight) {
            (Op::MatMul { .. }, [.., _, columns]) => (shape.len() - 1, columns.size()?),
            (Op::Conv { .. }, [channels, ..]) => (shape.len() + 1 - weight.len(), channels.size()?),
            (Op::ConvTranspose { .. }, _) => (1, shape[1].size()?),
            _ => return None,
        };
        let varying = varying_axes(term.shape(), shape).filter(|varying| varying.len() <= 1)?;
        let term = term.decoded().ok()?;
        let numbers = match (&varying[..], term.as_slice::<f32>().ok()?) {
            ([], &[number]) if channels <= MAX_REPEATS => vec![number; channels],
            (varying, numbers) if varying == [axis] && numbers.len() == channels => numbers.to_vec(),
            _ => return None,
        };
        Some((layer.clone(), numbers))
    })
}
