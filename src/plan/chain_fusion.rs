//! Fuses a chain of elementwise nodes and views into one kernel.
//!
//! Every node is first lowered on its own, which settles the layout and the storage of its result. An elementwise node
//! then gets a second step, which computes the same from the chain's inputs. The scheduler drops the steps that this
//! leaves unread.

use super::chain::{Chain, Term};
use super::execution_plan::Region;
use super::expression::{ElementwiseOp, Instruction};
use super::lower::{NodeInput, elementwise_function, lower};
use super::node_builder::{NodeBuilder, NodeContext};
use super::value_uses::ValueUse;
use super::view::{Storage, View};
use super::walk::GraphWalker;
use crate::error::Result;
use crate::graph::{Node, ValueId};
use crate::tensor::{DType, Tensor};

impl GraphWalker<'_> {
    /// Extends the chains of the `inputs` of `node`, which has just been lowered to `lowered`. Returns the view from
    /// which to read the node's output.
    pub(super) fn extend_chain(
        &mut self,
        cx: &NodeContext,
        node: &Node,
        inputs: &mut [Option<NodeInput>],
        lowered: View,
    ) -> Result<View> {
        let output = node.outputs[0];
        let output_use = self.scope.uses[output.0];
        let is_inside_chain = matches!(output_use, ValueUse::Chain(_));
        let dtype = self.scope.values[output.0].fact.dtype;
        let Some(function) = elementwise_function(&node.op) else {
            if is_inside_chain {
                self.scope.values[output.0].chain = self.through_view(cx, node, inputs, lowered.shape());
            }
            return Ok(lowered);
        };
        let is_free_cast = inputs[0].as_ref().and_then(|input| input.view.as_ref()) == Some(&lowered);
        let chain = match node.input(0) {
            Some(x) if is_free_cast => self.scope.values[x.0].chain.clone(),
            _ => self.longest_chain(node, function, inputs),
        };
        let Some(chain) = chain else { return Ok(lowered) };

        let mut result = lowered;
        if !is_free_cast {
            let narrows = output_use == ValueUse::F16Gemm && result.storage == Storage::F32;
            let storage = if narrows { Storage::F16 } else { result.storage };
            let mut builder = NodeBuilder::new(&mut self.builder, cx);
            result = builder.reserve(Region::Arena, storage, result.layout)?;
            builder.emit_expression(chain.expression.clone(), &chain.inputs, &result)?;
        }
        if is_inside_chain && chain.can_continue(dtype) {
            self.scope.values[output.0].chain = Some(chain);
        }
        Ok(result)
    }

    /// Applies `function` to the chains of the node's inputs. If that is too much for one kernel, the inputs are read
    /// from memory instead, starting with the first.
    fn longest_chain(&self, node: &Node, function: ElementwiseOp, inputs: &[Option<NodeInput>]) -> Option<Box<Chain>> {
        for stored in 0..=inputs.len() {
            let mut chain = Chain::default();
            let mut operands = [0; 3];
            for (at, input) in inputs.iter().enumerate() {
                let value = node.input(at)?;
                let input = input.as_ref()?;
                // A kernel needs at least one input.
                let may_be_scalar = at + 1 < inputs.len() || !chain.inputs.is_empty();
                let scalar = input.known.as_ref().filter(|_| may_be_scalar && self.is_always_scalar(value));
                operands[at] = match (scalar.and_then(scalar_instruction), &self.scope.values[value.0].chain) {
                    (Some(scalar), _) => chain.add_instruction(Term::Value(value), scalar),
                    (None, Some(earlier)) if at >= stored => chain.add_chain(earlier),
                    _ => chain.add_input(Term::Value(value), input.view.as_ref()?),
                };
            }
            let dtype = self.scope.values[node.outputs[0].0].fact.dtype;
            chain.add_instruction(Term::Value(node.outputs[0]), Instruction { function, dtype, operands });
            if chain.fits_the_kernel() {
                return Some(Box::new(chain));
            }
        }
        None
    }

    fn is_always_scalar(&self, value: ValueId) -> bool {
        self.scope.graph.fact(value).sizes().is_some_and(|shape| shape.iter().all(|&size| size == 1))
    }

    /// If the first input of `node` has a chain, the node is a view. Applies that view to each input of the chain.
    fn through_view(
        &mut self,
        cx: &NodeContext,
        node: &Node,
        inputs: &mut [Option<NodeInput>],
        shape: &[usize],
    ) -> Option<Box<Chain>> {
        let source = &self.scope.values[node.input(0)?.0];
        let mut chain = source.chain.clone()?;
        let source_shape = source.fact.sizes()?;
        let mut builder = NodeBuilder::new(&mut self.builder, cx);
        for input in &mut chain.inputs {
            inputs[0].as_mut()?.view = Some(input.with(input.layout.broadcast(&source_shape)?));
            *input = lower(&mut builder, &node.op, inputs, source.fact.dtype, shape).ok()?.pop()?;
        }
        for (term, register) in &mut chain.terms {
            *term = Term::Viewed(node.outputs[0], *register);
        }
        Some(chain)
    }
}

fn scalar_instruction(tensor: &Tensor) -> Option<Instruction> {
    let dtype = tensor.dtype();
    let bits = match dtype {
        DType::I64 => tensor.to_i64s().ok()?[0] as u64,
        _ if dtype.is_float() => (tensor.iter_f64().next()? as f32).to_bits().into(),
        _ => tensor.iter_f64().next()? as i64 as u64,
    };
    Some(Instruction { function: ElementwiseOp::Scalar(bits), dtype, operands: [0; 3] })
}
