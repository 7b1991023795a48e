//! A chain of elementwise operators while it is being fused: the tensors that it reads, and its expression so far.

use super::expression::{Expression, Instruction};
use super::view::View;
use crate::graph::ValueId;
use crate::tensor::DType;

/// Identifies what a register holds, so that it is computed once. Comparing views or numbers instead would make a
/// kernel depend on a request's sizes.
#[derive(Clone, Copy, PartialEq)]
pub enum Term {
    Value(ValueId),
    /// A register of an earlier chain, seen through the view node that gives this value.
    Viewed(ValueId, usize),
}

/// Computes a value from stored tensors, each of which broadcasts to the value's shape.
#[derive(Clone, Default)]
pub struct Chain {
    pub inputs: Vec<View>,
    pub expression: Expression,
    /// The content of each register that is in use.
    pub terms: Vec<(Term, usize)>,
}

impl Chain {
    fn register_of(&self, term: Term) -> Option<usize> {
        self.terms.iter().find(|entry| entry.0 == term).map(|entry| entry.1)
    }

    /// Returns the register that holds the input, as the next two methods do for what they add.
    pub fn add_input(&mut self, term: Term, view: &View) -> usize {
        self.register_of(term).unwrap_or_else(|| {
            self.terms.push((term, self.inputs.len()));
            self.inputs.push(view.clone());
            self.inputs.len() - 1
        })
    }

    pub fn add_instruction(&mut self, term: Term, instruction: Instruction) -> usize {
        self.register_of(term).unwrap_or_else(|| {
            let register = Expression::MAX_INPUTS + self.expression.instructions.len();
            self.terms.push((term, register));
            self.expression.instructions.push(instruction);
            register
        })
    }

    pub fn add_chain(&mut self, other: &Self) -> usize {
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

    pub fn fits_the_kernel(&self) -> bool {
        self.inputs.len() <= Expression::MAX_INPUTS
            && self.expression.instructions.len() <= Expression::MAX_INSTRUCTIONS
            && self.expression.parameter_words() <= Expression::MAX_PARAMETER_WORDS
    }

    /// A chain ends where a value is rounded to f16, and where an error must name its node. It also ends if a copy of
    /// an input would change its storage, because only some shapes need that copy.
    pub fn can_continue(&self, dtype: DType) -> bool {
        dtype != DType::F16
            && !self.expression.can_fail()
            && self.inputs.iter().all(|input| input.storage == input.storage.writable())
    }
}
