//! A streaming parser for the JSON of an inference request. Each input's numbers go straight into its tensor.

use std::str::FromStr;

use jiter::{Jiter, JiterError, Peek};
use prost::bytes::Bytes;

use crate::protocol::{BYTES, MAX_RANK, datatype, parse_datatype, parse_shape};
use crate::server::api_error::{ApiError, Result, api_error, require};
use crate::server::body_reader::MAX_SMALL_BODY;
use crate::server::request::{BytesInput, InferenceRequest, MAX_TENSORS, OutputRequest, ParameterValue};
use crate::text::MAX_CALL_TEXTS;
use crate::{DType, Element, Tensor, f16};

#[derive(Default)]
pub struct RequestJson {
    pub id: Option<String>,
    /// True if outputs are sent as binary data unless they say otherwise.
    pub binary: bool,
    /// Does not yet have the `binary_inputs`.
    pub request: InferenceRequest,
    pub binary_inputs: Vec<BinaryInput>,
}

/// An input whose bytes follow the JSON.
pub struct BinaryInput {
    pub name: String,
    pub kind: InputKind,
    pub shape: Vec<usize>,
    pub bytes: u64,
}

#[derive(Clone, Copy)]
pub enum InputKind {
    Numbers(DType),
    Bytes,
}

enum InputData {
    Numbers(Tensor),
    Bytes(Vec<Bytes>),
}

impl From<JiterError> for ApiError {
    fn from(error: JiterError) -> Self {
        api_error!(Invalid, "the JSON is wrong at byte {}: {}", error.index, error.error_type)
    }
}

pub fn parse(text: &[u8]) -> Result<RequestJson> {
    let json = &mut Jiter::new(text).with_allow_inf_nan();
    let mut parsed = RequestJson::default();
    let mut has_inputs = false;
    read_object(json, |json, key| {
        match key {
            "id" => {
                let id = json.next_str()?;
                require!(id.len() <= MAX_SMALL_BODY, TooLarge, "the request's \"id\" has over {MAX_SMALL_BODY} bytes");
                parsed.id = Some(id.into());
            }
            "parameters" => read_object(json, |json, key| match key {
                "binary_data_output" => Ok(json.next_bool().map(|binary| parsed.binary = binary)?),
                _ => parsed.request.set_parameter(key, parameter_value(json)?),
            })?,
            "inputs" => {
                require!(!std::mem::replace(&mut has_inputs, true), Invalid, "\"inputs\" is there twice");
                read_array(json, "inputs", MAX_TENSORS, |json| read_input(json, &mut parsed))?;
            }
            "outputs" => {
                parsed.request.outputs.clear();
                read_array(json, "outputs", MAX_TENSORS, |json| {
                    read_output(json).map(|output| parsed.request.outputs.push(output))
                })?;
            }
            _ => json.next_skip()?,
        }
        Ok(())
    })?;
    json.finish()?;
    require!(has_inputs, Invalid, "the request has no \"inputs\"");
    Ok(parsed)
}

fn read_input(json: &mut Jiter, parsed: &mut RequestJson) -> Result<()> {
    let mut name = None::<String>;
    let mut dtype = None;
    let mut shape = None;
    let mut bytes = None;
    // `data` may come before `datatype`. A copy of the parser then marks the place, and the data is read at the end.
    let mut values = None;
    let mut skipped = None;
    let read = read_object(json, |json, key| {
        match (key, dtype) {
            ("name", _) => name = Some(json.next_str()?.into()),
            ("datatype", None) => {
                dtype = Some(match json.next_str()? {
                    BYTES => InputKind::Bytes,
                    name => InputKind::Numbers(parse_datatype(name)?),
                });
            }
            ("shape", _) => {
                let mut sizes = Vec::new();
                read_array(json, "axes", MAX_RANK, |json| {
                    let next = json.peek()?;
                    integer(json, next).map(|size| sizes.push(size))
                })?;
                shape = Some(parse_shape(&sizes)?);
            }
            ("parameters", _) => read_object(json, |json, key| {
                require!(key != "shared_memory_region", Invalid, "shared memory is not supported");
                let value = parameter_value(json)?;
                if key == "binary_data_size" {
                    bytes = Some(value.unsigned(key)?);
                }
                Ok(())
            })?,
            ("data", Some(dtype)) => values = Some(read_data(json, dtype)?),
            ("data", None) => {
                skipped = Some(json.clone());
                json.next_skip()?;
            }
            _ => json.next_skip()?,
        }
        Ok(())
    });
    let finished = read.and_then(|()| {
        let lacks = |key| api_error!(Invalid, "it has no \"{key}\"");
        let name = name.clone().ok_or_else(|| lacks("name"))?;
        let dtype = dtype.ok_or_else(|| lacks("datatype"))?;
        let shape = shape.ok_or_else(|| lacks("shape"))?;
        if let (None, Some(mut json)) = (&values, skipped) {
            values = Some(read_data(&mut json, dtype)?);
        }
        match (values, bytes) {
            (Some(InputData::Bytes(items)), None) => parsed.request.bytes.push(BytesInput::new(name, &shape, items)?),
            (Some(InputData::Numbers(values)), None) => {
                let wrong = |_| api_error!(Invalid, "its {} values do not fill the shape {shape:?}", values.len());
                parsed.request.inputs.push((name, values.reshape(&*shape).map_err(wrong)?));
            }
            (None, Some(bytes)) => parsed.binary_inputs.push(BinaryInput { name, kind: dtype, shape, bytes }),
            _ => return Err(api_error!(Invalid, "it needs either \"data\" or the parameter \"binary_data_size\"")),
        }
        Ok(())
    });
    finished.map_err(|error| error.context(name.map_or("an input".into(), |name| format!("input {name:?}"))))
}

