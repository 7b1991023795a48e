//! Lowers operations into one graph, and keeps what their variables stand for.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::node::Node;
use super::program::{Attribute, Block, Operation, Program, Var};
use super::signature::{Lowering, Results};
use super::types::Element;
use crate::error::{Error, Result, bail, ensure};
use crate::format::builder::Builder;
use crate::format::limits::{self, MAX_NODES};
use crate::graph::ValueId;

/// What holds for a whole program, so far.
#[derive(Default)]
pub struct Progress {
    nodes: Cell<usize>,
    operands: Cell<usize>,
}

pub struct Scope<'a> {
    pub program: &'a Program,
    pub builder: &'a Builder<'a>,
    /// For an image that has been given its channels last, the same with its channels first.
    pub planar: RefCell<HashMap<ValueId, ValueId>>,
    progress: &'a Progress,
    values: RefCell<HashMap<Var, Vec<ValueId>>>,
}

impl<'a> Scope<'a> {
    pub fn new(program: &'a Program, builder: &'a Builder<'a>, progress: &'a Progress) -> Self {
        Self { program, builder, progress, planar: RefCell::default(), values: RefCell::default() }
    }

    /// A scope for another graph, which sees none of these variables.
    pub fn apart(&self, builder: &'a Builder<'a>) -> Self {
        Self::new(self.program, builder, self.progress)
    }

    /// Counts work, as loops and lists can multiply that of a small file.
    pub fn count(&self, operands: usize) -> Result<()> {
        let total = self.progress.operands.get().saturating_add(operands);
        let most = 16 * MAX_NODES;
        self.progress.operands.set(total);
        ensure!(total <= most, Unsupported, "the model has more operands than the limit of {most}");
        Ok(())
    }

    pub fn bind(&self, var: Var, values: Vec<ValueId>) -> Result<()> {
        self.count(1 + values.len())?;
        self.values.borrow_mut().insert(var, values);
        Ok(())
    }

    /// None if the variable has not been computed.
    pub fn values(&self, var: Var) -> Vec<ValueId> {
        self.values.borrow().get(&var).cloned().unwrap_or_default()
    }

    pub fn lower_block(&self, block: &Block, arguments: Results) -> Result<Results> {
        let taken = block.arguments.len();
        let given = arguments.len();
        ensure!(taken == given, InvalidModel, "a block takes {taken} arguments, not {given}");
        self.count_node()?;
        block.arguments.iter().zip(arguments).try_for_each(|(&var, values)| self.bind(var, values))?;
        self.lower(&block.operations)?;
        let result = |&var: &Var| {
            let values = self.values(var);
            self.count(1 + values.len()).map(|()| values)
        };
        block.results.iter().map(result).collect()
    }

    pub fn lower(&self, operations: &[Operation]) -> Result<()> {
        for operation in operations {
            let label = operation.outputs.iter().flatten().next().map_or("", |&var| self.program.name(var));
            self.builder.name_nodes(label);
            self.lower_operation(operation).map_err(|error| blame(label, operation, error))?;
        }
        Ok(())
    }

    fn count_node(&self) -> Result<()> {
        self.progress.nodes.update(|nodes| nodes + 1);
        limits::check_nodes(self.progress.nodes.get())
    }

    fn lower_operation(&self, operation: &Operation) -> Result<()> {
        let Some(operator) = operation.operator else { bail!(Unsupported, "the operator is not supported") };
        let size = |(_, value): &(String, Attribute)| match value {
            Attribute::Ints(values) => values.len(),
            Attribute::Floats(values) => values.len(),
            Attribute::Text(text) => text.len() / 8,
            Attribute::Other => 0,
        };
        self.count_node()?;
        self.count(operation.attributes.iter().map(|attribute| 1 + size(attribute)).sum::<usize>() / 8)?;
        let node = Node::new(self, operation, operator)?;
        let results = match operator.2 {
            Lowering::One(lower) => vec![vec![lower(&node)?]],
            Lowering::Many(lower) => lower(&node)?,
        };
        node.check_all_read()?;
        let first_result = operation.outputs.iter().flatten().next().and_then(|&var| self.program.declared(var));
        let gives_f16 = first_result.is_some_and(|declared| declared.element == Element::F16);
        // The operations in a block have spoken for themselves.
        if gives_f16 && operation.blocks.is_empty() && results.iter().flatten().any(|&it| self.builder.varies(it)) {
            self.builder.declare_f16();
        }
        for (vars, values) in operation.outputs.iter().zip(results) {
            match (&vars[..], &values[..]) {
                ([], _) => {}
                (&[var], [] | [_, _, ..]) => self.bind(var, values)?,
                _ => {
                    let named = vars.len();
                    let given = values.len();
                    ensure!(named == given, InvalidModel, "it names {named} results where it has {given}");
                    vars.iter().zip(values).try_for_each(|(&var, value)| self.bind_tensor(var, value))?;
                }
            }
        }
        Ok(())
    }

    fn bind_tensor(&self, var: Var, mut value: ValueId) -> Result<()> {
        // Before version 2.5 no tensor had rank 0, and programs count on that.
        if self.program.declared(var).is_some_and(|it| it.sizes == [1]) && self.builder.rank(value) == Ok(0) {
            value = self.builder.reshape(value, [1])?;
        }
        self.bind(var, vec![value])
    }
}

/// Says where `error` arose, unless a shape rule has named the node already.
fn blame(label: &str, operation: &Operation, error: Error) -> Error {
    let place = format!("node \"{label}\" (");
    if error.to_string().starts_with(&place) {
        error
    } else {
        error.context(format_args!("{place}{})", operation.kind))
    }
}
