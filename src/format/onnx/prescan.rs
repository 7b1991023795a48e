//! Checks an ONNX file against the limits before it is decoded, without allocating.
//!
//! Two bytes of protobuf can decode to hundreds, so decoding first could exhaust memory. The pass also tells a
//! truncated file from a file of another format.

use super::proto::*;
use crate::error::{Error, Result, error};
use crate::format::limits;
use crate::format::protobuf::{WireError, next_field};

#[derive(Clone, Copy, PartialEq)]
enum MessageKind {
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

impl MessageKind {
    /// For field `tag`: the message to descend into, if that has repeated fields, and the field's decoded size in
    /// bytes.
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
    // Exporters write `ir_version`, which is field 1, first.
    let starts_as_onnx = bytes.starts_with(&[0x08]);
    OnnxPrescan { nodes: 0, memory: 0, starts_as_onnx }.message(MessageKind::Model, bytes, 0)
}

struct OnnxPrescan {
    nodes: usize,
    memory: usize,
    starts_as_onnx: bool,
}

impl OnnxPrescan {
    /// `graphs` is the number of enclosing graphs. Limiting it bounds the recursion.
    fn message(&mut self, kind: MessageKind, mut bytes: &[u8], graphs: usize) -> Result<()> {
        while !bytes.is_empty() {
            let field = next_field(&mut bytes).map_err(|fault| self.explain(fault, kind))?;
            if !field.is_delimited {
                continue;
            }
            let (inner, memory) = kind.field(field.tag);
            self.memory += memory;
            limits::check_structure(self.memory)?;
            self.nodes += usize::from(inner == Some(MessageKind::Node));
            limits::check_nodes(self.nodes)?;
            if let Some(inner) = inner {
                limits::check_nesting(graphs.saturating_sub(1))?;
                self.message(inner, field.contents, graphs + usize::from(inner == MessageKind::Graph))?;
            }
        }
        Ok(())
    }

    fn explain(&self, fault: WireError, kind: MessageKind) -> Error {
        match (fault, kind) {
            _ if !self.starts_as_onnx => error!(InvalidModel, "the file is not an ONNX model"),
            (WireError::Overrun, MessageKind::Model) => {
                error!(InvalidModel, "the file is truncated: it ends inside a field")
            }
            _ => error!(InvalidModel, "the file is damaged: it is not well-formed protobuf"),
        }
    }
}
