//! The protobuf messages of a `.pdmodel` that inference needs, and a pass that checks the limits before decoding.
#![allow(missing_docs)]

use prost::Message;

use crate::error::{Result, error};
use crate::format::limits;
use crate::format::protobuf::{WireField, next_field};

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct ProgramDesc {
    #[prost(message, repeated, tag = "1")]
    pub blocks: Vec<BlockDesc>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct BlockDesc {
    #[prost(message, repeated, tag = "3")]
    pub variables: Vec<VarDesc>,
    #[prost(message, repeated, tag = "4")]
    pub operations: Vec<OpDesc>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct VarDesc {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub kind: Option<VarType>,
    #[prost(bool, tag = "3")]
    pub persistable: bool,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct VarType {
    #[prost(message, optional, tag = "3")]
    pub dense: Option<DenseTensorType>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct DenseTensorType {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorDesc>,
}

/// A tensor's type and shape. This message also precedes each weight in a `.pdiparams`.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct TensorDesc {
    #[prost(int64, tag = "1")]
    pub element: i64,
    #[prost(int64, repeated, packed = "false", tag = "2")]
    pub sizes: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct OpDesc {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<NamedOperand>,
    #[prost(message, repeated, tag = "2")]
    pub outputs: Vec<NamedOperand>,
    #[prost(string, tag = "3")]
    pub kind: String,
    #[prost(message, repeated, tag = "4")]
    pub attributes: Vec<OpAttr>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct NamedOperand {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, repeated, tag = "2")]
    pub variables: Vec<String>,
}

/// One field besides the name is set, or none for an empty list. Lists of strings (stack traces) are skipped.
#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct OpAttr {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(int64, repeated, packed = "false", tag = "3")]
    pub int: Vec<i64>,
    #[prost(float, repeated, packed = "false", tag = "4")]
    pub float: Vec<f32>,
    #[prost(bytes = "vec", optional, tag = "5")]
    pub text: Option<Vec<u8>>,
    #[prost(int64, repeated, packed = "false", tag = "6")]
    pub ints: Vec<i64>,
    #[prost(float, repeated, packed = "false", tag = "7")]
    pub floats: Vec<f32>,
    #[prost(int64, repeated, packed = "false", tag = "10")]
    pub flag: Vec<i64>,
    #[prost(int64, repeated, packed = "false", tag = "11")]
    pub flags: Vec<i64>,
    #[prost(int64, optional, tag = "12")]
    pub block: Option<i64>,
    #[prost(int64, repeated, packed = "false", tag = "13")]
    pub long: Vec<i64>,
    #[prost(int64, repeated, packed = "false", tag = "15")]
    pub longs: Vec<i64>,
    #[prost(double, repeated, packed = "false", tag = "16")]
    pub doubles: Vec<f64>,
    #[prost(string, repeated, tag = "17")]
    pub variable: Vec<String>,
    #[prost(string, repeated, tag = "18")]
    pub variables: Vec<String>,
    #[prost(double, repeated, packed = "false", tag = "19")]
    pub double: Vec<f64>,
    #[prost(message, repeated, tag = "20")]
    pub scalar: Vec<ScalarAttr>,
    #[prost(message, repeated, tag = "21")]
    pub scalars: Vec<ScalarAttr>,
}

#[derive(Clone, PartialEq, Message)]
#[prost(skip_debug)]
pub struct ScalarAttr {
    #[prost(bool, optional, tag = "2")]
    pub flag: Option<bool>,
    #[prost(int64, optional, tag = "3")]
    pub int: Option<i64>,
    #[prost(double, optional, tag = "4")]
    pub float: Option<f64>,
}

/// The kinds of message that hold repeated fields.
#[derive(Clone, Copy, PartialEq)]
enum MessageLevel {
    ProgramDesc,
    BlockDesc,
    VarDesc,
    VarType,
    DenseTensorType,
    TensorDesc,
    OpDesc,
    NamedOperand,
    OpAttr,
}

/// The totals of the pass that checks the limits. Two bytes of protobuf can decode to hundreds.
#[derive(Default)]
struct PdmodelPrescan {
    operations: usize,
    memory: usize,
}

pub(super) fn decode(bytes: &[u8]) -> Result<ProgramDesc> {
    PdmodelPrescan::default().message(MessageLevel::ProgramDesc, bytes)?;
    ProgramDesc::decode(bytes).map_err(|cause| error!(InvalidModel, "not a valid Paddle program: {cause}"))
}

impl PdmodelPrescan {
    fn message(&mut self, level: MessageLevel, mut bytes: &[u8]) -> Result<()> {
        let broken = || match level {
            MessageLevel::ProgramDesc => error!(InvalidModel, "the file is truncated, or is not a Paddle program"),
            _ => error!(InvalidModel, "the file is damaged: it is not well-formed protobuf"),
        };
        while !bytes.is_empty() {
            let WireField { tag, contents: field, .. } = next_field(&mut bytes).map_err(|_| broken())?;
            let (inner, memory) = match (level, tag) {
                (MessageLevel::ProgramDesc, 1) => (Some(MessageLevel::BlockDesc), size_of::<BlockDesc>()),
                (MessageLevel::BlockDesc, 3) => (Some(MessageLevel::VarDesc), size_of::<VarDesc>()),
                (MessageLevel::BlockDesc, 4) => (Some(MessageLevel::OpDesc), size_of::<OpDesc>()),
                (MessageLevel::VarDesc, 2) => (Some(MessageLevel::VarType), 0),
                (MessageLevel::VarType, 3) => (Some(MessageLevel::DenseTensorType), 0),
                (MessageLevel::DenseTensorType, 1) => (Some(MessageLevel::TensorDesc), 0),
                (MessageLevel::OpDesc, 1 | 2) => (Some(MessageLevel::NamedOperand), size_of::<NamedOperand>()),
                (MessageLevel::OpDesc, 4) => (Some(MessageLevel::OpAttr), size_of::<OpAttr>()),
                (MessageLevel::OpAttr, 8) => (None, 0),
                // Each byte of a packed list may be a number.
                (MessageLevel::TensorDesc | MessageLevel::OpAttr, _) => {
                    (None, size_of::<ScalarAttr>() + 8 * field.len())
                }
                _ => (None, size_of::<String>() + field.len()),
            };
            self.memory = self.memory.saturating_add(memory);
            self.operations += usize::from(inner == Some(MessageLevel::OpDesc));
            limits::check_structure(self.memory)?;
            limits::check_nodes(self.operations)?;
            inner.map_or(Ok(()), |inner| self.message(inner, field))?;
        }
        Ok(())
    }
}
