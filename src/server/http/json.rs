//! Reads the JSON of an inference request in one pass, with each input's numbers going straight into its tensor.

use std::str::FromStr;

use jiter::{Jiter, JiterError, Peek};

use crate::protocol::{MAX_RANK, datatype, parse_datatype, parse_shape};
use crate::server::failure::{Failure, Result, failure, require};
use crate::server::infer::{MOST_TENSORS, Query, Wanted, count};
use crate::server::intake::SMALL;
use crate::{DType, Element, Tensor, f16};

#[derive(Default)]
pub struct Header {
    pub id: Option<String>,
    /// Whether outputs are sent as bytes unless they say otherwise.
    pub binary: bool,
    /// Without the inputs whose bytes follow the JSON.
    pub query: Query,
    pub following: Vec<Following>,
}

pub struct Following {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub bytes: u64,
}

impl From<JiterError> for Failure {
    fn from(error: JiterError) -> Self {
        failure!(Invalid, "the JSON is wrong at byte {}: {}", error.index, error.error_type)
    }
}

pub fn parse(text: &[u8]) -> Result<Header> {
    let json = &mut Jiter::new(text).with_allow_inf_nan();
    let mut header = Header::default();
    let mut has_inputs = false;
    object(json, |json, key| {
        match key {
            "id" => {
                let id = json.next_str()?;
                require!(id.len() <= SMALL, TooLarge, "the request's \"id\" has over {SMALL} bytes");
                header.id = Some(id.into());
            }
            "parameters" => object(json, |json, key| match key {
                "binary_data_output" => Ok(json.next_bool().map(|binary| header.binary = binary)?),
                _ => header.query.set(key, whole(json)?),
            })?,
            "inputs" => {
                require!(!std::mem::replace(&mut has_inputs, true), Invalid, "\"inputs\" is there twice");
                array(json, "inputs", MOST_TENSORS, |json| input(json, &mut header))?;
            }
            "outputs" => {
                header.query.outputs.clear();
                array(json, "outputs", MOST_TENSORS, |json| output(json).map(|it| header.query.outputs.push(it)))?;
            }
            _ => json.next_skip()?,
        }
        Ok(())
    })?;
    json.finish()?;
    require!(has_inputs, Invalid, "the request has no \"inputs\"");
    Ok(header)
}

fn input(json: &mut Jiter, header: &mut Header) -> Result<()> {
    let mut name = None::<String>;
    let mut dtype = None;
    let mut shape = None;
    let mut bytes = None;
    // `data` may come before its type, and is then read afterwards.
    let mut values = None;
    let mut skipped = None;
    let read = object(json, |json, key| {
        match (key, dtype) {
            ("name", _) => name = Some(json.next_str()?.into()),
            ("datatype", None) => dtype = Some(parse_datatype(json.next_str()?)?),
            ("shape", _) => {
                let mut sizes = Vec::new();
                array(json, "axes", MAX_RANK, |json| {
                    let next = json.peek()?;
                    integer(json, next).map(|size| sizes.push(size))
                })?;
                shape = Some(parse_shape(&sizes)?);
            }
            ("parameters", _) => object(json, |json, key| {
                require!(key != "shared_memory_region", Invalid, "shared memory is not supported");
                let number = whole(json)?;
                if key == "binary_data_size" {
                    bytes = Some(count(key, number)?);
                }
                Ok(())
            })?,
            ("data", Some(dtype)) => values = Some(data(json, dtype)?),
            ("data", None) => {
                skipped = Some(json.clone());
                json.next_skip()?;
            }
            _ => json.next_skip()?,
        }
        Ok(())
    });
    let finished = read.and_then(|()| {
        let lacks = |key| failure!(Invalid, "it has no \"{key}\"");
        let name = name.clone().ok_or_else(|| lacks("name"))?;
        let dtype = dtype.ok_or_else(|| lacks("datatype"))?;
        let shape = shape.ok_or_else(|| lacks("shape"))?;
        match (values.map(Ok).or_else(|| Some(data(&mut skipped?, dtype))).transpose()?, bytes) {
            (Some(values), None) => {
                let wrong = |_| failure!(Invalid, "its {} values do not fill the shape {shape:?}", values.len());
                header.query.inputs.push((name, values.reshape(&*shape).map_err(wrong)?));
            }
            (None, Some(bytes)) => header.following.push(Following { name, dtype, shape, bytes }),
            _ => return Err(failure!(Invalid, "it needs either \"data\" or the parameter \"binary_data_size\"")),
        }
        Ok(())
    });
    finished.map_err(|failure| failure.context(name.map_or("an input".into(), |name| format!("input {name:?}"))))
}

