//! `ModelInfer`: converts between the gRPC messages and the server's own request and result.

use std::mem::take;

use prost::DecodeError;
use prost::bytes::Bytes;
use prost::encoding::{DecodeContext, WireType, decode_key, skip_field};

use super::call::{GrpcCall, decode};
use super::message::{LargeInput, MAX_FIELDS, RequestMessage};
use crate::protocol::{
    BYTES, InferRequest, InferResponse, InferTensor, Parameter, RAW_INPUT_CONTENTS, parse_shape, wire_shape,
};
use crate::server::api_error::{Result, api_error, require};
use crate::server::body_reader::MAX_SMALL_BODY;
use crate::server::infer;
use crate::server::memory_limit::MemoryPermit;
use crate::server::request::{BytesInput, InferenceRequest, OutputRequest, ParameterValue};
use crate::text::MAX_CALL_TEXTS;

/// The field number of `InferRequest::inputs`.
const INPUTS: u32 = 5;

pub struct DecodedRequest {
    pub message: InferRequest,
    large_inputs: Vec<LargeInput>,
}

/// A few bytes of a repeated field decode to a large struct, so the fields are counted before any is decoded.
pub fn decode_request(message: RequestMessage) -> Result<DecodedRequest> {
    let malformed = |error| api_error!(Invalid, "{error}");
    let mut rest = &*message.encoded;
    let mut fields = 0;
    let mut strings = 0;
    let mut other_bytes = 0;
    while !rest.is_empty() {
        let length_before = rest.len();
        let (tag, contents) = next_field(&mut rest).map_err(malformed)?;
        fields += 1;
        if tag == INPUTS {
            strings += count_strings(contents).map_err(malformed)?;
            require!(strings <= 2 * MAX_CALL_TEXTS, Invalid, "the request has more than {MAX_CALL_TEXTS} texts");
        }
        if !matches!(tag, INPUTS | RAW_INPUT_CONTENTS) {
            other_bytes += length_before - rest.len();
        }
        require!(fields <= MAX_FIELDS, Invalid, "the request has more than {MAX_FIELDS} fields");
        require!(
            other_bytes <= MAX_SMALL_BODY,
            TooLarge,
            "the request has over {MAX_SMALL_BODY} bytes beside its inputs"
        );
    }
    Ok(DecodedRequest { message: decode(message.encoded)?, large_inputs: message.large_inputs })
}

/// `permit` counts the request. The response is returned with a permit of its own.
pub async fn infer(
    call: &GrpcCall,
    request: DecodedRequest,
    permit: MemoryPermit,
) -> Result<(InferResponse, MemoryPermit)> {
    let DecodedRequest { mut message, large_inputs } = request;
    let model_name = take(&mut message.model_name);
    let version = take(&mut message.model_version);
    let id = take(&mut message.id);
    let request = convert(message, large_inputs).map(|request| InferenceRequest {
        grpc_timeout: call.timeout,
        permit,
        ..request
    });
    let (result, permit) = infer::infer(&call.server, &model_name, &version, request, call.started).await?;

    let model_version = result.model_version.to_string();
    let mut response = InferResponse { model_name, model_version, id, ..InferResponse::default() };
    for (OutputRequest { name, .. }, data) in result.outputs {
        let shape = wire_shape(data.shape());
        response.outputs.push(InferTensor { name, datatype: data.datatype().into(), shape, contents: None });
        response.raw_output_contents.push(data.into_bytes());
    }
    Ok((response, permit))
}

fn convert(message: InferRequest, large_inputs: Vec<LargeInput>) -> Result<InferenceRequest> {
    let InferRequest { parameters, inputs, outputs, raw_input_contents, .. } = message;
    let mut request = InferenceRequest::default();
    for (key, value) in &parameters {
        request.set_parameter(key, parameter_value(value))?;
    }
    for output in outputs {
        let mut requested = OutputRequest { name: output.name, ..OutputRequest::default() };
        for (key, value) in &output.parameters {
            requested.set_parameter(key, parameter_value(value))?;
        }
        request.outputs.push(requested);
    }
    let count = inputs.len();
    let given = raw_input_contents.len();
    require!(given == 0 || given == count, Invalid, "there are {given} raw contents for {count} inputs");
    let mut raw_contents = raw_input_contents.into_iter();
    let mut large_inputs = large_inputs.into_iter().peekable();
    for (index, mut input) in inputs.into_iter().enumerate() {
        let raw = raw_contents.next();
        let large = large_inputs.next_if(|large| large.index == index).map(|large| large.bytes);
        if input.datatype == BYTES {
            let name = input.name.clone();
            let bytes = bytes_input(input, large.or(raw));
            request.bytes.push(bytes.map_err(|error| error.context(format_args!("input {name:?}")))?);
            continue;
        }
        // Other raw contents are copied, because a slice would keep the whole message in memory.
        let tensor = match large {
            Some(large) => input.share_tensor(large),
            None => input.take_tensor(raw.as_deref()),
        };
        let tensor = tensor.map_err(|error| error.context(format_args!("input {:?}", input.name)))?;
        request.inputs.push((input.name, tensor));
    }
    Ok(request)
}

fn parameter_value(parameter: &Parameter) -> ParameterValue<'_> {
    let unsigned = parameter.unsigned.or_else(|| parameter.signed?.try_into().ok()).map(ParameterValue::Unsigned);
    let flag = parameter.flag.map(ParameterValue::Flag);
    unsigned.or(flag).or(parameter.text.as_deref().map(ParameterValue::Text)).unwrap_or(ParameterValue::Other)
}

fn bytes_input(input: InferTensor, raw: Option<Bytes>) -> Result<BytesInput> {
    let shape = parse_shape(&input.shape)?;
    match raw {
        Some(raw) => BytesInput::from_binary(input.name, &shape, raw),
        None => BytesInput::new(input.name, &shape, input.contents.unwrap_or_default().strings),
    }
}

/// Each value of a `BYTES` input takes 2 bytes in the message, and 32 once it is decoded.
fn count_strings(mut input: &[u8]) -> Result<usize, DecodeError> {
    const CONTENTS: u32 = 5;
    const STRINGS: u32 = 8;
    let mut count = 0;
    while !input.is_empty() {
        let (tag, mut contents) = next_field(&mut input)?;
        while tag == CONTENTS && !contents.is_empty() {
            count += usize::from(next_field(&mut contents)?.0 == STRINGS);
        }
    }
    Ok(count)
}

/// Consumes a field, and returns its number with its contents. Those are empty unless the field has a length.
fn next_field<'a>(rest: &mut &'a [u8]) -> Result<(u32, &'a [u8]), DecodeError> {
    let (tag, wire_type) = decode_key(rest)?;
    let mut value = *rest;
    skip_field(wire_type, tag, rest, DecodeContext::default())?;
    let length = if wire_type == WireType::LengthDelimited { prost::decode_length_delimiter(&mut value)? } else { 0 };
    Ok((tag, &value[..length]))
}
