//! Gives each value its role, one node at a time.

use super::sizes::{self, ONE};
use super::step::{COUNTS, FIXES, Holds, Known, OBSCURE, Place, Role, Step, Verdict};
use super::{axes, counts, numbering, reshape, scales};
use crate::collections::CollectSmall;
use crate::graph::{Dim, Evaluator, Fact, Graph, Node, Op, Symbols, ValueId};

pub struct Proof<'a> {
    /// By value. The facts are in symbols of their own, in which all stacked inputs have the same N.
    values: Vec<Known>,
    pub symbols: Symbols,
    /// N.
    pub batch: Dim,
    evaluate: Evaluator<'a>,
}

impl<'a> Proof<'a> {
    /// Axis 0 of each `stacked` input is dynamic.
    pub fn new(graph: &Graph, stacked: &[bool], evaluate: Evaluator<'a>) -> Self {
        let mut symbols = Symbols::default();
        let batch = symbols.fresh();
        let facts =
            sizes::input_facts(graph, &mut symbols, |input, axis| (stacked[input] && axis == 0).then_some(batch));
        let mut proof = Self { values: Vec::new(), symbols, batch, evaluate };
        proof.catch_up(graph);
        for ((port, fact), &is_stacked) in graph.inputs().iter().zip(facts).zip(stacked) {
            let input = &mut proof.values[port.value.0];
            input.fact = fact;
            if is_stacked {
                input.role = Role::Stacked(Place { axis: 0, outer: ONE, size: batch }, Holds::Rows);
            }
        }
        proof
    }

    /// Makes room for the values that `graph` has gained. That is all that a constant needs.
    pub fn catch_up(&mut self, graph: &Graph) {
        let shared = |fact: &Fact| Known { fact: fact.clone(), role: Role::SHARED };
        self.values.extend(graph.facts()[self.values.len()..].iter().map(shared));
    }

    pub fn value(&self, value: ValueId) -> &Known {
        &self.values[value.0]
    }

    /// Takes in `node`, whose inputs are known already.
    pub fn follow(&mut self, node: &Node) -> Result<(), String> {
        let outputs = self.outputs(node).map_err(|reason| refusal(node, reason))?;
        for (value, known) in node.outputs.iter().zip(outputs) {
            self.values[value.0] = known;
        }
        Ok(())
    }

    pub fn check_output(&self, name: &str, value: ValueId) -> Result<(), String> {
        let reason = match self.value(value).role {
            Role::Stacked(Place { axis: 0, size, .. }, Holds::Rows) if size == self.batch => return Ok(()),
            Role::Stacked(_, Holds::Rows) | Role::Shared { .. } => "does not have one row for each sample on axis 0",
            Role::Stacked(..) | Role::Counts(_) => COUNTS,
        };
        Err(format!("output \"{name}\" {reason}"))
    }

    /// Shows `rule` the node, and returns its answer with the facts of the node's outputs.
    pub fn examine<T>(&mut self, node: &Node, rule: impl FnOnce(&mut Step) -> Verdict<T>) -> Verdict<(T, Vec<Fact>)> {
        let inputs: Vec<_> = node.inputs.iter().map(|input| input.map(|value| &self.values[value.0])).collect_small();
        let facts: Vec<_> = inputs.iter().map(|input| input.map(|known| &known.fact)).collect_small();
        let mut outputs = sizes::outputs(&node.op, &facts, &mut self.symbols).map_err(|_| FIXES)?;
        if let Op::Resize(_) = node.op {
            scales::keep_sizes(&inputs, &mut outputs[0]);
        }
        let output = outputs.first().ok_or(OBSCURE)?;
        let answer = rule(&mut Step { op: &node.op, inputs, output, symbols: &mut self.symbols, batch: self.batch })?;
        Ok((answer, outputs))
    }

    fn outputs(&mut self, node: &Node) -> Verdict<Vec<Known>> {
        let evaluate = self.evaluate;
        let (role, facts) = self.examine(node, |step| role(step, evaluate))?;
        let known = |(index, fact)| {
            let mut role = role.clone();
            // The last states lack the axis of time.
            if let (Op::Recurrent(_), 1.., Role::Stacked(place, _)) = (&node.op, index, &mut role) {
                place.axis = 1;
            }
            Known { fact, role }
        };
        Ok(facts.into_iter().enumerate().map(known).collect_small())
    }
}

pub fn refusal(node: &Node, reason: &str) -> String {
    format!("node \"{}\" ({}) {reason}", node.name, node.op.name())
}

fn role(step: &mut Step, evaluate: Evaluator) -> Verdict<Role> {
    if step.operands().all(|(_, input)| matches!(input.role, Role::Shared { .. })) {
        if step.op.is_nondeterministic() {
            return Err("would give all rows the same noise");
        }
        return Ok(Role::Shared { natural: numbering::gives_positions(step), ones: scales::ones(step) });
    }
    let is_arithmetic = step.operands().all(|(index, input)| match input.role {
        Role::Shared { .. } => true,
        Role::Counts(_) => !step.op.is_parameter(index),
        Role::Stacked(..) => false,
    });
    let (place, holds) = match step.op {
        Op::Shape => return counts::of_shape(step),
        _ if is_arithmetic => return counts::follow(step, evaluate),
        Op::Range => return counts::counted_entry(step).and_then(|_| numbering::range(step)),
        _ => match numbering::lookup(step) {
            Some(place) => (place, Holds::Rows),
            None => (place(step)?, numbering::holds(step)?),
        },
    };
    let fits =
        |(axis, &dim): (usize, &Dim)| if axis == place.axis { dim == place.size } else { !step.involves_batch(dim) };
    if step.output_shape()?.iter().enumerate().all(fits) {
        Ok(Role::Stacked(place, holds))
    } else {
        Err("may change the axis that holds the batch")
    }
}

fn place(step: &mut Step) -> Verdict<Place> {
    let counted = counts::counted_entry(step)?;
    if let Op::Reshape { allow_zero } = *step.op {
        return reshape::destination(step, allow_zero, counted);
    }
    let rank = step.output_shape()?.len();
    let counted_axis = match (step.op, counted) {
        (Op::Expand, Some(entry)) => {
            let sizes = step.entries(1)?;
            let axis = rank - sizes.len() + entry;
            if step.stacked(0).is_none() {
                return Ok(Place { axis, outer: ONE, size: sizes[entry] });
            }
            Some(axis)
        }
        (Op::Random { .. }, Some(axis)) => return Ok(Place { axis, outer: ONE, size: step.entries(0)?[axis] }),
        (Op::Slice, Some(entry)) => Some(*step.axes(3, rank)?.get(entry).ok_or(OBSCURE)?),
        _ => counted,
    };
    let place = axes::destination(step)?;
    if counted_axis.is_some_and(|axis| axis != place.axis) {
        return Err(COUNTS);
    }
    if axes::misfits(step, place)?.is_empty() { Ok(place) } else { Err(FIXES) }
}
