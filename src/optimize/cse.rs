//! Common subexpression elimination (CSE): merges equal nodes, and equal results of shape arithmetic however they are
//! written.

use std::collections::HashMap;

use super::editor::GraphEditor;
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::graph::{Contents, Dim, Node, Op, ValueId};
use crate::tensor::{DType, Tensor};

/// Constants up to this size are compared by their contents.
const SMALL_BYTES: usize = 256;

pub struct SubexpressionEliminator {
    seen: HashMap<ExpressionKey, ValueId>,
    /// For each symbol, a value and its axis from which the size can be read.
    sources: HashMap<Dim, (ValueId, usize)>,
}

#[derive(PartialEq, Eq, Hash)]
enum ExpressionKey {
    /// An operator as it prints, which shows every attribute exactly, its precision and its inputs.
    Node(String, Precision, Vec<Option<ExpressionKey>>),
    Dims(DType, Vec<usize>, Vec<Dim>),
    Constant(DType, Vec<usize>, Vec<u8>),
    Value(ValueId),
}

impl SubexpressionEliminator {
    pub fn new(editor: &GraphEditor) -> Self {
        let mut sources = HashMap::new();
        for input in editor.inputs() {
            for (axis, &dim) in editor.shape(input).unwrap_or_default().iter().enumerate() {
                sources.insert(dim, (input, axis));
            }
        }
        Self { seen: HashMap::new(), sources }
    }

    pub fn rewrite(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let key = key(editor, node)?;
        if let Some(earlier) = self.seen.get(&key).and_then(|&earlier| editor.surviving(earlier)) {
            return Some(earlier);
        }
        self.seen.insert(key, node.outputs[0]);
        matches!(node.op, Op::Shape).then(|| self.read_shape_elsewhere(editor, node))?
    }

    /// Takes a shape's sizes from inputs, or from values whose shapes are read anyway. A value that a `Shape` reads
    /// cannot be fused away.
    fn read_shape_elsewhere(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let x = node.input(0)?;
        let dims = editor.shape(x)?.to_vec();
        let mut is_source = false;
        for (axis, &dim) in dims.iter().enumerate().filter(|(_, dim)| dim.size().is_none()) {
            let known = self.sources.get(&dim).filter(|(source, _)| editor.readers(*source) > 0);
            let source = known.copied().unwrap_or((x, axis));
            self.sources.insert(dim, source);
            is_source |= source.0 == x;
        }
        if is_source {
            return None;
        }
        let size = |dim: &Dim| {
            if let Some(size) = dim.value() {
                return Some(editor.add_constant(Tensor::vector(vec![size])));
            }
            let &(source, axis) = self.sources.get(dim)?;
            let inputs =
                [editor.add(node, Op::Shape, &[source])?, editor.add_constant(Tensor::vector(vec![axis as i64]))];
            editor.add(node, Op::Gather { axis: 0 }, &inputs)
        };
        let sizes: Vec<_> = dims.iter().map(size).collect_small::<Option<_>>()?;
        editor.add(node, Op::Concat { axis: 0 }, &sizes)
    }
}

fn key(editor: &GraphEditor, node: &Node) -> Option<ExpressionKey> {
    let output = editor.fact(node.outputs[0]);
    let operand = |value| match editor.constant(value) {
        Some(tensor) if tensor.as_bytes().len() <= SMALL_BYTES && !tensor.is_encoded() => {
            ExpressionKey::Constant(tensor.dtype(), tensor.shape().to_vec(), tensor.as_bytes().to_vec())
        }
        _ => ExpressionKey::Value(value),
    };
    match (&node.op, &output.contents) {
        (Op::If { .. } | Op::Loop { .. } | Op::Random { seed: None }, _) => None,
        // Other symbols are new each time, even for equal nodes.
        (_, Contents::Dims(dims)) if dims.iter().all(|dim| dim.is_size() || dim.value().is_some()) => {
            Some(ExpressionKey::Dims(output.dtype, output.sizes()?, dims.clone()))
        }
        (op, _) => {
            let inputs = node.inputs.iter().map(|input| input.map(operand)).collect_small();
            // Integers are the same in any precision.
            let precision = if output.dtype.is_float() { node.precision } else { Precision::F32 };
            Some(ExpressionKey::Node(format!("{op:?}"), precision, inputs))
        }
    }
}
