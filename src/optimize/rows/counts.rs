//! Follows the batch size through shape arithmetic, element by element, so that `Shape(x)[2:]` is free of it.
//!
//! Each element has a label. An operator that moves elements is run on their labels; any other gives each result the
//! worst label that goes into it.

use super::sizes::{SHORT, entries};
use super::step::{COUNTS, Known, Role, Step, Verdict};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Dim, Evaluator, Fact, Op, Reduction};
use crate::tensor::Tensor;

/// The same in all runs.
const FREE: i32 = 0;
/// N times what it is for one row.
const MULTIPLE: i32 = 1;
const OTHER: i32 = 2;

pub fn of_shape(step: &Step) -> Verdict<Role> {
    let Some((place, _)) = step.stacked(0) else { return Ok(Role::SHARED) };
    let labels = (0..step.shape(0)?.len()).map(|axis| if axis == place.axis { MULTIPLE } else { FREE });
    Ok(Role::Counts(Tensor::vector(labels.collect_small())))
}

/// For a node that has no stacked input, and no parameter that depends on N.
pub fn follow(step: &mut Step, evaluate: Evaluator) -> Verdict<Role> {
    let is_multiple = |(_, input): (usize, &Known)| matches!(&input.role, Role::Counts(labels) if labels.as_slice::<i32>() == Ok(&[MULTIPLE]));
    // N cancels.
    if matches!(step.op, Op::Binary(Binary::Div)) && step.operands().all(is_multiple) {
        return Ok(Role::SHARED);
    }
    let shape = short_shape(step.output).ok_or(COUNTS)?;
    let moved = move_labels(step, evaluate).ok_or(COUNTS)?;
    let mut labels: Vec<i32> = moved.into_vec().map_err(|_| COUNTS)?;
    let dims = entries(step.output).unwrap_or_default();
    for (index, label) in labels.iter_mut().enumerate() {
        *label = match dims.get(index) {
            _ if *label == FREE => FREE,
            Some(Dim::Fixed(_)) => FREE,
            Some(&dim) if *label == MULTIPLE && step.is_multiple(dim) => MULTIPLE,
            _ => OTHER,
        };
    }
    if labels.iter().all(|&label| label == FREE) {
        return Ok(Role::SHARED);
    }
    Tensor::new(shape, labels).map(Role::Counts).map_err(|_| COUNTS)
}

/// The one entry of a parameter that may depend on N, if any input does: a size for the axis that holds the batch.
pub fn counted_entry(step: &Step) -> Verdict<Option<usize>> {
    let mut counted = None;
    for (index, input) in step.operands() {
        let Role::Counts(labels) = &input.role else { continue };
        let gives_sizes = matches!(
            (step.op, index),
            (Op::Reshape { .. } | Op::Expand | Op::Range, 1)
                | (Op::Slice | Op::Resize(_), 2)
                | (Op::Random { seed: None }, 0)
        );
        let labels = labels.as_slice::<i32>().map_err(|_| COUNTS)?;
        let mut dependent = labels.iter().enumerate().filter(|(_, label)| **label != FREE);
        let (true, Some((entry, &MULTIPLE)), None) = (gives_sizes, dependent.next(), dependent.next()) else {
            return Err(COUNTS);
        };
        counted = Some(entry);
    }
    Ok(counted)
}

fn move_labels(step: &Step, evaluate: Evaluator) -> Option<Tensor> {
    let run = |op: &Op, inputs: &[Option<Tensor>]| evaluate(op, inputs).ok()?.into_iter().next();
    let run_on_labels = |op: &Op| {
        let operand = |(index, input): (usize, &Option<&Known>)| match input {
            None => Some(None),
            Some(input) if index == 0 || matches!(op, Op::Concat { .. }) => labels(input).map(Some),
            Some(input) => input.fact.known().filter(|_| matches!(input.role, Role::Shared { .. })).map(Some),
        };
        run(op, &step.inputs.iter().enumerate().map(operand).collect_small::<Option<Vec<_>>>()?)
    };
    match step.op {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => {
            let mut all = step.operands().map(|(_, input)| labels(input));
            let first = all.next()??;
            all.try_fold(first, |worst, next| run(&Op::Binary(Binary::Max), &[Some(worst), Some(next?)]))
        }
        &Op::Reduce { keep_axes, .. } => run_on_labels(&Op::Reduce { kind: Reduction::Max, keep_axes }),
        Op::Reshape { .. }
        | Op::Squeeze
        | Op::Unsqueeze
        | Op::Transpose { .. }
        | Op::Expand
        | Op::Slice
        | Op::Concat { .. }
        | Op::Gather { .. } => run_on_labels(step.op),
        _ => None,
    }
}

fn labels(input: &Known) -> Option<Tensor> {
    if let Role::Counts(labels) = &input.role {
        return Some(labels.clone());
    }
    let shape = short_shape(&input.fact)?;
    let count = shape.iter().product();
    Tensor::new(shape, vec![FREE; count]).ok()
}

fn short_shape(fact: &Fact) -> Option<Vec<usize>> {
    let is_short = |sizes: &Vec<usize>| {
        sizes.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)).is_some_and(|count| count <= SHORT)
    };
    fact.sizes().filter(is_short)
}
