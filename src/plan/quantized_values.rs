//! Finds the activations that are quantised, and the layers that can multiply them in integers.
//!
//! This looks at the graph alone. A request's sizes therefore never change which kernels a model needs.

use super::lower::MIN_QUANTIZED_CHANNELS;
use crate::graph::{Binary, Graph, Node, Op, PoolKind, Quantization, ValueId};
use crate::tensor::QuantizedFormat;

/// The sum of this many products of two codes fits 32 bits.
const MAX_DEPTH: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ActivationScale {
    Fixed(Quantization),
    /// Each request has its own, which dynamic quantisation finds.
    Dynamic,
}

/// The default knows of no quantised value.
#[derive(Default)]
pub struct QuantizedValues {
    /// Indexed by [`ValueId`], as the next is.
    scales: Vec<Option<ActivationScale>>,
    is_read_as_codes: Vec<bool>,
}

impl QuantizedValues {
    pub fn find(graph: &Graph) -> Self {
        let count = graph.facts().len();
        let mut values = Self { scales: vec![None; count], is_read_as_codes: vec![false; count] };
        for node in graph.nodes() {
            let Some(output) = node.outputs.first() else { continue };
            values.scales[output.0] = match node.op {
                // An integer kernel needs each request's rows together.
                Op::QuantizeDynamic { axis: 0 } => Some(ActivationScale::Dynamic),
                Op::Reshape { .. }
                | Op::Squeeze
                | Op::Unsqueeze
                | Op::Transpose { .. }
                | Op::Pool { kind: PoolKind::Max, .. } => {
                    node.input(0).and_then(|input| values.fixed_scale(input)).map(ActivationScale::Fixed)
                }
                _ => node.op.result_quantization().map(ActivationScale::Fixed),
            };
            // A sum is likely to become the residual of an integer layer.
            if matches!(node.op, Op::Binary(Binary::Add)) || values.integer_weights(graph, node).is_some() {
                node.inputs.iter().flatten().for_each(|input| values.is_read_as_codes[input.0] = true);
            }
        }
        values
    }

    pub fn scale(&self, value: ValueId) -> Option<ActivationScale> {
        *self.scales.get(value.0)?
    }

    pub fn fixed_scale(&self, value: ValueId) -> Option<Quantization> {
        match self.scale(value)? {
            ActivationScale::Fixed(quantization) => Some(quantization),
            ActivationScale::Dynamic => None,
        }
    }

    /// Returns whether an integer layer that computes `value` should store codes, instead of floats.
    pub fn is_stored_as_codes(&self, value: ValueId) -> bool {
        self.fixed_scale(value).is_some() && self.is_read_as_codes[value.0]
    }

    /// Returns the format of the weights if `node` is an integer layer: a matmul or a convolution whose operands both
    /// have 8 bits, and one scale along K.
    pub fn integer_weights(&self, graph: &Graph, node: &Node) -> Option<QuantizedFormat> {
        self.scale(node.input(0)?)?;
        let weights = graph.constant(node.input(1)?)?;
        let format = weights.quantized_as(node.op.weight_role(1)?)?.format;
        let rank = weights.shape().len();
        let has_kernel = match node.op {
            Op::MatMul { .. } => rank == 2,
            Op::Conv { .. } => rank <= 4 && format.channels() >= MIN_QUANTIZED_CHANNELS,
            _ => false,
        };
        (has_kernel && format.bits == 8 && format.block.is_none() && format.depth <= MAX_DEPTH).then_some(format)
    }
}
