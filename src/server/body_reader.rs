//! Reads the body of an HTTP or gRPC request within the limits on its size, its rate and the server's memory. Bytes are
//! copied only where they span chunks, or into the buffer of a large input.

use std::fmt::Display;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use prost::bytes::Bytes;

use super::api_error::{Result, api_error, require};
use super::buffer_pool::InputBuffer;
use super::compression::ContentEncoding;
use super::memory_limit::MemoryPermit;
use super::slow_client::SlowClientTimer;

/// The largest body of a request that is not an inference. An inference may have this much beside its inputs.
pub const MAX_SMALL_BODY: usize = 1 << 20;

pub struct BodyReader<S> {
    /// `None` once the body has ended or failed.
    source: Option<S>,
    /// The bytes that have arrived and have not been taken.
    chunk: Bytes,
    received: usize,
    /// The most bytes that may be received.
    pub limit: usize,
    /// Grows as bytes arrive.
    pub permit: MemoryPermit,
    timer: SlowClientTimer,
}

impl<S: Stream<Item = Result<Bytes, E>> + Unpin, E: Display> BodyReader<S> {
    pub fn new(source: S, limit: usize, permit: MemoryPermit, client_timeout: Duration) -> Self {
        let timer = SlowClientTimer::new(client_timeout);
        Self { source: Some(source), chunk: Bytes::new(), received: 0, limit, permit, timer }
    }

    /// Returns the next `count` bytes, or the rest of the body if that is shorter.
    pub async fn take(&mut self, count: usize) -> Result<Bytes> {
        if count == 0 || !self.has_more().await? || self.chunk.len() >= count {
            return Ok(self.chunk.split_to(count.min(self.chunk.len())));
        }
        let first = std::mem::take(&mut self.chunk);
        if !self.has_more().await? {
            return Ok(first);
        }
        let mut bytes = Vec::from(&*first);
        self.append_to(&mut bytes, count - first.len()).await?;
        Ok(bytes.into())
    }

    /// Appends the next `count` bytes to `target`, or the rest of the body if that is shorter.
    pub async fn append_to(&mut self, target: &mut Vec<u8>, mut count: usize) -> Result<()> {
        while count > 0 && self.has_more().await? {
            let bytes = self.chunk.split_to(self.chunk.len().min(count));
            target.extend_from_slice(&bytes);
            count -= bytes.len();
        }
        Ok(())
    }

    /// Fills `buffer` with the next bytes. Returns `None` if the body ends first.
    pub async fn take_into(&mut self, mut buffer: InputBuffer) -> Result<Option<Bytes>> {
        while buffer.missing_bytes() > 0 && self.has_more().await? {
            buffer.fill_from(&mut self.chunk);
        }
        Ok(buffer.finish())
    }

    /// Grows by the bytes that are taken. It starts anew after decompression, and with each message of a stream.
    pub fn position(&self) -> usize {
        self.received - self.chunk.len()
    }

    /// Reads and decompresses the rest of the body. Later reads return the decompressed bytes.
    pub async fn decompress(&mut self, encoding: ContentEncoding) -> Result<()> {
        let compressed = self.take(usize::MAX).await?;
        let permit = std::mem::take(&mut self.permit);
        (self.chunk, self.permit) = encoding.decompress(compressed, self.limit, permit).await?;
        self.received = self.chunk.len();
        Ok(())
    }

    /// Reads and drops the rest of the body, which does not count against the memory limit.
    pub async fn discard(&mut self) {
        self.permit = MemoryPermit::default();
        while self.has_more().await.unwrap_or(false) {
            self.chunk = Bytes::new();
        }
    }

    /// Waits for more bytes. Returns false at the end of the body.
    pub async fn has_more(&mut self) -> Result<bool> {
        self.wait_for_chunk(true).await
    }

    /// As [`Self::has_more`], between the messages of a stream. The client may pause there for any time, and the size
    /// limit and the timer restart for the next message.
    pub async fn has_next_message(&mut self) -> Result<bool> {
        self.timer.reset();
        self.received = self.chunk.len();
        self.wait_for_chunk(false).await
    }

    async fn wait_for_chunk(&mut self, is_timed: bool) -> Result<bool> {
        while self.chunk.is_empty() {
            // An empty chunk may still hold on to its buffer.
            self.chunk = Bytes::new();
            let Some(mut source) = self.source.take() else { return Ok(false) };
            let next = if is_timed { self.with_timer(source.next()).await? } else { source.next().await };
            let next = next.transpose().map_err(|error| api_error!(Invalid, "the body is broken: {error}"))?;
            let Some(chunk) = next else { return Ok(false) };
            self.timer.record_progress(chunk.len());
            self.received += chunk.len();
            require!(self.received <= self.limit, TooLarge, "the body is over the limit of {} bytes", self.limit);
            self.source = Some(source);
            self.permit.grow(chunk.len())?;
            self.chunk = chunk;
        }
        Ok(true)
    }

    async fn with_timer<T>(&mut self, arrival: impl Future<Output = T>) -> Result<T> {
        let start = Instant::now();
        let arrived = tokio::time::timeout(self.timer.remaining(), arrival).await;
        self.timer.record_wait(start.elapsed());
        arrived.map_err(|_| api_error!(ClientTimeout, "the request is too slow: {} bytes have come", self.received))
    }
}
