//! The client's calls over HTTP, with tensors as JSON or in Triton's binary tensor extension.

use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use hyper::{Method, StatusCode};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use prost::bytes::Bytes;
use serde_json::Value;
use tonic::body::Body;

use super::body;
use super::client::Client;
use super::infer_parameters::infer_parameters;
use crate::bench::endpoint::{NamedInputs, SendOptions};
use crate::collections::CollectSmall;
use crate::error::bail;
use crate::protocol::{
    InferTensor, JSON_LENGTH, ModelStatistics, TensorContents, TensorMetadata, datatype, parse_datatype, tensor_bytes,
    total_len,
};
use crate::{DType, Result, Tensor};

/// The characters that are percent-encoded in a model's name.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// The body of a response: JSON, and the binary tensors that follow it.
pub struct ResponseBody {
    pub json: Value,
    binary: Bytes,
}

pub async fn model_inputs(client: &Client, model: &str) -> Result<Vec<TensorMetadata>> {
    let response = call(client, &model_path(model, ""), hyper::Request::default()).await?;
    items(&response.json["inputs"]).iter().map(|input| tensor_metadata(client, input)).collect_small()
}

/// Returns the counts of rows and batches of each version of a model.
pub async fn model_statistics(client: &Client, model: &str) -> Result<Vec<ModelStatistics>> {
    let response = call(client, &model_path(model, "/stats"), hyper::Request::default()).await?;
    let counts = |version: &Value| ModelStatistics {
        inference_count: version["inference_count"].as_u64().unwrap_or(0),
        execution_count: version["execution_count"].as_u64().unwrap_or(0),
        ..ModelStatistics::default()
    };
    Ok(items(&response.json["model_stats"]).iter().map(counts).collect_small())
}

pub async fn supports_binary_tensors(client: &Client) -> bool {
    let Ok(response) = call(client, "/v2", hyper::Request::default()).await else { return false };
    items(&response.json["extensions"]).iter().any(|extension| extension == "binary_tensor_data")
}

pub async fn infer(
    client: &Client,
    model: &str,
    request: NamedInputs,
    options: SendOptions,
    is_binary: bool,
) -> Result<Vec<Tensor>> {
    let response = call(client, &model_path(model, "/infer"), infer_request(&request, options, is_binary)).await?;
    read_outputs(client, response)
}

fn model_path(model: &str, route: &str) -> String {
    format!("/v2/models/{}{route}", utf8_percent_encode(model, ESCAPED))
}

pub async fn call(client: &Client, path: &str, mut request: hyper::Request<Body>) -> Result<ResponseBody> {
    *request.uri_mut() =
        format!("{}{path}", client.path_prefix).parse().map_err(|failure| client.io_error(&failure))?;
    if let Some(authorization) = &client.authorization {
        request.headers_mut().insert(AUTHORIZATION, authorization.clone());
    }
    let response = client.send_http1(request).await.map_err(|failure| client.io_error(&*failure))?;
    let (head, mut body) = response.into_parts();
    if head.status != StatusCode::OK {
        let json: Value = serde_json::from_str(&String::from_utf8_lossy(&body)).unwrap_or_default();
        let causes = [&json["error"], &json["error"]["message"], &json["message"]];
        let cause = causes.into_iter().find_map(Value::as_str).unwrap_or("it gave no cause");
        return Err(client.http_error(head.status, cause));
    }
    let json_length = head.headers.get(JSON_LENGTH).and_then(|length| length.to_str().ok()?.parse().ok());
    let json = body.split_to(json_length.unwrap_or(usize::MAX).min(body.len()));
    let json = str::from_utf8(&json).map_err(|failure| client.io_error(&failure))?;
    let json = serde_json::from_str(json).map_err(|failure| client.io_error(&failure))?;
    Ok(ResponseBody { json, binary: body })
}

