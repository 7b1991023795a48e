//! Selects the outputs that a request asks for, as values or as their top classes.

use super::api_error::{Result, api_error, require};
use super::classify::top_k_classes;
use super::describe;
use super::repository::{LabelFit, ServedModel};
use super::request::{OutputData, OutputRequest};
use crate::protocol::wire_shape;
use crate::{Outputs, Tensor};

pub fn check_outputs(served: &ServedModel, requested: &[OutputRequest]) -> Result<()> {
    let visible = served.visible_outputs().map(|output| output.name());
    for (index, OutputRequest { name, .. }) in requested.iter().enumerate() {
        let exists = visible.clone().any(|visible| visible == name);
        require!(exists, Invalid, "the model has no output {name:?}; it has {:?}", Vec::from_iter(visible));
        let is_repeated = requested[..index].iter().any(|earlier| earlier.name == *name);
        require!(!is_repeated, Invalid, "output {name:?} is asked for twice");
    }
    Ok(())
}

pub fn select_outputs(
    served: &ServedModel,
    tensors: &Outputs,
    mut requested: Vec<OutputRequest>,
) -> Result<Vec<(OutputRequest, OutputData)>> {
    if requested.is_empty() {
        // The answer of a sequence's step lacks its states.
        for output in served.visible_outputs().filter(|output| tensors.get(output.name()).is_some()) {
            requested.push(OutputRequest { name: output.name().into(), ..OutputRequest::default() });
        }
    }
    let mut selected = Vec::with_capacity(requested.len());
    for output in requested {
        let name = &output.name;
        let tensor = tensors.get(name).ok_or_else(|| api_error!(Internal, "the model gave no output {name:?}"))?;
        let tensor = served.config.shapes.output_for_client(name, tensor)?;
        let data = if output.top_k == 0 {
            OutputData::Numbers(tensor)
        } else {
            let has_batch_axis = describe::max_batch_size(served) > 0;
            top_k_classes(&tensor, output.top_k, has_batch_axis, labels(served, name, &tensor)?)?
        };
        selected.push((output, data));
    }
    Ok(selected)
}

/// The labels of an output. They are checked here too, because the load could not check a dynamic number of classes.
fn labels<'a>(served: &'a ServedModel, output: &str, tensor: &Tensor) -> Result<&'a [String]> {
    let Some(labels) = served.config.labels(output) else { return Ok(&[]) };
    let shape = wire_shape(tensor.shape());
    match labels.fit(&shape) {
        LabelFit::No { classes } => Err(api_error!(Invalid, "{}", labels.mismatch_message(output, &shape, classes))),
        LabelFit::Yes | LabelFit::Unknown => Ok(&labels.names),
    }
}
