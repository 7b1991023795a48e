//! Test fixtures: small ONNX models, a temporary model repository, and a server in this process.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use prost::Message;
use tempfile::TempDir;
use vkserve::server::{Server, ServerBuilder};
use vkserve::{Engine, Tensor};

use crate::build::{self, F32, constant, graph, input, node};
use crate::grpc::GrpcClient;
use crate::http::HttpClient;
use crate::rig::{Rig, eventually};

/// A model that computes `y = factor * x` and `minus = -x`, for `x` of `[N,2]`.
pub fn scaler(factor: f32) -> Vec<u8> {
    let nodes = vec![constant("k", &Tensor::scalar(factor)), node("y = Mul x k"), node("minus = Neg x")];
    build::model(18, graph(vec![input("x", F32, &[-1, 2])], nodes, "y minus")).encode_to_vec()
}

/// A model that computes `y = x`, for an ONNX element type.
pub fn identity(element: i32, dims: &[i64]) -> Vec<u8> {
    build::model(18, graph(vec![input("x", element, dims)], vec![node("y = Identity x")], "y")).encode_to_vec()
}

pub fn row(values: [f32; 2]) -> Tensor {
    Tensor::new([1, 2], values.into()).unwrap()
}

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub struct TestRepository(TempDir);

impl TestRepository {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A repository with one model, `double`, which multiplies by 2.
    pub fn with_double() -> Self {
        Self::new().with("double.onnx", scaler(2.0))
    }

    pub fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.write(name, contents);
        self
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    pub fn serve(self) -> TestServer {
        self.serve_with(|builder| builder)
    }

    pub fn serve_with(self, configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> TestServer {
        self.serve_on(&Rig::cpu(), configure)
    }

    /// Starts a server, and returns once its initial loads have ended.
    pub fn serve_on(self, rig: &Rig, configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> TestServer {
        let server = self.start(rig, configure);
        let operator = server.http.with("Authorization", format!("Bearer {TOKEN}"));
        eventually("it has started", || operator.get("/status").json()["reason"] != "its models are loading");
        server
    }

    pub fn start(self, rig: &Rig, configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> TestServer {
        let engine = rig.start();
        let builder = Server::builder(&engine).repository(self.root()).http(any_port()).grpc(any_port());
        let handle = configure(builder).start().unwrap();
        let http = HttpClient::new(handle.http_address().unwrap());
        let grpc = GrpcClient::new(handle.grpc_address().unwrap());
        TestServer { http, grpc, handle, engine, folder: self }
    }
}

/// The bearer token of the test servers that require one.
pub const TOKEN: &str = "s3cret";

pub struct TestServer {
    pub http: HttpClient,
    pub grpc: GrpcClient,
    pub handle: Server,
    pub engine: Engine,
    pub folder: TestRepository,
}

impl TestServer {
    pub fn stats(&self, model: &str) -> vkserve::ModelStats {
        self.engine.model(model).unwrap().stats()
    }
}
