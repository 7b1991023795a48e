//! Runs an inference that has `BYTES` inputs: the files of pictures for one of the model's inputs, or else texts.

use std::time::Instant;

use super::api_error::{Result, api_error, require};
use super::classify::top_k_classes;
use super::entry_point::EntryPoint;
use super::outputs::{check_outputs, select_outputs};
use super::repository::ServedModel;
use super::request::{BytesInput, InferenceRequest, InferenceResult, OutputData, OutputRequest};
use super::text_models;
use crate::text::{Input, Task};
use crate::{Request, Tensor};

/// Returns the result with the model that gave it.
pub async fn infer(
    server: &EntryPoint,
    name: &str,
    version: &str,
    mut request: InferenceRequest,
) -> Result<(InferenceResult, ServedModel)> {
    let deadline = request.deadline(Instant::now());
    let served = server.repository.model_for_inference(name, version, deadline).await?;
    if served.model.inputs().iter().any(|input| input.shape().is_some_and(|axes| axes.len() == 4)) {
        return Ok((pictures(&served, &mut request).await?, served));
    }
    let text = text_models::by_name(&server.repository, name, version, deadline).await?;
    require!(request.inputs.is_empty(), Invalid, "a request with text takes no other input");
    let output = if text.info.task == Task::Embed { "sentence_embedding" } else { "logits" };
    let mut requested = request.outputs.pop().unwrap_or(OutputRequest { name: output.into(), ..Default::default() });
    require!(request.outputs.is_empty() && requested.name == output, Invalid, "text gives only the output {output:?}");

    let answer = options(&text.served, &request).text().raw_rows(text.info.task, texts(&request.bytes)?).await?;
    let rows = Tensor::new([answer.len(), answer[0].len()], answer.concat())?;
    let data = match std::mem::take(&mut requested.top_k) {
        0 => OutputData::Numbers(rows),
        top_k => top_k_classes(&rows, top_k, true, &text.info.labels)?,
    };
    Ok((InferenceResult { model_version: answer.version, outputs: vec![(requested, data)] }, text.served))
}

async fn pictures(served: &ServedModel, request: &mut InferenceRequest) -> Result<InferenceResult> {
    let [BytesInput { name, items }] = &request.bytes[..] else {
        return Err(api_error!(Invalid, "only one input may hold the files of pictures"));
    };
    check_outputs(served, &request.outputs)?;
    let others = std::mem::take(&mut request.inputs);
    let tensors = options(served, request).infer_pictures(name, items.iter().cloned(), others).await?;
    let outputs = select_outputs(served, &tensors, std::mem::take(&mut request.outputs))?;
    Ok(InferenceResult { model_version: tensors.version(), outputs })
}

fn options(served: &ServedModel, request: &InferenceRequest) -> Request {
    served.request(request.priority, request.timeout, request.grpc_timeout, Instant::now())
}

/// The input `text_pair`, if there is one, has the second text of each pair. The other may have any name.
fn texts(inputs: &[BytesInput]) -> Result<Vec<Input>> {
    let decode = |input: &BytesInput| {
        let decode = |(index, bytes): (usize, &prost::bytes::Bytes)| match str::from_utf8(bytes) {
            Ok(text) => Ok(text.to_owned()),
            Err(error) => Err(api_error!(Invalid, "input {:?}: text {index} is not UTF-8: {error}", input.name)),
        };
        input.items.iter().enumerate().map(decode).collect::<Result<Vec<_>>>()
    };
    match inputs {
        [only] => Ok(decode(only)?.into_iter().map(Input::Text).collect()),
        [first, second] | [second, first] if second.name == "text_pair" => {
            require!(
                first.items.len() == second.items.len(),
                Invalid,
                "the two inputs differ in their number of texts"
            );
            Ok(decode(first)?.into_iter().zip(decode(second)?).map(Input::from).collect())
        }
        _ => Err(api_error!(Invalid, "a model takes one input of texts, or that and \"text_pair\"")),
    }
}
