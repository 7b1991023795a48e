//! Generates the pool of requests from which a model's traffic is drawn.
//!
//! In each function, `shared` holds the shapes and values that the scenario gives for all of its models.

use super::definition::ModelDefinition;
use super::endpoint::NamedInputs;
use super::inputs::{Inputs, MAX_BYTES};
use crate::collections::CollectSmall;
use crate::error::ensure;
use crate::{Result, TensorInfo};

/// By default, a pool grows until it has this many requests or reaches `DEFAULT_BYTES`.
const DEFAULT_SIZE: usize = 32;
const DEFAULT_BYTES: usize = 256 << 20;

pub fn fill(model: &ModelDefinition, shared: &Inputs, inputs: &[TensorInfo], seed: u64) -> Result<Vec<NamedInputs>> {
    let min_size = model.shapes.len().max(model.checked.unwrap_or(0));
    let needs_more = |count: usize, bytes: usize| match model.pool_size {
        Some(size) => count < size,
        None => count < min_size || (count < DEFAULT_SIZE && bytes < DEFAULT_BYTES),
    };
    let mut pool = Vec::new();
    let mut bytes = 0;
    while needs_more(pool.len(), bytes) {
        let request = request_at(model, shared, inputs, pool.len(), seed)?;
        for (_, tensor) in &request {
            bytes += tensor.as_bytes().len();
        }
        ensure!(bytes <= MAX_BYTES, InvalidInput, "its pool of requests is over 2 GiB");
        pool.push(request);
    }
    Ok(pool)
}

/// Generates the request at `index` of the pool. Successive requests cycle through the model's shapes.
pub fn request_at(
    model: &ModelDefinition,
    shared: &Inputs,
    inputs: &[TensorInfo],
    index: usize,
    seed: u64,
) -> Result<NamedInputs> {
    if let Some(text) = model.text {
        return Ok(text.request(index, seed));
    }
    inputs_at(model, shared, inputs, index).generate(inputs, seed.wrapping_add(index as u64))
}

/// Merges the shared shapes and values that apply to a model with the model's own.
fn inputs_at(model: &ModelDefinition, shared: &Inputs, inputs: &[TensorInfo], index: usize) -> Inputs {
    let mut merged = Inputs::new();
    for (name, shape) in &shared.shapes {
        if fits_an_input(inputs, name, shape) {
            merged.shapes.push((name.clone(), shape.clone()));
        }
    }
    for (name, range) in &shared.values {
        if has_input(inputs, name) {
            merged.values.push((name.clone(), range.clone()));
        }
    }
    if !model.shapes.is_empty() {
        for (name, shape) in &model.shapes[index % model.shapes.len()] {
            merged.shapes.push((name.clone(), shape.clone()));
        }
    }
    for (name, &[low, high]) in &model.values {
        merged.values.push((name.clone(), low..=high));
    }
    merged
}

fn has_input(inputs: &[TensorInfo], name: &str) -> bool {
    inputs.iter().any(|input| input.name() == name)
}

fn fits_an_input(inputs: &[TensorInfo], name: &str, shape: &[usize]) -> bool {
    inputs.iter().any(|input| input.name() == name && accepts_shape(input, shape))
}

fn accepts_shape(input: &TensorInfo, shape: &[usize]) -> bool {
    let Some(axes) = input.shape() else { return true };
    axes.len() == shape.len() && (0..shape.len()).all(|axis| axes[axis].size().is_none_or(|size| size == shape[axis]))
}

/// Checks that each shared shape and range applies to at least one of `inputs`, which are those of all models.
pub fn check_shared_inputs(shared: &Inputs, inputs: &[TensorInfo]) -> Result<()> {
    let listed = inputs.iter().map(ToString::to_string).collect_small::<Vec<_>>().join(", ");
    for (name, shape) in &shared.shapes {
        let is_used = fits_an_input(inputs, name, shape);
        ensure!(is_used, InvalidInput, "the shape {shape:?} of \"{name}\" fits none of the inputs: {listed}");
    }
    for (name, _) in &shared.values {
        let is_used = has_input(inputs, name);
        ensure!(is_used, InvalidInput, "a range is given for \"{name}\", which is none of the inputs: {listed}");
    }
    Ok(())
}

/// Returns a warning if a sequence length or an image size was left at 1, since such requests measure next to nothing.
pub fn missing_shape_warning(
    model: &ModelDefinition,
    shared: &Inputs,
    inputs: &[TensorInfo],
    first_request: &NamedInputs,
) -> Option<String> {
    if !inputs_at(model, shared, inputs, 0).shapes.is_empty() {
        return None;
    }
    // The first axis is the batch, for which 1 is a good default.
    let is_dynamic = |input: &TensorInfo| {
        let axes = input.shape().unwrap_or_default();
        (1..axes.len()).any(|axis| axes[axis].size().is_none())
    };
    let index = inputs.iter().position(is_dynamic)?;
    let (_, tensor) = &first_request[index];
    Some(format!("{} has no shape given for {}, so it gets {:?}", model.name, inputs[index], tensor.shape()))
}
