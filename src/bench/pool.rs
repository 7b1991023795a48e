//! The requests that a model's traffic is drawn from.

use super::Inputs;
use super::endpoint::Request;
use super::inputs::MAX_BYTES;
use super::plan::ModelPlan;
use crate::error::ensure;
use crate::{Axis, Result, TensorInfo};

/// By default a pool has so many requests, or as many as fit in `USUAL_BYTES`.
const USUAL_SIZE: usize = 32;
const USUAL_BYTES: usize = 256 << 20;

/// `shared` is what the scenario gives for all of its models.
pub fn fill(model: &ModelPlan, shared: &Inputs, inputs: &[TensorInfo], seed: u64) -> Result<Vec<Request>> {
    let mut pool = Vec::new();
    let mut bytes = 0;
    let wanted = |count: usize, bytes: usize| match model.pool {
        Some(size) => count < size,
        None => {
            count < model.shapes.len().max(model.checked.unwrap_or(0)) || (count < USUAL_SIZE && bytes < USUAL_BYTES)
        }
    };
    while wanted(pool.len(), bytes) {
        let request = request(model, shared, inputs, pool.len(), seed)?;
        bytes += request.iter().map(|(_, tensor)| tensor.as_bytes().len()).sum::<usize>();
        ensure!(bytes <= MAX_BYTES, InvalidInput, "its pool of requests is over 2 GiB");
        pool.push(request);
    }
    Ok(pool)
}

/// The request at `index` of the pool. The model's shapes take turns.
pub fn request(model: &ModelPlan, shared: &Inputs, inputs: &[TensorInfo], index: usize, seed: u64) -> Result<Request> {
    recipe(model, shared, inputs, index).generate(inputs, seed.wrapping_add(index as u64))
}

fn recipe(model: &ModelPlan, shared: &Inputs, inputs: &[TensorInfo], index: usize) -> Inputs {
    let mut recipe = shared.clone();
    recipe.shapes.retain(|(name, shape)| inputs.iter().any(|input| fits(input, name, shape)));
    recipe.values.retain(|(name, _)| inputs.iter().any(|input| input.name() == name));
    recipe.shapes.extend(model.shapes.iter().cycle().nth(index).cloned().unwrap_or_default());
    recipe.values.extend(model.values.iter().map(|(name, &[low, high])| (name.clone(), low..=high)));
    recipe
}

fn fits(input: &TensorInfo, name: &str, shape: &[usize]) -> bool {
    let fit = |axes: &[Axis]| {
        axes.len() == shape.len() && axes.iter().zip(shape).all(|(axis, &size)| axis.size().is_none_or(|it| it == size))
    };
    input.name() == name && input.shape().is_none_or(fit)
}

/// Checks that all that is given for every model applies to one of `inputs`.
pub fn check_shared(shared: &Inputs, inputs: &[TensorInfo]) -> Result<()> {
    let listed = inputs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    for (name, shape) in &shared.shapes {
        let used = inputs.iter().any(|input| fits(input, name, shape));
        ensure!(used, InvalidInput, "the shape {shape:?} of \"{name}\" fits none of the inputs: {listed}");
    }
    for (name, _) in &shared.values {
        let used = inputs.iter().any(|input| input.name() == name);
        ensure!(used, InvalidInput, "a range is given for \"{name}\", which is none of the inputs: {listed}");
    }
    Ok(())
}

/// A warning if a length or the size of a picture was left at 1, which measures next to nothing.
pub fn guessed_axis(model: &ModelPlan, shared: &Inputs, inputs: &[TensorInfo], first: &Request) -> Option<String> {
    if !recipe(model, shared, inputs, 0).shapes.is_empty() {
        return None;
    }
    let is_guessed =
        |input: &TensorInfo| input.shape().unwrap_or_default().iter().skip(1).any(|it| it.size().is_none());
    let (input, (_, tensor)) = inputs.iter().zip(first).find(|(input, _)| is_guessed(input))?;
    Some(format!("{} has no shape given for {input}, so it gets {:?}", model.name, tensor.shape()))
}
