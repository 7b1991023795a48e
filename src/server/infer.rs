//! Runs one inference for either protocol: finds the model, checks the request, submits it, and selects the outputs.

use std::time::{Duration, Instant};

use super::api_error::{ApiError, Result, api_error, require};
use super::classify::top_k_classes;
use super::describe;
use super::entry_point::EntryPoint;
use super::memory_limit::MemoryPermit;
use super::repository::{LabelFit, ServedModel};
use super::request::{InferenceRequest, InferenceResult, OutputData, OutputRequest};
use crate::protocol::wire_shape;
use crate::{Outputs, Tensor};

/// Returns the result with the permit that counts it among the unread responses. A `request` that could not be read is
/// passed in too, so that it counts against its model. Dropping the future cancels the inference.
pub async fn infer(
    server: &EntryPoint,
    name: &str,
    version: &str,
    request: Result<InferenceRequest>,
    started: Instant,
) -> Result<(InferenceResult, MemoryPermit)> {
    let count_rejection = |_: &ApiError| {
        if let Some(served) = server.repository.loaded(name, version) {
            served.model.metrics().record_rejection();
        }
    };
    let InferenceRequest { inputs, outputs, priority, timeout, grpc_timeout, mut permit } =
        request.inspect_err(count_rejection)?;
    // A tensor may take more bytes than the JSON or the varints that it was sent as.
    permit.grow_to(inputs.iter().map(|(_, tensor)| tensor.as_bytes().len()).sum())?;
    let arrived = Instant::now();
    let deadline = shorter(timeout, grpc_timeout).and_then(|limit| arrived.checked_add(limit));

    // The inputs are checked and reshaped for one version. If the traffic leaves that version first, the loop repeats.
    let (served, inference) = loop {
        let served = server.repository.model_for_inference(name, version, deadline).await?;
        check_outputs(&served, &outputs).inspect_err(count_rejection)?;
        let inputs = served.config.shapes.inputs_for_model(&inputs).inspect_err(count_rejection)?;
        let scheduling = &served.config.scheduling;
        let mut request = served.model.request().priority(scheduling.priority(priority));
        let timeouts = scheduling.timeouts(priority, timeout);
        if let Some(timeout) = shorter(timeouts.total, grpc_timeout) {
            // Subtract the time already spent. Ignore less than 1 ms, so that the error quotes the client's own timeout.
            let spent = Some(arrived.elapsed()).filter(|spent| spent.as_millis() > 0).unwrap_or_default();
            request = request.timeout(timeout.saturating_sub(spent));
        }
        if let Some(timeout) = timeouts.queue {
            request = request.queue_timeout(timeout);
        }
        if let Some(inference) = request.infer_on_described_version(inputs) {
            break (served, inference);
        }
    };
    drop(inputs);
    drop(permit);
    // A mounted server runs on the application's threads, which must not spin-wait.
    let tensors = if server.is_mounted { inference.await } else { served.entry.spin_hint.wait(inference).await }?;

    let outputs = select_outputs(&served, &tensors, outputs)?;
    let permit = server.outgoing.reserve(outputs.iter().map(|(_, data)| data.memory_bytes()).sum())?;
    served.model.metrics().record_success(started.elapsed());
    Ok((InferenceResult { model_version: tensors.version(), outputs }, permit))
}

fn shorter(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    match (first, second) {
        (Some(first), Some(second)) => Some(first.min(second)),
        _ => first.or(second),
    }
}

fn check_outputs(served: &ServedModel, requested: &[OutputRequest]) -> Result<()> {
    let visible = served.visible_outputs().map(|output| output.name());
    for (index, OutputRequest { name, .. }) in requested.iter().enumerate() {
        let exists = visible.clone().any(|visible| visible == name);
        require!(exists, Invalid, "the model has no output {name:?}; it has {:?}", Vec::from_iter(visible));
        let is_repeated = requested[..index].iter().any(|earlier| earlier.name == *name);
        require!(!is_repeated, Invalid, "output {name:?} is asked for twice");
    }
    Ok(())
}

fn select_outputs(
    served: &ServedModel,
    tensors: &Outputs,
    mut requested: Vec<OutputRequest>,
) -> Result<Vec<(OutputRequest, OutputData)>> {
    if requested.is_empty() {
        for output in served.visible_outputs() {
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
