//! Checks which operators are left of each architecture after fusion, however it was exported, and that its GPU plans
//! have no memory hazard.

use std::collections::BTreeMap;

use vkserve::DType;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_path;
use vkserve::testing::graph::Graph;
use vkserve::testing::optimize::optimize;
use vkserve::testing::plan::{Gemm, Kernel, Step};

use crate::common::fixtures::Fixture;
use crate::common::hazards;

pub enum Family {
    Bert { layers: usize },
    ResNet50,
    UltraFace,
    Vit,
}

impl Family {
    pub fn check(&self, fixture: &Fixture) {
        let cpu_pool = CpuPool::new(Some(1));
        let evaluate = |op: &_, inputs: &[_]| cpu_pool.evaluate(op, inputs);
        let graph = optimize(read_path(&fixture.model(), &evaluate).unwrap(), &evaluate).unwrap();
        let found = float_operators(&graph);
        eprintln!("{} nodes; on floats: {found:?}", graph.nodes().len());
        for (name, count) in self.expected() {
            assert_eq!(found.get(name).copied().unwrap_or(0), count, "{name} among {found:?}");
        }

        let case = &fixture.cases()[0];
        let shapes: Vec<_> = graph.inputs().iter().map(|port| case.inputs[port.info.name()].shape().to_vec()).collect();
        let plans = hazards::plans(&graph, &shapes);
        let has_fused_norm = |step: &&Step| matches!(step.kernel, Kernel::Gemm(Gemm { norm: Some(_), .. }));
        let fused_norms = plans.iter().flat_map(|plan| plan.steps()).filter(has_fused_norm).count();
        // LayerNorm is fused into a matmul only in the plan whose weights have the MMA layout.
        assert_eq!(fused_norms, if matches!(self, Self::Vit) { 24 } else { 0 });
        for plan in plans {
            assert_eq!((hazards::check(&plan), plan.fallbacks), (Ok(()), Vec::new()));
        }
    }

    fn expected(&self) -> Vec<(&'static str, usize)> {
        let encoder = |layers: usize, more: &[(&'static str, usize)]| {
            let fused = ["Softmax", "Erf", "Gelu", "Div", "Sqrt", "ReduceMean"].map(|name| (name, 0));
            [&[("Attention", layers), ("Normalize", 2 * layers + 1)][..], &fused, more].concat()
        };
        match *self {
            // The additions sum the embeddings. Each layer transposes its queries, keys, values and result.
            Self::Bert { layers } => {
                encoder(layers, &[("MatMul", 4 * layers), ("Add", 2), ("Expand", 0), ("Transpose", 4 * layers)])
            }
            Self::Vit => encoder(12, &[("MatMul", 49), ("Add", 1), ("Transpose", 49), ("Mul", 0), ("Select", 0)]),
            Self::ResNet50 => vec![("Conv", 53), ("MatMul", 1), ("Relu", 0), ("Add", 0), ("Mul", 0), ("Transpose", 0)],
            // The remaining arithmetic decodes the boxes.
            Self::UltraFace => vec![("Conv", 52), ("Relu", 0), ("Mul", 4), ("Add", 2)],
        }
    }
}

/// Counts the nodes of each operator that give floats. The other nodes compute shapes, positions and masks.
fn float_operators(graph: &Graph) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for node in graph.nodes().iter().filter(|node| graph.fact(node.outputs[0]).dtype == DType::F32) {
        *counts.entry(node.op.name()).or_default() += 1;
    }
    counts
}
