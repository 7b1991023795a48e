//! Runs a `Loop`: repeats its body, and stacks what each step gives.

use super::checked::CheckedOp;
use super::context::OpContext;
use super::ops::WeightCache;
use super::value::CpuValue;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Fact, Graph, MAX_LOOP_STEPS, Op, Symbols, infer};
use crate::tensor::Tensor;

/// `inputs` are those of `op`, which has this `body` and this number of `states`.
pub fn run_loop(
    cx: OpContext,
    op: &Op,
    body: &Graph,
    states: usize,
    mut inputs: Vec<CpuValue>,
    run_body: &dyn Fn(Vec<CpuValue>) -> Result<Vec<CpuValue>>,
) -> Result<Vec<CpuValue>> {
    let count = inputs[0].first::<i64>()?;
    let mut collected = vec![Vec::new(); body.outputs().len() - 1 - states];
    let mut step = 0;
    while step < count && inputs[1].first::<bool>()? {
        ensure!(step < MAX_LOOP_STEPS, InvalidInput, "the loop has not ended after the limit of {step} steps");
        cx.checkpoint()?;
        inputs[0] = Tensor::scalar(step).into();
        let mut outputs = run_body(inputs.clone())?.into_iter();
        for (carried, next) in inputs[1..2 + states].iter_mut().zip(&mut outputs) {
            ensure!(next.rank() == carried.rank(), InvalidInput, "a state changes its rank in step {step}");
            *carried = next;
        }
        for (items, item) in collected.iter_mut().zip(outputs) {
            items.push(Some(item.broadcast(&[&[1], item.shape()].concat())?));
        }
        step += 1;
    }

    let mut results = inputs[2..2 + states].to_vec();
    if step == 0 {
        results.append(&mut outputs_of_no_steps(op, states, &inputs)?);
        return Ok(results);
    }
    for items in collected {
        let stack = CheckedOp::new(cx, &Op::Concat { axis: 0 }, items)?;
        results.append(&mut stack.compute(cx, &WeightCache::default(), &[])?);
    }
    Ok(results)
}

/// The outputs after the states, which are empty. A size that only a step would tell is 0.
fn outputs_of_no_steps(op: &Op, states: usize, inputs: &[CpuValue]) -> Result<Vec<CpuValue>> {
    let facts: Vec<_> = inputs.iter().map(|input| Fact::of_shape(input.dtype, input.shape())).collect_small();
    let outputs = infer(op, &facts.iter().map(Some).collect_small::<Vec<_>>(), &mut Symbols::default())?;
    let empty = |Fact { dtype, shape, .. }: &Fact| {
        let sizes = shape.as_ref().map_or(vec![0], |dims| dims.iter().map(|dim| dim.size().unwrap_or(0)).collect());
        Ok(Tensor::from_bytes(*dtype, sizes, &[])?.into())
    };
    outputs[states..].iter().map(empty).collect_small()
}
