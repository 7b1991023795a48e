//! Proves that rows are independent by giving each value its role, one node at a time.

use super::roles::{
    BatchAxis, BatchRole, DEPENDS_ON_BATCH_SIZE, FIXED_BATCH_SIZE, NodeView, ProofResult, ProvenValue, RowContents,
    UNKNOWN_SHAPE,
};
use super::sizes::{self, ONE};
use super::{axes, batch_size, reshape, row_indices, scales};
use crate::collections::CollectSmall;
use crate::graph::{Dim, Evaluator, Fact, Graph, Node, Op, Symbols, ValueId};

pub struct BatchProof<'a> {
    /// The index is the value's id. The facts use the proof's own symbols, in which all stacked inputs have the same N.
    values: Vec<ProvenValue>,
    pub symbols: Symbols,
    /// The symbol of the batch size, N.
    pub batch: Dim,
    evaluate: Evaluator<'a>,
}

impl<'a> BatchProof<'a> {
    /// Axis 0 of each `stacked` input is dynamic.
    pub fn new(graph: &Graph, stacked: &[bool], evaluate: Evaluator<'a>) -> Self {
        let mut symbols = Symbols::default();
        let batch = symbols.fresh();
        let facts =
            sizes::input_facts(graph, &mut symbols, &|input, axis| (stacked[input] && axis == 0).then_some(batch));
        let mut proof = Self { values: Vec::new(), symbols, batch, evaluate };
        proof.add_new_values(graph);
        for ((port, fact), &is_stacked) in graph.inputs().iter().zip(facts).zip(stacked) {
            let input = &mut proof.values[port.value.0];
            input.fact = fact;
            if is_stacked {
                input.role = BatchRole::Batched(BatchAxis { axis: 0, outer: ONE, size: batch }, RowContents::Data);
            }
        }
        proof
    }

    /// Adds the values that `graph` has gained, as invariant ones. A constant needs nothing more.
    pub fn add_new_values(&mut self, graph: &Graph) {
        let invariant = |fact: &Fact| ProvenValue { fact: fact.clone(), role: BatchRole::INVARIANT };
        self.values.extend(graph.facts()[self.values.len()..].iter().map(invariant));
    }

    pub fn value(&self, value: ValueId) -> &ProvenValue {
        &self.values[value.0]
    }

    /// Gives roles to the outputs of `node`, whose inputs have theirs already.
    pub fn follow(&mut self, node: &Node) -> Result<(), String> {
        let outputs = self.outputs(node).map_err(|reason| refusal(node, reason))?;
        for (value, known) in node.outputs.iter().zip(outputs) {
            self.values[value.0] = known;
        }
        Ok(())
    }

    pub fn check_output(&self, name: &str, value: ValueId) -> Result<(), String> {
        let reason = match self.value(value).role {
            BatchRole::Batched(BatchAxis { axis: 0, size, .. }, RowContents::Data) if size == self.batch => {
                return Ok(());
            }
            BatchRole::Batched(_, RowContents::Data) | BatchRole::Invariant { .. } => {
                "does not have one row for each sample on axis 0"
            }
            BatchRole::Batched(..) | BatchRole::BatchSize(_) => DEPENDS_ON_BATCH_SIZE,
        };
        Err(format!("output \"{name}\" {reason}"))
    }

    /// Applies `rule` to the node, and returns its answer with the facts of the node's outputs.
    pub fn examine<T>(
        &mut self,
        node: &Node,
        rule: impl FnOnce(&mut NodeView) -> ProofResult<T>,
    ) -> ProofResult<(T, Vec<Fact>)> {
        let inputs: Vec<_> = node.inputs.iter().map(|input| input.map(|value| &self.values[value.0])).collect_small();
        let facts: Vec<_> = inputs.iter().map(|input| input.map(|known| &known.fact)).collect_small();
        let mut outputs = sizes::outputs(&node.op, &facts, &mut self.symbols).map_err(|_| FIXED_BATCH_SIZE)?;
        if let Op::Resize(_) = node.op {
            scales::keep_sizes(&inputs, &mut outputs[0]);
        }
        let output = outputs.first().ok_or(UNKNOWN_SHAPE)?;
        let answer =
            rule(&mut NodeView { op: &node.op, inputs, output, symbols: &mut self.symbols, batch: self.batch })?;
        Ok((answer, outputs))
    }

