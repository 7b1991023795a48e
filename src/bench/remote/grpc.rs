//! The client's calls over gRPC.

use std::error::Error as _;
use std::sync::Arc;
use std::task::{Context, Poll};

use hyper::body::Incoming;
use hyper::header::AUTHORIZATION;
use hyper::{HeaderMap, Uri};
use prost::Message;
use prost::bytes::Bytes;
use tonic::body::Body;
use tonic::client::Grpc;
use tonic::codegen::{BoxFuture, Service};
use tonic::metadata::MetadataMap;
use tonic::{Code, Status};

use super::client::{Client, TransportError};
use super::infer_parameters::infer_parameters;
use crate::bench::endpoint::{NamedInputs, SendOptions};
use crate::error::error;
use crate::protocol::{
    Codec, InferRequest, InferResponse, InferTensor, ModelMetadata, ModelRequest, ModelStatistics, OutgoingMessage,
    Parameter, SERVICE, StatisticsResponse, TensorMetadata, datatype, tensor_bytes, wire_shape,
};
use crate::{Error, ErrorKind, Result, Tensor};

pub async fn model_inputs(client: &Arc<Client>, model: &str) -> Result<Vec<TensorMetadata>> {
    let response = call(client, "ModelMetadata", model_request(model)).await?;
    Ok(ModelMetadata::decode(response).map_err(|failure| client.io_error(&failure))?.inputs)
}

/// Returns the statistics of each version of a model.
pub async fn model_statistics(client: &Arc<Client>, model: &str) -> Result<Vec<ModelStatistics>> {
    let response = call(client, "ModelStatistics", model_request(model)).await?;
    Ok(StatisticsResponse::decode(response).map_err(|failure| client.io_error(&failure))?.model_stats)
}

pub async fn infer(
    client: &Arc<Client>,
    model: &str,
    request: NamedInputs,
    options: SendOptions,
) -> Result<Vec<Tensor>> {
    let response = call(client, "ModelInfer", infer_request(model, request, options)).await?;
    let mut response = InferResponse::decode(response).map_err(|failure| client.io_error(&failure))?;
    let mut outputs = Vec::new();
    for (index, output) in response.outputs.iter_mut().enumerate() {
        let raw = response.raw_output_contents.get(index);
        outputs.push(output.take_tensor(raw.map(|bytes| &bytes[..]))?);
    }
    Ok(outputs)
}

fn model_request(model: &str) -> OutgoingMessage {
    ModelRequest { name: model.into(), version: String::new() }.into()
}

fn infer_request(model: &str, request: NamedInputs, options: SendOptions) -> OutgoingMessage {
    let mut message = InferRequest { model_name: model.into(), ..InferRequest::default() };
    for &(name, value) in &infer_parameters(options) {
        message.parameters.insert(name.into(), Parameter { signed: Some(value), ..Parameter::default() });
    }
    for (name, tensor) in request {
        let datatype = datatype(tensor.dtype()).into();
        message.inputs.push(InferTensor { name, datatype, shape: wire_shape(tensor.shape()), contents: None });
        message.raw_input_contents.push(tensor_bytes(tensor));
    }
    message.into()
}

/// Makes a unary call, and returns the encoded response.
async fn call(client: &Arc<Client>, method: &str, message: OutgoingMessage) -> Result<Bytes> {
    let origin = format!("http://{}{}", client.address, client.path_prefix);
    let origin: Uri = origin.parse().map_err(|failure| client.io_error(&failure))?;
    let path = format!("/{SERVICE}/{method}").try_into().map_err(|failure| client.io_error(&failure))?;
    let mut headers = HeaderMap::new();
    if let Some(authorization) = &client.authorization {
        headers.insert(AUTHORIZATION, authorization.clone());
    }
    let mut request = tonic::Request::new(message);
    *request.metadata_mut() = MetadataMap::from_headers(headers);
    let mut grpc = Grpc::with_origin(GrpcTransport(client.clone()), origin).max_decoding_message_size(usize::MAX);
    let response = grpc.unary(request, path, Codec).await.map_err(|status| status_error(client, &status))?;
    Ok(response.into_inner())
}

fn status_error(client: &Client, status: &Status) -> Error {
    // A status with a source was made by tonic from a transport error, and did not come from the server.
    if status.source().is_some() {
        return client.io_error(status);
    }
    match status.code() {
        Code::Unavailable => Error::new(ErrorKind::Overloaded, status.message()),
        Code::DeadlineExceeded => Error::new(ErrorKind::DeadlineExceeded, status.message()),
        code => error!(ModelUnavailable, "{} answered {code:?}: {}", client.url, status.message()),
    }
}

/// Lets tonic send its calls over the client's HTTP/2 connection.
struct GrpcTransport(Arc<Client>);

impl Service<hyper::Request<Body>> for GrpcTransport {
    type Response = hyper::Response<Incoming>;
    type Error = TransportError;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: hyper::Request<Body>) -> Self::Future {
        let client = self.0.clone();
        Box::pin(async move { client.send_http2(request).await })
    }
}
