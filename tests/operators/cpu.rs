//! Tests of the CPU back end beyond its numbers: its limits, its faults, and running part of a graph.

use std::sync::Arc;

use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, IoSlot, ObjectKind, Runner, TestOverrides};
use vkserve::testing::cpu::{self, CpuPool, Interpreter};
use vkserve::testing::graph::{Binary, Graph, Op, Unary, ValueId};
use vkserve::{DType, ErrorKind, Precision, Result, Tensor};

use crate::builder::{Builder, Epilogue, PLAIN, Table};
use crate::harness::describe;

fn build(case: fn(&mut Builder) -> ValueId) -> (Arc<Graph>, Vec<Vec<Tensor>>) {
    let (graph, rounds) = Table::default().add("cpu", case).build(false);
    (Arc::new(graph), rounds)
}

fn load(graph: &Arc<Graph>, diagnostics: &Arc<Diagnostics>, precision: Precision) -> Result<Runner> {
    cpu::open(&describe(None, diagnostics.clone()), CpuPool::new(Some(2)))?.load(graph.clone(), precision)
}

fn two_layers(g: &mut Builder) -> ValueId {
    let x = g.varying([&[4, 8, 24, 24], &[1, 8, 4, 4]]);
    let x = g.conv(x, [16, 8, 3], 1, Epilogue::activation(Unary::Relu));
    g.conv(x, [16, 1, 3], 2, PLAIN)
}

#[test]
fn any_allocation_may_fail_and_the_next_run_is_right() {
    let (graph, rounds) = build(two_layers);
    let diagnostics = Diagnostics::new(TestOverrides::default(), true);
    let expected = load(&graph, &diagnostics, Precision::F32).unwrap().run(rounds[0].clone()).unwrap();
    for skip in 0.. {
        diagnostics.faults.inject(FaultSite::Allocate, skip, Fault::Fail(ErrorKind::OutOfMemory));
        let outcome =
            load(&graph, &diagnostics, Precision::F32).map(|mut runner| (runner.run(rounds[0].clone()), runner));
        if diagnostics.faults.disarm() == 1 {
            assert!(skip > 4, "only {skip} allocations passed the fault injector");
            break;
        }
        let error = outcome.map(|(failed, mut runner)| {
            assert_eq!(runner.run(rounds[0].clone()).unwrap(), expected);
            failed.unwrap_err()
        });
        assert_eq!(error.unwrap_or_else(|error| error).kind(), ErrorKind::OutOfMemory);
        assert_eq!(diagnostics.leaks.live(), []);
    }
}

#[test]
fn a_tensor_over_the_limit_is_refused_before_it_is_allocated() {
    let inputs = [Tensor::scalar(1.0_f32), Tensor::vector(vec![1_i64 << 20, 1 << 20])].map(Some);
    let error = CpuPool::new(None).evaluate(&Op::Expand, &inputs).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_eq!(error.to_string(), "a tensor of f32[1048576,1048576] is over the CPU's limit of 4294967296 bytes");
}

#[test]
fn a_request_over_a_lowered_limit_names_its_node_and_fails_alone() {
    let (graph, rounds) = build(two_layers);
    let diagnostics =
        Diagnostics::new(TestOverrides { buffer_bytes: Some(100_000), ..TestOverrides::default() }, false);
    let mut runner = load(&graph, &diagnostics, Precision::F32).unwrap();
    let message = runner.run(rounds[0].clone()).unwrap_err().to_string();
    assert_eq!(message, "node \"node0\" (Conv): a tensor of f32[4,16,24,24] is over the CPU's limit of 100000 bytes");
    assert_eq!(runner.run(rounds[1].clone()).unwrap()[0].shape(), [1, 16, 2, 2]);
}

#[test]
fn the_values_inside_an_elementwise_chain_take_no_memory() {
    let (graph, rounds) = build(|g| {
        let x = g.input(&[256, 1024]);
        let gate = g.slice(x, 1, [0, 512, 1]);
        let [silu, tanh] = [Unary::Silu, Unary::Tanh].map(|function| g.unary(function, gate));
        let up = g.slice(x, 1, [512, 1024, 1]);
        let [first, second] = [silu, tanh].map(|gate| g.binary(Binary::Mul, gate, up));
        g.binary(Binary::Add, first, second)
    });
    let mut runner = load(&graph, &Arc::default(), Precision::F32).unwrap();
    runner.run(rounds[0].clone()).unwrap();
    let one_value = 256 * 512 * 4;
    assert!((one_value..3 * one_value).contains(&runner.status().working_bytes));
}

