//! A blocking gRPC client. It shares the server's messages, whose numbers the tests with real clients check.

use std::net::SocketAddr;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use futures_util::Stream;
use http_body_util::{BodyExt, Full};
use hyper::Uri;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use prost::Message;
use prost::bytes::Bytes;
use tokio::runtime::{Builder, Runtime};
use tonic::body::Body;
use tonic::codec::CompressionEncoding;
use tonic::codegen::Service;
use tonic::metadata::MetadataMap;
use tonic::{Code, Status, Streaming};
use vkserve::Tensor;
pub use vkserve::testing::protocol::*;

use crate::codec::Codec;
pub use crate::codec::OutgoingMessage;

pub static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_multi_thread().enable_all().build().unwrap());

/// Connects to one address, whatever authority a call names.
#[derive(Clone)]
struct FixedConnector(HttpConnector, Uri);

impl Service<Uri> for FixedConnector {
    type Response = <HttpConnector as Service<Uri>>::Response;
    type Error = <HttpConnector as Service<Uri>>::Error;
    type Future = <HttpConnector as Service<Uri>>::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        self.0.call(self.1.clone())
    }
}

#[derive(Clone)]
pub struct GrpcClient {
    client: Client<FixedConnector, Body>,
    origin: String,
    metadata: MetadataMap,
    pub encoding: Option<CompressionEncoding>,
}

/// A request with one input, `x`, as raw contents.
pub fn request(model: &str, x: &Tensor) -> InferRequest {
    let datatype = datatype(x.dtype()).into();
    let shape = wire_shape(x.shape());
    InferRequest {
        model_name: model.into(),
        inputs: vec![InferTensor { name: "x".into(), datatype, shape, contents: None }],
        raw_input_contents: vec![tensor_bytes(x.clone())],
        ..InferRequest::default()
    }
}

pub fn first_output(mut response: InferResponse) -> Tensor {
    response.outputs[0].take_tensor(Some(&response.raw_output_contents[0])).unwrap()
}

pub fn about(model: &str) -> ModelRequest {
    ModelRequest { name: model.into(), version: String::new() }
}

pub fn control(model: &str) -> ControlRequest {
    ControlRequest { model_name: model.into(), ..ControlRequest::default() }
}

pub fn signed(value: i64) -> Parameter {
    Parameter { signed: Some(value), ..Parameter::default() }
}

/// Puts gRPC's five-byte prefix in front of a message.
pub fn framed(message: &[u8]) -> Vec<u8> {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat()
}

#[track_caller]
pub fn refuses<T: std::fmt::Debug>(outcome: Result<T, Status>, code: Code, cause: &str) {
    let status = outcome.unwrap_err();
    assert!(status.code() == code && status.message().contains(cause), "not {code:?} with {cause:?}: {status:?}");
}

fn path(method: &str) -> String {
    format!("/{}/{method}", if ["Check", "Watch"].contains(&method) { "grpc.health.v1.Health" } else { SERVICE })
}

impl GrpcClient {
    pub fn new(address: SocketAddr) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let origin = format!("http://127.0.0.1:{}", address.port());
        let connector = FixedConnector(connector, origin.parse().unwrap());
        let client = Client::builder(TokioExecutor::new()).http2_only(true).build(connector);
        Self { client, origin, metadata: MetadataMap::new(), encoding: None }
    }

    /// Sends `authority` in its calls to the same server.
    pub fn addressed_to(&self, authority: &str) -> Self {
        Self { origin: format!("http://{authority}"), ..self.clone() }
    }

    pub fn with(&self, name: &'static str, value: &str) -> Self {
        let mut client = self.clone();
        client.metadata.insert(name, value.parse().unwrap());
        client
    }

    pub async fn open(
        self,
        method: &str,
        messages: impl Stream<Item = OutgoingMessage> + Send + 'static,
    ) -> Result<tonic::Response<Streaming<Bytes>>, Status> {
        let client = tonic::client::Grpc::with_origin(self.client, self.origin.parse().unwrap());
        let mut client =
            client.accept_compressed(CompressionEncoding::Gzip).accept_compressed(CompressionEncoding::Deflate);
        client = self
            .encoding
            .into_iter()
            .fold(client.max_decoding_message_size(usize::MAX), tonic::client::Grpc::send_compressed);
        let request = tonic::Request::from_parts(self.metadata, Default::default(), messages);
        client.streaming(request, path(method).parse().unwrap(), Codec).await
    }

    pub async fn start<M: Message + Default>(
        self,
        method: &str,
        message: impl Into<OutgoingMessage>,
    ) -> Result<M, Status> {
        let mut replies = self.open(method, futures_util::stream::iter([message.into()])).await?.into_inner();
        let reply = replies.message().await?.unwrap();
        assert!(replies.message().await?.is_none());
        Ok(M::decode(reply).unwrap())
    }

    pub fn call<M: Message + Default>(&self, method: &str, message: impl Into<OutgoingMessage>) -> Result<M, Status> {
        RUNTIME.block_on(self.clone().start(method, message))
    }

    pub fn infer(&self, request: InferRequest) -> Result<InferResponse, Status> {
        self.call("ModelInfer", request)
    }

    /// Returns true if the health service reports `service` as serving.
    pub fn serves(&self, service: &str) -> bool {
        self.call::<HealthResponse>("Check", HealthRequest { service: service.into() }).unwrap().status == 1
    }

    /// Sends any bytes as a call's body.
    pub fn raw(&self, method: &str, bytes: Vec<u8>) -> Result<(), Status> {
        self.body(method, Body::new(Full::new(Bytes::from(bytes))))
    }

    pub fn body(&self, method: &str, body: Body) -> Result<(), Status> {
        let mut request = hyper::Request::post(self.origin.clone() + &path(method)).body(body).unwrap();
        *request.headers_mut() = self.with("content-type", "application/grpc").metadata.into_headers();
        let status = RUNTIME.block_on(async {
            let (head, body) = self.client.request(request).await.unwrap().into_parts();
            match Status::from_header_map(&head.headers) {
                Some(status) => status,
                None => Status::from_header_map(body.collect().await.unwrap().trailers().unwrap()).unwrap(),
            }
        });
        if status.code() == Code::Ok { Ok(()) } else { Err(status) }
    }
}

/// The next message of a stream, unless it has ended.
pub fn next<M: Message + Default>(replies: &mut Streaming<Bytes>) -> Option<M> {
    RUNTIME.block_on(replies.message()).unwrap().map(|reply| M::decode(reply).unwrap())
}
