//! Requests of ever new shapes, and plans that need the host.

use super::*;
use test_macros::test_needing;
use vkserve::Precision;
use vkserve::testing::backend::Release;

#[test_needing(vulkan)]
fn two_thousand_shapes_cost_no_compile_and_leave_the_caches_bounded() {
    let device = open(TestOverrides::default(), None);
    let mut runner = device.clone().load(doubler(), Precision::F16).unwrap();
    let pipelines = device.status().pipelines;
    assert_doubles(&mut runner, 2000);
    let memory = device.status().memory_bytes;
    let weight_bytes = runner.status().weight_bytes;
    for count in 1..2000 {
        assert_doubles(&mut runner, count);
    }
    assert_eq!((runner.status().plans, runner.status().weight_bytes), (64, weight_bytes));
    assert_eq!((device.status().pipelines, device.status().memory_bytes), (pipelines, memory));
}

#[test_needing(vulkan)]
fn an_earlier_shape_is_still_right_after_a_larger_one_has_moved_the_memory() {
    let device = open(TestOverrides::default(), None);
    let mut runner = device.clone().load(doubler(), Precision::F32).unwrap();
    for count in [3, 500, 3, 40_000, 500, 3] {
        assert_doubles(&mut runner, count);
    }
    let status = runner.status();
    assert!(device.status().memory_bytes.abs_diff(status.weight_bytes + status.working_bytes) < 64 << 10);
    drop(runner);
    assert_eq!(device.status().memory_bytes, 0);
}

#[test_needing(vulkan)]
fn the_blocks_of_a_small_model_are_not_given_back_to_the_driver_each_time_that_its_buffers_go() {
    let device = open(TestOverrides::default(), None);
    let mut runner = device.clone().load(doubler(), Precision::F32).unwrap();
    assert_doubles(&mut runner, 3);
    let reserved = device.status().reserved_bytes;
    runner.release(Release::All).unwrap();
    assert_eq!((device.status().memory_bytes, device.status().reserved_bytes), (0, reserved));
}

#[test_needing(vulkan)]
fn a_node_without_a_kernel_runs_on_the_host_between_two_runs_of_the_device() {
    let device = open(TestOverrides::default(), None);
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Fixed(4)])));
    let negated = graph.apply("negate", Op::Unary(Unary::Neg), &[x]).unwrap();
    let two = graph.add_constant(Tensor::vector(vec![2_i64]));
    let top = graph.apply("top", Op::TopK { axis: 0, largest: true }, &[negated, two]).unwrap();
    let joined = graph.apply("join", Op::Concat { axis: 0 }, &[top, negated]).unwrap();
    graph.add_output("y", joined);

    let mut runner = device.load(Arc::new(graph), Precision::F32).unwrap();
    let outputs = runner.run(vec![Tensor::vector(vec![3.0_f32, -1.0, 4.0, -5.0])]).unwrap();
    assert_eq!(outputs[0].as_slice::<f32>().unwrap(), [5.0, 1.0, -3.0, 1.0, -4.0, 5.0]);
    assert_eq!(*runner.status().fallbacks, ["node \"top\" (TopK) runs on the CPU: it has no GPU kernel"]);
}
