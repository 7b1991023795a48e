//! A pass over a file's framing that allocates nothing. Two bytes of protobuf can decode to hundreds, so the limits are
//! checked here first. It is also what tells a truncated file from a foreign one.

use prost::encoding::decode_varint;

use super::proto::*;
use crate::error::{Error, Result, error};
use crate::format::limits;

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

impl Message {
    /// The message in field `tag`, if it has repeated fields of its own, and the memory that the field takes decoded.
    fn field(self, tag: u64) -> (Option<Self>, usize) {
        match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => (Some(Self::Graph), size_of::<GraphProto>()),
            (Self::Model, 25) => (Some(Self::Function), size_of::<FunctionProto>()),
            (Self::Graph, 1) | (Self::Function, 7) => (Some(Self::Node), size_of::<NodeProto>()),
            (Self::Node, 5) | (Self::Function, 11) => (Some(Self::Attribute), size_of::<AttributeProto>()),
            (Self::Graph | Self::Attribute, 5) => (Some(Self::Tensor), size_of::<TensorProto>()),
            (Self::Graph, 11 | 12) => (Some(Self::ValueInfo), size_of::<ValueInfoProto>()),
            (Self::ValueInfo, 2) => (Some(Self::Type), 0),
            (Self::Type, 1) => (Some(Self::TensorType), 0),
            (Self::TensorType, 2) => (Some(Self::Shape), 0),
            _ => (None, size_of::<StringEntry>()),
        }
    }
}

pub fn check(bytes: &[u8]) -> Result<()> {
    // Writers put the format's version first.
    Scan { nodes: 0, memory: 0, starts_as_onnx: bytes.starts_with(&[0x08]) }.message(Message::Model, bytes, 0)
}

struct Scan {
    nodes: usize,
    memory: usize,
    starts_as_onnx: bool,
}

impl Scan {
    /// `graphs` counts the graphs around `bytes`, and so bounds the recursion.
    fn message(&mut self, kind: Message, mut bytes: &[u8], graphs: usize) -> Result<()> {
        while !bytes.is_empty() {
            let key = decode_varint(&mut bytes).map_err(|_| self.overrun(kind))?;
            let mut varint = || decode_varint(&mut bytes).map_err(|_| self.overrun(kind));
            let length = match key & 7 {
                0 => varint().map(|_| 0)?,
                1 => 8,
                2 => usize::try_from(varint()?).unwrap_or(usize::MAX),
                5 => 4,
                _ => return Err(self.damage()),
            };
            let (field, rest) = bytes.split_at_checked(length).ok_or_else(|| self.overrun(kind))?;
            bytes = rest;
            if key & 7 != 2 {
                continue;
            }
            let (inner, memory) = kind.field(key >> 3);
            self.memory += memory;
            limits::check_structure(self.memory)?;
            self.nodes += usize::from(inner == Some(Message::Node));
            limits::check_nodes(self.nodes)?;
            if let Some(inner) = inner {
                limits::check_nesting(graphs.saturating_sub(1))?;
                self.message(inner, field, graphs + usize::from(inner == Message::Graph))?;
            }
        }
        Ok(())
    }

    /// A field runs past the end of its message.
    fn overrun(&self, kind: Message) -> Error {
        match kind {
            Message::Model if self.starts_as_onnx => {
                error!(InvalidModel, "the file is truncated: it ends inside a field")
            }
            _ => self.damage(),
        }
    }

    fn damage(&self) -> Error {
        match self.starts_as_onnx {
            true => error!(InvalidModel, "the file is damaged: it is not well-formed protobuf"),
            false => error!(InvalidModel, "the file is not an ONNX model"),
        }
    }
}
