//! Plans an `If` on the device: the branch that the shapes choose, or, where data chooses, both and then a selection.
//!
//! An `Unsupported` error leaves the whole node to the host. The steps made by then are dropped, as nothing needs them.

use std::mem::replace;

use super::Function;
use super::walk::{Scope, Value, Walk};
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::graph::{Fact, Graph, Node};

impl<'a> Walk<'a> {
    pub(super) fn conditional(&mut self, node: &Node, branches: [&'a Graph; 2]) -> Result<()> {
        let mut captures = Vec::new();
        for &input in node.inputs.iter().flatten() {
            ensure!(self.scope.values[input.0].fact.sizes().is_some(), Unsupported, "its shape depends on data");
            captures.push(self.capture(input)?);
        }
        let condition = captures.remove(0);
        let outputs = match condition.fact.constant() {
            Some(truth) => self.follow(branches[usize::from(truth.as_slice::<bool>()? != [true])], &captures)?,
            None => self.follow_both(&condition, branches, &captures)?,
        };
        for (output, value) in node.outputs.iter().zip(outputs) {
            self.scope.values[output.0] = value;
        }
        Ok(())
    }

    fn follow(&mut self, branch: &'a Graph, captures: &[Value]) -> Result<Vec<Value>> {
        let mut scope = Scope::new(branch, true);
        for (port, capture) in branch.inputs().iter().zip(captures) {
            scope.values[port.value.0] = capture.clone();
        }
        let outer = replace(&mut self.scope, scope);
        let label = self.builder.label.clone();
        let capabilities = self.builder.capabilities;
        let visited = self.visit_all();
        self.builder.capabilities = capabilities;
        self.builder.label = label;
        let Scope { values, .. } = replace(&mut self.scope, outer);
        visited.map(|()| branch.outputs().iter().map(|port| values[port.value.0].clone()).collect())
    }

    fn follow_both(&mut self, condition: &Value, branches: [&'a Graph; 2], captures: &[Value]) -> Result<Vec<Value>> {
        let checks = self.builder.checks;
        let (then, otherwise) = match branches.map(|branch| self.follow(branch, captures)) {
            [Ok(then), Ok(otherwise)] => (then, otherwise),
            [Err(reason), _] | [_, Err(reason)] if reason.kind() == ErrorKind::Unsupported => return Err(reason),
            [Err(error), Err(_)] => return Err(error),
            _ => bail!(Unsupported, "data chooses its branch, and only one takes these shapes"),
        };
        ensure!(self.builder.checks == checks, Unsupported, "data chooses its branch, and the other one could fail");
        then.iter().zip(&otherwise).map(|(then, otherwise)| self.select([condition, then, otherwise])).collect()
    }

    fn select(&mut self, operands @ [_, then, otherwise]: [&Value; 3]) -> Result<Value> {
        let shape = then.fact.sizes().filter(|shape| otherwise.fact.sizes().as_ref() == Some(shape));
        let Some(shape) = shape else { bail!(Unsupported, "its shape depends on data") };
        // Sizes on which the branches agree may go into a later shape.
        let sizes = then.fact.constant().filter(|known| known.is_empty() || !known.dtype().is_float());
        if sizes.is_some() && sizes == otherwise.fact.constant() {
            return Ok(then.clone());
        }
        let [condition, a, b] = operands.map(|operand| self.view_of(operand));
        let condition = self.builder.reshape(&condition?, &[])?;
        let chosen = self.builder.pointwise(Function::Select, then.fact.dtype, &[&condition, &a?, &b?])?;
        Ok(Value::new(Fact::of_shape(then.fact.dtype, &shape), Some(chosen)))
    }
}
