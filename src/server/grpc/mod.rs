//! The inference protocol over gRPC, and gRPC's health service, as tower services. A call starts in `dispatch`.

mod call;
mod control;
mod dispatch;
mod health;
mod inference;
mod message;
mod methods;
mod reader;
mod response;
mod stream;

use std::convert::Infallible;
use std::fmt;
use std::task::{Context, Poll};

use hyper::{Request, Response};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service};
use tonic::server::NamedService;

pub use self::dispatch::{ActiveCall, handle};
use super::entry_point::EntryPoint;

macro_rules! service {
    ($(#[$doc:meta])* $type:ident = $name:expr) => {
        $(#[$doc])*
        #[derive(Clone)]
        pub struct $type(pub(super) EntryPoint);

        impl NamedService for $type {
            const NAME: &str = $name;
        }

        impl Service<Request<Body>> for $type {
            type Response = Response<Body>;
            type Error = Infallible;
            type Future = BoxFuture<Self::Response, Infallible>;

            fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
                Poll::Ready(Ok(()))
            }

            fn call(&mut self, request: Request<Body>) -> Self::Future {
                let response = handle(self.0.clone(), request, None);
                Box::pin(async move { Ok(response.await) })
            }
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($type)).finish_non_exhaustive()
            }
        }
    };
}

service! {
    /// `inference.GRPCInferenceService`, from [`Server::grpc_service`](super::Server::grpc_service).
    GrpcService = crate::protocol::SERVICE
}

service! {
    /// `grpc.health.v1.Health`, from [`Server::grpc_health`](super::Server::grpc_health).
    GrpcHealth = methods::HEALTH_SERVICE
}
