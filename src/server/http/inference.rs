//! An inference over HTTP. Request and response are JSON, followed by the bytes of the tensors that use Triton's binary
//! data extension.

use std::time::Instant;

use actix_web::http::header::HeaderName;
use actix_web::{HttpRequest, HttpResponse};
use prost::bytes::Bytes;
use serde::Serialize;

use super::body::{self, RequestBody, size_header};
use super::json::{self, BinaryInput, InputKind};
use super::response;
use crate::protocol::{JSON_LENGTH, datatype};
use crate::server::api_error::{Result, api_error, require};
use crate::server::buffer_pool::MIN_POOLED_BYTES;
use crate::server::entry_point::EntryPoint;
use crate::server::infer;
use crate::server::offload::run_cpu_work;
use crate::server::request::{BytesInput, InferenceRequest, InferenceResult, OutputData};
use crate::{DType, Element, Tensor, f16};

const JSON_LENGTH_HEADER: HeaderName = HeaderName::from_static(JSON_LENGTH);

/// The parts of a request that only affect how its response is written.
#[derive(Default)]
struct ResponseFormat {
    id: Option<String>,
    binary: bool,
}

pub async fn infer(
    server: &EntryPoint,
    request: &HttpRequest,
    body: &mut RequestBody,
    name: &str,
    version: &str,
) -> Result<HttpResponse> {
    let started = Instant::now();
    let mut format = ResponseFormat::default();
    let inference = read_request(server, request, body, &mut format).await;
    let (result, permit) = infer::infer(server, name, version, inference, started).await?;

    let as_text = result.outputs.iter().filter(|(output, _)| !output.binary.unwrap_or(format.binary));
    let text_bytes: usize = as_text.map(|(_, data)| text_size(data)).sum();
    // The JSON is counted before it is written. Until then it adds to the tensors, which are still in memory.
    let total = permit.bytes() + text_bytes;
    let permit = server.outgoing.resize(permit, total)?;
    let name = name.to_owned();
    let (parts, permit) = run_cpu_work(text_bytes, move || (encode_response(&name, &format, result), permit)).await?;
    let json_end = (parts.len() > 1).then(|| parts[0].len());
    let content_type = if json_end.is_some() { "application/octet-stream" } else { response::JSON };
    let mut response = response::content(server, request, content_type, parts, Some(permit)).await?;
    if let Some(end) = json_end {
        response.headers_mut().insert(JSON_LENGTH_HEADER, end.into());
    }
    Ok(response)
}

async fn read_request(
    server: &EntryPoint,
    request: &HttpRequest,
    body: &mut RequestBody,
    format: &mut ResponseFormat,
) -> Result<InferenceRequest> {
    body::prepare(request, body).await?;
    let json_end = size_header(request, JSON_LENGTH_HEADER, "Inference-Header-Content-Length")?;
    require!(json_end != Some(0), Invalid, "a request needs JSON before its binary data");
    let text = body.take(json_end.unwrap_or(usize::MAX)).await?;
    let size = text.len();
    let end = json_end.unwrap_or(0);
    require!(size >= end, Invalid, "Inference-Header-Content-Length is {end}, but the body has {size} bytes");

    let json::RequestJson { id, binary, request: mut inference, binary_inputs } =
        run_cpu_work(size, move || json::parse(&text)).await??;
    *format = ResponseFormat { id, binary };
    for input in binary_inputs {
        let read = match input.kind {
            InputKind::Numbers(dtype) => {
                let tensor = read_binary_input(server, body, &input, dtype).await;
                tensor.map(|tensor| inference.inputs.push((input.name.clone(), tensor)))
            }
            InputKind::Bytes => read_bytes_input(body, &input).await.map(|bytes| inference.bytes.push(bytes)),
        };
        read.map_err(|error| error.context(format_args!("input {:?}", input.name)))?;
    }
    require!(!body.has_more().await?, Invalid, "the body goes on after the binary data of the last input");
    Ok(InferenceRequest { permit: std::mem::take(&mut body.permit), ..inference })
}