fn read_output(json: &mut Jiter) -> Result<OutputRequest> {
    let mut output = OutputRequest::default();
    read_object(json, |json, key| match key {
        "name" => Ok(json.next_str().map(|name| output.name = name.into())?),
        "parameters" => read_object(json, |json, key| match key {
            "binary_data" => Ok(json.next_bool().map(|binary| output.binary = Some(binary))?),
            _ => output.set_parameter(key, parameter_value(json)?),
        }),
        _ => Ok(json.next_skip()?),
    })?;
    Ok(output)
}

/// Reads an input's values as a flat vector, however deeply they are nested.
fn read_data(json: &mut Jiter, kind: InputKind) -> Result<InputData> {
    let InputKind::Numbers(dtype) = kind else {
        let text = |json: &mut Jiter, _| Ok(Bytes::copy_from_slice(json.next_str()?.as_bytes()));
        return flatten_values(json, MAX_CALL_TEXTS, text).map(InputData::Bytes);
    };
    read_numbers(json, dtype).map(InputData::Numbers)
}

fn read_numbers(json: &mut Jiter, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::F32 => flatten(json, |json, next| Ok(json.known_float(next)? as f32)),
        DType::F16 => flatten(json, |json, next| Ok(f16::from_f64(json.known_float(next)?))),
        DType::F64 => flatten(json, |json, next| Ok(json.known_float(next)?)),
        DType::I64 => flatten(json, integer::<i64>),
        DType::I32 => flatten(json, integer::<i32>),
        DType::I8 => flatten(json, integer::<i8>),
        DType::U8 => flatten(json, integer::<u8>),
        DType::Bool => flatten(json, boolean),
    }
}

/// Accepts a number too.
fn boolean(json: &mut Jiter, next: Peek) -> Result<bool> {
    if next.is_num() { Ok(integer::<u8>(json, next)? != 0) } else { Ok(json.known_bool(next)?) }
}

/// Parses the digits itself, because jiter's own integers stop short of 19 digits.
fn integer<T: Element + FromStr>(json: &mut Jiter, next: Peek) -> Result<T> {
    let text = str::from_utf8(json.known_number_bytes(next)?).unwrap_or_default();
    text.parse().map_err(|_| api_error!(Invalid, "{text} is not a whole number in the range of {}", datatype(T::DTYPE)))
}

fn flatten<T: Element>(json: &mut Jiter, read: impl Fn(&mut Jiter, Peek) -> Result<T>) -> Result<Tensor> {
    flatten_values(json, usize::MAX, read).map(Tensor::vector)
}

fn flatten_values<T>(json: &mut Jiter, limit: usize, read: impl Fn(&mut Jiter, Peek) -> Result<T>) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let mut depth = 0;
    let mut next = Some(json.peek()?);
    loop {
        match next {
            Some(Peek::Array) => {
                depth += 1;
                require!(depth <= MAX_RANK, Invalid, "its data is nested more than {MAX_RANK} deep");
                next = json.known_array()?;
                continue;
            }
            Some(_) if values.len() == limit => return Err(api_error!(Invalid, "there are more than {limit} values")),
            Some(value) => values.push(read(json, value)?),
            None => depth -= 1,
        }
        if depth == 0 {
            return Ok(values);
        }
        next = json.array_step()?;
    }
}

/// Consumes a value of any type.
fn parameter_value<'a>(json: &'a mut Jiter) -> Result<ParameterValue<'a>> {
    match json.peek()? {
        Peek::String => return Ok(ParameterValue::Text(json.known_str()?)),
        Peek::True | Peek::False => return Ok(ParameterValue::Flag(json.next_bool()?)),
        _ => {}
    }
    let start = json.current_index();
    json.next_skip()?;
    let number = str::from_utf8(json.slice_to_current(start).trim_ascii()).ok().and_then(|text| text.parse().ok());
    Ok(number.map_or(ParameterValue::Other, ParameterValue::Unsigned))
}

/// Calls `member` with each key. A member that is `null` counts as absent.
pub fn read_object<'j>(json: &mut Jiter<'j>, mut member: impl FnMut(&mut Jiter<'j>, &str) -> Result<()>) -> Result<()> {
    let mut key = String::new();
    let mut next = json.next_object()?;
    while let Some(name) = next {
        name.clone_into(&mut key);
        if json.peek()? == Peek::Null {
            json.known_null()?
        } else {
            member(json, &key)?
        }
        next = json.next_key()?;
    }
    Ok(())
}

pub fn read_array(
    json: &mut Jiter,
    what: &str,
    limit: usize,
    mut item: impl FnMut(&mut Jiter) -> Result<()>,
) -> Result<()> {
    let mut next = json.next_array()?;
    let mut count = 0;
    while next.is_some() {
        count += 1;
        require!(count <= limit, Invalid, "there are more than {limit} {what}");
        item(json)?;
        next = json.array_step()?;
    }
    Ok(())
}
