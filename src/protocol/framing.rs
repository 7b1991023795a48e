//! Encodes gRPC messages in parts, so that the bytes of their tensors are sent without being copied.

use std::mem::take;

use prost::Message;
use prost::bytes::Bytes;
use prost::encoding::{WireType, encode_key, encode_varint};

#[cfg(feature = "bench")]
use super::inference::InferRequest;
use super::inference::InferResponse;

/// Each message follows one byte that says whether it is compressed, and four big-endian bytes of its length.
pub const PREFIX_BYTES: usize = 5;
/// Up to this size, joining a body's parts costs less than sending them one by one.
pub const MAX_JOINED_BYTES: usize = 16 << 10;

/// The field numbers of `InferRequest::raw_input_contents` and `InferResponse::raw_output_contents`.
pub const RAW_INPUT_CONTENTS: u32 = 7;
const RAW_OUTPUT_CONTENTS: u32 = 6;

/// Returns `None` if gRPC cannot carry a message of this `size`.
pub fn message_prefix(size: usize, is_compressed: bool) -> Option<Bytes> {
    let mut prefix = [u8::from(is_compressed); PREFIX_BYTES];
    prefix[1..].copy_from_slice(&u32::try_from(size).ok()?.to_be_bytes());
    Some(Bytes::copy_from_slice(&prefix))
}

pub fn write_field_header(number: u32, length: usize, target: &mut Vec<u8>) {
    encode_key(number, WireType::LengthDelimited, target);
    encode_varint(length as u64, target);
}

#[cfg(feature = "bench")]
impl InferRequest {
    pub fn into_parts(mut self) -> Vec<Bytes> {
        let tensors = take(&mut self.raw_input_contents);
        encode_with_tensors(&self, RAW_INPUT_CONTENTS, tensors)
    }
}

impl InferResponse {
    pub fn into_parts(mut self) -> Vec<Bytes> {
        let tensors = take(&mut self.raw_output_contents);
        encode_with_tensors(&self, RAW_OUTPUT_CONTENTS, tensors)
    }
}

/// Encodes `message`, followed by each of `tensors` as the repeated field of that `number`.
fn encode_with_tensors(message: &impl Message, number: u32, tensors: Vec<Bytes>) -> Vec<Bytes> {
    let mut parts = Vec::with_capacity(2 * tensors.len() + 2);
    // The 16 extra bytes are for the field header of the first tensor.
    let mut head = Vec::with_capacity(message.encoded_len() + 16);
    message.encode_raw(&mut head);
    for tensor in tensors {
        write_field_header(number, tensor.len(), &mut head);
        parts.push(take(&mut head).into());
        parts.push(tensor);
    }
    if !head.is_empty() {
        parts.push(head.into());
    }
    parts
}

pub fn total_len(parts: &[Bytes]) -> usize {
    parts.iter().map(Bytes::len).sum()
}
