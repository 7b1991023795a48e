//! Made-up requests that a model runs as it loads.

use std::collections::BTreeMap;

use super::stacking::{Form, Stacking, scalar};
use crate::backend::BatchedInput;
use crate::error::{Result, error};
use crate::graph::{Graph, Port};
use crate::tensor::{Tensor, element_count, with_element};

/// For each set of shapes, a tensor of ones for each input: a valid token, mask and divisor alike. An input whose shape
/// is fixed need not be named. They are padded as a request would be.
pub fn warm_up_inputs(
    graph: &Graph,
    stacking: Option<&Stacking>,
    requests: &[BTreeMap<String, Vec<usize>>],
) -> Result<Vec<Vec<Tensor>>> {
    let inputs = |shapes: &BTreeMap<String, Vec<usize>>| {
        let inputs = graph.inputs().iter().map(|port| ones(port, shapes.get(port.info.name())));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let Some(stacking) = stacking else { return Ok(inputs) };
        let Form { rows, lengths: (_, bucket), family: Some(_), .. } = stacking.form(&inputs)? else {
            return Ok(inputs);
        };
        stacking.stack(&[(inputs, 0..rows)], rows, bucket)?.into_iter().map(BatchedInput::join).collect()
    };
    requests.iter().map(inputs).collect::<Result<_>>().map_err(|error| error.context("warming up"))
}

fn ones(Port { info, .. }: &Port, shape: Option<&Vec<usize>>) -> Result<Tensor> {
    // Triton's configuration spells a scalar's shape as [1].
    let shape = shape.filter(|shape| **shape != [1] || info.shape() != Some(&[]));
    let fixed = || info.shape()?.iter().map(|axis| axis.size()).collect();
    let shape = shape.cloned().or_else(fixed).ok_or_else(|| error!(InvalidInput, "give a shape for {info}"))?;
    let one = scalar(info.dtype(), 1.0);
    let len = element_count(&shape)?;
    let one = one.ok_or_else(|| error!(Internal, "{} has no 1", info.dtype()))?;
    let tensor = with_element!(info.dtype(), T => {
        let mut values = Vec::<T>::new();
        values.try_reserve_exact(len).map_err(|_| error!(InvalidInput, "the host has no room for {len} elements"))?;
        values.resize(len, one.as_slice()?[0]);
        Tensor::new(shape, values)?
    });
    info.check(&tensor).map(|()| tensor)
}
