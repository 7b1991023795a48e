//! An inference over gRPC.

use std::collections::BTreeMap;

use prost::bytes::Bytes;
use prost::encoding::{DecodeContext, decode_key, skip_field};

use super::call::{Call, decode};
use crate::protocol::{InferRequest, InferResponse, InferTensor, Parameter, wire_shape};
use crate::server::failure::{Result, failure, require};
use crate::server::infer::{self, MOST_TENSORS, Query, Wanted};
use crate::server::intake::SMALL;
use crate::server::room::Room;

/// A few bytes of a repeated field become a large struct, so those are counted before any is decoded.
pub fn read(message: Bytes) -> Result<InferRequest> {
    let mut rest = &*message;
    let mut fields = 0;
    let mut small = 0;
    while !rest.is_empty() {
        let before = rest.len();
        let skip = |(tag, kind), rest: &mut &[u8]| skip_field(kind, tag, rest, DecodeContext::default()).map(|()| tag);
        let tag = decode_key(&mut rest).and_then(|key| skip(key, &mut rest)).map_err(|it| failure!(Invalid, "{it}"))?;
        fields += 1;
        small += if matches!(tag, 5 | 7) { 0 } else { before - rest.len() };
        require!(fields <= 4 * MOST_TENSORS, Invalid, "the request has more than {} fields", 4 * MOST_TENSORS);
        require!(small <= SMALL, TooLarge, "the request has over {SMALL} bytes beside its inputs");
    }
    decode(message)
}

/// `room` is what the request takes. The answer comes with a room of its own.
pub async fn infer(call: &Call, mut request: InferRequest, room: Room) -> Result<(InferResponse, Room)> {
    let [model_name, version, id] =
        [&mut request.model_name, &mut request.model_version, &mut request.id].map(std::mem::take);
    let query = query(request).map(|query| Query { patience: call.timeout, room, ..query });
    let (answer, room) = infer::infer(&call.front, &model_name, &version, query, call.began).await?;
    let (outputs, raw_output_contents) = (answer.outputs.into_iter())
        .map(|(Wanted { name, .. }, values)| {
            let datatype = values.datatype().into();
            let shape = wire_shape(values.shape());
            (InferTensor { name, datatype, shape, contents: None }, values.into_bytes())
        })
        .unzip();
    let model_version = answer.version.to_string();
    let parameters = BTreeMap::new();
    Ok((InferResponse { model_name, model_version, id, parameters, outputs, raw_output_contents }, room))
}

fn query(request: InferRequest) -> Result<Query> {
    let InferRequest { parameters, inputs, outputs, raw_input_contents: raw, .. } = request;
    let number = |value: &Parameter| value.unsigned.or_else(|| value.signed?.try_into().ok());
    let mut query = Query::default();
    parameters.iter().try_for_each(|(key, value)| query.set(key, number(value)))?;
    for output in outputs {
        let mut wanted = Wanted { name: output.name, ..Wanted::default() };
        output.parameters.iter().try_for_each(|(key, value)| wanted.set(key, number(value)))?;
        query.outputs.push(wanted);
    }
    let count = inputs.len();
    let given = raw.len();
    require!(given == 0 || given == count, Invalid, "there are {given} raw contents for {count} inputs");
    let mut raw = raw.into_iter();
    for mut input in inputs {
        let tensor = input.take_tensor(raw.next().as_deref());
        let tensor = tensor.map_err(|error| error.context(format_args!("input {:?}", input.name)))?;
        query.inputs.push((input.name, tensor));
    }
    Ok(query)
}
