//! Runs one inference for either protocol: finds the model, checks the request, submits it, and selects the outputs.

use std::time::Instant;

use super::api_error::{ApiError, Result, require};
use super::entry_point::EntryPoint;
use super::infer_bytes;
use super::memory_limit::MemoryPermit;
use super::outputs::{check_outputs, select_outputs};
use super::repository::ServedModel;
use super::request::{InferenceRequest, InferenceResult};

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
    let mut request = request.inspect_err(count_rejection)?;
    // A tensor may take more bytes than the JSON or the varints that it was sent as.
    request.permit.grow_to(request.inputs.iter().map(|(_, tensor)| tensor.as_bytes().len()).sum())?;
    if let Some(step) = request.take_step() {
        let step = server.sequences.infer(&server.repository, [name, version], step, request);
        let (result, served) = Box::pin(step).await?;
        return admit(server, &served, result, started);
    }
    if !request.bytes.is_empty() {
        let (result, served) = Box::pin(infer_bytes::infer(server, name, version, request)).await?;
        return admit(server, &served, result, started);
    }
    let arrived = Instant::now();
    let deadline = request.deadline(arrived);
    let InferenceRequest { inputs, outputs, priority, timeout, grpc_timeout, permit, .. } = request;

    // The inputs are checked and reshaped for one version. If the traffic leaves that version first, the loop repeats.
    let (served, inference) = loop {
        let served = server.repository.model_for_inference(name, version, deadline).await?;
        check_is_stateless(&served).and_then(|()| check_outputs(&served, &outputs)).inspect_err(count_rejection)?;
        let inputs = served.config.shapes.inputs_for_model(&inputs).inspect_err(count_rejection)?;
        let request = served.request(priority, timeout, grpc_timeout, arrived);
        if let Some(inference) = request.infer_on_described_version(inputs) {
            break (served, inference);
        }
    };
    drop(inputs);
    drop(permit);
    let tensors = served.wait(server.is_mounted, inference).await?;
    let outputs = select_outputs(&served, &tensors, outputs)?;
    admit(server, &served, InferenceResult { model_version: tensors.version(), outputs }, started)
}

fn check_is_stateless(served: &ServedModel) -> Result<()> {
    let name = served.model.name();
    require!(served.config.sequences.is_none(), Invalid, "a request to model {name:?} needs a \"sequence_id\"");
    Ok(())
}

/// Counts a result among the unread responses, and as a success of its model.
fn admit(
    server: &EntryPoint,
    served: &ServedModel,
    result: InferenceResult,
    started: Instant,
) -> Result<(InferenceResult, MemoryPermit)> {
    let permit = server.outgoing.reserve(result.outputs.iter().map(|(_, data)| data.memory_bytes()).sum())?;
    served.model.metrics().record_success(started.elapsed());
    Ok((result, permit))
}