#[test]
fn a_gated_or_concatenated_input_of_a_pointwise_layer_takes_no_memory() {
    fn image(g: &mut Builder) -> ValueId {
        let x = g.input(&[1, 64, 64, 32]);
        g.transpose(x, &[0, 3, 1, 2])
    }
    let gated = build(|g| {
        let [x, gate] = [image(g), g.input(&[32, 1, 1])];
        let gated = g.binary(Binary::Mul, x, gate);
        g.conv(gated, [4, 32, 1], 1, PLAIN)
    });
    let concatenated = build(|g| {
        let parts = [image(g), image(g)];
        let both = g.op(Op::Concat { axis: 1 }, &parts);
        g.conv(both, [4, 64, 1], 1, PLAIN)
    });
    for (graph, rounds) in [gated, concatenated] {
        let mut runner = load(&graph, &Arc::default(), Precision::F32).unwrap();
        runner.run(rounds[0].clone()).unwrap();
        let one_image = 64 * 64 * 32 * 4;
        assert!((1..one_image / 2).contains(&runner.status().working_bytes));
    }
}

#[test]
fn working_memory_levels_off_and_a_small_request_gives_it_back() {
    let (graph, rounds) = build(two_layers);
    let mut runner = load(&graph, &Arc::default(), Precision::F32).unwrap();
    let mut working_after = |round: usize| runner.run(rounds[round].clone()).map(|_| runner.status().working_bytes);
    let first_layer = 4 * 16 * 24 * 24 * 4;
    for _ in 0..10 {
        assert!((first_layer..3 * first_layer).contains(&working_after(0).unwrap()));
    }
    assert!(working_after(1).unwrap() < first_layer / 4);
}

#[test]
fn a_runner_is_counted_packs_at_load_and_says_that_it_ignores_f16() {
    let (graph, rounds) = build(two_layers);
    let diagnostics = Arc::<Diagnostics>::default();
    let mut runner = load(&graph, &diagnostics, Precision::F16).unwrap();
    runner.allocate(IoSlot::default()).unwrap();
    let status = runner.status();
    assert_eq!(diagnostics.leaks.live(), [(ObjectKind::Runner, 1)]);
    assert_eq!(status.precision, Precision::F32);
    assert_eq!(*status.fallbacks, ["f16 was asked for; the CPU computes in f32"]);
    // The first layer's packed filters come with room to start on a cache line.
    let filters = 16 * 8 * 9 + 16 * 9;
    let biases = 2 * 16;
    let cache_line = 64;
    assert_eq!(status.weight_bytes, (2 * filters + biases) * 4 + cache_line);
    runner.run(rounds[0].clone()).unwrap();
    drop(runner);
    assert_eq!(diagnostics.leaks.live(), []);
}

#[test]
fn an_interpreter_runs_a_graph_in_parts() {
    let (graph, rounds) = build(two_layers);
    let input = graph.inputs()[0].value;
    let middle = graph.nodes()[0].outputs[0];
    let output = graph.outputs()[0].value;
    let given = vec![(input, rounds[0][0].clone())];
    let mut interpreter = Interpreter::new(CpuPool::new(Some(2)), graph.clone());
    let mut run = |nodes: &[usize], inputs, outputs: &[_]| interpreter.run(nodes, inputs, outputs, &Default::default());
    let whole = run(&[0, 1], given.clone(), &[middle, output, middle]).unwrap();
    assert_eq!(run(&[0], given, &[middle]).unwrap(), whole[2..]);
    assert_eq!(run(&[1], vec![(middle, whole[0].clone())], &[output]).unwrap(), whole[1..2]);
    assert_eq!(run(&[1], Vec::new(), &[output]).unwrap_err().kind(), ErrorKind::Internal);
}

#[test]
fn an_index_out_of_range_is_named() {
    let inputs = [Tensor::vector(vec![1_u8, 2, 3]), Tensor::vector(vec![0_i64, i64::MIN])].map(Some);
    let error = CpuPool::new(None).evaluate(&Op::Gather { axis: 0 }, &inputs).unwrap_err();
    assert_eq!(error.to_string(), format!("index {} is out of range for an axis of 3", i64::MIN));
}

#[test]
fn a_view_of_a_whole_tensor_shares_its_elements() {
    let x = Tensor::from_bytes(DType::U8, [2, 3], &[0; 6]).unwrap();
    let inputs = [x.clone(), Tensor::vector(vec![-1_i64])].map(Some);
    let flat = CpuPool::new(None).evaluate(&Op::Reshape { allow_zero: false }, &inputs).unwrap();
    assert_eq!(flat[0].as_bytes().as_ptr(), x.as_bytes().as_ptr());
}
