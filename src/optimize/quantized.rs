//! Rewrites for quantised models: keeps their weights quantised, and fuses the quantisation of activations into layers.

use super::editor::GraphEditor;
use super::epilogue::fusable_layer;
use crate::graph::{Node, Op, PoolKind, Quantization, Unary, ValueId};
use crate::tensor::DType;

/// How many nodes [`repeated_quantization`] looks back.
const MAX_MOVES: usize = 8;

/// Makes the quantised constants of `node` fit their reader. One that no kernel can read as it is becomes floats now,
/// instead of in every run.
pub fn fit_weights(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let mut fitted = node.clone();
    for (index, input) in fitted.inputs.iter_mut().enumerate() {
        let Some(value) = input else { continue };
        let Some(weights) = editor.constant(*value).filter(|weights| weights.quantized().is_some()) else { continue };
        let role = node.op.weight_role(index);
        if role.is_some_and(|role| weights.quantized_as(role).is_some()) {
            continue;
        }
        // Each reader would get a copy of its own, and only folding has a limit on memory.
        let rearranged = role.filter(|_| editor.readers(*value) <= 2).and_then(|role| weights.in_role(role));
        *value = match rearranged {
            Some(weights) => editor.add_constant(weights),
            None => editor.compute(node, Op::Cast(DType::F32), &[*value])?,
        };
    }
    (fitted.inputs != node.inputs).then(|| editor.add_node(fitted))?
}

/// Drops a quantisation of values that have had the same one, and have only been moved or picked since.
pub fn repeated_quantization(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let Op::Unary(function @ Unary::Quantize(_)) = node.op else { return None };
    let mut source = node.input(0)?;
    for _ in 0..MAX_MOVES {
        let producer = editor.producer(source)?;
        match producer.op {
            Op::Unary(earlier) if earlier == function => return node.input(0),
            Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } => {}
            Op::Pool { kind: PoolKind::Max, .. } => {}
            _ => return None,
        }
        source = producer.input(0)?;
    }
    None
}

/// Merges a clip, or an earlier quantisation with the same scale, into the range of a quantisation.
pub fn narrow_range(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let Op::Unary(Unary::Quantize(quantization)) = node.op else { return None };
    let (function, x) = editor.unary(node.input(0)?)?;
    let merged = match function {
        Unary::Quantize(Quantization { scale, min, max }) if scale == quantization.scale => {
            Quantization { scale, min: min.max(quantization.min), max: max.min(quantization.max) }
        }
        Unary::Relu => quantization.after_clip(0.0, f32::INFINITY)?,
        Unary::Clip { min, max } => quantization.after_clip(min, max)?,
        _ => return None,
    };
    editor.add(node, Op::Unary(Unary::Quantize(merged)), &[x])
}

/// Makes the quantisation of a layer's result its activation, if its weights are quantised too.
pub fn requantize(editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
    let Op::Unary(function @ Unary::Quantize(_)) = node.op else { return None };
    let mut layer = fusable_layer(editor, node, node.input(0)?)?.clone();
    editor.constant(layer.input(1)?)?.quantized()?;
    let (Op::Conv { activation, .. } | Op::MatMul { activation }) = &mut layer.op else { return None };
    *activation = Some(function);
    editor.add_node(layer)
}
