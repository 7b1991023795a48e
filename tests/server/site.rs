//! Small models, a folder for them, and a server in this process.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use prost::Message;
use tempfile::TempDir;
use vkserve::server::{Server, ServerBuilder};
use vkserve::{Engine, Tensor};

use crate::build::{self, F32, constant, graph, input, node};
use crate::grpc::Grpc;
use crate::http::Http;
use crate::rig::{Rig, eventually};

/// `y = factor * x` and `minus = -x`, for `x` of `[N,2]`.
pub fn scaler(factor: f32) -> Vec<u8> {
    let nodes = vec![constant("k", &Tensor::scalar(factor)), node("y = Mul x k"), node("minus = Neg x")];
    build::model(18, graph(vec![input("x", F32, &[-1, 2])], nodes, "y minus")).encode_to_vec()
}

/// `y = x`, for an ONNX element type.
pub fn identity(element: i32, dims: &[i64]) -> Vec<u8> {
    build::model(18, graph(vec![input("x", element, dims)], vec![node("y = Identity x")], "y")).encode_to_vec()
}

pub fn row(values: [f32; 2]) -> Tensor {
    Tensor::new([1, 2], values.into()).unwrap()
}

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// With `double.onnx`.
    pub fn usual() -> Self {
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

    pub fn serve(self) -> Site {
        self.serve_with(|builder| builder)
    }

    pub fn serve_with(self, configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Site {
        self.serve_on(&Rig::cpu(), configure)
    }

    /// Returns once the loads of the start have ended.
    pub fn serve_on(self, rig: &Rig, configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Site {
        let site = self.start(rig, configure);
        let operator = site.http.with("Authorization", format!("Bearer {TOKEN}"));
        eventually("it has started", || operator.get("/status").json()["reason"] != "its models are loading");
        site
    }

    pub fn start(self, rig: &Rig, configure: impl FnOnce(ServerBuilder) -> ServerBuilder) -> Site {
        let engine = rig.start();
        let builder = Server::builder(&engine).repository(self.root()).http(any_port()).grpc(any_port());
        let server = configure(builder).start().unwrap();
        let http = Http::new(server.http_address().unwrap());
        let grpc = Grpc::new(server.grpc_address().unwrap());
        Site { http, grpc, server, engine, folder: self }
    }
}

/// For the servers that have one.
pub const TOKEN: &str = "s3cret";

pub struct Site {
    pub http: Http,
    pub grpc: Grpc,
    pub server: Server,
    pub engine: Engine,
    pub folder: Folder,
}

impl Site {
    pub fn stats(&self, model: &str) -> vkserve::ModelStats {
        self.engine.model(model).unwrap().stats()
    }
}