async fn read_bytes_input(body: &mut RequestBody, input: &BinaryInput) -> Result<BytesInput> {
    let needed = usize::try_from(input.bytes).unwrap_or(usize::MAX);
    let bytes = body.take(needed).await?;
    require!(bytes.len() == needed, Invalid, "the body ends after {} of its {needed} bytes", bytes.len());
    BytesInput::from_binary(input.name.clone(), &input.shape, bytes)
}

async fn read_binary_input(
    server: &EntryPoint,
    body: &mut RequestBody,
    input: &BinaryInput,
    dtype: DType,
) -> Result<Tensor> {
    let BinaryInput { ref shape, bytes, .. } = *input;
    let needed = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
    let wrong = || api_error!(Invalid, "{bytes} bytes do not fill the shape {shape:?} of {}", datatype(dtype));
    let needed = needed.filter(|&needed| needed as u64 == bytes).ok_or_else(wrong)?;
    require!(needed <= body.limit, TooLarge, "it has {needed} bytes, and the limit is {}", body.limit);
    let start = body.position();
    let tensor = if needed >= MIN_POOLED_BYTES {
        // A connection reads one request at a time, so the limit on connections bounds the buffers outside the pool.
        let buffer = server.buffers.take(needed).map_or_else(|| server.buffers.allocate(needed), Ok)?;
        let bytes = body.take_into(buffer).await?;
        Tensor::from_shared_bytes(dtype, shape.clone(), bytes.unwrap_or_default())
    } else {
        Tensor::from_bytes(dtype, &**shape, &body.take(needed).await?)
    };
    let found = body.position() - start;
    require!(found == needed, Invalid, "the body ends after {found} of its {needed} bytes");
    Ok(tensor?)
}

/// An estimate of the bytes that `data` takes as JSON.
fn text_size(data: &OutputData) -> usize {
    match data {
        OutputData::Numbers(tensor) => 3 * tensor.as_bytes().len(),
        OutputData::Texts { .. } => data.memory_bytes(),
    }
}

/// Returns the JSON, followed by each binary output.
fn encode_response(model: &str, format: &ResponseFormat, result: InferenceResult) -> Vec<Bytes> {
    let mut json = JsonWriter(Vec::with_capacity(256));
    let mut parts = vec![Bytes::new()];
    json.raw("{\"model_name\":").value(model).raw(",\"model_version\":\"").value(&result.model_version).raw("\"");
    if let Some(id) = &format.id {
        json.raw(",\"id\":").value(id);
    }
    json.raw(",\"outputs\":[");
    for (index, (output, data)) in result.outputs.into_iter().enumerate() {
        json.raw(if index == 0 { "{\"name\":" } else { ",{\"name\":" }).value(&output.name);
        json.raw(",\"datatype\":").value(data.datatype()).raw(",\"shape\":").value(data.shape());
        if output.binary.unwrap_or(format.binary) {
            let bytes = data.into_bytes();
            json.raw(",\"parameters\":{\"binary_data_size\":").value(&bytes.len()).raw("}}");
            parts.push(bytes);
        } else {
            json.raw(",\"data\":").data(&data).raw("}");
        }
    }
    json.raw("]}");
    parts[0] = json.0.into();
    parts
}

/// Appends JSON to a buffer, which cannot fail.
struct JsonWriter(Vec<u8>);

impl JsonWriter {
    fn raw(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    fn value(&mut self, value: &(impl Serialize + ?Sized)) -> &mut Self {
        let _ = serde_json::to_writer(&mut self.0, value);
        self
    }

    fn data(&mut self, data: &OutputData) -> &mut Self {
        fn all<T: Element>(tensor: &Tensor) -> &[T] {
            tensor.as_slice().unwrap_or_default()
        }
        match data {
            OutputData::Texts { texts, .. } => self.value(texts),
            OutputData::Numbers(tensor) => match tensor.dtype() {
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

    /// JSON has no NaN or infinity, so these are written bare, as Triton and Python write them.
    fn floats<T: Copy + Into<f64> + Serialize>(&mut self, data: impl Iterator<Item = T>) -> &mut Self {
        self.raw("[");
        for (index, value) in data.enumerate() {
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
