//! Serves one gRPC connection, and closes it when it is idle, when its client stalls, or when the server shuts down.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::{Frame, Incoming};
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;
use prost::bytes::Bytes;
use tokio::net::TcpStream;
use tonic::body::Body;

use super::socket::ClientSocket;
use crate::protocol::{MAX_FRAME_BYTES, STREAM_WINDOW_BYTES, boxed_socket};
use crate::server::counters::Protocol;
use crate::server::entry_point::EntryPoint;
use crate::server::grpc::{self, ActiveCall};
use crate::server::memory_limit::keep_with;

const MAX_STREAMS: u32 = 1024;

/// Tells whether a connection has calls. Each running call holds a reference, and sets the flag when it ends.
type CallActivity = Arc<AtomicBool>;

/// Detects data frames that the client's flow control holds back. Each frame keeps a reference to the current epoch until
/// the frame has been sent. The epoch is replaced periodically, so a reference to an old epoch is a frame that is stuck.
#[derive(Clone, Default)]
struct FrameTracker {
    epoch: Arc<Mutex<Arc<()>>>,
}

impl FrameTracker {
    fn track(&self, frame: Frame<Bytes>) -> Frame<Bytes> {
        frame.map_data(|bytes| keep_with(bytes, self.epoch.lock().clone()))
    }

    /// Resolves once a frame has been stuck for a whole `period`. Only closing the connection frees such a frame.
    async fn stalled(&self, period: Duration) {
        loop {
            let previous_epoch = std::mem::take(&mut *self.epoch.lock());
            tokio::time::sleep(period).await;
            if Arc::strong_count(&previous_epoch) > 1 {
                return;
            }
        }
    }
}

pub async fn serve(server: EntryPoint, stream: TcpStream) -> Result<(), Infallible> {
    let options = &server.options;
    let activity = CallActivity::default();
    let frames = FrameTracker::default();
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let response = grpc::handle(server.clone(), request.map(Body::new), Some(ActiveCall(activity.clone())));
        let frames = frames.clone();
        let track = move |frame| frames.track(frame);
        async move { Ok::<_, Infallible>(response.await.map(|body| body.map_frame(track))) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(2 * STREAM_WINDOW_BYTES)
        .max_frame_size(MAX_FRAME_BYTES)
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_STREAMS as usize)
        .auto_date_header(false)
        // Pings detect a client that has vanished with a stream open.
        .timer(TokioTimer::new())
        .keep_alive_interval(options.idle_timeout)
        .keep_alive_timeout(options.client_timeout);
    let socket = boxed_socket(ClientSocket::new(stream, &server, Protocol::Grpc));
    let mut connection = pin!(builder.serve_connection(socket, service));

    tokio::select! {
        biased;
        _ = &mut connection => return Ok(()),
        () = server.closing() => {}
        () = idle(&activity, options.client_timeout, options.idle_timeout) => {}
        () = frames.stalled(options.client_timeout) => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = idle(&activity, options.client_timeout, options.client_timeout) => {}
    }
    Ok(())
}

/// Resolves after a period in which the connection had no call.
async fn idle(activity: &CallActivity, first_period: Duration, later_period: Duration) {
    tokio::time::sleep(first_period).await;
    while Arc::strong_count(activity) > 1 || activity.swap(false, Relaxed) {
        tokio::time::sleep(later_period).await;
    }
}
