//! A request message as it was read. The large tensors of an inference are taken out of it while it arrives, so that each
//! is copied only once: from the connection's chunks into the buffer that the model will read.

use std::sync::Arc;

use http_body_util::BodyDataStream;
use prost::bytes::Bytes;
use prost::encoding::{WireType, decode_key, decode_varint};
use tonic::body::Body;

use crate::protocol::RAW_INPUT_CONTENTS;
use crate::server::api_error::Result;
use crate::server::body_reader::BodyReader;
use crate::server::buffer_pool::{BufferPool, MIN_POOLED_BYTES};
use crate::server::request::MAX_TENSORS;

/// The most fields of an inference.
pub const MAX_FIELDS: usize = 4 * MAX_TENSORS;
const MAX_VARINT_BYTES: usize = 10;

pub type CallBody = BodyReader<BodyDataStream<Body>>;

pub struct RequestMessage {
    /// The protobuf encoding, in which each of the `large_inputs` is left empty.
    pub encoded: Bytes,
    pub large_inputs: Vec<LargeInput>,
}

pub struct LargeInput {
    /// The position in `raw_input_contents`.
    pub index: usize,
    pub bytes: Bytes,
}

struct FieldHeader {
    number: u32,
    length: usize,
    /// Where the length starts in the encoding.
    length_offset: usize,
}

impl From<Bytes> for RequestMessage {
    fn from(encoded: Bytes) -> Self {
        Self { encoded, large_inputs: Vec::new() }
    }
}

/// Reads an `InferRequest` of `size` bytes, or as much as the body has. From the first field that is unusual or malformed,
/// the rest is kept as it is, for the decoder to judge.
pub async fn read_inference(body: &mut CallBody, size: usize, pool: &Arc<BufferPool>) -> Result<RequestMessage> {
    let end = body.position() + size;
    let mut encoded = Vec::new();
    let mut large_inputs = Vec::new();
    let mut raw_count = 0;
    for _ in 0..MAX_FIELDS {
        // This also keeps a field's header from reaching into the next message.
        if end - body.position() < MIN_POOLED_BYTES {
            break;
        }
        let header = copy_field_header(body, &mut encoded).await?;
        let Some(header) = header.filter(|header| header.length <= end - body.position()) else { break };
        let is_raw_input = header.number == RAW_INPUT_CONTENTS;
        // A connection has many calls. So if the pool has no room, memory is taken only as the bytes arrive.
        if is_raw_input
            && header.length >= MIN_POOLED_BYTES
            && let Some(buffer) = pool.take(header.length)
        {
            let Some(bytes) = body.take_into(buffer).await? else { break };
            large_inputs.push(LargeInput { index: raw_count, bytes });
            encoded.truncate(header.length_offset);
            encoded.push(0);
        } else {
            body.append_to(&mut encoded, header.length).await?;
        }
        raw_count += usize::from(is_raw_input);
    }
    body.append_to(&mut encoded, end - body.position()).await?;
    Ok(RequestMessage { encoded: encoded.into(), large_inputs })
}

/// Returns `None` unless the next field is length-delimited, as all fields of an `InferRequest` are.
async fn copy_field_header(body: &mut CallBody, encoded: &mut Vec<u8>) -> Result<Option<FieldHeader>> {
    let key_offset = copy_varint(body, encoded).await?;
    let Ok((number, WireType::LengthDelimited)) = decode_key(&mut &encoded[key_offset..]) else { return Ok(None) };
    let length_offset = copy_varint(body, encoded).await?;
    let length = decode_varint(&mut &encoded[length_offset..]).ok().and_then(|length| length.try_into().ok());
    Ok(length.map(|length| FieldHeader { number, length, length_offset }))
}

/// Returns where the varint starts in `encoded`.
async fn copy_varint(body: &mut CallBody, encoded: &mut Vec<u8>) -> Result<usize> {
    let offset = encoded.len();
    for index in offset..offset + MAX_VARINT_BYTES {
        body.append_to(encoded, 1).await?;
        if encoded.get(index).is_none_or(|byte| byte & 0x80 == 0) {
            break;
        }
    }
    Ok(offset)
}
