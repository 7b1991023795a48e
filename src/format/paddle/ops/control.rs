//! Control flow and tensor lists. The graph has no loop operator, so `while` is unrolled and needs a known trip count.

use std::collections::HashSet;

use super::lowering::Lowering::{Many, One};
use super::lowering::{OperatorTable, single_tensors};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::paddle::node::PaddleNode;
use crate::format::paddle::program::{Block, Var};
use crate::format::paddle::scope::TensorLists;
use crate::graph::{Graph, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[
    ("builtin.combine/", "", Many(combine)),
    ("builtin.slice/", "X", One(|n| item(n.tensors(0)?, n.int_or("index", 0)?))),
    ("builtin.split/", "X", Many(|n| single_tensors(&n.tensors(0)?))),
    ("if/conditional_block", "Cond", Many(branch)),
    ("/select_input", "X Mask", One(select_input)),
    ("while", "Condition", Many(unroll)),
];

fn combine(n: &PaddleNode) -> Result<TensorLists> {
    let lists = (0..n.input_count()).map(|index| n.tensors(index)).collect_small::<Result<Vec<_>>>()?;
    Ok(vec![lists.concat()])
}

fn item(list: Vec<ValueId>, index: i64) -> Result<ValueId> {
    let found = usize::try_from(index).ok().and_then(|index| list.get(index).copied());
    found.ok_or_else(|| error!(InvalidModel, "a list of {} has no item {index}", list.len()))
}

fn branch(n: &PaddleNode) -> Result<TensorLists> {
    let [then, otherwise] = n.blocks() else { bail!(InvalidModel, "it must have two blocks") };
    let condition = n.number(0, DType::Bool)?;
    if let Some(known) = n.known_int(condition) {
        return (n.lower_block)(n.scope, if known != 0 { then } else { otherwise }, Vec::new());
    }
    let mut captured = [then.reads(), otherwise.reads()].concat();
    n.scope.work.add_operands(captured.len())?;
    let mut seen = HashSet::new();
    captured.retain(|&var| seen.insert(var));
    let then = lower_branch(n, then, &captured)?;
    let otherwise = lower_branch(n, otherwise, &captured)?;
    let captured_values: Vec<_> = captured.iter().map(|&var| n.scope.values(var)).collect_small();
    join_branches(n, condition, &captured_values.concat(), then, otherwise)
}

/// A branch that has been lowered into a graph of its own.
struct LoweredBranch<'a> {
    builder: Builder<'a>,
    results: TensorLists,
}

impl LoweredBranch<'_> {
    /// Gives zeros for each variable that only the `other` branch assigns. Such a variable is not read after this
    /// branch.
    fn fill_unassigned(&mut self, other: &Self) -> Result<()> {
        let b = &self.builder;
        for (own, others) in self.results.iter_mut().zip(&other.results) {
            if own.is_empty()
                && let [template] = others[..]
            {
                let dims = other.builder.dims(template).unwrap_or_default();
                let shape: Vec<_> = dims.into_iter().map(|dim| dim.value().unwrap_or(1)).collect_small();
                let zero = b.cast(b.literal(0), other.builder.dtype(template))?;
                own.push(b.expand(zero, shape)?);
            }
        }
        Ok(())
    }

    fn result_lengths(&self) -> Vec<usize> {
        self.results.iter().map(Vec::len).collect_small()
    }

    fn finish(self) -> Graph {
        for value in self.results.concat() {
            self.builder.add_output("", value);
        }
        self.builder.finish()
    }
}

fn capture_all(n: &PaddleNode, builder: &Builder, values: &[ValueId]) -> Result<Vec<ValueId>> {
    values.iter().map(|&value| builder.capture(n, "", value)).collect_small()
}

fn lower_branch<'a>(n: &PaddleNode<'a>, block: &Block, captured: &[Var]) -> Result<LoweredBranch<'a>> {
    let builder = n.for_subgraph();
    let scope = n.scope.isolated(&builder);
    for &var in captured {
        scope.bind(var, capture_all(n, &builder, &n.scope.values(var))?)?;
    }
    let results = (n.lower_block)(&scope, block, Vec::new())?;
    Ok(LoweredBranch { builder, results })
}

/// Makes one `If` node of two branches that have both captured the values `captured`.
fn join_branches<'a>(
    n: &PaddleNode,
    condition: ValueId,
    captured: &[ValueId],
    mut then: LoweredBranch<'a>,
    mut otherwise: LoweredBranch<'a>,
) -> Result<TensorLists> {
    ensure!(
        then.results.len() == otherwise.results.len(),
        InvalidModel,
        "its branches differ in their number of results"
    );
    then.fill_unassigned(&otherwise)?;
    otherwise.fill_unassigned(&then)?;
    let lengths = then.result_lengths();
    ensure!(lengths == otherwise.result_lengths(), Unsupported, "its branches give lists of different lengths");
    let mut outputs = n.if_else(condition, then.finish(), otherwise.finish(), captured)?.into_iter();
    Ok(lengths.iter().map(|&length| outputs.by_ref().take(length).collect_small()).collect_small())
}

/// Selects between the results of two conditional blocks: the second if the mask is 1. A block that never runs has no
/// result.
fn select_input(n: &PaddleNode) -> Result<ValueId> {
    let choices = n.computed(0);
    let mask = n.number(1, DType::Bool)?;
    match (&choices[..], n.known_int(mask)) {
        (&[only], Some(_)) => Ok(only),
        (&[_, _], Some(index)) => item(choices, index),
        (&[_, _], None) => {
            let returning = |index: usize| -> Result<_> {
                let builder = n.for_subgraph();
                let result = capture_all(n, &builder, &choices)?[index];
                Ok(LoweredBranch { builder, results: vec![vec![result]] })
            };
            let results = join_branches(n, mask, &choices, returning(1)?, returning(0)?)?;
            Ok(results[0][0])
        }
        _ => bail!(Unsupported, "it must choose between two tensors"),
    }
}

/// The body returns the next condition, followed by the next loop-carried values.
fn unroll(n: &PaddleNode) -> Result<TensorLists> {
    let [body] = n.blocks() else { bail!(InvalidModel, "it must have one block") };
    let mut condition = n.tensors(0)?;
    let mut state: Vec<_> = (1..n.input_count()).map(|index| n.computed(index)).collect_small();
    loop {
        let [value] = condition[..] else { bail!(InvalidModel, "its condition is not one tensor") };
        match n.known_int(value) {
            Some(0) => return Ok(state),
            Some(_) => state = (n.lower_block)(n.scope, body, state)?,
            None => bail!(Unsupported, "the number of a loop's steps must be known when the model loads"),
        }
        ensure!(!state.is_empty(), InvalidModel, "its block gives no condition");
        condition = state.remove(0);
    }
}
