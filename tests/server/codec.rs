//! One gRPC client codec for every method. It returns a response as bytes, and encodes a request into the send buffer.

use prost::Message;
use prost::bytes::{Buf, BufMut, Bytes};
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder, EncodeBuf, Encoder};

#[derive(Clone, Copy)]
pub struct Codec;

/// A message of any type.
pub struct OutgoingMessage(Box<dyn FnOnce(&mut EncodeBuf<'_>) + Send + Sync>);

impl OutgoingMessage {
    pub fn encoded(bytes: &[u8]) -> Self {
        let bytes = bytes.to_vec();
        Self(Box::new(move |buffer| buffer.put_slice(&bytes)))
    }
}

impl<M: Message + 'static> From<M> for OutgoingMessage {
    fn from(message: M) -> Self {
        Self(Box::new(move |buffer| {
            buffer.reserve(message.encoded_len());
            // Encoding fails only if the buffer is too small, and this buffer grows.
            let _ = message.encode(buffer);
        }))
    }
}

impl tonic::codec::Codec for Codec {
    type Encode = OutgoingMessage;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Codec {
    type Item = OutgoingMessage;
    type Error = Status;

    fn encode(&mut self, message: OutgoingMessage, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        message.0(buffer);
        Ok(())
    }
}

impl Decoder for Codec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
