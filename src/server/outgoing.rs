//! Backpressure for responses: those that clients have not read count against a limit, and are dropped if a client stalls.
//!
//! HTTP/2 flow control lets a client hold a response back on a connection that is otherwise healthy, and bytes that the
//! transport has been given cannot be taken back. A large response therefore stays in a [`SendQueue`], whose task hands it
//! to the transport one chunk at a time. Each chunk is a copy, because a slice would keep the whole response in memory.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;
use futures_util::future::BoxFuture;
use prost::bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::api_error::{Result, api_error};
use super::memory_limit::{MemoryLimit, MemoryPermit};
use super::slow_client::SlowClientTimer;
use crate::protocol::{AbortOnDrop, total_len};

/// A response of up to this size counts as small, and goes to the transport in one piece.
pub const CHUNK_BYTES: usize = 64 << 10;
const OVER_LIMIT: &str = "too many answers wait for their clients to read them; try again";

/// The limit on all unread responses. Small responses have an extra allowance, so that large ones cannot starve them.
pub struct ResponseLimit {
    general: Arc<MemoryLimit>,
    small_only: Arc<MemoryLimit>,
}

impl ResponseLimit {
    pub fn new(capacity: usize) -> Self {
        Self {
            general: MemoryLimit::new(capacity, OVER_LIMIT),
            small_only: MemoryLimit::new(capacity / 16, OVER_LIMIT),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.general.used_bytes() + self.small_only.used_bytes()
    }

    pub fn reserve(&self, bytes: usize) -> Result<MemoryPermit> {
        let take_from = |limit: &Arc<MemoryLimit>| {
            let mut permit = limit.empty_permit();
            permit.grow(bytes)?;
            Ok(permit)
        };
        if bytes <= CHUNK_BYTES {
            take_from(&self.small_only).or_else(|_| take_from(&self.general))
        } else {
            take_from(&self.general)
        }
    }

    /// Exchanges `permit` for one of `bytes`, when a response is encoded or compressed. Shrinking never fails.
    pub fn resize(&self, mut permit: MemoryPermit, bytes: usize) -> Result<MemoryPermit> {
        if bytes <= permit.bytes() {
            Ok(permit.split(bytes))
        } else if permit.bytes() > CHUNK_BYTES {
            permit.grow_to(bytes)?;
            Ok(permit)
        } else {
            // A small response that has grown may no longer belong to the allowance for small ones.
            drop(permit);
            self.reserve(bytes)
        }
    }

    /// Counts the final bytes of a response, in place of the `permit` that it has held so far.
    pub fn admit(&self, parts: Vec<Bytes>, permit: MemoryPermit) -> Result<BufferedResponse> {
        let permit = self.resize(permit, total_len(&parts))?;
        Ok(BufferedResponse { parts: parts.into(), permit })
    }
}

/// The encoded bytes of a response, and the permit that counts them.
pub struct BufferedResponse {
    parts: VecDeque<Bytes>,
    permit: MemoryPermit,
}

impl BufferedResponse {
    /// Makes a response that no limit can refuse, such as that of a health check.
    pub fn uncounted(parts: Vec<Bytes>) -> Self {
        Self { parts: parts.into(), permit: MemoryPermit::default() }
    }