    fn outputs(&mut self, node: &Node) -> ProofResult<Vec<ProvenValue>> {
        let evaluate = self.evaluate;
        let (role, facts) = self.examine(node, |view| role(view, evaluate))?;
        let known = |(index, fact)| {
            let mut role = role.clone();
            // The last states lack the axis of time.
            if let (Op::Recurrent(_), 1.., BatchRole::Batched(batch_axis, _)) = (&node.op, index, &mut role) {
                batch_axis.axis = 1;
            }
            ProvenValue { fact, role }
        };
        Ok(facts.into_iter().enumerate().map(known).collect_small())
    }
}

pub fn refusal(node: &Node, reason: &str) -> String {
    format!("node \"{}\" ({}) {reason}", node.name, node.op.name())
}

fn role(view: &mut NodeView, evaluate: Evaluator) -> ProofResult<BatchRole> {
    if view.operands().all(|(_, input)| matches!(input.role, BatchRole::Invariant { .. })) {
        if view.op.is_nondeterministic() {
            return Err("would give all rows the same noise");
        }
        return Ok(BatchRole::Invariant {
            holds_positions: row_indices::gives_positions(view),
            ones: scales::ones(view),
        });
    }
    let is_arithmetic = view.operands().all(|(index, input)| match input.role {
        BatchRole::Invariant { .. } => true,
        BatchRole::BatchSize(_) => !view.op.is_parameter(index),
        BatchRole::Batched(..) => false,
    });
    let (batch_axis, row_contents) = match view.op {
        Op::Shape => return batch_size::of_shape(view),
        _ if is_arithmetic => return batch_size::follow(view, evaluate),
        Op::Range => return batch_size::batch_size_entry(view).and_then(|_| row_indices::range(view)),
        _ => match row_indices::lookup(view) {
            Some(batch_axis) => (batch_axis, RowContents::Data),
            None => (batch_axis(view)?, row_indices::row_contents(view)?),
        },
    };
    let fits = |(axis, &dim): (usize, &Dim)| {
        if axis == batch_axis.axis { dim == batch_axis.size } else { !view.involves_batch(dim) }
    };
    if view.output_shape()?.iter().enumerate().all(fits) {
        Ok(BatchRole::Batched(batch_axis, row_contents))
    } else {
        Err("may change the axis that holds the batch")
    }
}

fn batch_axis(view: &mut NodeView) -> ProofResult<BatchAxis> {
    let batch_entry = batch_size::batch_size_entry(view)?;
    if let Op::Reshape { allow_zero } = *view.op {
        return reshape::destination(view, allow_zero, batch_entry);
    }
    let rank = view.output_shape()?.len();
    let sized_axis = match (view.op, batch_entry) {
        (Op::Expand, Some(entry)) => {
            let sizes = view.entries(1)?;
            let axis = rank - sizes.len() + entry;
            if view.batched(0).is_none() {
                return Ok(BatchAxis { axis, outer: ONE, size: sizes[entry] });
            }
            Some(axis)
        }
        (Op::Random { .. }, Some(axis)) => return Ok(BatchAxis { axis, outer: ONE, size: view.entries(0)?[axis] }),
        (Op::Slice, Some(entry)) => Some(*view.axes(3, rank)?.get(entry).ok_or(UNKNOWN_SHAPE)?),
        _ => batch_entry,
    };
    let batch_axis = axes::destination(view)?;
    if sized_axis.is_some_and(|axis| axis != batch_axis.axis) {
        return Err(DEPENDS_ON_BATCH_SIZE);
    }
    if axes::unbroadcast_axes(view, batch_axis)?.is_empty() { Ok(batch_axis) } else { Err(FIXED_BATCH_SIZE) }
}
