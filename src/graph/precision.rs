//! Mixed precision: decides which of a graph's values may be stored in f16.

use std::ops::RangeFrom;

use super::attributes::{Binary, Unary};
use super::ir::{Graph, Node};
use super::op::Op;
use crate::collections::CollectSmall;
use crate::device::Precision;

impl Graph {
    /// Notes that `nodes`, which are all that one operator of a file became, give a result in f16.
    ///
    /// The file says nothing of the values between those nodes. If one of them could leave f16's range, or decide an
    /// integer, all stay f32: the square inside a norm is an example.
    pub fn declare_f16(&mut self, nodes: RangeFrom<usize>) {
        let computes_floats = |node: &&Node| self.fact(node.outputs[0]).dtype.is_float() && !node.op.is_data_movement();
        let arithmetic: Vec<_> = self.nodes[nodes.clone()].iter().filter(computes_floats).collect_small();
        if arithmetic.len() <= 1 || !arithmetic.into_iter().any(needs_f32_inside_an_operator) {
            for node in &mut self.nodes[nodes] {
                node.precision = Precision::F16;
            }
        }
    }

    /// Returns true if the file declares any value as f16.
    pub fn has_f16_values(&self) -> bool {
        self.any_node(&|node| node.precision == Precision::F16)
    }

    /// Returns true if the file has GEMMs in f16. The file's author has then chosen which values need f32.
    pub fn has_f16_gemms(&self) -> bool {
        self.any_node(&|node| node.precision == Precision::F16 && node.op.is_gemm())
    }

    /// Returns true if the graph rounds activations to a few bits, which turns a difference in a last bit into a whole
    /// step.
    pub fn quantizes_activations(&self) -> bool {
        self.quantizes_dynamically() || self.any_node(&|node| node.op.result_quantization().is_some())
    }

    pub fn quantizes_dynamically(&self) -> bool {
        self.any_node(&|node| matches!(node.op, Op::QuantizeDynamic { .. }))
    }

    /// Returns true if `test` holds for a node of this graph or of a subgraph.
    pub fn any_node(&self, test: &dyn Fn(&Node) -> bool) -> bool {
        self.nodes.iter().any(|node| match node.op.has_subgraphs() {
            true => node.op.subgraphs().any(|graph| graph.any_node(test)),
            false => test(node),
        })
    }
}

fn needs_f32_inside_an_operator(node: &Node) -> bool {
    match node.op {
        Op::Reduce { .. } | Op::CumSum { .. } | Op::Binary(Binary::Pow) => true,
        Op::Unary(function) => matches!(function, Unary::Exp | Unary::Floor | Unary::Ceil | Unary::Round),
        Op::Binary(Binary::Mul) => node.input(0) == node.input(1),
        _ => false,
    }
}
