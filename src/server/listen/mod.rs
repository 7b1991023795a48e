//! The server's own TCP listeners and worker threads.
//!
//! One thread accepts connections. Each worker serves its HTTP and gRPC connections from the first byte to the last, so a
//! request changes threads only to reach its model and to come back.

mod http2;
mod socket;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use actix_http::HttpService;
use actix_server::{ServerBuilder, ServerHandle};
use actix_service::{ServiceFactoryExt, fn_service, map_config};
use actix_web::App;
use actix_web::dev::AppConfig;
use parking_lot::Mutex;
use socket2::{Domain, Type};
use tokio::net::TcpStream;
use tokio::runtime::Builder;

use self::socket::ClientSocket;
use super::counters::Protocol;
use super::entry_point::EntryPoint;
use super::http;
use super::state::ServerState;
use crate::Result;
use crate::error::error;

const BACKLOG: i32 = 2048;
/// How long a client may go on sending a refused body before its connection is closed.
const LINGER: Duration = Duration::from_secs(2);

pub struct Listeners {
    pub http: Option<SocketAddr>,
    pub grpc: Option<SocketAddr>,
    running: Mutex<Option<AcceptThread>>,
}

struct AcceptThread {
    server: ServerHandle,
    thread: JoinHandle<io::Result<()>>,
}

pub struct BoundListener {
    listener: TcpListener,
    /// Has the port that the system picked in place of 0.
    address: SocketAddr,
}

pub fn bind(address: SocketAddr) -> Result<BoundListener> {
    let bind = || {
        // The standard library's backlog of 128 would turn a burst of clients away.
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // On Windows, `SO_REUSEADDR` would let another program take the port.
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        listener.local_addr().map(|address| BoundListener { listener, address })
    };
    bind().map_err(|error| error!(Io, "cannot listen on {address}: {error}"))
}

impl Listeners {
    pub fn start(state: &Arc<ServerState>, http: Option<BoundListener>, grpc: Option<BoundListener>) -> Result<Self> {
        let address = |bound: &Option<BoundListener>| bound.as_ref().map(|bound| bound.address);
        let listeners = Self { http: address(&http), grpc: address(&grpc), running: Mutex::new(None) };
        if http.is_some() || grpc.is_some() {
            let running = run(state, http, grpc).map_err(|error| error!(Io, "cannot start the server: {error}"))?;
            *listeners.running.lock() = Some(running);
        }
        Ok(listeners)
    }

    /// Returns once the workers have ended, even if another thread began to close them. A graceful close lets requests finish.
    pub fn close(&self, is_graceful: bool) {
        let mut running = self.running.lock();
        if let Some(AcceptThread { server, thread }) = running.take() {
            // Calling `stop` sends the command. The future would only report its completion, which the join does too.
            drop(server.stop(is_graceful));
            let _ = thread.join();
        }
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        self.close(false);
    }
}

fn run(state: &Arc<ServerState>, http: Option<BoundListener>, grpc: Option<BoundListener>) -> io::Result<AcceptThread> {
    let options = &state.options;
    let mut builder = ServerBuilder::new()
        .workers(options.workers)
        .worker_max_blocking_threads(2)
        .max_concurrent_connections(options.max_connections.div_ceil(options.workers))
        .shutdown_timeout(options.drain_timeout.as_secs_f64().ceil() as u64)
        .disable_signals();
    if let Some(BoundListener { listener, address }) = http {
        builder = with_http(builder, listener, EntryPoint::new(state, Some(address)))?;
    }
    if let Some(BoundListener { listener, address }) = grpc {
        let server = EntryPoint::new(state, Some(address));
        builder = builder.listen("grpc", listener, move || {
            let server = server.clone();
            fn_service(move |stream| http2::serve(server.clone(), stream))
        })?;
    }
    let accept_loop = builder.run();
    let server = accept_loop.handle();
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let thread = std::thread::Builder::new().name("vks-server".into()).spawn(move || runtime.block_on(accept_loop))?;
    Ok(AcceptThread { server, thread })
}

/// Builds the HTTP/1 service on a [`ClientSocket`]. actix-web's own `HttpServer` would wait for ever for a client that does
/// not read its response.
fn with_http(builder: ServerBuilder, listener: TcpListener, server: EntryPoint) -> io::Result<ServerBuilder> {
    builder.listen("http", listener, move || {
        let accepting = server.clone();
        let closing = server.clone();
        let app = map_config(App::new().service(http::scope("", server.clone())), |()| AppConfig::default());
        let service = HttpService::build()
            .keep_alive(server.options.idle_timeout)
            .client_request_timeout(server.options.client_timeout)
            .client_disconnect_timeout(LINGER)
            .h1_allow_half_closed(false)
            .graceful_shutdown_signal(move || closing.closing())
            .h1(app);
        let accept = move |stream: TcpStream| {
            std::future::ready(Ok((ClientSocket::new(stream, &accepting, Protocol::Http), None)))
        };
        fn_service(accept).and_then(service)
    })
}
