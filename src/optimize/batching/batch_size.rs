//! Follows the batch size through shape arithmetic element by element, so that `Shape(x)[2:]` is known not to depend on
//! it.
//!
//! Each element has a label. An operator that moves elements is run on their labels; any other gives each result the
//! worst label that goes into it.

use super::roles::{BatchRole, DEPENDS_ON_BATCH_SIZE, NodeView, ProofResult, ProvenValue};
use super::sizes::{MAX_SHAPE_ELEMENTS, entries};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Dim, Evaluator, Fact, Op, Reduction};
use crate::tensor::Tensor;

/// The element is the same in all runs.
const INDEPENDENT: i32 = 0;
/// The element is N times what it is for one row.
const MULTIPLE: i32 = 1;
const OTHER: i32 = 2;

pub fn of_shape(view: &NodeView) -> ProofResult<BatchRole> {
    let Some((batch_axis, _)) = view.batched(0) else { return Ok(BatchRole::INVARIANT) };
    let labels = (0..view.shape(0)?.len()).map(|axis| if axis == batch_axis.axis { MULTIPLE } else { INDEPENDENT });
    Ok(BatchRole::BatchSize(Tensor::vector(labels.collect_small())))
}

/// Returns the role of a node that has no batched input, and no parameter that depends on N.
pub fn follow(view: &mut NodeView, evaluate: Evaluator) -> ProofResult<BatchRole> {
    let is_multiple = |(_, input): (usize, &ProvenValue)| match &input.role {
        BatchRole::BatchSize(labels) => labels.as_slice::<i32>() == Ok(&[MULTIPLE]),
        _ => false,
    };
    // In a quotient of two multiples, N cancels.
    if matches!(view.op, Op::Binary(Binary::Div)) && view.operands().all(is_multiple) {
        return Ok(BatchRole::INVARIANT);
    }
    let shape = short_shape(view.output).ok_or(DEPENDS_ON_BATCH_SIZE)?;
    let moved = move_labels(view, evaluate).ok_or(DEPENDS_ON_BATCH_SIZE)?;
    let mut labels: Vec<i32> = moved.into_vec().map_err(|_| DEPENDS_ON_BATCH_SIZE)?;
    let dims = entries(view.output).unwrap_or_default();
    for (index, label) in labels.iter_mut().enumerate() {
        *label = match dims.get(index) {
            _ if *label == INDEPENDENT => INDEPENDENT,
            Some(Dim::Fixed(_)) => INDEPENDENT,
            Some(&dim) if *label == MULTIPLE && view.is_multiple(dim) => MULTIPLE,
            _ => OTHER,
        };
    }
    if labels.iter().all(|&label| label == INDEPENDENT) {
        return Ok(BatchRole::INVARIANT);
    }
    Tensor::new(shape, labels).map(BatchRole::BatchSize).map_err(|_| DEPENDS_ON_BATCH_SIZE)
}

/// Returns the one entry of a parameter that depends on N, if there is one. It must be the size of the batch axis.
pub fn batch_size_entry(view: &NodeView) -> ProofResult<Option<usize>> {
    let mut batch_entry = None;
    for (index, input) in view.operands() {
        let BatchRole::BatchSize(labels) = &input.role else { continue };
        let gives_sizes = matches!(
            (view.op, index),
            (Op::Reshape { .. } | Op::Expand | Op::Range, 1)
                | (Op::Slice | Op::Resize(_), 2)
                | (Op::Random { seed: None }, 0)
        );
        let labels = labels.as_slice::<i32>().map_err(|_| DEPENDS_ON_BATCH_SIZE)?;
        let mut dependent = labels.iter().enumerate().filter(|(_, label)| **label != INDEPENDENT);
        let (true, Some((entry, &MULTIPLE)), None) = (gives_sizes, dependent.next(), dependent.next()) else {
            return Err(DEPENDS_ON_BATCH_SIZE);
        };
        batch_entry = Some(entry);
    }
    Ok(batch_entry)
}

fn move_labels(view: &NodeView, evaluate: Evaluator) -> Option<Tensor> {
    let run = |op: &Op, inputs: &[Option<Tensor>]| evaluate(op, inputs).ok()?.into_iter().next();
    let run_on_labels = |op: &Op| {
        let operand = |(index, input): (usize, &Option<&ProvenValue>)| match input {
            None => Some(None),
            Some(input) if index == 0 || matches!(op, Op::Concat { .. }) => labels(input).map(Some),
            Some(input) => input.fact.known().filter(|_| matches!(input.role, BatchRole::Invariant { .. })).map(Some),
        };
        run(op, &view.inputs.iter().enumerate().map(operand).collect_small::<Option<Vec<_>>>()?)
    };
    match view.op {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast(_) => {
            let mut all = view.operands().map(|(_, input)| labels(input));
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
        | Op::Gather { .. } => run_on_labels(view.op),
        _ => None,
    }
}

fn labels(input: &ProvenValue) -> Option<Tensor> {
    if let BatchRole::BatchSize(labels) = &input.role {
        return Some(labels.clone());
    }
    let shape = short_shape(&input.fact)?;
    let count = shape.iter().product();
    Tensor::new(shape, vec![INDEPENDENT; count]).ok()
}

fn short_shape(fact: &Fact) -> Option<Vec<usize>> {
    let is_short = |sizes: &Vec<usize>| {
        sizes
            .iter()
            .try_fold(1_usize, |count, &size| count.checked_mul(size))
            .is_some_and(|count| count <= MAX_SHAPE_ELEMENTS)
    };
    fact.sizes().filter(is_short)
}