    pub fn size(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    /// Joins the parts into one buffer.
    pub fn into_bytes(mut self) -> Bytes {
        match self.parts.make_contiguous() {
            [only] => self.permit.attach_to(std::mem::take(only)),
            parts => self.permit.attach_to(parts.concat().into()),
        }
    }

    /// Gives the parts without copying them, for a transport that drops a stalled client by itself.
    pub fn into_parts(self) -> impl Iterator<Item = Bytes> {
        let Self { parts, mut permit } = self;
        parts.into_iter().filter(|part| !part.is_empty()).map(move |part| permit.split(part.len()).attach_to(part))
    }

    /// Sends this response chunk by chunk. `guard` is dropped once the response has been sent or given up.
    pub fn into_chunks(self, client_timeout: Duration, guard: impl Send + 'static) -> ChunkStream {
        ChunkStream::start(client_timeout, |mut queue| {
            Box::pin(async move {
                let _guard = guard;
                queue.push(self);
                while !queue.is_empty() {
                    queue.send_chunk().await?;
                }
                Ok(())
            })
        })
    }

    fn take_chunk(&mut self) -> Bytes {
        let mut chunk = Vec::with_capacity(self.size().min(CHUNK_BYTES));
        while let Some(part) = self.parts.front_mut().filter(|part| part.is_empty() || chunk.len() < CHUNK_BYTES) {
            let count = part.len().min(CHUNK_BYTES - chunk.len());
            chunk.extend_from_slice(&part.split_to(count));
            self.parts.pop_front_if(|part| part.is_empty());
        }
        // The response's buffers are freed only with its last chunk, so earlier chunks count on top of its permit.
        let is_last = self.parts.is_empty();
        let permit = if is_last { self.permit.split(chunk.len()) } else { self.permit.overdraw(chunk.len()) };
        permit.attach_to(chunk.into())
    }
}

/// The responses of one call, in the order in which they are sent.
pub struct SendQueue {
    responses: VecDeque<BufferedResponse>,
    chunks: mpsc::Sender<Bytes>,
    timer: SlowClientTimer,
    /// When the next chunk began to wait for the client.
    waiting_since: Instant,
}

impl SendQueue {
    /// The number of responses that have not been handed over completely.
    pub fn len(&self) -> usize {
        self.responses.len()
    }

    pub fn is_empty(&self) -> bool {
        self.responses.is_empty()
    }

    pub fn push(&mut self, response: BufferedResponse) {
        if self.is_empty() {
            self.timer.reset();
            self.waiting_since = Instant::now();
        }
        self.responses.push_back(response);
    }

    /// Hands the next chunk to the transport. This is cancellation-safe.
    pub async fn send_chunk(&mut self) -> Result<()> {
        let sender = timeout_at(self.waiting_since + self.timer.remaining(), self.chunks.reserve()).await;
        let stalled = |_| api_error!(ClientTimeout, "the answer was dropped, because the client did not read it");
        let sender = sender.map_err(stalled)?.map_err(|_| api_error!(Unavailable, "the client has gone"))?;
        let Some(response) = self.responses.front_mut() else { return Ok(()) };
        let chunk = response.take_chunk();
        self.responses.pop_front_if(|response| response.parts.is_empty());

        let now = Instant::now();
        self.timer.record_wait(now - self.waiting_since);
        self.timer.record_progress(chunk.len());
        self.waiting_since = now;
        sender.send(chunk);
        Ok(())
    }
}

/// The transport's end of a [`SendQueue`]: the chunks, and then the error of the queue's task if it failed. Dropping the
/// stream cancels that task.
pub struct ChunkStream {
    chunks: mpsc::Receiver<Bytes>,
    task: Option<AbortOnDrop<Result<()>>>,
}

impl ChunkStream {
    /// Runs `send` as a task of its own, so that its timer also runs while the transport does not poll for chunks.
    pub fn start(client_timeout: Duration, send: impl FnOnce(SendQueue) -> BoxFuture<'static, Result<()>>) -> Self {
        let (sender, receiver) = mpsc::channel(2);
        let timer = SlowClientTimer::new(client_timeout);
        let queue = SendQueue { responses: VecDeque::new(), chunks: sender, timer, waiting_since: Instant::now() };
        Self { chunks: receiver, task: Some(AbortOnDrop(tokio::spawn(send(queue)))) }
    }
}

impl Stream for ChunkStream {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(chunk) = ready!(self.chunks.poll_recv(context)) {
            return Poll::Ready(Some(Ok(chunk)));
        }
        let Some(task) = &mut self.task else { return Poll::Ready(None) };
        let outcome = ready!(Pin::new(task).poll(context));
        self.task = None;
        let outcome = outcome.unwrap_or_else(|error| Err(api_error!(Internal, "a worker failed: {error}")));
        Poll::Ready(outcome.err().map(Err))
    }
}
