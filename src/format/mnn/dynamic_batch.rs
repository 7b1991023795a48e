//! Detects whether an MNN model supports a dynamic batch size. MNN's converter declares a batch of 1 either way.

use std::collections::HashSet;

use crate::collections::CollectSmall;
use crate::graph::{Contents, Dim, Graph, Node, Op};

/// Returns true if `graph`, imported with a dynamic batch axis, keeps that axis throughout. A model that was exported
/// for a batch of 1 instead has a literal 1 in the targets of its reshapes.
pub fn keeps_dynamic_batch(graph: &Graph) -> bool {
    let dims = |value| graph.fact(value).shape.as_deref();
    let is_dynamic = |dim: &Dim| dim.size().is_none();
    let first_axes = graph.inputs().iter().filter_map(|port| dims(port.value)?.first().copied());
    let batches: HashSet<_> = first_axes.filter(is_dynamic).collect_small();
    let loses_batch = |node: &Node| {
        let (Some(old), Some(new)) = (node.input(0).and_then(dims), dims(node.outputs[0])) else { return false };
        let is_batch = |dim: &Dim| batches.contains(dim);
        // A size that the other axes do not have may be a multiple of the batch.
        let may_hold_batch = |size: &Dim| is_dynamic(size) && !old[1..].contains(size);
        let is_computed = || {
            let target = node.input(1).map(|shape| &graph.fact(shape).contents);
            matches!(target, Some(Contents::Dims(sizes)) if sizes.iter().any(may_hold_batch))
        };
        let fixes_batch = old.first().is_some_and(is_batch) && new.first() == Some(&Dim::Fixed(1)) && !is_computed();
        fixes_batch || (old.iter().any(is_dynamic) && !new.iter().any(is_dynamic))
    };
    !graph.nodes().iter().filter(|node| matches!(node.op, Op::Reshape { .. })).any(loses_batch)
}
