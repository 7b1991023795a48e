//! Counters in place of barriers. A software driver runs dispatches one after another, so there only the protocol is
//! tested, and not the overlap.

use super::*;
use test_macros::test_needing;
use vkserve::Precision;
use vkserve::testing::graph::{Binary, Coordinates, Filter, Resampling, ValueId};

/// A graph that begins with softmaxes along alternating axes, which nothing fuses.
fn softmaxes(count: isize) -> (Graph, ValueId) {
    let mut graph = Graph::default();
    let mut x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None), Axis::Fixed(WIDTH)])));
    for index in 0..count {
        x = graph.apply("softmax", Op::Softmax { axis: index % 2, log: true }, &[x]).unwrap();
    }
    (graph, x)
}

/// Ends in a resize, whose kernel trusts a table of indices.
fn chain() -> Arc<Graph> {
    let (mut graph, x) = softmaxes(4);
    let scales = graph.add_constant(Tensor::vector(vec![1.0_f32, 2.0]));
    let linear = Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::HalfPixel };
    let y = graph.apply("resize", Op::Resize(linear), &[x, scales]).unwrap();
    graph.add_output("y", y);
    Arc::new(graph)
}

fn load(graph: Arc<Graph>, counters: bool, starved_level: Option<usize>) -> (Arc<dyn Device>, Runner) {
    let overrides = TestOverrides { counters: Some(counters), starved_level, ..TestOverrides::default() };
    // Guarding fills the memory with NaN, so a kernel that started too early would show.
    let desc = DeviceDesc { diagnostics: Diagnostics::new(overrides, true), ..DeviceDesc::default() };
    let device = vulkan::open(&common::adapter(), &desc, CpuPool::new(Some(1))).unwrap();
    (device.clone(), device.load(graph, Precision::F32).unwrap())
}

fn has_given_up(device: &Arc<dyn Device>) -> bool {
    device.status().notes.iter().any(|note| note.starts_with("no counters"))
}

#[test_needing(vulkan, matrix)]
fn runs_with_counters_need_no_repeat_and_give_the_answers_of_runs_with_barriers() {
    let (_, mut with_barriers) = load(chain(), false, None);
    let (device, mut runner) = load(chain(), true, None);
    for count in [3, 40, 3, 7] {
        assert!(runner.run(vec![rows(count)]).unwrap() == with_barriers.run(vec![rows(count)]).unwrap());
    }
    assert!(!has_given_up(&device));
}

#[test_needing(vulkan, matrix)]
fn a_wait_that_runs_out_costs_a_second_run_but_not_the_answer_and_three_turn_counters_off() {
    let expected = load(chain(), false, None).1.run(vec![rows(5)]).unwrap();
    // The self-check has fewer levels than this.
    let (device, mut runner) = load(chain(), true, Some(5));
    for failures in 0..5 {
        assert_eq!(has_given_up(&device), failures >= 3, "after {failures} runs");
        assert!(runner.run(vec![rows(5)]).unwrap() == expected);
    }
}

#[test_needing(vulkan, matrix)]
fn an_error_that_a_failed_wait_caused_does_not_reach_the_caller() {
    let (mut graph, x) = softmaxes(7);
    let index = graph.apply("argmax", Op::ArgExtreme { axis: 1, largest: true, last: false }, &[x]).unwrap();
    // Memory that was never written holds negative numbers here, which give a divisor of 0. These steps are too large
    // to take part in counters, so they run all the same.
    let ones = graph.add_constant(Tensor::vector(vec![1_i64; 400_000]));
    let zero = graph.add_constant(Tensor::vector(vec![0_i64]));
    let sum = graph.apply("add", Op::Binary(Binary::Add), &[index, ones]).unwrap();
    let divisor = graph.apply("max", Op::Binary(Binary::Max), &[sum, zero]).unwrap();
    let y = graph.apply("divide", Op::Binary(Binary::Div), &[ones, divisor]).unwrap();
    graph.add_output("y", y);
    let graph = Arc::new(graph);
    let expected = load(graph.clone(), false, None).1.run(vec![rows(5)]).unwrap();
    let (device, mut runner) = load(graph, true, Some(5));
    for _ in 0..3 {
        assert!(runner.run(vec![rows(5)]).unwrap() == expected);
    }
    assert!(has_given_up(&device));
}
