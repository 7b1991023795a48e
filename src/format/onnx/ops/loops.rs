//! `Loop` and `Scan`. A loop is unrolled if its number of steps is known at load time, so that the optimiser sees all
//! of it. Any other becomes an [`Op::Loop`](crate::graph::Op::Loop).

use super::control::{Captures, inline, lower_subgraph};
use super::lowering::Lowering::Typed;
use super::lowering::OperatorTable;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::format::builder::Builder;
use crate::format::limits;
use crate::format::onnx::node::OnnxNode;
use crate::format::onnx::types::{Binding, OnnxType, TypedValue};
use crate::graph::ValueId;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

pub const OPERATORS: OperatorTable = &[("Loop", Typed(lower_loop)), ("Scan", Typed(scan))];

/// What a loop's body gets in each step. `captures` are the loop's own, beside those that the body names.
struct StepInputs<'a> {
    step: ValueId,
    condition: ValueId,
    state: Vec<Binding>,
    captures: &'a [ValueId],
}

/// Lowers the body's inputs, given what a step gets.
type BodyInputs<'a> = &'a dyn Fn(&Builder, StepInputs) -> Result<Vec<Binding>>;

/// `Loop` or `Scan`, in the terms that they share.
struct LoopForm<'a> {
    count: ValueId,
    /// If the loop has a condition, the body's first output is the next one.
    condition: Option<ValueId>,
    state: Vec<Binding>,
    captures: &'a [ValueId],
    body_inputs: BodyInputs<'a>,
}

/// A loop's last state, and then each of its further outputs with the steps on axis 0.
type LoopOutputs = Vec<Binding>;

fn lower_loop(n: &OnnxNode) -> Result<Vec<Binding>> {
    let body_inputs = |_: &Builder, StepInputs { step, condition, state, .. }: StepInputs| {
        let counters = [(step, DType::I64), (condition, DType::Bool)];
        Ok(counters.into_iter().map(|(id, dtype)| Binding::new(id, OnnxType::Native(dtype))).chain(state).collect())
    };
    let form = LoopForm {
        count: n.optional(0)?.unwrap_or(n.literal(i64::MAX)),
        condition: Some(n.optional(1)?.unwrap_or(n.constant(Tensor::scalar(true)))),
        state: (2..n.input_count()).map(|index| n.binding(index).cloned()).collect_small::<Result<_>>()?,
        captures: &[],
        body_inputs: &body_inputs,
    };
    form.lower(n)
}

fn scan(n: &OnnxNode) -> Result<Vec<Binding>> {
    ensure!(n.opset >= 9, Unsupported, "the batched form of opset 8 is not supported");
    let states = n.input_count().checked_sub(n.positive("num_scan_inputs", None)? as usize);
    let states = states.ok_or_else(|| error!(InvalidModel, "num_scan_inputs is more than the number of inputs"))?;
    let list = |name| n.ints(name).map(Option::unwrap_or_default);
    let entry = |list: &[i64], index: usize| list.get(index).copied().unwrap_or(0);
    let axes = list("scan_input_axes")?;
    let backwards = list("scan_input_directions")?;
    let scanned = (states..n.input_count()).map(|index| n.typed_input(index)).collect_small::<Result<Vec<_>>>()?;

    // With the longest length as the count, an input that is shorter fails its lookup.
    let mut count = n.dim(scanned[0].id, entry(&axes, 0))?;
    for (index, input) in scanned.iter().enumerate().skip(1) {
        let length = n.dim(input.id, entry(&axes, index))?;
        let agree = n.known_int(length).zip(n.known_int(count)).is_none_or(|(own, first)| own == first);
        ensure!(agree, InvalidModel, "the inputs differ in length");
        count = n.max(count, length)?;
    }
    n.known_int(count).map_or(Ok(()), |steps| limits::check_nodes(steps as usize))?;

    let body_inputs = |b: &Builder, StepInputs { step, mut state, captures, .. }: StepInputs| {
        for (index, (&id, input)) in captures.iter().zip(&scanned).enumerate() {
            let position = if entry(&backwards, index) == 0 { step } else { b.sub(-1, step)? };
            state.push(Binding::new(b.gather(id, entry(&axes, index), position)?, input.declared));
        }
        Ok(state)
    };
    let form = LoopForm {
        count,
        condition: None,
        state: (0..states).map(|index| n.binding(index).cloned()).collect_small::<Result<_>>()?,
        captures: &scanned.iter().map(|input| input.id).collect_small::<Vec<_>>(),
        body_inputs: &body_inputs,
    };
    let mut outputs = form.lower(n)?;
    let output_axes = list("scan_output_axes")?;
    let output_directions = list("scan_output_directions")?;
    for (index, output) in outputs.iter_mut().skip(states).enumerate() {
        let TypedValue { mut id, declared } = output.tensor()?;
        if entry(&output_directions, index) != 0 {
            id = n.flip(id, vec![0])?;
        }
        if entry(&output_axes, index) != 0 {
            id = n.move_axis(id, 0, entry(&output_axes, index))?;
        }
        *output = Binding::new(id, declared);
    }
    Ok(outputs)
}

