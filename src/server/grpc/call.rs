//! The context of one gRPC call, which every method's handler gets.

use std::time::{Duration, Instant};

use prost::Message;
use prost::bytes::Bytes;

use super::methods::Method;
use super::response::EncodedMessage;
use crate::server::api_error::{ApiError, Result, api_error};
use crate::server::compression::ContentEncoding;
use crate::server::counters::Protocol;
use crate::server::entry_point::EntryPoint;
use crate::server::outgoing::BufferedResponse;

#[derive(Clone)]
pub struct GrpcCall {
    pub server: EntryPoint,
    pub method: Method,
    pub started: Instant,
    /// The time until the client's deadline, from `grpc-timeout`.
    pub timeout: Option<Duration>,
    pub response_encoding: Option<ContentEncoding>,
}

impl GrpcCall {
    pub fn record_response(&self, error: Option<&ApiError>) {
        self.server.traffic.record_response(Protocol::Grpc, self.method.name(), error);
    }

    /// Compresses and frames a message. A health check's response is exempt from the limit on unread responses.
    pub async fn frame(&self, message: EncodedMessage) -> Result<BufferedResponse> {
        let limit = (!self.method.is_health()).then_some(&self.server.outgoing);
        message.frame(self.response_encoding, limit).await
    }
}

pub fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|error| api_error!(Invalid, "{error}"))
}
