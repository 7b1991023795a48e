//! The made-up inputs with which a model is warmed up as it loads.

use crate::backend::BatchedInput;
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::error::{Result, error};
use crate::scheduler::{BatchLayout, scalar};
use crate::signature::TensorInfo;
use crate::tensor::{Tensor, element_count, with_element};

/// The inputs of each warm-up request, given the shapes of its inputs by name. An input with a fixed shape need not be
/// named. Every element is 1, which is a valid token, mask and divisor alike.
pub fn warm_up_inputs(
    infos: &[TensorInfo],
    layout: Option<&BatchLayout>,
    requests: &[SortedMap<String, Vec<usize>>],
) -> Result<Vec<Vec<Tensor>>> {
    let inputs_of = |shapes: &SortedMap<String, Vec<usize>>| {
        let mut inputs = Vec::new();
        for info in infos {
            inputs.push(ones(info, shapes.get(info.name()))?);
        }
        match layout {
            Some(layout) => pad_as_request(inputs, layout),
            None => Ok(inputs),
        }
    };
    requests.iter().map(inputs_of).collect_small::<Result<_>>().map_err(|error| error.context("warming up"))
}

/// Pads `inputs` to their length bucket, so that the warm-up makes the plan that requests will use.
fn pad_as_request(inputs: Vec<Tensor>, layout: &BatchLayout) -> Result<Vec<Tensor>> {
    let shape = layout.request_shape(&inputs)?;
    if shape.batch_key.is_none() {
        return layout.unmerged_inputs(inputs);
    }
    let merged = layout.merge_inputs(&[(inputs, 0..shape.rows)], shape.rows, shape.padded_length)?;
    merged.into_iter().map(BatchedInput::join).collect_small()
}

fn ones(info: &TensorInfo, shape: Option<&Vec<usize>>) -> Result<Tensor> {
    // Triton's configuration spells a scalar's shape as [1].
    let shape = shape.filter(|shape| **shape != [1] || info.shape() != Some(&[]));
    let fixed_shape = || info.shape()?.iter().map(|axis| axis.size()).collect_small();
    let shape = shape.cloned().or_else(fixed_shape).ok_or_else(|| error!(InvalidInput, "give a shape for {info}"))?;
    let len = element_count(&shape)?;
    let one = scalar(info.dtype(), 1.0).ok_or_else(|| error!(Internal, "{} has no 1", info.dtype()))?;
    let no_room = |_| error!(InvalidInput, "the host has no room for {len} elements");
    let tensor = with_element!(info.dtype(), T => {
        let mut values = Vec::<T>::new();
        values.try_reserve_exact(len).map_err(no_room)?;
        values.resize(len, one.as_slice()?[0]);
        Tensor::new(shape, values)?
    });
    info.check(&tensor)?;
    Ok(tensor)
}
