//! The messages of a call. Each follows a byte that says whether it is compressed, and four of its length.
//!
//! tonic's reader would reserve whatever length a client names, decompress on the connection's thread and outside the
//! server's bound on memory, and keep a stream's largest buffer until the stream ends.

use futures_util::{Stream, stream};
use http_body_util::{BodyDataStream, BodyExt};
use prost::bytes::Bytes;
use tonic::body::Body;

use super::methods::Method;
use crate::server::encoding::Encoding;
use crate::server::failure::{Result, failure, require};
use crate::server::front::Front;
use crate::server::intake::{Intake, SMALL};
use crate::server::room::Room;

pub const PREFIX: usize = 5;
/// The most bytes of a health check.
const TINY: usize = 1 << 10;

pub struct Messages {
    intake: Intake<BodyDataStream<Body>>,
    encoding: Option<Encoding>,
    /// For each of them.
    limit: usize,
}

impl Messages {
    pub fn new(front: &Front, method: Method, body: Body, encoding: Option<Encoding>) -> Self {
        let settings = &front.settings;
        let (limit, room) = match method {
            Method::Infer | Method::StreamInfer => (settings.max_body, front.incoming.room()),
            // These need no token, so they must not crowd others out. Nor may a probe fail for want of room.
            _ if method.is_health() => (TINY, Room::default()),
            _ => (SMALL.min(settings.max_body), front.incoming.room()),
        };
        let intake = Intake::new(body.into_data_stream(), usize::MAX, room, settings.client_timeout);
        Self { intake, encoding, limit }
    }

    /// For a call that takes exactly one.
    pub async fn only(mut self) -> Result<(Bytes, Room)> {
        require!(self.intake.has_more().await?, Invalid, "the call has no message");
        let message = self.read().await?;
        require!(!self.intake.has_more().await?, Invalid, "the call has a second message");
        Ok(message)
    }

    /// Ends with the client's stream or after a failure. That the server closes is one, since more may be on their way.
    pub fn all(self, front: Front) -> impl Stream<Item = Result<(Bytes, Room)>> + Send {
        stream::try_unfold((self, front), |(mut messages, front)| async move {
            let has_more = tokio::select! {
                biased;
                () = front.closing() => Err(failure!(Unavailable, "the server is shutting down")),
                has_more = messages.intake.rest() => has_more,
            };
            Ok(if has_more? { Some((messages.read().await?, (messages, front))) } else { None })
        })
    }

    async fn read(&mut self) -> Result<(Bytes, Room)> {
        let mut prefix = [0; PREFIX];
        require!(self.intake.fill(&mut prefix).await? == PREFIX, Invalid, "the call ends inside a message's length");
        let [flag, length @ ..] = prefix;
        let size = u32::from_be_bytes(length) as usize;
        let limit = self.limit;
        let encoding = match (flag, self.encoding) {
            (0, _) => None,
            (1, Some(encoding)) => Some(encoding),
            (1, None) => return Err(failure!(Invalid, "a message is compressed, but the call has no grpc-encoding")),
            _ => return Err(failure!(Invalid, "a message must begin with 0 or 1, not {flag}")),
        };
        require!(size <= limit, TooLarge, "the message has {size} bytes, and the limit is {limit}");
        let bytes = self.intake.take(size).await?;
        require!(bytes.len() == size, Invalid, "the call ends after {} of a message's {size} bytes", bytes.len());
        let room = self.intake.room.split(PREFIX + size);
        match encoding {
            Some(encoding) => encoding.unpack(bytes, limit, room).await,
            None => Ok((bytes, room)),
        }
    }
}
