//! Tests the proof that allows dynamic batching. Whenever it succeeds, a batch is compared with its rows run alone.

mod cases;
mod models;
mod padding;
mod random;

use std::sync::Arc;

use vkserve::testing::cpu::{CpuPool, Interpreter};
use vkserve::testing::graph::Graph;
use vkserve::testing::optimize::{BatchableGraph, prove_batchable};
use vkserve::testing::plan::Plan;
use vkserve::{Axis, DType, Tensor};

use crate::common::hazards;
use crate::net::{Net, Value, names, optimize_graph};

fn prove(graph: &Graph, trusted: bool) -> Result<BatchableGraph, String> {
    let cpu_pool = CpuPool::new(Some(1));
    prove_batchable(graph, trusted, &|op, inputs| cpu_pool.evaluate(op, inputs))
}

/// Tries the proof on a net that was built for one row. A success is checked on random rows.
pub fn prove_and_check(net: &Net) -> Result<BatchableGraph, String> {
    let first = first_request(net);
    let graph = optimize_graph(net.graph.borrow().clone());
    let rows = prove(&graph, false)?;
    let another = |(tensor, &is_stacked): (&Tensor, &bool)| {
        if is_stacked { net.weight(tensor.shape()).tensor() } else { tensor.clone() }
    };
    let mut requests = vec![first.clone()];
    for _ in 0..2 {
        requests.push(first.iter().zip(&rows.stacked).map(another).collect());
        check_batch(&graph, &rows, &requests);
    }
    Ok(rows)
}

fn first_request(net: &Net) -> Vec<Tensor> {
    net.graph.borrow().inputs().iter().map(|port| Value { net, id: port.value }.tensor()).collect()
}

fn run(graph: &Graph, inputs: &[Tensor]) -> vkserve::Result<Vec<Tensor>> {
    let given = graph.inputs().iter().map(|port| port.value).zip(inputs.iter().cloned());
    let nodes: Vec<_> = (0..graph.nodes().len()).collect();
    let wanted: Vec<_> = graph.outputs().iter().map(|port| port.value).collect();
    Interpreter::new(CpuPool::new(Some(1)), Arc::new(graph.clone())).run(
        &nodes,
        given.collect(),
        &wanted,
        &Default::default(),
    )
}

/// Checks that `requests`, of one row each, get from one run of `rows` what `original` gives each of them.
fn check_batch(original: &Graph, rows: &BatchableGraph, requests: &[Vec<Tensor>]) {
    let inputs = rows.stacked.iter().enumerate().map(|(input, &is_stacked)| {
        let first = &requests[0][input];
        if !is_stacked {
            return first.clone();
        }
        let bytes: Vec<_> = requests.iter().flat_map(|request| request[input].as_bytes()).copied().collect();
        Tensor::from_bytes(first.dtype(), [&[requests.len()], &first.shape()[1..]].concat(), &bytes).unwrap()
    });
    let batch = run(&rows.graph, &inputs.collect::<Vec<_>>());
    let Ok(alone) = requests.iter().map(|request| run(original, request)).collect::<Result<Vec<_>, _>>() else {
        return assert!(batch.is_err(), "a row that fails alone passes in a batch of {}", names(original));
    };
    let batch = batch.unwrap_or_else(|error| panic!("{error}, in {}", names(&rows.graph)));
    for (output, (merged, port)) in batch.iter().zip(rows.graph.outputs()).enumerate() {
        assert!(matches!(port.info.shape(), None | Some([Axis::Dynamic(_), ..])), "{}", port.info);
        assert_eq!(merged.shape()[0], requests.len(), "{}", names(&rows.graph));
        for (row, answers) in alone.iter().enumerate() {
            let actual = merged.rows(row..row + 1).unwrap();
            let expected = &answers[output];
            assert!(agree(&actual, expected), "row {row} is {actual:?}, not {expected:?}: {}", names(&rows.graph));
        }
    }
}

fn agree(actual: &Tensor, expected: &Tensor) -> bool {
    if expected.dtype() != DType::F32 {
        return actual == expected;
    }
    let a = actual.as_slice::<f32>().unwrap();
    let b = expected.as_slice::<f32>().unwrap();
    let magnitude = b.iter().filter(|b| b.is_finite()).fold(1.0_f32, |largest, b| largest.max(b.abs()));
    let is_close = |(a, b): (&f32, &f32)| a == b || (a.is_nan() && b.is_nan()) || (a - b).abs() <= 1e-4 * magnitude;
    actual.shape() == expected.shape() && a.iter().zip(b).all(is_close)
}

/// Checks that rebatching costs one row no kernel, no fallback and no memory, and that it shares the weights.
fn check_same_plans(original: &Graph, rebatched: &Graph, request: &[Tensor]) {
    let shapes: Vec<_> = request.iter().map(|input| input.shape().to_vec()).collect();
    let summaries = |graph| {
        let summary = |plan: Plan| {
            let steps = plan.steps().map(|step| format!("{:?} {:?}", step.kernel, step.result.shape()));
            (steps.collect::<Vec<_>>(), plan.fallbacks, plan.region_bytes)
        };
        hazards::plans(graph, &shapes).into_iter().map(summary).collect::<Vec<_>>()
    };
    assert_eq!(summaries(rebatched), summaries(original));
    let weights = |graph: &Graph| {
        let floats = graph.facts().iter().filter_map(|fact| fact.constant()?.as_slice::<f32>().ok());
        floats.map(<[f32]>::as_ptr).collect::<Vec<_>>()
    };
    assert_eq!(weights(rebatched), weights(original));
}
