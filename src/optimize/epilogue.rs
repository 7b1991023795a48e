//! Epilogue fusion: folds padding, BatchNorm, bias, residual and activation into a convolution or a matmul.

use super::editor::GraphEditor;
use super::matcher::{varying_axes, with_input};
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::graph::{Binary, Dim, Node, Op, PadMode, Padding, ValueId, pad_amounts};
use crate::tensor::Tensor;

const WEIGHT: usize = 1;
const BIAS: usize = 2;
const RESIDUAL: usize = 3;

/// Folds zero padding of the spatial axes into the convolution that reads it.
pub fn padding(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let pad = editor.exclusive_producer(node.input(0)?).filter(|pad| matches!(pad.op, Op::Pad(PadMode::Constant)))?;
    let mut conv = with_input(node, 0, pad.input(0));
    let Op::Conv { window, .. } = &mut conv.op else { return None };
    let Padding::Explicit(pads) = &mut window.padding else { return None };
    let axes = pad.input(3).map_or(Some(None), |axes| editor.constant(axes).map(Some))?;
    let amounts = pad_amounts(pads.len() + 2, editor.constant(pad.input(1)?)?, axes).ok()?;
    if amounts[..2] != [(0, 0); 2] || pad.input(2).is_some_and(|fill| editor.uniform(fill) != Some(0.0)) {
        return None;
    }
    let grow = |own: isize, more: i64| own.checked_add_unsigned(usize::try_from(more).ok()?);
    for (own, more) in pads.iter_mut().zip(&amounts[2..]) {
        *own = (grow(own.0, more.0)?, grow(own.1, more.1)?);
    }
    editor.add_node(conv)
}

/// Folds a factor or a divisor for each output channel into the weights and the bias.
pub fn channel_scale(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let Op::Binary(function @ (Binary::Mul | Binary::Div)) = node.op else { return None };
    let (layer, factors) = per_channel(editor, function, node)?;
    let weight = editor.constant(layer.input(WEIGHT)?).filter(|weight| !weight.is_empty())?.clone();
    let is_safe = |factor: &f32| if function == Binary::Mul { factor.is_finite() } else { factor.is_normal() };
    if layer.input(RESIDUAL).is_some() || !factors.iter().all(is_safe) {
        return None;
    }
    // The weights are viewed as `[groups, outer, channels of a group, inner]`.
    let channels = factors.len();
    let (groups, outer) = match layer.op {
        Op::ConvTranspose { groups, .. } => (groups, weight.shape()[0] / groups),
        Op::Conv { .. } => (1, 1),
        _ => (1, weight.len() / channels),
    };
    let view = weight.reshape([groups, outer, channels / groups, weight.len() / (outer * channels)]).ok()?;
    let factors = Tensor::vector(factors);
    let factor_view = factors.reshape([groups, 1, channels / groups, 1]).ok()?;
    let operands = [editor.add_constant(view), editor.add_constant(factor_view)];
    let scaled = editor.compute(node, node.op.clone(), &operands)?;
    editor.fits_weights_of(&layer, scaled).then_some(())?;
    let shape = editor.add_constant(Tensor::vector(weight.shape().iter().map(|&size| size as i64).collect_small()));
    let scaled = editor.compute(node, Op::Reshape { allow_zero: true }, &[scaled, shape])?;
    let factors = editor.add_constant(factors);
    let bias = layer
        .input(BIAS)
        .map_or(Some(None), |bias| editor.compute(node, node.op.clone(), &[bias, factors]).map(Some))?;
    editor.add_node(with_input(&with_input(&layer, WEIGHT, Some(scaled)), BIAS, bias))
}

/// Folds a term for each output channel into the bias.
pub fn bias(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let Op::Binary(function @ (Binary::Add | Binary::Sub)) = node.op else { return None };
    let (layer, terms) = per_channel(editor, function, node)?;
    let sign = if function == Binary::Sub { -1.0 } else { 1.0 };
    let terms = editor.add_constant(Tensor::vector(terms.into_iter().map(|term| sign * term).collect_small()));
    let bias =
        layer.input(BIAS).map_or(Some(terms), |old| editor.compute(node, Op::Binary(Binary::Add), &[old, terms]))?;
    editor.add_node(with_input(&layer, BIAS, Some(bias)))
}

/// Fuses any other added term as the residual. If both terms come from layers, the later layer takes the earlier one's
/// output.
pub fn residual(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let fused = |layer_output, term| {
        let layer = fusable_layer(editor, node, layer_output)?;
        let takes_residual = !matches!(layer.op, Op::ConvTranspose { .. }) && layer.input(RESIDUAL).is_none();
        let fits = takes_residual && !enlarges(editor.shape(term)?, editor.shape(layer_output)?);
        fits.then(|| with_input(layer, RESIDUAL, Some(term)))
    };
    let (a, b) = editor.operands_of(Binary::Add, node.outputs[0]).next()?;
    let (later, earlier) = if editor.position(a) > editor.position(b) { (a, b) } else { (b, a) };
    let layer = fused(later, earlier).or_else(|| fused(earlier, later))?;
    editor.add_node(layer)
}

pub fn activation(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let (function, x) = editor.unary(node.outputs[0])?;
    let mut layer = fusable_layer(editor, node, x).filter(|_| function.is_activation())?.clone();
    let (Op::Conv { activation, .. } | Op::MatMul { activation }) = &mut layer.op else { return None };
    *activation = Some(function);
    editor.add_node(layer)
}

/// Returns true if a term of shape `term` has more axes than `shape`, or may be longer where `shape` is fixed at 1.
fn enlarges(term: &[Dim], shape: &[Dim]) -> bool {
    let one = Dim::Fixed(1);
    term.len() > shape.len() || term.iter().rev().zip(shape.iter().rev()).any(|(&a, &b)| a != one && b == one)
}

/// Returns the layer that gives `value`, if it has no other reader and `reader` can be fused into it.
pub fn fusable_layer<'d>(editor: &'d GraphEditor, reader: &Node, value: ValueId) -> Option<&'d Node> {
    editor.exclusive_producer(value).filter(|layer| takes_epilogue(layer, reader))
}

/// Returns whether `layer` has no activation yet, and a result that is no narrower than `reader` needs.
pub fn takes_epilogue(layer: &Node, reader: &Node) -> bool {
    matches!(layer.op, Op::Conv { activation: None, .. } | Op::MatMul { activation: None } | Op::ConvTranspose { .. })
        && (layer.precision == Precision::F32 || reader.precision == Precision::F16)
}

/// If `node` is `function(layer, numbers)`, returns the layer and the number for each of its output channels.
fn per_channel(editor: &GraphEditor, function: Binary, node: &Node) -> Option<(Node, Vec<f32>)> {
    /// A lone number is not written out for more channels than this.
    const MAX_REPEATS: usize = 1 << 16;
    editor.operands_of(function, node.outputs[0]).find_map(|(layer_output, term)| {
        let layer = fusable_layer(editor, node, layer_output)?;
        let term = editor.constant(term)?;
        let shape = editor.shape(layer_output)?;
        let weight = editor.shape(layer.input(WEIGHT)?)?;
        // The channel axis is counted from the end, as a residual may have added axes. A residual may also have
        // repeated a lone channel.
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
