//! Reads a call's length-prefixed gRPC messages, within the server's limits.
//!
//! tonic's own reader is not used. It reserves whatever length a client announces, decompresses on the connection's thread
//! and outside our memory limit, and keeps a stream's largest buffer until the stream ends.

use std::sync::Arc;

use futures_util::{Stream, stream};
use http_body_util::BodyExt;
use tonic::body::Body;

use super::message::{CallBody, RequestMessage, read_inference};
use super::methods::Method;
use crate::protocol::PREFIX_BYTES;
use crate::server::api_error::{Result, api_error, require};
use crate::server::body_reader::{BodyReader, MAX_SMALL_BODY};
use crate::server::buffer_pool::{BufferPool, MIN_POOLED_BYTES};
use crate::server::compression::ContentEncoding;
use crate::server::entry_point::EntryPoint;
use crate::server::memory_limit::MemoryPermit;

const MAX_HEALTH_CHECK_BYTES: usize = 1 << 10;

pub struct MessageReader {
    body: CallBody,
    encoding: Option<ContentEncoding>,
    max_message_bytes: usize,
    /// Set if the messages are inferences.
    buffers: Option<Arc<BufferPool>>,
}

impl MessageReader {
    pub fn new(server: &EntryPoint, method: Method, body: Body, encoding: Option<ContentEncoding>) -> Self {
        let options = &server.options;
        let is_inference = matches!(method, Method::Infer | Method::StreamInfer);
        let max_message_bytes = match method {
            _ if is_inference => options.max_body,
            _ if method.is_health() => MAX_HEALTH_CHECK_BYTES,
            _ => MAX_SMALL_BODY.min(options.max_body),
        };
        // A health check needs no token, so it must not use up the memory limit. Nor may a full limit fail a probe.
        let permit = if method.is_health() { MemoryPermit::default() } else { server.incoming.empty_permit() };
        let body = BodyReader::new(body.into_data_stream(), usize::MAX, permit, options.client_timeout);
        Self { body, encoding, max_message_bytes, buffers: is_inference.then(|| server.buffers.clone()) }
    }

    /// Reads the message of a unary call, which must have exactly one.
    pub async fn read_only_message(mut self) -> Result<(RequestMessage, MemoryPermit)> {
        require!(self.body.has_more().await?, Invalid, "the call has no message");
        let message = self.read().await?;
        require!(!self.body.has_more().await?, Invalid, "the call has a second message");
        Ok(message)
    }

    /// The stream ends when the client's does, or after an error. A shutdown is an error, because the client may have sent
    /// messages that will not be answered.
    pub fn into_stream(self, server: EntryPoint) -> impl Stream<Item = Result<(RequestMessage, MemoryPermit)>> + Send {
        stream::try_unfold((self, server), |(mut reader, server)| async move {
            let has_next = tokio::select! {
                biased;
                () = server.closing() => Err(api_error!(Unavailable, "the server is shutting down")),
                has_next = reader.body.has_next_message() => has_next,
            };
            if !has_next? {
                return Ok(None);
            }
            let message = reader.read().await?;
            Ok(Some((message, (reader, server))))
        })
    }

    async fn read(&mut self) -> Result<(RequestMessage, MemoryPermit)> {
        let Ok([flag, length @ ..]) = <[u8; PREFIX_BYTES]>::try_from(&*self.body.take(PREFIX_BYTES).await?) else {
            return Err(api_error!(Invalid, "the call ends inside a message's length"));
        };
        let size = u32::from_be_bytes(length) as usize;
        let limit = self.max_message_bytes;
        let encoding = match (flag, self.encoding) {
            (0, _) => None,
            (1, Some(encoding)) => Some(encoding),
            (1, None) => return Err(api_error!(Invalid, "a message is compressed, but the call has no grpc-encoding")),
            _ => return Err(api_error!(Invalid, "a message must begin with 0 or 1, not {flag}")),
        };
        require!(size <= limit, TooLarge, "the message has {size} bytes, and the limit is {limit}");
        let start = self.body.position();
        let message = match &self.buffers {
            Some(pool) if encoding.is_none() && size >= MIN_POOLED_BYTES => {
                // Boxed, so that the future of a small inference stays small.
                Box::pin(read_inference(&mut self.body, size, pool)).await?
            }
            _ => self.body.take(size).await?.into(),
        };
        let found = self.body.position() - start;
        require!(found == size, Invalid, "the call ends after {found} of a message's {size} bytes");
        let permit = self.body.permit.split(PREFIX_BYTES + size);
        let Some(encoding) = encoding else { return Ok((message, permit)) };
        let (decompressed, permit) = encoding.decompress(message.encoded, limit, permit).await?;
        Ok((decompressed.into(), permit))
    }
}
