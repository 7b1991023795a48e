//! A client's connection: counted, sent without delay, and given up if the client stops reading or reads too slowly.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep};

use crate::server::front::Front;
use crate::server::observe::Protocol;
use crate::server::patience::Patience;

pub struct Socket {
    stream: TcpStream,
    front: Front,
    protocol: Protocol,
    patience: Patience,
    /// While nothing can be written: since when, and the timer that ends the wait.
    stalled: Option<(Instant, Pin<Box<Sleep>>)>,
}

impl Socket {
    pub fn new(stream: TcpStream, front: &Front, protocol: Protocol) -> Self {
        // It fails if the client has gone, which the first read finds out.
        let _ = stream.set_nodelay(true);
        front.traffic.connections(protocol).fetch_add(1, Relaxed);
        let patience = Patience::new(front.settings.client_timeout);
        Self { stream, front: front.clone(), protocol, patience, stalled: None }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.front.traffic.connections(self.protocol).fetch_sub(1, Relaxed);
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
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
            if let Some((since, _)) = self.stalled.take() {
                self.patience.spend(since.elapsed());
            }
            self.patience.earn(*outcome.as_ref().unwrap_or(&0));
            return written;
        }
        let left = self.patience.left();
        let (_, timer) = self.stalled.get_or_insert_with(|| (Instant::now(), Box::pin(sleep(left))));
        timer.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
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
