//! One gRPC connection, from its handshake to its end.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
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

pub async fn serve(front: Front, stream: TcpStream) -> Result<(), Infallible> {
    let (activity, settings) = (Activity::default(), &front.settings);
    let service = service_fn(|request: hyper::Request<Incoming>| {
        let (busy, is_stream) = (Busy(activity.clone()), grpc::is_stream(request.uri().path()));
        let answer = grpc::handle(front.clone(), request.map(Body::new));
        async move {
            let response = answer.await;
            let hold = move |body: Body| Body::new(body.map_frame(move |frame| (frame, &busy).0));
            Ok::<_, Infallible>(if is_stream { response.map(hold) } else { response })
        }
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
    }
    connection.as_mut().graceful_shutdown();
    tokio::select! {
        _ = connection => {}
        () = idle(&activity, settings.client_timeout, settings.client_timeout) => {}
    }
    Ok(())
}

/// Ends after a period in which there was no call. The `first` period may differ from the `later` ones.
async fn idle(activity: &Activity, first: Duration, later: Duration) {
    tokio::time::sleep(first).await;
    while Arc::strong_count(activity) > 1 || activity.swap(false, Relaxed) {
        tokio::time::sleep(later).await;
    }
}
