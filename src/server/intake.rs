//! The bytes of a request of either protocol, read within the limits on their size, pace and memory, and with as few
//! copies as their chunks allow.

use std::fmt::Display;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use prost::bytes::{Buf, Bytes};

use super::encoding::Encoding;
use super::failure::{Result, failure, require};
use super::patience::Patience;
use super::room::Room;

/// The most bytes of every call but an inference, and of what an inference keeps beside its inputs.
pub const SMALL: usize = 1 << 20;

pub struct Intake<S> {
    /// Until it has ended or failed.
    source: Option<S>,
    /// What has arrived, and has not been taken.
    chunk: Bytes,
    received: usize,
    /// The most that may be received.
    pub limit: usize,
    /// It grows by what arrives.
    pub room: Room,
    patience: Patience,
}

impl<S: Stream<Item = Result<Bytes, E>> + Unpin, E: Display> Intake<S> {
    pub fn new(source: S, limit: usize, room: Room, timeout: Duration) -> Self {
        Self { source: Some(source), chunk: Bytes::new(), received: 0, limit, room, patience: Patience::new(timeout) }
    }

    /// The next `count` bytes, or all that are left if those are fewer.
    pub async fn take(&mut self, count: usize) -> Result<Bytes> {
        if count == 0 || !self.has_more().await? || self.chunk.len() >= count {
            return Ok(self.chunk.split_to(count.min(self.chunk.len())));
        }
        let first = std::mem::take(&mut self.chunk);
        if !self.has_more().await? {
            return Ok(first);
        }
        let mut bytes = Vec::from(&*first);
        while bytes.len() < count && self.has_more().await? {
            bytes.extend_from_slice(&self.chunk.split_to(self.chunk.len().min(count - bytes.len())));
        }
        Ok(bytes.into())
    }

    /// Fills `target` as far as the body goes, and says how far that is.
    pub async fn fill(&mut self, target: &mut [u8]) -> Result<usize> {
        let mut done = 0;
        while done < target.len() && self.has_more().await? {
            let count = self.chunk.len().min(target.len() - done);
            self.chunk.copy_to_slice(&mut target[done..done + count]);
            done += count;
        }
        Ok(done)
    }

    /// Reads all that is left, and from then on gives it decompressed.
    pub async fn unpack(&mut self, encoding: Encoding) -> Result<()> {
        let packed = self.take(usize::MAX).await?;
        (self.chunk, self.room) = encoding.unpack(packed, self.limit, std::mem::take(&mut self.room)).await?;
        Ok(())
    }

    /// Reads to the end. What is not kept takes no room.
    pub async fn discard(&mut self) {
        self.room = Room::default();
        while self.has_more().await.unwrap_or(false) {
            self.chunk = Bytes::new();
        }
    }

    pub async fn has_more(&mut self) -> Result<bool> {
        self.wait(true).await
    }

    /// As `has_more`, between the messages of a stream: the client may take any time, and the next starts afresh.
    pub async fn rest(&mut self) -> Result<bool> {
        self.patience.reset();
        self.received = self.chunk.len();
        self.wait(false).await
    }

    async fn wait(&mut self, is_timed: bool) -> Result<bool> {
        while self.chunk.is_empty() {
            // An empty one may still hold its buffer.
            self.chunk = Bytes::new();
            let Some(mut source) = self.source.take() else { return Ok(false) };
            let next = if is_timed { self.in_time(source.next()).await? } else { source.next().await };
            let next = next.transpose().map_err(|it| failure!(Invalid, "the body is broken: {it}"))?;
            let Some(chunk) = next else { return Ok(false) };
            self.patience.earn(chunk.len());
            self.received += chunk.len();
            require!(self.received <= self.limit, TooLarge, "the body is over the limit of {} bytes", self.limit);
            self.source = Some(source);
            self.room.grow(chunk.len())?;
            self.chunk = chunk;
        }
        Ok(true)
    }

    async fn in_time<T>(&mut self, arrival: impl Future<Output = T>) -> Result<T> {
        let began = Instant::now();
        let arrived = tokio::time::timeout(self.patience.left(), arrival).await;
        self.patience.spend(began.elapsed());
        arrived.map_err(|_| failure!(TooSlow, "the request is too slow: {} bytes have come", self.received))
    }
}
