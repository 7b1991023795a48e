//! Checks that a network in another format needs no more operators and dispatches than its twin, the same network in
//! ONNX.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_path;
use vkserve::testing::graph::{Graph, Op};
use vkserve::testing::optimize::{optimize, prove_batchable};
use vkserve::{DType, Tensor};

use super::fixtures::Case;
use super::hazards;

#[derive(Debug)]
struct Cost {
    /// The count of each float operator in the optimised graph. Views are left to `dispatches`.
    operators: BTreeMap<String, usize>,
    /// The number of dispatches in each of the GPU plans for the case.
    dispatches: Vec<usize>,
    /// The reason why requests cannot be batched, if they cannot.
    batching: Result<(), String>,
}

/// Checks that `model` has no operator that `twin` lacks, takes at most 5% more dispatches, and batches if `twin` does.
pub fn assert_costs_the_same(model: &Path, twin: &Path, case: &Case) {
    let ours = cost(model, case);
    let theirs = cost(twin, case);
    eprintln!("{}\n{ours:?}\n{theirs:?}", model.display());
    for (name, count) in &ours.operators {
        assert!(
            Some(count) <= theirs.operators.get(name),
            "{name}: {:?} against {:?}",
            ours.operators,
            theirs.operators
        );
    }
    for (ours, theirs) in ours.dispatches.iter().zip(&theirs.dispatches) {
        assert!(20 * ours <= 21 * theirs, "{ours} dispatches against {theirs}");
    }
    assert!(ours.batching.is_ok() || theirs.batching.is_err(), "{:?}", ours.batching);
}

fn evaluate(op: &Op, inputs: &[Option<Tensor>]) -> vkserve::Result<Vec<Tensor>> {
    static CPU_POOL: LazyLock<CpuPool> = LazyLock::new(|| CpuPool::new(Some(1)));
    CPU_POOL.evaluate(op, inputs)
}

pub fn optimised(path: &Path) -> Graph {
    optimize(read_path(path, &evaluate).unwrap(), &evaluate).unwrap()
}

fn cost(path: &Path, case: &Case) -> Cost {
    let graph = optimised(path);
    let shapes: Vec<_> = graph.inputs().iter().map(|port| case.inputs[port.info.name()].shape().to_vec()).collect();
    let dispatches = hazards::plans(&graph, &shapes).into_iter().map(|plan| {
        assert_eq!(plan.fallbacks, Vec::<String>::new());
        plan.segments.iter().map(|segment| segment.steps.len()).sum()
    });
    Cost {
        operators: computing(&graph),
        dispatches: dispatches.collect(),
        batching: prove_batchable(&graph, false, &evaluate).map(drop),
    }
}

/// Counts the nodes of each operator that compute floats, leaving out views.
pub fn computing(graph: &Graph) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for node in graph.nodes().iter().filter(|node| graph.fact(node.outputs[0]).dtype == DType::F32) {
        if !matches!(node.op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Slice | Op::Transpose { .. }) {
            // Converters multiply by the reciprocal of a constant.
            *counts.entry(node.op.name().replace("Div", "Mul")).or_default() += 1;
        }
    }
    counts
}
