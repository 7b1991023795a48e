//! Computes each thing once: equal nodes, and equal results of shape arithmetic however they are spelt.

use std::collections::HashMap;

use super::draft::Draft;
use crate::collections::CollectSmall;
use crate::device::Precision;
use crate::graph::{Contents, Dim, Node, Op, ValueId};
use crate::tensor::{DType, Tensor};

/// Constants up to this size are compared by their contents.
const SMALL_BYTES: usize = 256;

pub struct Sharing {
    seen: HashMap<Key, ValueId>,
    /// For each symbol, a value and its axis from which the size can be read.
    sources: HashMap<Dim, (ValueId, usize)>,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    /// An operator as it prints, which shows every attribute exactly, its precision and its inputs.
    Node(String, Precision, Vec<Option<Key>>),
    Dims(DType, Vec<usize>, Vec<Dim>),
    Constant(DType, Vec<usize>, Vec<u8>),
    Value(ValueId),
}

impl Sharing {
    pub fn new(draft: &Draft) -> Self {
        let axes = |input| draft.shape(input).unwrap_or_default().iter().zip(0..).map(move |(&d, at)| (d, (input, at)));
        Self { seen: HashMap::new(), sources: draft.inputs().flat_map(axes).collect_small() }
    }

    pub fn rewrite(&mut self, draft: &mut Draft, node: &Node) -> Option<ValueId> {
        let key = key(draft, node)?;
        if let Some(earlier) = self.seen.get(&key).and_then(|&earlier| draft.surviving(earlier)) {
            return Some(earlier);
        }
        self.seen.insert(key, node.outputs[0]);
        matches!(node.op, Op::Shape).then(|| self.read_shape_elsewhere(draft, node))?
    }

    /// Takes a shape's sizes from inputs, or from values whose shapes are read anyway. A value that a `Shape` reads
    /// cannot be fused away.
    fn read_shape_elsewhere(&mut self, draft: &mut Draft, node: &Node) -> Option<ValueId> {
        let x = node.input(0)?;
        let dims = draft.shape(x)?.to_vec();
        let mut is_source = false;
        for (axis, &dim) in dims.iter().enumerate().filter(|(_, dim)| dim.size().is_none()) {
            let known = self.sources.get(&dim).filter(|(source, _)| draft.readers(*source) > 0);
            let source = known.copied().unwrap_or((x, axis));
            self.sources.insert(dim, source);
            is_source |= source.0 == x;
        }
        if is_source {
            return None;
        }
        let size = |dim: &Dim| {
            if let Some(size) = dim.value() {
                return Some(draft.add_constant(Tensor::vector(vec![size])));
            }
            let &(source, axis) = self.sources.get(dim)?;
            let inputs =
                [draft.add(node, Op::Shape, &[source])?, draft.add_constant(Tensor::vector(vec![axis as i64]))];
            draft.add(node, Op::Gather { axis: 0 }, &inputs)
        };
        let sizes: Vec<_> = dims.iter().map(size).collect_small::<Option<_>>()?;
        draft.add(node, Op::Concat { axis: 0 }, &sizes)
    }
}

fn key(draft: &Draft, node: &Node) -> Option<Key> {
    let output = draft.fact(node.outputs[0]);
    let operand = |value| match draft.constant(value) {
        Some(tensor) if tensor.as_bytes().len() <= SMALL_BYTES => {
            Key::Constant(tensor.dtype(), tensor.shape().to_vec(), tensor.as_bytes().to_vec())
        }
        _ => Key::Value(value),
    };
    match (&node.op, &output.contents) {
        (Op::If { .. } | Op::Random { seed: None }, _) => None,
        // Other symbols are new each time, even for equal nodes.
        (_, Contents::Dims(dims)) if dims.iter().all(|dim| dim.is_size() || dim.value().is_some()) => {
            Some(Key::Dims(output.dtype, output.sizes()?, dims.clone()))
        }
        (op, _) => {
            let inputs = node.inputs.iter().map(|input| input.map(operand)).collect_small();
            // Integers are the same in any precision.
            let precision = if output.dtype.is_float() { node.precision } else { Precision::F32 };
            Some(Key::Node(format!("{op:?}"), precision, inputs))
        }
    }
}
