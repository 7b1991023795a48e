//! Walks the blocks of a Paddle program, and lowers each operation.

use super::node::PaddleNode;
use super::ops::{self, Lowering};
use super::program::{Attribute, Block, Operation, Var};
use super::scope::{PaddleScope, TensorLists};
use super::types::PaddleType;
use crate::error::{Result, bail, ensure};
use crate::format::builder::add_node_context;
use crate::graph::ValueId;

pub fn lower_operations(scope: &PaddleScope, operations: &[Operation]) -> Result<()> {
    for operation in operations {
        let label = first_result(operation).map_or("", |var| scope.program.name(var));
        scope.builder.name_nodes(label);
        lower_operation(scope, operation).map_err(|error| add_node_context(error, label, &operation.kind))?;
    }
    Ok(())
}

fn lower_block(scope: &PaddleScope, block: &Block, arguments: TensorLists) -> Result<TensorLists> {
    let taken = block.arguments.len();
    let given = arguments.len();
    ensure!(taken == given, InvalidModel, "a block takes {taken} arguments, not {given}");
    scope.work.add_nodes(1)?;
    for (&var, values) in block.arguments.iter().zip(arguments) {
        scope.bind(var, values)?;
    }
    lower_operations(scope, &block.operations)?;
    let mut results = Vec::new();
    for &var in &block.results {
        let values = scope.values(var);
        scope.work.add_operands(1 + values.len())?;
        results.push(values);
    }
    Ok(results)
}

fn lower_operation(scope: &PaddleScope, operation: &Operation) -> Result<()> {
    let Some(operator) = operation.operator.map(ops::get) else { bail!(Unsupported, "the operator is not supported") };
    let attributes_cost: usize = operation.attributes.iter().map(|(_, value)| 1 + attribute_size(value)).sum();
    scope.work.add_nodes(1)?;
    scope.work.add_operands(attributes_cost / 8)?;

    let node = PaddleNode::new(scope, operation, operator.signature, lower_block)?;
    let results = match operator.lowering {
        Lowering::One(lower) => vec![vec![lower(&node)?]],
        Lowering::Many(lower) => lower(&node)?,
    };
    node.check_all_read()?;

    let declared = first_result(operation).and_then(|var| scope.program.declared(var));
    let is_f16 = declared.is_some_and(|declared| declared.element == PaddleType::F16);
    let depends_on_input = || results.iter().flatten().any(|&value| scope.builder.depends_on_input(value));
    // The operations inside a block have declared their own precision.
    if is_f16 && operation.blocks.is_empty() && depends_on_input() {
        scope.builder.declare_f16();
    }
    for (vars, values) in operation.outputs.iter().zip(results) {
        bind_result(scope, vars, values)?;
    }
    Ok(())
}

fn first_result(operation: &Operation) -> Option<Var> {
    operation.outputs.iter().flatten().next().copied()
}

fn attribute_size(value: &Attribute) -> usize {
    match value {
        Attribute::Ints(values) => values.len(),
        Attribute::Floats(values) => values.len(),
        Attribute::Text(text) => text.len() / 8,
        Attribute::Other => 0,
    }
}

/// Binds a list of tensors to one variable, or each tensor to a variable of its own.
fn bind_result(scope: &PaddleScope, vars: &[Var], values: Vec<ValueId>) -> Result<()> {
    match *vars {
        [] => return Ok(()),
        [var] if values.len() != 1 => return scope.bind(var, values),
        _ => {}
    }
    let named = vars.len();
    let given = values.len();
    ensure!(named == given, InvalidModel, "it names {named} results where it has {given}");
    for (&var, mut value) in vars.iter().zip(values) {
        // Before Paddle 2.5 no tensor had rank 0, and older programs rely on that.
        let is_declared_as_vector = scope.program.declared(var).is_some_and(|declared| declared.sizes == [1]);
        if is_declared_as_vector && scope.builder.rank(value) == Ok(0) {
            value = scope.builder.reshape(value, [1])?;
        }
        scope.bind(var, vec![value])?;
    }
    Ok(())
}