fn infer_request(request: &NamedInputs, options: SendOptions, is_binary: bool) -> hyper::Request<Body> {
    let mut parameters = Value::Object(serde_json::Map::new());
    for &(name, value) in &infer_parameters(options) {
        parameters[name] = value.into();
    }
    if is_binary {
        parameters["binary_data_output"] = true.into();
    }
    let mut json = Value::Null;
    json["parameters"] = parameters;
    json["inputs"] =
        Value::Array(request.iter().map(|(name, tensor)| input_json(name, tensor, is_binary)).collect_small());

    let mut http_request = hyper::Request::<Body>::default();
    *http_request.method_mut() = Method::POST;
    let mut parts = vec![Bytes::from(json.to_string())];
    if is_binary {
        http_request.headers_mut().insert(JSON_LENGTH, parts[0].len().into());
        for (_, tensor) in request {
            parts.push(tensor_bytes(tensor.clone()));
        }
    } else {
        http_request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    http_request.headers_mut().insert(CONTENT_LENGTH, total_len(&parts).into());
    *http_request.body_mut() = body::from_parts(parts);
    http_request
}

fn input_json(name: &str, tensor: &Tensor, is_binary: bool) -> Value {
    let mut input = Value::Null;
    input["name"] = name.into();
    input["datatype"] = datatype(tensor.dtype()).into();
    input["shape"] = Value::Array(tensor.shape().iter().map(|&size| Value::from(size)).collect_small());
    if is_binary {
        input["parameters"]["binary_data_size"] = tensor.as_bytes().len().into();
        return input;
    }
    // Generated integers are drawn as f64 values, so this conversion loses nothing.
    let element = |value: f64| match tensor.dtype() {
        DType::Bool => Value::Bool(value != 0.0),
        dtype if dtype.is_float() => value.into(),
        _ => (value as i64).into(),
    };
    input["data"] = Value::Array(tensor.iter_f64().map(element).collect_small());
    input
}

fn read_outputs(client: &Client, response: ResponseBody) -> Result<Vec<Tensor>> {
    let ResponseBody { json, mut binary } = response;
    let Some(outputs) = json["outputs"].as_array() else { bail!(Io, "{}: the response has no outputs", client.url) };
    let mut tensors = Vec::new();
    for output in outputs {
        let TensorMetadata { name, mut datatype, shape } = tensor_metadata(client, output)?;
        let binary_size = output["parameters"]["binary_data_size"].as_u64();
        let raw = binary_size.map(|size| binary.split_to(binary.len().min(size as usize)));
        let dtype = parse_datatype(&datatype)?;
        let mut contents = TensorContents::default();
        flatten_into(&mut contents, &output["data"], dtype);
        // Outputs are only compared with each other, so f16 values in JSON can stay f32.
        if raw.is_none() && dtype == DType::F16 {
            datatype = "FP32".into();
        }
        tensors.push(InferTensor { name, datatype, shape, contents: Some(contents) }.take_tensor(raw.as_deref())?);
    }
    Ok(tensors)
}

fn tensor_metadata(client: &Client, tensor: &Value) -> Result<TensorMetadata> {
    let shape: Option<Vec<_>> = items(&tensor["shape"]).iter().map(Value::as_i64).collect_small();
    let (Some(datatype), Some(shape)) = (tensor["datatype"].as_str(), shape) else {
        bail!(Io, "{}: a tensor has no valid datatype and shape", client.url);
    };
    let name = tensor["name"].as_str().unwrap_or_default();
    Ok(TensorMetadata { name: name.into(), datatype: datatype.into(), shape })
}

/// Returns the items of an array, and none for any other value.
pub fn items(array: &Value) -> &[Value] {
    array.as_array().map_or(&[], Vec::as_slice)
}

/// Appends the elements of a possibly nested array. An element of the wrong type is left out, which later shows as a
/// tensor with too few elements.
fn flatten_into(contents: &mut TensorContents, data: &Value, dtype: DType) -> Option<()> {
    match (data, dtype) {
        (Value::Array(items), _) => {
            for item in items {
                flatten_into(contents, item, dtype);
            }
        }
        (_, DType::F32 | DType::F16) => contents.floats.push(data.as_f64()? as f32),
        (_, DType::F64) => contents.doubles.push(data.as_f64()?),
        (_, DType::I64) => contents.longs.push(data.as_i64()?),
        (_, DType::I32 | DType::I8) => contents.ints.push(data.as_i64()? as i32),
        (_, DType::U8) => contents.unsigned.push(data.as_u64()? as u32),
        (_, DType::Bool) => contents.bools.push(data.as_bool()?),
    }
    Some(())
}
