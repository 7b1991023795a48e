//! Fuses a chain of elementwise nodes and views into one kernel.
//!
//! Every node is first lowered on its own, which settles the layout and the storage of its result. An elementwise node
//! then gets a second step, which computes the same from the chain's inputs. The scheduler drops the steps that this
//! leaves unread.

use super::execution_plan::Region;
use super::expression::{ElementwiseOp, Expression, Instruction};
use super::lower::{NodeInput, elementwise_function, lower};
use super::node_builder::{NodeBuilder, NodeContext};
use super::value_uses::ValueUse;
use super::view::{Storage, View};
use super::walk::GraphWalker;
use crate::error::Result;
use crate::graph::{Node, ValueId};
use crate::tensor::{DType, Tensor};

/// Identifies what a register holds, so that it is computed once. Comparing views or numbers instead would make a
/// kernel depend on a request's sizes.
#[derive(Clone, Copy, PartialEq)]
enum Term {
    Value(ValueId),
    /// A register of an earlier chain, seen through the view node that gives this value.
    Viewed(ValueId, usize),
}

/// Computes a value from stored tensors, each of which broadcasts to the value's shape.
#[derive(Clone, Default)]
pub struct Chain {
    inputs: Vec<View>,
    expression: Expression,
    /// The content of each register that is in use.
    terms: Vec<(Term, usize)>,
}

impl Chain {
    fn register_of(&self, term: Term) -> Option<usize> {
        self.terms.iter().find(|entry| entry.0 == term).map(|entry| entry.1)
    }

    /// Returns the register that holds the input, as the next two methods do for what they add.
    fn add_input(&mut self, term: Term, view: &View) -> usize {
        self.register_of(term).unwrap_or_else(|| {
            self.terms.push((term, self.inputs.len()));
            self.inputs.push(view.clone());
            self.inputs.len() - 1
        })
    }

    fn add_instruction(&mut self, term: Term, instruction: Instruction) -> usize {
        self.register_of(term).unwrap_or_else(|| {
            let register = Expression::MAX_INPUTS + self.expression.instructions.len();
            self.terms.push((term, register));
            self.expression.instructions.push(instruction);
            register
        })
    }

    fn add_chain(&mut self, other: &Self) -> usize {
        let mut renumbered = [0; Expression::MAX_INPUTS + Expression::MAX_INSTRUCTIONS];
        let mut last = 0;
        for &(term, register) in &other.terms {
            last = match register.checked_sub(Expression::MAX_INPUTS) {
                None => self.add_input(term, &other.inputs[register]),
                Some(index) => {
                    let mut instruction = other.expression.instructions[index];
                    let count = instruction.operand_count();
                    for operand in &mut instruction.operands[..count] {
                        *operand = renumbered[*operand];
                    }
                    self.add_instruction(term, instruction)
                }
            };
            renumbered[register] = last;
        }
        last
    }

    fn fits_the_kernel(&self) -> bool {
        self.inputs.len() <= Expression::MAX_INPUTS
            && self.expression.instructions.len() <= Expression::MAX_INSTRUCTIONS
            && self.expression.parameter_words() <= Expression::MAX_PARAMETER_WORDS
    }

    /// A chain ends where a value is rounded to f16, and where an error must name its node. It also ends if a copy of
    /// an input would change its storage, because only some shapes need that copy.
    fn can_continue(&self, dtype: DType) -> bool {
        dtype != DType::F16
            && !self.expression.can_fail()
            && self.inputs.iter().all(|input| input.storage == input.storage.writable())
    }
}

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
