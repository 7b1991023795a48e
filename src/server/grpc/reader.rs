//! Reads a call's length-prefixed gRPC messages, within the server's limits.
//!
//! tonic's own reader is not used. It reserves whatever length a client announces, decompresses on the connection's thread
//! and outside our memory limit, and keeps a stream's largest buffer until the stream ends.

use futures_util::{Stream, stream};
use http_body_util::{BodyDataStream, BodyExt};
use prost::bytes::Bytes;
use tonic::body::Body;

use super::methods::Method;
use super::response::PREFIX_BYTES;
use crate::server::api_error::{Result, api_error, require};
use crate::server::body_reader::{BodyReader, MAX_SMALL_BODY};
use crate::server::compression::ContentEncoding;
use crate::server::entry_point::EntryPoint;
use crate::server::memory_limit::MemoryPermit;

const MAX_HEALTH_CHECK_BYTES: usize = 1 << 10;

pub struct MessageReader {
    body: BodyReader<BodyDataStream<Body>>,
    encoding: Option<ContentEncoding>,
    max_message_bytes: usize,
}

impl MessageReader {
    pub fn new(server: &EntryPoint, method: Method, body: Body, encoding: Option<ContentEncoding>) -> Self {
        let options = &server.options;
        let max_message_bytes = match method {
            Method::Infer | Method::StreamInfer => options.max_body,
            _ if method.is_health() => MAX_HEALTH_CHECK_BYTES,
            _ => MAX_SMALL_BODY.min(options.max_body),
        };
        // A health check needs no token, so it must not use up the memory limit. Nor may a full limit fail a probe.
        let permit = if method.is_health() { MemoryPermit::default() } else { server.incoming.empty_permit() };
        let body = BodyReader::new(body.into_data_stream(), usize::MAX, permit, options.client_timeout);
        Self { body, encoding, max_message_bytes }
    }

    /// Reads the message of a unary call, which must have exactly one.
    pub async fn read_only_message(mut self) -> Result<(Bytes, MemoryPermit)> {
        require!(self.body.has_more().await?, Invalid, "the call has no message");
        let message = self.read().await?;
        require!(!self.body.has_more().await?, Invalid, "the call has a second message");
        Ok(message)
    }

    /// The stream ends when the client's does, or after an error. A shutdown is an error, because the client may have sent
    /// messages that will not be answered.
    pub fn into_stream(self, server: EntryPoint) -> impl Stream<Item = Result<(Bytes, MemoryPermit)>> + Send {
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

    async fn read(&mut self) -> Result<(Bytes, MemoryPermit)> {
        let mut prefix = [0; PREFIX_BYTES];
        require!(
            self.body.fill(&mut prefix).await? == PREFIX_BYTES,
            Invalid,
            "the call ends inside a message's length"
        );
        let [flag, length @ ..] = prefix;
        let size = u32::from_be_bytes(length) as usize;
        let limit = self.max_message_bytes;
        let encoding = match (flag, self.encoding) {
            (0, _) => None,
            (1, Some(encoding)) => Some(encoding),
            (1, None) => return Err(api_error!(Invalid, "a message is compressed, but the call has no grpc-encoding")),
            _ => return Err(api_error!(Invalid, "a message must begin with 0 or 1, not {flag}")),
        };
        require!(size <= limit, TooLarge, "the message has {size} bytes, and the limit is {limit}");
        let bytes = self.body.take(size).await?;
        require!(bytes.len() == size, Invalid, "the call ends after {} of a message's {size} bytes", bytes.len());
        let permit = self.body.permit.split(PREFIX_BYTES + size);
        match encoding {
            Some(encoding) => encoding.decompress(bytes, limit, permit).await,
            None => Ok((bytes, permit)),
        }
    }
}
