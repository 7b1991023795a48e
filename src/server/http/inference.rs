//! An inference over HTTP: JSON, followed by the bytes of the tensors that it says are binary.

use std::time::Instant;

use actix_web::http::header::HeaderName;
use actix_web::{HttpRequest, HttpResponse};
use bytemuck::Pod;
use prost::bytes::Bytes;
use serde::Serialize;

use super::body::{self, Body, number};
use super::json::{self, Following};
use super::reply;
use crate::protocol::{JSON_LENGTH, datatype};
use crate::server::compute::compute;
use crate::server::failure::{Result, failure, require};
use crate::server::front::Front;
use crate::server::infer::{self, Answer, Query, Values};
use crate::{DType, Element, Tensor, f16};

const JSON_END: HeaderName = HeaderName::from_static(JSON_LENGTH);
/// A tensor of fewer bytes mostly arrives in one chunk.
const ONE_CHUNK: usize = 8 << 10;

/// How the answer is to be written.
#[derive(Default)]
struct Manner {
    id: Option<String>,
    binary: bool,
}

pub async fn infer(
    front: &Front,
    request: &HttpRequest,
    body: &mut Body,
    name: &str,
    version: &str,
) -> Result<HttpResponse> {
    let began = Instant::now();
    let mut manner = Manner::default();
    let query = read(request, body, &mut manner).await;
    let (answer, room) = infer::infer(front, name, version, query, began).await?;

    let as_text = answer.outputs.iter().filter(|(wanted, _)| !wanted.binary.unwrap_or(manner.binary));
    let text_bytes: usize = as_text.map(|(_, values)| text_size(values)).sum();
    // The text is counted before it is written, and exists beside the tensors until then.
    let total = room.bytes() + text_bytes;
    let room = front.outgoing.resize(room, total)?;
    let name = name.to_owned();
    let (parts, room) = compute(text_bytes, move || (write(&name, &manner, answer), room)).await?;
    let json_end = (parts.len() > 1).then(|| parts[0].len());
    let kind = if json_end.is_some() { "application/octet-stream" } else { reply::JSON };
    let mut response = reply::content(front, request, kind, parts, Some(room)).await?;
    json_end.into_iter().for_each(|end| _ = response.headers_mut().insert(JSON_END, end.into()));
    Ok(response)
}

async fn read(request: &HttpRequest, body: &mut Body, manner: &mut Manner) -> Result<Query> {
    body::open(request, body).await?;
    let json_end = number(request, JSON_END, "Inference-Header-Content-Length")?;
    require!(json_end != Some(0), Invalid, "a request needs JSON before its binary data");
    let text = body.take(json_end.unwrap_or(usize::MAX)).await?;
    let size = text.len();
    let end = json_end.unwrap_or(0);
    require!(size >= end, Invalid, "Inference-Header-Content-Length is {end}, but the body has {size} bytes");

    let json::Header { id, binary, mut query, following } = compute(size, move || json::parse(&text)).await??;
    *manner = Manner { id, binary };
    for input in following {
        let read = tensor(body, &input).await;
        let tensor = read.map_err(|failure| failure.context(format_args!("input {:?}", input.name)))?;
        query.inputs.push((input.name, tensor));
    }
    require!(!body.has_more().await?, Invalid, "the body goes on after the binary data of the last input");
    Ok(Query { room: std::mem::take(&mut body.room), ..query })
}

async fn tensor(body: &mut Body, input: &Following) -> Result<Tensor> {
    let Following { dtype, ref shape, bytes, .. } = *input;
    let needed = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    let wrong = || failure!(Invalid, "{bytes} bytes do not fill the shape {shape:?} of {}", datatype(dtype));
    let needed = needed.filter(|&needed| needed as u64 == bytes).ok_or_else(wrong)?;
    require!(needed <= body.limit, TooLarge, "it has {needed} bytes, and the limit is {}", body.limit);
    match dtype {
        DType::F32 if needed > ONE_CHUNK => fill::<f32>(body, shape, needed).await,
        DType::F16 if needed > ONE_CHUNK => fill::<f16>(body, shape, needed).await,
        DType::U8 if needed > ONE_CHUNK => fill::<u8>(body, shape, needed).await,
        _ => {
            let bytes = body.take(needed).await?;
            check_whole(bytes.len(), needed)?;
            Ok(Tensor::from_bytes(dtype, &**shape, &bytes)?)
        }
    }
}