fn output(json: &mut Jiter) -> Result<Wanted> {
    let mut wanted = Wanted::default();
    object(json, |json, key| match key {
        "name" => Ok(json.next_str().map(|name| wanted.name = name.into())?),
        "parameters" => object(json, |json, key| match key {
            "binary_data" => Ok(json.next_bool().map(|binary| wanted.binary = Some(binary))?),
            _ => wanted.set(key, whole(json)?),
        }),
        _ => Ok(json.next_skip()?),
    })?;
    Ok(wanted)
}

/// The values in a row, however they are nested.
fn data(json: &mut Jiter, dtype: DType) -> Result<Tensor> {
    match dtype {
        DType::F32 => flatten(json, |json, next| Ok(json.known_float(next)? as f32)),
        DType::F16 => flatten(json, |json, next| Ok(f16::from_f64(json.known_float(next)?))),
        DType::F64 => flatten(json, |json, next| Ok(json.known_float(next)?)),
        DType::I64 => flatten(json, integer::<i64>),
        DType::I32 => flatten(json, integer::<i32>),
        DType::I8 => flatten(json, integer::<i8>),
        DType::U8 => flatten(json, integer::<u8>),
        DType::Bool => {
            flatten(
                json,
                |json, next| {
                    if next.is_num() { Ok(integer::<u8>(json, next)? != 0) } else { Ok(json.known_bool(next)?) }
                },
            )
        }
    }
}

/// jiter's own integers stop short of 19 digits.
fn integer<T: Element + FromStr>(json: &mut Jiter, next: Peek) -> Result<T> {
    let text = str::from_utf8(json.known_number_bytes(next)?).unwrap_or_default();
    text.parse().map_err(|_| failure!(Invalid, "{text} is not a whole number in the range of {}", datatype(T::DTYPE)))
}

fn flatten<T: Element>(json: &mut Jiter, read: impl Fn(&mut Jiter, Peek) -> Result<T>) -> Result<Tensor> {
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
            Some(value) => values.push(read(json, value)?),
            None => depth -= 1,
        }
        if depth == 0 {
            return Ok(Tensor::vector(values));
        }
        next = json.array_step()?;
    }
}

/// Passes over a value of any type, and gives it if it is a whole number from 0 up.
fn whole(json: &mut Jiter) -> Result<Option<u64>> {
    let start = json.current_index();
    json.next_skip()?;
    Ok(str::from_utf8(json.slice_to_current(start).trim_ascii()).ok().and_then(|text| text.parse().ok()))
}

/// A member that is `null` counts as absent.
fn object<'j>(json: &mut Jiter<'j>, mut member: impl FnMut(&mut Jiter<'j>, &str) -> Result<()>) -> Result<()> {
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

fn array(json: &mut Jiter, what: &str, most: usize, mut item: impl FnMut(&mut Jiter) -> Result<()>) -> Result<()> {
    let mut next = json.next_array()?;
    let mut count = 0;
    while next.is_some() {
        count += 1;
        require!(count <= most, Invalid, "there are more than {most} {what}");
        item(json)?;
        next = json.array_step()?;
    }
    Ok(())
}
