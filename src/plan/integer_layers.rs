//! Plans the matmuls and convolutions that multiply quantised activations by quantised weights, in integers.
//!
//! Every quantised value has a view as floats, and one that an integer layer computes may have codes too. The scheduler
//! drops the steps of a form that nothing reads.

use super::lower::{IntegerLayer, LayerInput, Residual};
use super::node_builder::{NodeBuilder, NodeContext};
use super::quantized_rows::QuantizedRows;
use super::quantized_values::ActivationScale;
use super::value_uses::ValueUse;
use super::walk::GraphWalker;
use crate::error::Result;
use crate::graph::{Binary, Node, Op, Quantization, Unary, ValueId};

/// The later nodes that an integer layer computes in its epilogue.
#[derive(Clone, Copy)]
struct FusedNodes {
    /// A term that is added to the layer's quantised result.
    addend: Option<ValueId>,
    quantization: Quantization,
}

impl<'a> GraphWalker<'a> {
    /// Lowers `node` if it is an integer layer, or quantises the result of one. Returns whether it did.
    pub(super) fn lower_integer_layer(&mut self, cx: &NodeContext, node: &'a Node) -> Result<bool> {
        let (layer_node, fused) =
            self.fusable_integer_layer(node).map_or((node, None), |(it, fused)| (it, Some(fused)));
        let output = node.outputs[0];
        let Some(layer) = self.integer_layer(cx, layer_node, fused, output)? else { return Ok(false) };
        let (floats, codes) = NodeBuilder::new(&mut self.builder, cx).integer_layer(&layer)?;
        self.scope.values[output.0].view = Some(floats);
        self.scope.values[output.0].codes = codes;
        Ok(true)
    }

    /// Matches a quantisation of a layer's result, or of the sum of its quantised result and another term.
    fn fusable_integer_layer(&self, node: &Node) -> Option<(&'a Node, FusedNodes)> {
        let Op::Unary(Unary::Quantize(quantization)) = node.op else { return None };
        let exclusive_producer = |value: ValueId| {
            let is_exclusive = matches!(self.scope.uses[value.0], ValueUse::Chain(_));
            self.producer(value).filter(|producer| is_exclusive && producer.precision == node.precision)
        };
        let is_integer_layer = |layer: &&Node| self.scope.quantized.integer_weights(self.scope.graph, layer).is_some();
        let producer = exclusive_producer(node.input(0)?)?;
        if is_integer_layer(&producer) {
            let fused = FusedNodes { addend: None, quantization };
            return producer.op.result_quantization().is_none().then_some((producer, fused));
        }
        let (Op::Binary(Binary::Add), &[Some(a), Some(b)]) = (&producer.op, &producer.inputs[..]) else { return None };
        let is_later = self.scope.values[a.0].producer > self.scope.values[b.0].producer;
        let orders = if is_later { [(a, b), (b, a)] } else { [(b, a), (a, b)] };
        orders.into_iter().find_map(|(result, addend)| {
            let layer = exclusive_producer(result).filter(is_integer_layer)?;
            let takes_addend = layer.op.result_quantization().is_some() && layer.input(3).is_none();
            takes_addend.then_some((layer, FusedNodes { addend: Some(addend), quantization }))
        })
    }

    /// Gathers the operands of the layer `node`. Returns `None` if it is no integer layer, or has a residual that would
    /// make `output` larger than its sums.
    fn integer_layer(
        &mut self,
        cx: &NodeContext,
        node: &'a Node,
        fused: Option<FusedNodes>,
        output: ValueId,
    ) -> Result<Option<IntegerLayer<'a>>> {
        let format = self.scope.quantized.integer_weights(self.scope.graph, node);
        let (Some(format), Some(order), &[Some(x), Some(weights), ..]) =
            (format, self.config.code_order, &node.inputs[..])
        else {
            return Ok(None);
        };
        let (window, activation) = match node.op {
            Op::Conv { ref window, activation, .. } => (Some(window), activation),
            Op::MatMul { activation } => (None, activation),
            _ => return Ok(None),
        };
        let addend = fused.and_then(|fused| fused.addend);
        let own_quantization = node.op.result_quantization();
        let Some(input) = self.layer_input(cx, x)? else { return Ok(None) };
        let layer = IntegerLayer {
            input,
            weights: (weights, QuantizedRows::for_integer_kernels(format, order)),
            weight_shape: self.sizes(weights).unwrap_or_default(),
            window,
            bias: node.input(2).map(|bias| self.bring_to_device(cx, bias)).transpose()?,
            before_residual: own_quantization.filter(|_| addend.is_some()),
            residual: addend.or(node.input(3)).map(|term| self.residual(cx, term)).transpose()?,
            activation: activation.filter(|_| own_quantization.is_none()),
            result: fused.map(|fused| fused.quantization).or(own_quantization),
            stores_codes: self.scope.quantized.is_stored_as_codes(output),
        };
        Ok((Some(layer.shape()?) == self.sizes(output)).then_some(layer))
    }

    /// Returns `None` for a constant, and for a value whose dynamic scale only the CPU knows.
    fn layer_input(&mut self, cx: &NodeContext, value: ValueId) -> Result<Option<LayerInput>> {
        if self.scope.values[value.0].fact.constant().is_some() {
            return Ok(None);
        }
        let floats = self.bring_to_device(cx, value)?;
        let source = self.producer(value).and_then(|producer| Some((&producer.op, producer.input(0)?)));
        let source_view = source.and_then(|(_, source)| self.scope.values[source.0].view.clone());
        Ok(match self.scope.quantized.scale(value) {
            Some(ActivationScale::Fixed(quantization)) => {
                // Rounding a stored source saves the step that rounds it to floats.
                let skips_floats = source.is_some_and(|(op, source)| {
                    matches!(op, Op::Unary(_))
                        && self.producer(source).is_none_or(|earlier| !earlier.op.is_elementwise())
                });
                let source = source_view.filter(|_| skips_floats).unwrap_or(floats);
                Some(LayerInput::Fixed { quantization, source, codes: self.scope.values[value.0].codes.clone() })
            }
            Some(ActivationScale::Dynamic) => {
                self.builder.only_writer(&floats).zip(source_view).and_then(|(step, x)| LayerInput::dynamic(step, x))
            }
            None => None,
        })
    }

    fn residual(&mut self, cx: &NodeContext, value: ValueId) -> Result<Residual> {
        let floats = self.bring_to_device(cx, value)?;
        let codes = self.scope.values[value.0].codes.clone().zip(self.scope.quantized.fixed_scale(value));
        Ok(Residual { floats, codes })
    }
}
