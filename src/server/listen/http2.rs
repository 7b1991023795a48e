//! One gRPC connection, from its handshake to its end.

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
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use prost::bytes::{Buf, Bytes};
use tokio::net::TcpStream;
use tonic::body::Body;

use super::socket::Socket;
use crate::server::front::Front;
use crate::server::grpc;
use crate::server::observe::Protocol;

const MOST_STREAMS: u32 = 1024;
/// Large enough for a picture to arrive without a round trip.
const WINDOW: u32 = 8 << 20;

/// Whether a call has ended since the last look. Each call that is under way holds a reference.
type Activity = Arc<AtomicBool>;

struct Busy(Activity);

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Each frame of data holds a reference until it has been sent. The reference is replaced now and then, so that old
/// frames can be told from new ones.
type Epoch = Arc<Mutex<Arc<()>>>;

struct Unsent {
    bytes: Bytes,
    _epoch: Arc<()>,
}

impl Buf for Unsent {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}

pub async fn serve(front: Front, stream: TcpStream) -> Result<(), Infallible> {
    let activity = Activity::default();
    let settings = &front.settings;
    let epoch = Epoch::default();
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let answer = grpc::handle(front.clone(), request.map(Body::new), Busy(activity.clone()));
        let epoch = epoch.clone();
        let mark = move |frame: Frame<Bytes>| frame.map_data(|bytes| Unsent { bytes, _epoch: epoch.lock().clone() });
        async move { Ok::<_, Infallible>(answer.await.map(|body| body.map_frame(mark))) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.initial_stream_window_size(WINDOW).initial_connection_window_size(2 * WINDOW).max_frame_size(1 << 20);
    builder.max_concurrent_streams(MOST_STREAMS).max_pending_accept_reset_streams(MOST_STREAMS as usize);
    // Pings find a client that has vanished with a stream open.
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(settings.idle_timeout)
        .keep_alive_timeout(settings.client_timeout);
    let socket = TokioIo::new(Socket::new(stream, &front, Protocol::Grpc));
    let mut connection = pin!(builder.auto_date_header(false).serve_connection(socket, service));

    tokio::select! {
        biased;
        _ = &mut connection => return Ok(()),
        () = front.closing() => {}
        () = idle(&activity, settings.client_timeout, settings.idle_timeout) => {}
        () = stalled(&epoch, settings.client_timeout) => {}
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = idle(&activity, settings.client_timeout, settings.client_timeout) => {}
    }
    Ok(())
}

/// Ends once the client has held a frame back for a whole `period`. Only the end of the connection frees such a frame.
async fn stalled(epoch: &Epoch, period: Duration) {
    loop {
        let earlier = std::mem::take(&mut *epoch.lock());
        tokio::time::sleep(period).await;
        if Arc::strong_count(&earlier) > 1 {
            return;
        }
    }
}

/// Ends after a period in which there was no call. The `first` period may differ from the `later` ones.
async fn idle(activity: &Activity, first: Duration, later: Duration) {
    tokio::time::sleep(first).await;
    while Arc::strong_count(activity) > 1 || activity.swap(false, Relaxed) {
        tokio::time::sleep(later).await;
    }
}
