//! Gives each request of a batch its own range for dynamic quantisation, which would otherwise span all rows.

use super::proof::BatchProof;
use super::roles::BatchRole;
use crate::graph::{Graph, Op};
use crate::signature::{Axis, TensorInfo};
use crate::tensor::DType;

/// If `graph` quantises a batched value over its range, adds a last input with the number of each row's request.
pub fn separate_requests(graph: &mut Graph, proof: &BatchProof) {
    let mut requests = None;
    for index in 0..graph.nodes().len() {
        let node = &graph.nodes()[index];
        let (Op::QuantizeDynamic { .. }, Some(x)) = (&node.op, node.input(0)) else { continue };
        let BatchRole::Batched(batch_axis, _) = proof.value(x).role else { continue };
        let info = || TensorInfo::new("requests", DType::I32, Some(vec![Axis::Dynamic(None)]));
        let requests = *requests.get_or_insert_with(|| graph.add_input(info()));
        graph.revise_node(index, Op::QuantizeDynamic { axis: batch_axis.axis }, vec![Some(x), Some(requests)]);
    }
}
