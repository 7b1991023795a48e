//! The client's calls over HTTP.

use http_body_util::{BodyExt, Full};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE};
use hyper::{Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prost::bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use tonic::body::Body;

use super::{Link, Served};
use crate::bench::endpoint::Request;
use crate::error::error;
use crate::protocol::{InferTensor, JSON_LENGTH, TensorContents, datatype, parse_datatype};
use crate::{DType, Element, Result, Tensor, f16};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Deserialize)]
struct Answer {
    outputs: Vec<Output>,
}

#[derive(Deserialize)]
struct Output {
    datatype: String,
    shape: Vec<i64>,
    #[serde(default)]
    parameters: Value,
    #[serde(default)]
    data: Value,
}

pub(super) async fn about<M: DeserializeOwned>(link: &Link, model: &str, what: &str) -> Result<M> {
    call(link, &path(model, what), None).await.map(|(json, _)| json)
}

/// Whether the server has the extension for binary tensors.
pub(super) async fn takes_bytes(link: &Link) -> bool {
    let (metadata, _) = call::<Value>(link, "/v2", None).await.unwrap_or_default();
    metadata["extensions"].as_array().is_some_and(|extensions| extensions.contains(&json!("binary_tensor_data")))
}

pub(super) async fn infer(served: &Served, request: Request, parameters: Vec<(&str, i64)>) -> Result<Vec<Tensor>> {
    let mut parameters: Map<_, _> = parameters.into_iter().map(|(key, value)| (key.into(), value.into())).collect();
    parameters.extend(served.binary.then(|| ("binary_data_output".into(), true.into())));
    let describe = |(name, tensor): &(String, Tensor)| {
        let mut input = json!({"name": name, "datatype": datatype(tensor.dtype()), "shape": tensor.shape()});
        match served.binary {
            true => input["parameters"] = json!({"binary_data_size": tensor.as_bytes().len()}),
            false => input["data"] = to_json(tensor),
        }
        input
    };
    let json = json!({"parameters": parameters, "inputs": Vec::from_iter(request.iter().map(describe))}).to_string();
    let json_end = served.binary.then_some(json.len());
    let mut body = json.into_bytes();
    request.iter().filter(|_| served.binary).for_each(|(_, tensor)| body.extend_from_slice(tensor.as_bytes()));

    let (answer, mut rest) =
        call::<Answer>(&served.link, &path(&served.name, "/infer"), Some((body, json_end))).await?;
    let tensor = |Output { datatype, shape, parameters, data }| {
        let raw = parameters["binary_data_size"].as_u64().map(|size| rest.split_to(rest.len().min(size as usize)));
        let dtype = parse_datatype(&datatype)?;
        let mut contents = TensorContents::default();
        gather(&data, dtype, &mut contents);
        // Only their likeness to other answers matters.
        let datatype = if raw.is_none() && dtype == DType::F16 { "FP32".into() } else { datatype };
        InferTensor { name: String::new(), datatype, shape, contents: Some(contents) }.take_tensor(raw.as_deref())
    };
    answer.outputs.into_iter().map(tensor).collect()
}

fn path(model: &str, what: &str) -> String {
    format!("/v2/models/{}{what}", utf8_percent_encode(model, ESCAPED))
}

/// A `body` comes with the length of its JSON, if bytes follow that. So does the answer.
async fn call<M: DeserializeOwned>(
    link: &Link,
    path: &str,
    body: Option<(Vec<u8>, Option<usize>)>,
) -> Result<(M, Bytes)> {
    let mut request = hyper::Request::builder().uri(link.uri(path)?);
    request = link.authorization.iter().fold(request, |request, value| request.header(AUTHORIZATION, value));
    request = match &body {
        None => request,
        Some((_, None)) => request.method(Method::POST).header(CONTENT_TYPE, "application/json"),
        Some((_, Some(end))) => request.method(Method::POST).header(JSON_LENGTH, *end),
    };
    let request = request.body(Body::new(Full::new(Bytes::from(body.unwrap_or_default().0))));
    let response = link.client.request(request.map_err(|it| link.broken(&it))?).await.map_err(|it| link.broken(&it))?;
    let (head, body) = response.into_parts();
    let mut body = body.collect().await.map_err(|failure| link.broken(&failure))?.to_bytes();
    if head.status != StatusCode::OK {
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let url = &link.url;
        let status = head.status;
        let cause = json["error"].as_str().unwrap_or("it gave no cause");
        return Err(match status {
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => error!(Overloaded, "{cause}"),
            _ => error!(ModelUnavailable, "{url} answered {status}: {cause}"),
        });
    }
    let json_end = head.headers.get(JSON_LENGTH).and_then(|end| end.to_str().ok()?.parse().ok());
    let json = body.split_to(json_end.unwrap_or(usize::MAX).min(body.len()));
    Ok((serde_json::from_slice(&json).map_err(|failure| link.broken(&failure))?, body))
}

fn to_json(tensor: &Tensor) -> Value {
    fn all<T: Element, V: Into<Value>>(tensor: &Tensor, convert: impl Fn(T) -> V) -> Value {
        tensor.as_slice().unwrap_or_default().iter().map(|&value| convert(value)).collect()
    }
    match tensor.dtype() {
        DType::F32 => all::<f32, f32>(tensor, f32::from),
        DType::F16 => all::<f16, f32>(tensor, f32::from),
        DType::F64 => all::<f64, f64>(tensor, f64::from),
        DType::I64 => all::<i64, i64>(tensor, i64::from),
        DType::I32 => all::<i32, i64>(tensor, i64::from),
        DType::I8 => all::<i8, i64>(tensor, i64::from),
        DType::U8 => all::<u8, i64>(tensor, i64::from),
        DType::Bool => all::<bool, bool>(tensor, bool::from),
    }
}

fn gather(data: &Value, dtype: DType, contents: &mut TensorContents) {
    match (data, dtype) {
        (Value::Array(items), _) => items.iter().for_each(|item| gather(item, dtype, contents)),
        (_, DType::F32 | DType::F16) => contents.floats.extend(data.as_f64().map(|value| value as f32)),
        (_, DType::F64) => contents.doubles.extend(data.as_f64()),
        (_, DType::I64) => contents.longs.extend(data.as_i64()),
        (_, DType::I32 | DType::I8) => contents.ints.extend(data.as_i64().map(|value| value as i32)),
        (_, DType::U8) => contents.unsigned.extend(data.as_u64().map(|value| value as u32)),
        (_, DType::Bool) => contents.bools.extend(data.as_bool()),
    }
}
