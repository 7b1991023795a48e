//! The Open Inference Protocol over HTTP and gRPC, with Triton's extensions. `vkserve serve` is this module behind flags.
//!
//! ```no_run
//! use vkserve::Engine;
//! use vkserve::server::Server;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::builder().start()?;
//! let server = Server::builder(&engine)
//!     .repository("models")
//!     .http("127.0.0.1:8000".parse()?)
//!     .grpc("127.0.0.1:8001".parse()?)
//!     .start()?;
//! std::io::stdin().read_line(&mut String::new())?;
//! server.shutdown();
//! # Ok(())
//! # }
//! ```
//!
//! It serves every model of its engine, also those that the program loads itself. Without addresses it listens nowhere,
//! and can be mounted in a program's own server with [`Server::actix_scope`] and [`Server::grpc_service`].

mod access;
mod awake;
mod builder;
mod classify;
mod compute;
mod describe;
mod encoding;
mod failure;
mod front;
mod grpc;
mod http;
mod infer;
mod intake;
mod listen;
mod observe;
mod patience;
mod repository;
mod room;
mod unread;

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

pub use builder::ServerBuilder;
pub use grpc::{GrpcHealth, GrpcService};
pub use repository::Loading;

use self::front::{Front, Shared, Stage};
use self::listen::Listeners;
use crate::Engine;

/// Serves an engine's models. Clones are handles to the same server, and dropping the last one closes its listeners.
#[derive(Clone)]
pub struct Server {
    shared: Arc<Shared>,
    listeners: Arc<Listeners>,
}

impl Server {
    /// Options for a server of `engine`.
    pub fn builder(engine: &Engine) -> ServerBuilder {
        ServerBuilder::new(engine.clone())
    }

    /// Where it listens for HTTP, with the port that the system picked in place of 0.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.listeners.http
    }

    /// Where it listens for gRPC.
    pub fn grpc_address(&self) -> Option<SocketAddr> {
        self.listeners.grpc
    }

    /// What `/v2/health/ready` says.
    pub fn is_ready(&self) -> bool {
        self.shared.is_ready()
    }

    /// Every HTTP route under `prefix`, for an actix-web application. The scope takes all paths under its prefix, so
    /// add it last if that is empty. A client that leaves cancels its request only with `h1_allow_half_closed(false)`.
    ///
    /// ```no_run
    /// # async fn serve(server: vkserve::server::Server) -> std::io::Result<()> {
    /// use actix_web::{App, HttpServer};
    ///
    /// let app = move || App::new().service(server.actix_scope("/inference"));
    /// HttpServer::new(app).h1_allow_half_closed(false).bind("127.0.0.1:8080")?.run().await
    /// # }
    /// ```
    pub fn actix_scope(&self, prefix: &str) -> actix_web::Scope {
        http::scope(prefix, Front::new(&self.shared, None))
    }

    /// The inference service, for a tonic server.
    ///
    /// ```no_run
    /// # async fn serve(server: vkserve::server::Server) -> Result<(), Box<dyn std::error::Error>> {
    /// let routes = tonic::transport::Server::builder().add_service(server.grpc_service());
    /// Ok(routes.add_service(server.grpc_health()).serve("127.0.0.1:8081".parse()?).await?)
    /// # }
    /// ```
    pub fn grpc_service(&self) -> GrpcService {
        GrpcService(Front::new(&self.shared, None))
    }

    /// The standard health service, for a tonic server that has none of its own.
    pub fn grpc_health(&self) -> GrpcHealth {
        GrpcHealth(Front::new(&self.shared, None))
    }

    /// Reports itself unready from now on, and goes on serving. This gives a load balancer time to turn away.
    pub fn drain(&self) {
        self.shared.advance(Stage::Draining);
    }

    /// Stops watching, takes no more connections, ends open streams, and blocks until the requests on its listeners have
    /// their answers or the [`drain_timeout`](ServerBuilder::drain_timeout) has passed. The engine and its models stay.
    pub fn shutdown(&self) {
        self.shared.advance(Stage::Closing);
        self.shared.repository.stop_watching();
        self.listeners.close(true);
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let http = self.http_address();
        let grpc = self.grpc_address();
        f.debug_struct("Server").field("http", &http).field("grpc", &grpc).finish_non_exhaustive()
    }
}
