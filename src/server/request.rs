//! An inference request and its result, in the form that HTTP and gRPC share.

use std::fmt;
use std::time::{Duration, Instant};

use prost::bytes::Bytes;

use super::api_error::{Result, api_error, require};
use super::memory_limit::MemoryPermit;
use crate::Tensor;
use crate::protocol::{BYTES, datatype, tensor_bytes};
use crate::text::MAX_CALL_TEXTS;

/// The most inputs, and the most outputs, that a request may list.
pub const MAX_TENSORS: usize = 1024;
const MAX_SEQUENCE_ID_BYTES: usize = 1024;

#[derive(Default)]
pub struct InferenceRequest {
    pub inputs: Vec<(String, Tensor)>,
    pub bytes: Vec<BytesInput>,
    /// A request that lists no outputs gets all of them.
    pub outputs: Vec<OutputRequest>,
    /// Triton's priority level: 1 is the highest, and 0 is the model's default.
    pub priority: u64,
    /// The `timeout` parameter, which replaces the model's default.
    pub timeout: Option<Duration>,
    /// The time until the client's gRPC deadline. This can only shorten the model's default.
    pub grpc_timeout: Option<Duration>,
    pub sequence_id: Option<SequenceId>,
    pub starts_sequence: bool,
    pub ends_sequence: bool,
    /// Held until the inputs are in the model's queue, which has a limit of its own.
    pub permit: MemoryPermit,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

/// Where a request stands in its sequence.
pub struct SequenceStep {
    pub id: SequenceId,
    pub starts: bool,
    pub ends: bool,
}

/// The value of one of a request's parameters.
#[derive(Clone, Copy)]
pub enum ParameterValue<'a> {
    Unsigned(u64),
    Flag(bool),
    Text(&'a str),
    Other,
}

/// An input of the type `BYTES`. Each element is one text or one picture, whatever the shape.
pub struct BytesInput {
    pub name: String,
    pub items: Vec<Bytes>,
}

impl BytesInput {
    pub fn new(name: String, shape: &[usize], items: Vec<Bytes>) -> Result<Self> {
        let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
        require!(count == Some(items.len()), Invalid, "its {} values do not fill the shape {shape:?}", items.len());
        Ok(Self { name, items })
    }

    /// Reads the protocol's binary form, in which each element follows its length as a little-endian `u32`.
    pub fn from_binary(name: String, shape: &[usize], mut bytes: Bytes) -> Result<Self> {
        let mut items = Vec::new();
        while !bytes.is_empty() {
            require!(items.len() < MAX_CALL_TEXTS, Invalid, "there are more than {MAX_CALL_TEXTS} values");
            let length = bytes.first_chunk().map(|&length| u32::from_le_bytes(length) as usize);
            let length = length.filter(|&length| length <= bytes.len() - 4);
            let length = length.ok_or_else(|| api_error!(Invalid, "its data ends inside value {}", items.len()))?;
            items.push(bytes.split_to(4 + length).slice(4..));
        }
        Self::new(name, shape, items)
    }
}

#[derive(Default)]
pub struct OutputRequest {
    pub name: String,
    /// The number of top classes to return in place of the values, or 0 for the values.
    pub top_k: u64,
    /// Over HTTP, true sends this output as binary data and false as JSON.
    pub binary: Option<bool>,
}

pub struct InferenceResult {
    pub model_version: u64,
    pub outputs: Vec<(OutputRequest, OutputData)>,
}

pub enum OutputData {
    Numbers(Tensor),
    /// A tensor of strings, which only the classification extension produces.
    Texts {
        shape: Vec<usize>,
        texts: Vec<String>,
    },
}

impl InferenceRequest {
    /// The end of the shorter of the request's two timeouts.
    pub fn deadline(&self, arrived: Instant) -> Option<Instant> {
        arrived.checked_add(self.timeout.into_iter().chain(self.grpc_timeout).min()?)
    }

    /// Takes the parameters of a sequence, if the request is a step of one.
    pub fn take_step(&mut self) -> Option<SequenceStep> {
        Some(SequenceStep { id: self.sequence_id.take()?, starts: self.starts_sequence, ends: self.ends_sequence })
    }

    pub fn set_parameter(&mut self, key: &str, value: ParameterValue) -> Result<()> {
        match key {
            "priority" => self.priority = value.unsigned(key)?,
            "timeout" => {
                let microseconds = value.unsigned(key)?;
                self.timeout = (microseconds > 0).then(|| Duration::from_micros(microseconds));
            }
            "sequence_id" => self.sequence_id = SequenceId::parse(value)?,
            "sequence_start" => self.starts_sequence = value.flag(key)?,
            "sequence_end" => self.ends_sequence = value.flag(key)?,
            _ => {}
        }
        Ok(())
    }
}

impl OutputRequest {
    pub fn set_parameter(&mut self, key: &str, value: ParameterValue) -> Result<()> {
        require!(key != "shared_memory_region", Invalid, "shared memory is not supported");
        if key == "classification" {
            self.top_k = value.unsigned(key)?;
        }
        Ok(())
    }
}

impl ParameterValue<'_> {
    pub fn unsigned(self, key: &str) -> Result<u64> {
        let Self::Unsigned(number) = self else {
            return Err(api_error!(Invalid, "the parameter \"{key}\" must be a whole number from 0 up"));
        };
        Ok(number)
    }

    fn flag(self, key: &str) -> Result<bool> {
        let Self::Flag(flag) = self else {
            return Err(api_error!(Invalid, "the parameter \"{key}\" must be true or false"));
        };
        Ok(flag)
    }
}

impl SequenceId {
    /// 0 and the empty string stand for no sequence.
    fn parse(value: ParameterValue) -> Result<Option<Self>> {
        match value {
            ParameterValue::Unsigned(0) | ParameterValue::Text("") => Ok(None),
            ParameterValue::Unsigned(number) => Ok(Some(Self::Number(number))),
            ParameterValue::Text(text) if text.len() <= MAX_SEQUENCE_ID_BYTES => Ok(Some(Self::Text(text.into()))),
            _ => Err(api_error!(
                Invalid,
                "\"sequence_id\" must be a whole number from 0 up, or a string of at most {MAX_SEQUENCE_ID_BYTES} bytes"
            )),
        }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Text(text) => write!(f, "{text:?}"),
        }
    }
}

impl OutputData {
    pub fn datatype(&self) -> &'static str {
        if let Self::Numbers(tensor) = self { datatype(tensor.dtype()) } else { BYTES }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Numbers(tensor) => tensor.shape(),
            Self::Texts { shape, .. } => shape,
        }
    }

    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Numbers(tensor) => tensor.as_bytes().len(),
            Self::Texts { texts, .. } => texts.iter().map(|text| size_of::<String>() + text.len()).sum(),
        }
    }

    /// The protocol's binary form, in which each string follows its length as a little-endian `u32`.
    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Numbers(tensor) => tensor_bytes(tensor),
            Self::Texts { texts, .. } => {
                let mut bytes = Vec::new();
                for text in &texts {
                    bytes.extend_from_slice(&(text.len() as u32).to_le_bytes());
                    bytes.extend_from_slice(text.as_bytes());
                }
                bytes.into()
            }
        }
    }
}
