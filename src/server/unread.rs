//! Answers that their clients have not read yet. They count against a limit, and are dropped if a client stalls.
//!
//! HTTP/2 lets a client hold an answer back by flow control, on a connection that is otherwise healthy. Bytes that the
//! transport has been given cannot be taken back. So a large answer stays in an [`Outbox`], whose task hands it over a
//! chunk at a time. The chunks are copies, because a slice would keep the whole answer in memory.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;
use prost::bytes::Bytes;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::failure::{Result, failure};
use super::patience::Patience;
use super::room::{ByteLimit, Room};
use crate::protocol::AbortOnDrop;

/// An answer of up to so many bytes is small, and goes to the transport whole.
pub const CHUNK: usize = 64 << 10;
const REFUSAL: &str = "too many answers wait for their clients to read them; try again";

/// The limit on all unread answers. Small answers have a further allowance, which large ones cannot use up.
pub struct AnswerLimit {
    all: Arc<ByteLimit>,
    small: Arc<ByteLimit>,
}

/// An answer's bytes, and the room that they take.
pub struct Unread {
    parts: VecDeque<Bytes>,
    room: Room,
}

/// The answers of one call, in the order in which they are sent.
pub struct Outbox {
    answers: VecDeque<Unread>,
    chunks: mpsc::Sender<Bytes>,
    patience: Patience,
    /// Since when the next chunk has been waiting for the client.
    waiting_since: Instant,
}

/// The chunks of an [`Outbox`], followed by its task's failure if there is one. Dropping it cancels the task.
pub struct Delivery {
    chunks: mpsc::Receiver<Bytes>,
    task: Option<AbortOnDrop<Result<()>>>,
}

impl AnswerLimit {
    pub fn new(limit: usize) -> Self {
        Self { all: ByteLimit::new(limit, REFUSAL), small: ByteLimit::new(limit / 16, REFUSAL) }
    }

    pub fn bytes(&self) -> usize {
        self.all.bytes() + self.small.bytes()
    }

    pub fn reserve(&self, bytes: usize) -> Result<Room> {
        let take = |limit: &Arc<ByteLimit>| {
            let mut room = limit.room();
            room.grow(bytes).map(|()| room)
        };
        if bytes <= CHUNK { take(&self.small).or_else(|_| take(&self.all)) } else { take(&self.all) }
    }

    /// Exchanges `room` for one of `bytes`, when an answer changes its form. Shrinking never fails.
    pub fn resize(&self, mut room: Room, bytes: usize) -> Result<Room> {
        if bytes <= room.bytes() {
            Ok(room.split(bytes))
        } else if room.bytes() > CHUNK {
            room.grow_to(bytes).map(|()| room)
        } else {
            drop(room);
            self.reserve(bytes)
        }
    }

    /// Counts the final bytes of an answer, in place of the `room` that it has had so far.
    pub fn count(&self, parts: Vec<Bytes>, room: Room) -> Result<Unread> {
        let room = self.resize(room, parts.iter().map(Bytes::len).sum())?;
        Ok(Unread { parts: parts.into(), room })
    }
}

impl Unread {
    /// For the small answers that must never be refused.
    pub fn uncounted(parts: Vec<Bytes>) -> Self {
        Self { parts: parts.into(), room: Room::default() }
    }

    pub fn size(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    /// All of it in one piece.
    pub fn into_bytes(mut self) -> Bytes {
        match self.parts.make_contiguous() {
            [only] => self.room.attach_to(std::mem::take(only)),
            parts => self.room.attach_to(parts.concat()),
        }
    }

    /// Its parts, without a copy, for a transport that gives up a stalled client by itself.
    pub fn into_parts(self) -> impl Iterator<Item = Bytes> {
        let Self { parts, mut room } = self;
        parts.into_iter().filter(|part| !part.is_empty()).map(move |part| room.split(part.len()).attach_to(part))
    }

    /// Sends it alone. `guard` is dropped once it has been sent or given up.
    pub fn deliver(self, client_timeout: Duration, guard: impl Send + 'static) -> Delivery {
        Delivery::start(client_timeout, |mut outbox| async move {
            let _guard = guard;
            outbox.push(self);
            while !outbox.is_empty() {
                outbox.send_chunk().await?;
            }
            Ok(())
        })
    }

    fn take_chunk(&mut self) -> Bytes {
        let mut chunk = Vec::with_capacity(self.size().min(CHUNK));
        while let Some(part) = self.parts.front_mut().filter(|part| part.is_empty() || chunk.len() < CHUNK) {
            chunk.extend_from_slice(&part.split_to(part.len().min(CHUNK - chunk.len())));
            self.parts.pop_front_if(|part| part.is_empty());
        }
        // The rest of the answer is freed only with its last chunk, and so keeps the rest of the room until then.
        let is_last = self.parts.is_empty();
        let share = if is_last { self.room.split(chunk.len()) } else { self.room.overdraw(chunk.len()) };
        share.attach_to(chunk)
    }
}

impl Outbox {
    /// The answers that have not been handed over whole.
    pub fn len(&self) -> usize {
        self.answers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.answers.is_empty()
    }

    pub fn push(&mut self, answer: Unread) {
        if self.is_empty() {
            self.patience.reset();
            self.waiting_since = Instant::now();
        }
        self.answers.push_back(answer);
    }

    /// Hands the next chunk to the transport. Nothing is lost if the call is cancelled.
    pub async fn send_chunk(&mut self) -> Result<()> {
        let slot = timeout_at(self.waiting_since + self.patience.left(), self.chunks.reserve()).await;
        let slot = slot.map_err(|_| failure!(TooSlow, "the answer was dropped, because the client did not read it"))?;
        let slot = slot.map_err(|_| failure!(Unavailable, "the client has gone"))?;
        let Some(answer) = self.answers.front_mut() else { return Ok(()) };
        let chunk = answer.take_chunk();
        self.answers.pop_front_if(|answer| answer.parts.is_empty());

        let now = Instant::now();
        self.patience.spend(now - self.waiting_since);
        self.patience.earn(chunk.len());
        self.waiting_since = now;
        slot.send(chunk);
        Ok(())
    }
}

impl Delivery {
    /// Runs `send` as a task of its own, so that it goes on while the transport asks for nothing.
    pub fn start<F>(client_timeout: Duration, send: impl FnOnce(Outbox) -> F) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel(2);
        let patience = Patience::new(client_timeout);
        let outbox = Outbox { answers: VecDeque::new(), chunks: sender, patience, waiting_since: Instant::now() };
        Self { chunks: receiver, task: Some(AbortOnDrop(tokio::spawn(send(outbox)))) }
    }
}

impl Stream for Delivery {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if let Some(chunk) = ready!(self.chunks.poll_recv(context)) {
            return Poll::Ready(Some(Ok(chunk)));
        }
        let Some(task) = &mut self.task else { return Poll::Ready(None) };
        let outcome = ready!(Pin::new(task).poll(context));
        self.task = None;
        let outcome = outcome.unwrap_or_else(|failure| Err(failure!(Internal, "a worker failed: {failure}")));
        Poll::Ready(outcome.err().map(Err))
    }
}