/// Copies the chunks straight into the tensor. Its pages are not touched before their bytes have come.
async fn fill<T: Element + Pod>(body: &mut Body, shape: &[usize], bytes: usize) -> Result<Tensor> {
    let values = bytemuck::try_zeroed_vec::<T>(bytes / size_of::<T>());
    let mut values = values.map_err(|()| failure!(Unavailable, "the server has no room for {bytes} bytes"))?;
    check_whole(body.fill(bytemuck::cast_slice_mut(&mut values)).await?, bytes)?;
    Ok(Tensor::new(shape, values)?)
}

fn check_whole(found: usize, needed: usize) -> Result<()> {
    require!(found == needed, Invalid, "the body ends after {found} of its {needed} bytes");
    Ok(())
}

/// About how many bytes `values` take as JSON.
fn text_size(values: &Values) -> usize {
    match values {
        Values::Numbers(tensor) => 3 * tensor.as_bytes().len(),
        Values::Texts { .. } => values.size(),
    }
}

/// The JSON, and then each binary output.
fn write(model: &str, manner: &Manner, answer: Answer) -> Vec<Bytes> {
    let mut json = Text(Vec::with_capacity(256));
    let mut parts = vec![Bytes::new()];
    json.raw("{\"model_name\":").value(model).raw(",\"model_version\":\"").value(&answer.version).raw("\"");
    if let Some(id) = &manner.id {
        json.raw(",\"id\":").value(id);
    }
    json.raw(",\"outputs\":[");
    for (index, (wanted, values)) in answer.outputs.into_iter().enumerate() {
        json.raw(if index == 0 { "{\"name\":" } else { ",{\"name\":" }).value(&wanted.name);
        json.raw(",\"datatype\":").value(values.datatype()).raw(",\"shape\":").value(values.shape());
        if wanted.binary.unwrap_or(manner.binary) {
            let bytes = values.into_bytes();
            json.raw(",\"parameters\":{\"binary_data_size\":").value(&bytes.len()).raw("}}");
            parts.push(bytes);
        } else {
            json.raw(",\"data\":").data(&values).raw("}");
        }
    }
    json.raw("]}");
    parts[0] = json.0.into();
    parts
}

/// JSON that is being written. Writing to a vector cannot fail.
struct Text(Vec<u8>);

impl Text {
    fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        let _ = serde_json::to_writer(&mut self.0, value);
        self
    }

    fn data(&mut self, values: &Values) -> &mut Self {
        fn all<T: Element>(tensor: &Tensor) -> &[T] {
            tensor.as_slice().unwrap_or_default()
        }
        match values {
            Values::Texts { texts, .. } => self.value(texts),
            Values::Numbers(tensor) => match tensor.dtype() {
                DType::F32 => self.floats(all::<f32>(tensor).iter().copied()),
                DType::F16 => self.floats(all::<f16>(tensor).iter().map(|value| value.to_f32())),
                DType::F64 => self.floats(all::<f64>(tensor).iter().copied()),
                DType::I64 => self.value(all::<i64>(tensor)),
                DType::I32 => self.value(all::<i32>(tensor)),
                DType::I8 => self.value(all::<i8>(tensor)),
                DType::U8 => self.value(all::<u8>(tensor)),
                DType::Bool => self.value(all::<bool>(tensor)),
            },
        }
    }

    /// Those that JSON lacks are spelt as Triton and Python spell them.
    fn floats<T: Copy + Into<f64> + Serialize>(&mut self, values: impl Iterator<Item = T>) -> &mut Self {
        self.raw("[");
        for (index, value) in values.enumerate() {
            self.raw(if index == 0 { "" } else { "," });
            match value.into() {
                f64::INFINITY => self.raw("Infinity"),
                f64::NEG_INFINITY => self.raw("-Infinity"),
                wide if wide.is_nan() => self.raw("NaN"),
                _ => self.value(&value),
            };
        }
        self.raw("]")
    }
}
