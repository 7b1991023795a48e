//! The client's calls to the text routes: `/v1/embeddings`, `/v2/rerank` and `/predict`.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Method;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use prost::bytes::Bytes;
use serde_json::{Value, json};

use super::body;
use super::client::Client;
use super::http::{call, items};
use super::infer_parameters::infer_parameters;
use crate::bench::endpoint::{NamedInputs, SendOptions};
use crate::bench::text::QUERY;
use crate::error::{ensure, error};
use crate::protocol::{tensor_bytes, total_len};
use crate::text::Task;
use crate::{DType, Result, Tensor};

/// Asks `/info` what a model does. One that the server does not describe there is taken to embed.
pub async fn task(client: &Client, model: &str) -> Result<Task> {
    ensure!(!client.is_grpc, InvalidInput, "the text routes are HTTP; give an http:// address");
    let info = call(client, "/info", hyper::Request::default()).await.map(|response| response.json).unwrap_or_default();
    let is_meant = |info: &&Value| info["served_model_name"] == model || info["model_id"] == model;
    let kind = &items(&info["models"]).iter().find(is_meant).unwrap_or(&Value::Null)["model_type"];
    let tasks = [("reranker", Task::Rerank), ("classifier", Task::Classify)];
    Ok(tasks.into_iter().find(|(key, _)| kind.get(key).is_some()).map_or(Task::Embed, |(_, task)| task))
}

/// Gives all the numbers of the answer as one vector.
pub async fn send(
    client: &Client,
    model: &str,
    task: Task,
    request: NamedInputs,
    options: SendOptions,
) -> Result<Vec<Tensor>> {
    let (path, list_key, mut members) = match task {
        Task::Embed => ("/v1/embeddings", "input", json!({"encoding_format": "base64"})),
        Task::Rerank => ("/v2/rerank", "documents", json!({"query": QUERY})),
        _ => ("/predict", "inputs", json!({"parameters": {}})),
    };
    members["model"] = model.into();
    for (name, value) in infer_parameters(options) {
        members[name] = value.into();
    }
    let others = members.to_string().replacen('{', ",", 1);
    let parts = vec![Bytes::from(format!("{{\"{list_key}\":")), tensor_bytes(request[0].1.clone()), others.into()];
    let mut request = hyper::Request::default();
    *request.method_mut() = Method::POST;
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    request.headers_mut().insert(CONTENT_LENGTH, total_len(&parts).into());
    *request.body_mut() = body::from_parts(parts);
    let answer = call(client, path, request).await?.json;

    let scores = |entries: &mut dyn Iterator<Item = &Value>, key: &str| {
        Tensor::vector(entries.map(|entry| entry[key].as_f64().unwrap_or(f64::NAN) as f32).collect())
    };
    let numbers = match task {
        Task::Embed => {
            let mut bytes = Vec::new();
            for entry in items(&answer["data"]) {
                let decoded = BASE64_STANDARD.decode_vec(entry["embedding"].as_str().unwrap_or("?"), &mut bytes);
                decoded.map_err(|cause| client.io_error(&cause))?;
            }
            Tensor::from_bytes(DType::F32, [bytes.len() / 4], &bytes)?
        }
        Task::Rerank => scores(&mut items(&answer["results"]).iter(), "relevance_score"),
        _ => scores(&mut items(&answer).iter().flat_map(items), "score"),
    };
    if numbers.is_empty() { Err(error!(Io, "{}: the response has no results", client.url)) } else { Ok(vec![numbers]) }
}
