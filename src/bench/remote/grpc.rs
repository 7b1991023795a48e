//! The client's calls over gRPC.

use std::error::Error as _;

use prost::Message;
use tonic::client::Grpc;
use tonic::{Code, Status};

use super::{Link, Served};
use crate::bench::endpoint::Request;
use crate::error::error;
use crate::protocol::{
    Codec, InferRequest, InferResponse, InferTensor, ModelRequest, OutgoingMessage, Parameter, SERVICE, datatype,
    tensor_bytes, wire_shape,
};
use crate::{Error, ErrorKind, Result, Tensor};

pub(super) async fn about<M: Message + Default>(link: &Link, method: &str, model: &str) -> Result<M> {
    call(link, method, ModelRequest { name: model.into(), version: String::new() }.into()).await
}

pub(super) async fn infer(served: &Served, request: Request, parameters: Vec<(&str, i64)>) -> Result<Vec<Tensor>> {
    let parameter = |(key, value): (&str, _)| (key.into(), Parameter { signed: Some(value), ..Parameter::default() });
    let describe = |name, tensor: &Tensor| InferTensor {
        name,
        datatype: datatype(tensor.dtype()).into(),
        shape: wire_shape(tensor.shape()),
        contents: None,
    };
    let (inputs, raw_input_contents) =
        request.into_iter().map(|(name, tensor)| (describe(name, &tensor), tensor_bytes(tensor))).unzip();
    let model_name = served.name.clone();
    let parameters = parameters.into_iter().map(parameter).collect();
    let request = InferRequest { model_name, parameters, inputs, raw_input_contents, ..InferRequest::default() };
    let response: InferResponse = call(&served.link, "ModelInfer", request.into()).await?;
    let mut raw = response.raw_output_contents.into_iter();
    response.outputs.into_iter().map(|mut output| output.take_tensor(raw.next().as_deref())).collect()
}

async fn call<M: Message + Default>(link: &Link, method: &str, message: OutgoingMessage) -> Result<M> {
    let mut client = Grpc::with_origin(link.client.clone(), link.uri("")?).max_decoding_message_size(usize::MAX);
    let mut request = tonic::Request::new(message);
    *request.metadata_mut() = tonic::metadata::MetadataMap::from_headers(
        link.authorization.iter().map(|value| (hyper::header::AUTHORIZATION, value.clone())).collect(),
    );
    let path = format!("/{SERVICE}/{method}").try_into().map_err(|failure| link.broken(&failure))?;
    let response = client.unary(request, path, Codec).await.map_err(|status| refusal(link, &status))?;
    M::decode(response.into_inner()).map_err(|failure| link.broken(&failure))
}

fn refusal(link: &Link, status: &Status) -> Error {
    let kind = match status.code() {
        // It was made here, and not by the server.
        _ if status.source().is_some() => return link.broken(status),
        Code::Unavailable => ErrorKind::Overloaded,
        Code::DeadlineExceeded => ErrorKind::DeadlineExceeded,
        code => return error!(ModelUnavailable, "{} answered {code:?}: {}", link.url, status.message()),
    };
    Error::new(kind, status.message())
}
