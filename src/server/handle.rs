//! The handle of a running server: its addresses, its readiness, mounting it in another server, and graceful shutdown.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use super::entry_point::EntryPoint;
use super::grpc::{GrpcHealth, GrpcService};
use super::http;
use super::listen::Listeners;
use super::state::{ServerState, ShutdownPhase};

/// Serves an engine's models. Clones are handles to the same server, and dropping the last one closes its listeners.
#[derive(Clone)]
pub struct Server {
    pub(super) state: Arc<ServerState>,
    pub(super) listeners: Arc<Listeners>,
}

impl Server {
    /// The address of the HTTP listener. If port 0 was asked for, this has the port that the system picked.
    pub fn http_address(&self) -> Option<SocketAddr> {
        self.listeners.http
    }

    /// The address of the gRPC listener.
    pub fn grpc_address(&self) -> Option<SocketAddr> {
        self.listeners.grpc
    }

    /// Returns the readiness that `/v2/health/ready` reports.
    pub fn is_ready(&self) -> bool {
        self.state.is_ready()
    }

    /// Every HTTP route under `prefix`, for an actix-web application. The scope takes all paths under its prefix, so
    /// add it last if the prefix is empty. A client that disconnects cancels its request only if the application sets
    /// `h1_allow_half_closed(false)`.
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
        http::scope(prefix, EntryPoint::new(&self.state, None))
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
        GrpcService(EntryPoint::new(&self.state, None))
    }

    /// The standard health service, for a tonic server that has none of its own.
    pub fn grpc_health(&self) -> GrpcHealth {
        GrpcHealth(EntryPoint::new(&self.state, None))
    }

    /// Makes the server report that it is not ready, while it goes on serving. This gives a load balancer time to stop
    /// sending requests.
    pub fn drain(&self) {
        self.state.enter_phase(ShutdownPhase::Draining);
    }

    /// Stops watching files, refuses new connections and ends open streams. Then blocks until the requests on the server's
    /// own listeners have been answered or the [`drain_timeout`](super::ServerBuilder::drain_timeout) has passed. The
    /// engine and its models keep running.
    pub fn shutdown(&self) {
        self.state.enter_phase(ShutdownPhase::Closing);
        self.state.repository.stop_watching();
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
