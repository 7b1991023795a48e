//! A request's body, read within its limits and with as few copies as its chunks allow.

use std::future::poll_fn;
use std::io::Read;
use std::task::Poll;

use actix_web::HttpRequest;
use actix_web::dev::Payload;
use actix_web::http::header::{self, AsHeaderName};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use prost::bytes::{Buf, Bytes};
use tokio::task::{AbortHandle, spawn_blocking};

use crate::server::failure::{Result, failure, require};
use crate::server::front::Front;
use crate::server::intake::Intake;

/// Work on more bytes than this would hold up the other connections of its thread.
const HEAVY: usize = 256 << 10;

pub struct Body<'a> {
    front: &'a Front,
    /// Until it has ended or failed.
    source: Option<(Payload, Intake)>,
    /// What has arrived, and has not been taken.
    chunk: Bytes,
    limit: usize,
}

impl<'a> Body<'a> {
    pub fn new(front: &'a Front, payload: Payload) -> Self {
        let source = (!matches!(payload, Payload::None)).then(|| (payload, Intake::new(front)));
        Self { front, source, chunk: Bytes::new(), limit: front.settings.max_body }
    }

    /// Checks the size that the request announces, and decompresses the body if it has to.
    pub async fn open(&mut self, request: &HttpRequest, limit: usize) -> Result<()> {
        let limit = limit.min(self.front.settings.max_body);
        self.limit = limit;
        let size = number(request, header::CONTENT_LENGTH, "Content-Length")?.unwrap_or(0);
        require!(size <= limit, TooLarge, "the body has {size} bytes, and the limit is {limit}");
        let Some(encoding) = request.headers().get(header::CONTENT_ENCODING) else { return Ok(()) };
        let is_gzip = match &*encoding.as_bytes().to_ascii_lowercase() {
            b"identity" | b"" => return Ok(()),
            b"gzip" | b"x-gzip" => true,
            b"deflate" => false,
            _ => return Err(failure!(WrongEncoding, "the encoding {encoding:?} is neither gzip nor deflate")),
        };
        let packed = self.take(usize::MAX).await?;
        // A byte may unpack to a thousand.
        self.chunk = compute(packed.len().saturating_mul(256), move || inflate(&packed, is_gzip, limit)).await??;
        Ok(())
    }

    /// The next `count` bytes, or all that are left if those are fewer.
    pub async fn take(&mut self, count: usize) -> Result<Bytes> {
        if !self.has_more().await? || self.chunk.len() >= count {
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

    pub async fn discard(&mut self) {
        while self.has_more().await.unwrap_or(false) {
            self.chunk.clear();
        }
    }

    pub async fn has_more(&mut self) -> Result<bool> {
        while self.chunk.is_empty() {
            let Some((mut payload, mut intake)) = self.source.take() else { return Ok(false) };
            let next = poll_fn(|context| match payload.poll_next_unpin(context) {
                Poll::Ready(next) => {
                    Poll::Ready(next.transpose().map_err(|it| failure!(Invalid, "the body is broken: {it}")))
                }
                Poll::Pending => intake.poll_timeout(context).map(Err),
            });
            let Some(chunk) = next.await? else { return Ok(false) };
            intake.receive(chunk.len())?;
            require!(intake.received() <= self.limit, TooLarge, "the body is over the limit of {} bytes", self.limit);
            (self.chunk, self.source) = (chunk, Some((payload, intake)));
        }
        Ok(true)
    }
}

fn inflate(packed: &[u8], is_gzip: bool, limit: usize) -> Result<Bytes> {
    let decoder: &mut dyn Read = if is_gzip { &mut MultiGzDecoder::new(packed) } else { &mut ZlibDecoder::new(packed) };
    let mut bytes = Vec::new();
    let read = decoder.take(limit as u64 + 1).read_to_end(&mut bytes);
    read.map_err(|failure| failure!(Invalid, "the body cannot be decompressed: {failure}"))?;
    require!(bytes.len() <= limit, TooLarge, "the decompressed body is over the limit of {limit} bytes");
    Ok(bytes.into())
}

/// The value of a header that holds a size.
pub fn number(request: &HttpRequest, header: impl AsHeaderName, name: &str) -> Result<Option<usize>> {
    let Some(value) = request.headers().get(header) else { return Ok(None) };
    let number = value.to_str().ok().and_then(|text| text.parse().ok());
    number.map(Some).ok_or_else(|| failure!(Invalid, "{name} must be a number of bytes, not {value:?}"))
}

/// Does `work` on so many `bytes`: here if they are few, and else on another thread.
pub async fn compute<T: Send + 'static>(bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    /// Work whose client has gone need not begin.
    struct Waiting(AbortHandle);
    impl Drop for Waiting {
        fn drop(&mut self) {
            self.0.abort();
        }
    }
    if bytes <= HEAVY {
        return Ok(work());
    }
    let task = spawn_blocking(work);
    let _waiting = Waiting(task.abort_handle());
    task.await.map_err(|failure| failure!(Internal, "a worker failed: {failure}"))
}
