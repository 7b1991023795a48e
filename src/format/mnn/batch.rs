//! Tells an export for one row from one for any number. MNN's converter declares a batch of 1 for both.

use std::collections::HashSet;

use crate::graph::{Contents, Dim, Graph, Node, Op};

/// Whether `graph`, whose inputs have a free first axis, carries that through. An export for one row instead has the 1
/// in the shapes that it reshapes to.
pub fn is_followed(graph: &Graph) -> bool {
    let dims = |value| graph.fact(value).shape.as_deref();
    let is_free = |dim: &Dim| dim.size().is_none();
    let first_axes = graph.inputs().iter().filter_map(|port| dims(port.value)?.first().copied());
    let batches: HashSet<_> = first_axes.filter(is_free).collect();
    let loses_batch = |node: &Node| {
        let (Some(old), Some(new)) = (node.input(0).and_then(dims), dims(node.outputs[0])) else { return false };
        let is_batch = |dim: &Dim| batches.contains(dim);
        // A size that the other axes do not have may be a multiple of the batch.
        let may_hold_batch = |size: &Dim| is_free(size) && !old[1..].contains(size);
        let is_computed = || {
            let target = node.input(1).map(|shape| &graph.fact(shape).contents);
            matches!(target, Some(Contents::Dims(sizes)) if sizes.iter().any(may_hold_batch))
        };
        let starts_anew = old.first().is_some_and(is_batch) && new.first() == Some(&Dim::Fixed(1)) && !is_computed();
        starts_anew || (old.iter().any(is_free) && !new.iter().any(is_free))
    };
    !graph.nodes().iter().filter(|node| matches!(node.op, Op::Reshape { .. })).any(loses_batch)
}
