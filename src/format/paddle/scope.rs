//! The values of a Paddle program's variables in one graph.

use std::cell::RefCell;
use std::collections::HashMap;

use super::program::{PaddleProgram, Var};
use crate::error::Result;
use crate::format::builder::Builder;
use crate::format::limits::WorkCounter;
use crate::graph::ValueId;

/// A list of tensors for each result of an operation or a block.
pub type TensorLists = Vec<Vec<ValueId>>;

pub struct PaddleScope<'a> {
    pub program: &'a PaddleProgram,
    pub builder: &'a Builder<'a>,
    pub work: &'a WorkCounter,
    /// Maps an image that was transposed to channels-last back to its channels-first source.
    pub channels_first_sources: RefCell<HashMap<ValueId, ValueId>>,
    values: RefCell<HashMap<Var, Vec<ValueId>>>,
}

impl<'a> PaddleScope<'a> {
    pub fn new(program: &'a PaddleProgram, builder: &'a Builder<'a>, work: &'a WorkCounter) -> Self {
        Self { program, builder, work, channels_first_sources: RefCell::default(), values: RefCell::default() }
    }

    /// A scope for a subgraph, which sees none of this scope's variables.
    pub fn isolated(&self, builder: &'a Builder<'a>) -> Self {
        Self::new(self.program, builder, self.work)
    }

    pub fn bind(&self, var: Var, values: Vec<ValueId>) -> Result<()> {
        self.work.add_operands(1 + values.len())?;
        self.values.borrow_mut().insert(var, values);
        Ok(())
    }

    /// The tensors of `var`. The list is empty if the variable has not been computed.
    pub fn values(&self, var: Var) -> Vec<ValueId> {
        self.values.borrow().get(&var).cloned().unwrap_or_default()
    }
}
