//! Lowers the operators of one graph, in order.

use std::cell::Cell;
use std::collections::HashMap;

use super::layout::Value;
use super::net::{Body, Net, Operator};
use super::node::Node;
use super::weights::Weights;
use crate::error::{Result, ensure, error};
use crate::format::builder::Builder;
use crate::format::limits;

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub builder: &'a Builder<'a>,
    pub net: &'a Net<'a>,
    pub weights: &'a Weights<'a>,
    /// An input whose first axis is declared as 1 takes any size there.
    pub frees_batch: bool,
    /// How many subgraphs lie around this one.
    pub depth: usize,
    /// The work so far, in operators, counting each pass of a loop.
    pub lowered: &'a Cell<usize>,
}

impl Scope<'_> {
    /// Gives the outputs of `body`.
    pub fn lower(self, body: &Body, inputs: &[Value]) -> Result<Vec<Value>> {
        limits::check_nesting(self.depth)?;
        // Operators that nothing needs are looked at too.
        let size = |operator: &Operator| 1 + (operator.inputs.len() + operator.outputs.len()) / 8;
        self.count(1 + body.operators.iter().map(size).sum::<usize>() + (body.inputs.len() + body.outputs.len()) / 8)?;
        let taken = body.inputs.len();
        let given = inputs.len();
        ensure!(taken == given, InvalidModel, "a subgraph takes {taken} inputs, not {given}");
        let mut values: HashMap<_, _> = body.inputs.iter().copied().zip(inputs.iter().copied()).collect();
        for operator in body.needed() {
            let is_handed = operator.kind == "Input" && operator.outputs.iter().all(|at| values.contains_key(at));
            if !is_handed {
                let results = self.operator(body, operator, &values).map_err(|error| operator.blame(error))?;
                values.extend(operator.outputs.iter().copied().zip(results));
            }
        }
        body.outputs.iter().map(|&tensor| look_up(body, &values, tensor)).collect()
    }

    /// The scope of a subgraph.
    pub fn inner(self) -> Self {
        Self { depth: self.depth + 1, ..self }
    }

    fn operator(self, body: &Body, operator: &Operator, values: &HashMap<usize, Value>) -> Result<Vec<Value>> {
        let input = |tensor: &Option<usize>| tensor.map(|tensor| look_up(body, values, tensor)).transpose();
        let inputs = operator.inputs.iter().map(input).collect::<Result<_>>()?;
        self.builder.name_nodes(&operator.name);
        Node::new(self, operator, inputs, &body.tensors[operator.outputs[0]]).lower()
    }

    /// Counts as much work as so many operators are.
    pub fn count(self, operators: usize) -> Result<()> {
        self.lowered.update(|lowered| lowered.saturating_add(operators));
        limits::check_nodes(self.lowered.get())
    }
}

fn look_up(body: &Body, values: &HashMap<usize, Value>, tensor: usize) -> Result<Value> {
    let missing = || error!(InvalidModel, "\"{}\" is read before anything gives it", body.tensors[tensor]);
    values.get(&tensor).copied().ok_or_else(missing)
}
