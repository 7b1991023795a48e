//! A client's TCP connection. It counts as open while it exists, sets `TCP_NODELAY`, and fails its writes if the client
//! stops reading or reads too slowly.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::server::counters::Protocol;
use crate::server::entry_point::EntryPoint;
use crate::server::slow_client::SlowClientTimer;

/// HTTP/2 would read all that has arrived, into new buffers, before any call gets to take its frames. So a gRPC connection
/// yields after this many bytes. Its calls then copy frames that are still in the cache, and their memory is reused.
const GRPC_READ_BUDGET: usize = 256 << 10;

pub struct ClientSocket {
    stream: TcpStream,
    server: EntryPoint,
    protocol: Protocol,
    timer: SlowClientTimer,
    /// The bytes that have been read since the connection last yielded.
    read_since_yield: usize,
    /// Set while the socket's send buffer is full.
    stall: Option<WriteStall>,
}

struct WriteStall {
    since: Instant,
    timeout: Pin<Box<Sleep>>,
}

impl ClientSocket {
    pub fn new(stream: TcpStream, server: &EntryPoint, protocol: Protocol) -> Self {
        // This fails only if the client has gone, and the first read will report that.
        let _ = stream.set_nodelay(true);
        server.traffic.connections(protocol).fetch_add(1, Relaxed);
        let timer = SlowClientTimer::new(server.options.client_timeout);
        Self { stream, server: server.clone(), protocol, timer, read_since_yield: 0, stall: None }
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        self.server.traffic.connections(self.protocol).fetch_sub(1, Relaxed);
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if matches!(self.protocol, Protocol::Grpc) && self.read_since_yield >= GRPC_READ_BUDGET {
            self.read_since_yield = 0;
            // Unlike a plain wake, this lets the runtime's other tasks go first.
            ready!(pin!(tokio::task::yield_now()).poll(context));
        }
        let filled_before = buffer.filled().len();
        let outcome = Pin::new(&mut self.stream).poll_read(context, buffer);
        let count = buffer.filled().len() - filled_before;
        self.read_since_yield = if outcome.is_ready() { self.read_since_yield.saturating_add(count) } else { 0 };
        outcome
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut self.stream);
        let written = if let [bytes] = parts {
            stream.poll_write(context, bytes)
        } else {
            stream.poll_write_vectored(context, parts)
        };
        if let Poll::Ready(outcome) = &written {
            if let Some(stall) = self.stall.take() {
                self.timer.record_wait(stall.since.elapsed());
            }
            self.timer.record_progress(*outcome.as_ref().unwrap_or(&0));
            return written;
        }
        let remaining = self.timer.remaining();
        let stall =
            self.stall.get_or_insert_with(|| WriteStall { since: Instant::now(), timeout: Box::pin(sleep(remaining)) });
        stall.timeout.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
