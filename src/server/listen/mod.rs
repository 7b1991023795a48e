//! The server's own listeners. One thread accepts, and each worker serves its connections of both protocols from the
//! first byte to the last, so a request changes threads only to reach its model and to come back.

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

use self::socket::Socket;
use super::front::{Front, Shared};
use super::http;
use super::observe::Protocol;
use crate::Result;
use crate::error::error;

const BACKLOG: i32 = 2048;
/// How long a client may go on sending a refused body before its connection is closed.
const LINGER: Duration = Duration::from_secs(2);

pub struct Listeners {
    pub http: Option<SocketAddr>,
    pub grpc: Option<SocketAddr>,
    running: Mutex<Option<(ServerHandle, JoinHandle<io::Result<()>>)>>,
}

pub struct Bound(TcpListener, SocketAddr);

pub fn bind(address: SocketAddr) -> Result<Bound> {
    let bind = || {
        // The standard library's backlog of 128 would turn a burst of clients away.
        let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // On Windows this would let another program take the port.
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        let listener = TcpListener::from(socket);
        listener.local_addr().map(|address| Bound(listener, address))
    };
    bind().map_err(|failure| error!(Io, "cannot listen on {address}: {failure}"))
}

impl Listeners {
    pub fn start(shared: &Arc<Shared>, http: Option<Bound>, grpc: Option<Bound>) -> Result<Self> {
        let address = |bound: &Option<Bound>| bound.as_ref().map(|bound| bound.1);
        let listeners = Self { http: address(&http), grpc: address(&grpc), running: Mutex::new(None) };
        if http.is_some() || grpc.is_some() {
            let running =
                run(shared, http, grpc).map_err(|failure| error!(Io, "cannot start the server: {failure}"))?;
            *listeners.running.lock() = Some(running);
        }
        Ok(listeners)
    }

    /// Returns once its threads have ended, also if another thread was first.
    pub fn close(&self, drains: bool) {
        let mut running = self.running.lock();
        if let Some((server, thread)) = running.take() {
            // The command is sent by the call. Its future only tells when it has been obeyed.
            drop(server.stop(drains));
            let _ = thread.join();
        }
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        self.close(false);
    }
}

fn run(
    shared: &Arc<Shared>,
    http: Option<Bound>,
    grpc: Option<Bound>,
) -> io::Result<(ServerHandle, JoinHandle<io::Result<()>>)> {
    let settings = &shared.settings;
    let mut builder = ServerBuilder::new()
        .workers(settings.workers)
        .worker_max_blocking_threads(2)
        .max_concurrent_connections(settings.max_connections.div_ceil(settings.workers))
        .shutdown_timeout(settings.drain_timeout.as_secs_f64().ceil() as u64)
        .disable_signals();
    if let Some(Bound(listener, address)) = http {
        builder = with_http(builder, listener, Front::new(shared, Some(address)))?;
    }
    if let Some(Bound(listener, address)) = grpc {
        let front = Front::new(shared, Some(address));
        builder = builder.listen("grpc", listener, move || {
            let front = front.clone();
            fn_service(move |stream| http2::serve(front.clone(), stream))
        })?;
    }
    let server = builder.run();
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = server.handle();
    Ok((handle, std::thread::Builder::new().name("vks-server".into()).spawn(move || runtime.block_on(server))?))
}

/// actix-web's own `HttpServer` would wait for ever for a client that does not read its answer.
fn with_http(builder: ServerBuilder, listener: TcpListener, front: Front) -> io::Result<ServerBuilder> {
    builder.listen("http", listener, move || {
        let accepting = front.clone();
        let closing = front.clone();
        let app = map_config(App::new().service(http::scope("", front.clone())), |()| AppConfig::default());
        let service = HttpService::build()
            .keep_alive(front.settings.idle_timeout)
            .client_request_timeout(front.settings.client_timeout)
            .client_disconnect_timeout(LINGER)
            .h1_allow_half_closed(false)
            .graceful_shutdown_signal(move || closing.closing())
            .h1(app);
        let accept =
            move |stream: TcpStream| std::future::ready(Ok((Socket::new(stream, &accepting, Protocol::Http), None)));
        fn_service(accept).and_then(service)
    })
}
