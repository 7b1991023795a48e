//! The client's calls over gRPC.

use http_body_util::BodyExt;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, TE};
use hyper::{Request, StatusCode};
use prost::Message;
use prost::bytes::Bytes;
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::{Code, Status};

use super::body;
use super::client::Client;
use super::infer_parameters::infer_parameters;
use crate::bench::endpoint::{NamedInputs, SendOptions};
use crate::error::{bail, ensure, error};
use crate::protocol::{
    InferRequest, InferResponse, InferTensor, ModelMetadata, ModelRequest, ModelStatistics, PREFIX_BYTES, Parameter,
    SERVICE, StatisticsResponse, TensorMetadata, datatype, message_prefix, tensor_bytes, total_len, wire_shape,
};
use crate::{Error, ErrorKind, Result, Tensor};

pub async fn model_inputs(client: &Client, model: &str) -> Result<Vec<TensorMetadata>> {
    let response = call(client, "ModelMetadata", model_request(model)).await?;
    Ok(ModelMetadata::decode(response).map_err(|failure| client.io_error(&failure))?.inputs)
}

/// Returns the statistics of each version of a model.
pub async fn model_statistics(client: &Client, model: &str) -> Result<Vec<ModelStatistics>> {
    let response = call(client, "ModelStatistics", model_request(model)).await?;
    Ok(StatisticsResponse::decode(response).map_err(|failure| client.io_error(&failure))?.model_stats)
}

pub async fn infer(client: &Client, model: &str, request: NamedInputs, options: SendOptions) -> Result<Vec<Tensor>> {
    let response = call(client, "ModelInfer", infer_request(model, request, options)).await?;
    let mut response = InferResponse::decode(response).map_err(|failure| client.io_error(&failure))?;
    let mut outputs = Vec::new();
    for (index, output) in response.outputs.iter_mut().enumerate() {
        let raw = response.raw_output_contents.get(index);
        outputs.push(output.take_tensor(raw.map(|bytes| &bytes[..]))?);
    }
    Ok(outputs)
}

fn model_request(model: &str) -> Vec<Bytes> {
    vec![ModelRequest { name: model.into(), version: String::new() }.encode_to_vec().into()]
}

fn infer_request(model: &str, request: NamedInputs, options: SendOptions) -> Vec<Bytes> {
    let mut message = InferRequest { model_name: model.into(), ..InferRequest::default() };
    for &(name, value) in &infer_parameters(options) {
        message.parameters.insert(name.into(), Parameter { signed: Some(value), ..Parameter::default() });
    }
    for (name, tensor) in request {
        let datatype = datatype(tensor.dtype()).into();
        message.inputs.push(InferTensor { name, datatype, shape: wire_shape(tensor.shape()), contents: None });
        message.raw_input_contents.push(tensor_bytes(tensor));
    }
    message.into_parts()
}

/// Makes a unary call with a message in `parts`, and returns the encoded response. tonic's client is not used, because it
/// would copy the parts into one buffer.
async fn call(client: &Client, method: &str, mut parts: Vec<Bytes>) -> Result<Bytes> {
    let url = &client.url;
    let prefix = message_prefix(total_len(&parts), false);
    parts.insert(0, prefix.ok_or_else(|| error!(InvalidInput, "the request is too large for gRPC"))?);
    let mut request = Request::post(format!("http://{}{}/{SERVICE}/{method}", client.address, client.path_prefix))
        .header(CONTENT_TYPE, GRPC_CONTENT_TYPE)
        .header(TE, "trailers");
    if let Some(authorization) = &client.authorization {
        request = request.header(AUTHORIZATION, authorization);
    }
    let request = request.body(body::from_parts(parts)).map_err(|failure| client.io_error(&failure))?;

    let (head, body) = client.send_http2(request).await.map_err(|failure| client.io_error(&*failure))?.into_parts();
    // A call that fails at once has its status in the headers. Its stream may be reset, so the body is not read.
    if let Some(status) = Status::from_header_map(&head.headers).filter(|status| status.code() != Code::Ok) {
        return Err(status_error(client, &status));
    }
    if head.status != StatusCode::OK {
        return Err(client.http_error(head.status, "it gave no gRPC status"));
    }
    let body = body.collect().await.map_err(|failure| client.io_error(&failure))?;
    match body.trailers().and_then(Status::from_header_map) {
        Some(status) if status.code() == Code::Ok => {}
        Some(status) => return Err(status_error(client, &status)),
        None => bail!(Io, "{url}: the response ends without a gRPC status"),
    }
    let mut message = body.to_bytes();
    let prefix = message.split_to(PREFIX_BYTES.min(message.len()));
    let is_whole = message_prefix(message.len(), false) == Some(prefix);
    ensure!(is_whole, Io, "{url}: the response is not one uncompressed gRPC message");
    Ok(message)
}

fn status_error(client: &Client, status: &Status) -> Error {
    match status.code() {
        Code::Unavailable => Error::new(ErrorKind::Overloaded, status.message()),
        Code::DeadlineExceeded => Error::new(ErrorKind::DeadlineExceeded, status.message()),
        code => error!(ModelUnavailable, "{} answered {code:?}: {}", client.url, status.message()),
    }
}
