//! A pass over a file's framing that allocates nothing. Two bytes of protobuf can decode to hundreds, so the limits are
//! checked here first. It is also what tells a truncated file from a foreign one.

use super::proto::*;
use crate::error::{Error, Result, error};
use crate::format::limits;
use crate::format::protobuf::{Fault, next_field};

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
            let field = next_field(&mut bytes).map_err(|fault| self.explain(fault, kind))?;
            if !field.is_delimited {
                continue;
            }
            let (inner, memory) = kind.field(field.tag);
            self.memory += memory;
            limits::check_structure(self.memory)?;
            self.nodes += usize::from(inner == Some(Message::Node));
            limits::check_nodes(self.nodes)?;
            if let Some(inner) = inner {
                limits::check_nesting(graphs.saturating_sub(1))?;
                self.message(inner, field.contents, graphs + usize::from(inner == Message::Graph))?;
            }
        }
        Ok(())
    }

    fn explain(&self, fault: Fault, kind: Message) -> Error {
        match (fault, kind) {
            _ if !self.starts_as_onnx => error!(InvalidModel, "the file is not an ONNX model"),
            (Fault::Overrun, Message::Model) => error!(InvalidModel, "the file is truncated: it ends inside a field"),
            _ => error!(InvalidModel, "the file is damaged: it is not well-formed protobuf"),
        }
    }
}
