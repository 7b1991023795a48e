//! The messages of an inference over gRPC.

use std::collections::BTreeMap;

use prost::Message;
use prost::bytes::Bytes;

use super::types::{parse_datatype, parse_shape};
use crate::error::{bail, ensure, error};
use crate::{DType, Element, Result, Tensor};

#[derive(Clone, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct InferRequest {
    #[prost(string, tag = "1")]
    pub model_name: String,
    #[prost(string, tag = "2")]
    pub model_version: String,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    #[prost(message, repeated, tag = "5")]
    pub inputs: Vec<InferTensor>,
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<RequestedOutput>,
    #[prost(bytes = "bytes", repeated, tag = "7")]
    pub raw_input_contents: Vec<Bytes>,
}

#[derive(Clone, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct InferResponse {
    #[prost(string, tag = "1")]
    pub model_name: String,
    #[prost(string, tag = "2")]
    pub model_version: String,
    #[prost(string, tag = "3")]
    pub id: String,
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<InferTensor>,
    #[prost(bytes = "bytes", repeated, tag = "6")]
    pub raw_output_contents: Vec<Bytes>,
}

#[derive(Clone, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct StreamResponse {
    #[prost(string, tag = "1")]
    pub error_message: String,
    #[prost(message, optional, tag = "2")]
    pub infer_response: Option<InferResponse>,
}

/// An input or an output. Its elements are in `contents`, or else among the message's raw contents.
#[derive(Clone, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct InferTensor {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub datatype: String,
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
    #[prost(message, optional, tag = "5")]
    pub contents: Option<TensorContents>,
}

#[derive(Clone, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct TensorContents {
    #[prost(bool, repeated, tag = "1")]
    pub bools: Vec<bool>,
    /// Holds `INT8` as well as `INT32`.
    #[prost(int32, repeated, tag = "2")]
    pub ints: Vec<i32>,
    #[prost(int64, repeated, tag = "3")]
    pub longs: Vec<i64>,
    /// Holds `UINT8`.
    #[prost(uint32, repeated, tag = "4")]
    pub unsigned: Vec<u32>,
    #[prost(float, repeated, tag = "6")]
    pub floats: Vec<f32>,
    #[prost(double, repeated, tag = "7")]
    pub doubles: Vec<f64>,
    /// Holds `BYTES`.
    #[prost(bytes = "bytes", repeated, tag = "8")]
    pub strings: Vec<Bytes>,
}

#[derive(Clone, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct RequestedOutput {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "string, message", tag = "2")]
    pub parameters: BTreeMap<String, Parameter>,
}

/// A protobuf `oneof`: exactly one field is set.
#[derive(Clone, PartialEq, Message)]
#[cfg_attr(not(feature = "testing"), prost(skip_debug))]
pub struct Parameter {
    #[prost(bool, optional, tag = "1")]
    pub flag: Option<bool>,
    #[prost(int64, optional, tag = "2")]
    pub signed: Option<i64>,
    #[prost(string, optional, tag = "3")]
    pub text: Option<String>,
    #[prost(uint64, optional, tag = "5")]
    pub unsigned: Option<u64>,
}

impl InferTensor {
    /// Builds the tensor from its `raw` contents if the message has them, and otherwise from its typed `contents`.
    pub fn take_tensor(&mut self, raw: Option<&[u8]>) -> Result<Tensor> {
        fn narrow<T: Element + TryFrom<S>, S>(values: Vec<S>) -> Result<Vec<T>> {
            let values: Result<_, _> = values.into_iter().map(T::try_from).collect();
            values.map_err(|_| error!(InvalidInput, "a value is outside the range of {}", T::DTYPE))
        }
        let (dtype, shape) = self.type_and_shape(raw.is_some())?;
        if let Some(bytes) = raw {
            return Tensor::from_bytes(dtype, shape, bytes);
        }
        let contents = self.contents.take().unwrap_or_default();
        match dtype {
            DType::F32 => Tensor::new(shape, contents.floats),
            DType::F64 => Tensor::new(shape, contents.doubles),
            DType::I64 => Tensor::new(shape, contents.longs),
            DType::I32 => Tensor::new(shape, contents.ints),
            DType::I8 => Tensor::new(shape, narrow::<i8, _>(contents.ints)?),
            DType::U8 => Tensor::new(shape, narrow::<u8, _>(contents.unsigned)?),
            DType::Bool => Tensor::new(shape, contents.bools),
            DType::F16 => bail!(InvalidInput, "FP16 must be sent as raw contents"),
        }
    }

    /// Builds the tensor on its `raw` contents, which it keeps in memory.
    pub fn share_tensor(&self, raw: Bytes) -> Result<Tensor> {
        let (dtype, shape) = self.type_and_shape(true)?;
        Tensor::from_shared_bytes(dtype, shape, raw)
    }

    fn type_and_shape(&self, is_raw: bool) -> Result<(DType, Vec<usize>)> {
        let dtype = parse_datatype(&self.datatype)?;
        let shape = parse_shape(&self.shape)?;
        let has_both = is_raw && self.contents.as_ref().is_some_and(|contents| contents.encoded_len() > 0);
        ensure!(!has_both, InvalidInput, "it has contents, and raw contents too");
        Ok((dtype, shape))
    }
}