impl LoopForm<'_> {
    fn lower(&self, n: &OnnxNode) -> Result<LoopOutputs> {
        let leading_outputs = usize::from(self.condition.is_some()) + self.state.len();
        let scan_outputs = n.graph("body")?.output.len().checked_sub(leading_outputs);
        let scan_outputs = scan_outputs.ok_or_else(|| error!(InvalidModel, "the body has too few outputs"))?;
        self.unroll(n, scan_outputs)?.map_or_else(|| self.as_one_node(n), Ok)
    }

    /// Returns `None` on finding that the request decides the number of steps. Nothing reads the nodes added by then.
    fn unroll(&self, n: &OnnxNode, scan_outputs: usize) -> Result<Option<LoopOutputs>> {
        let Some(count) = n.known_int(self.count) else { return Ok(None) };
        let mut condition = self.condition.unwrap_or(n.constant(Tensor::scalar(true)));
        let mut state = self.state.clone();
        let mut collected = vec![Vec::new(); scan_outputs];
        for step in 0..count {
            match n.known_int(condition) {
                None => return Ok(None),
                Some(0) => break,
                Some(_) => {}
            }
            let inputs = StepInputs { step: n.literal(step), condition, state, captures: self.captures };
            state = inline(n, n.graph("body")?, (self.body_inputs)(n, inputs)?)?;
            if self.condition.is_some() {
                condition = state.remove(0).tensor()?.id;
            }
            for (items, item) in collected.iter_mut().zip(state.split_off(self.state.len())) {
                items.push(item.tensor()?);
            }
        }
        for items in collected {
            // Only the body can tell the shape of an output that has no steps.
            let Some(first) = items.first() else { return Ok(None) };
            let ids: Vec<_> = items.iter().map(|item| item.id).collect_small();
            state.push(Binding::new(n.stack(0, &ids)?, first.declared));
        }
        Ok(Some(state))
    }

    fn as_one_node(&self, n: &OnnxNode) -> Result<LoopOutputs> {
        let graph = n.graph("body")?;
        let b = n.for_subgraph();
        let step = b.add_input(TensorInfo::new("step", DType::I64, Some(Vec::new())))?;
        let condition = b.add_input(TensorInfo::new("condition", DType::Bool, Some(Vec::new())))?;
        let mut first_state = Vec::new();
        let mut state = Vec::new();
        for binding in &self.state {
            let TypedValue { id, declared } = binding.tensor()?;
            // The sizes of a state may change from step to step.
            let axes = n.rank(id).ok().map(|rank| vec![Axis::Dynamic(None); rank]);
            state.push(Binding::new(b.add_input(TensorInfo::new("state", n.dtype(id), axes))?, declared));
            first_state.push(id);
        }
        let own_captures: Vec<_> =
            self.captures.iter().map(|&value| b.capture(n, "scanned", value)).collect_small::<Result<_>>()?;
        let captures = Captures::of(n, &[graph])?;
        let outer = captures.scope(n, &b)?;
        let inputs = (self.body_inputs)(&b, StepInputs { step, condition, state, captures: &own_captures })?;
        let outputs = lower_subgraph(n, outer.shadowing(), graph, inputs)?;
        let mut outputs = outputs.iter().map(Binding::tensor).collect_small::<Result<Vec<_>>>()?;

        let next_condition = if self.condition.is_some() { b.as_scalar(outputs.remove(0).id)? } else { condition };
        b.add_output("condition", next_condition);
        for (index, output) in outputs.iter().enumerate() {
            let ranks = first_state.get(index).and_then(|&first| n.rank(first).ok().zip(b.rank(output.id).ok()));
            if ranks.is_some_and(|(before, after)| before != after) {
                bail!(Unsupported, "state {index} changes its rank, and the request decides the number of steps");
            }
            b.add_output("result", output.id);
        }
        drop(outer);
        let first_condition = self.condition.unwrap_or(n.constant(Tensor::scalar(true)));
        let captured = [self.captures, &captures.values()].concat();
        let results = n.repeat([self.count, first_condition], &first_state, b.finish(), &captured)?;
        Ok(results.into_iter().zip(outputs).map(|(id, output)| Binding::new(id, output.declared)).collect_small())
    }
}
