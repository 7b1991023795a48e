//! Long waits that are no fault of a GPU: at its gate, in a compile, on the CPU and on the disk. None makes it count as lost.

use std::time::Duration;

use test_macros::test_needing;
use vkserve::testing::backend::scripted::Script;
use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, TestOverrides};
use vkserve::testing::graph::{Graph, Op};
use vkserve::{Axis, DType, DeviceChoice, Engine, ErrorKind, Health, ModelSpec, Priority, Tensor, TensorInfo};

use crate::rig::*;

#[track_caller]
fn assert_never_lost(engine: &Engine) {
    assert_eq!((engine.stats().health, device(engine).last_failure), (Health::Ready, None));
}

#[test]
fn a_wait_at_the_gate_is_no_stall() {
    let overrides = TestOverrides { max_wait: Some(Duration::from_secs(3600)), ..TestOverrides::default() };
    let rig = Rig::scripted().with_diagnostics(Diagnostics::new(overrides, false));
    rig.script().set_row_bytes(64);
    let engine = rig.builder().stall_timeout(AMPLE).start().unwrap();
    let bulk = load(&engine, "bulk", 2);
    let urgent = ["first", "second"].map(|name| load(&engine, name, 2));
    urgent.iter().for_each(|model| assert_serves(model, 2));
    let begin_urgent = |turn: usize| {
        let hold = rig.script().hold(FaultSite::Wait);
        let running = urgent[turn % 2].request().priority(Priority::High).infer([("x", tagged(7, 1))]);
        hold.reached();
        (hold, running)
    };

    // A batch gives up its turn to plan, and comes back to the gate in the middle of its run.
    let planning = rig.script().hold(FaultSite::Plan);
    let waiting = ask(&bulk, 0);
    planning.reached();
    let mut current = begin_urgent(0);
    drop(planning);
    for turn in 1..=6 {
        std::thread::sleep(AMPLE / 5);
        let (hold, running) = std::mem::replace(&mut current, begin_urgent(turn));
        drop(hold);
        running.wait().unwrap();
    }
    assert_eq!(device(&engine).waiting, 1);
    drop(current);
    assert_scaled(waiting.wait(), 0, 2);
    assert_never_lost(&engine);
}

#[test]
fn a_compile_for_new_shapes_may_take_as_long_as_a_load_and_no_longer() {
    let rig = Rig::scripted();
    rig.script().set_row_bytes(64);
    let engine = rig.builder().stall_timeout(AMPLE).start().unwrap();
    let slow = load(&engine, "slow", 2);
    rig.diagnostics.faults.inject(FaultSite::Plan, 0, Fault::Hang(AMPLE + 4 * SHORT));
    assert_serves(&slow, 2);
    assert_never_lost(&engine);

    let hanging = engine.load("hanging", scaler(2).timeout(AMPLE + SHORT)).wait().unwrap();
    let hold = rig.script().hold(FaultSite::Plan);
    assert_fails(ask(&hanging, 0).wait(), ErrorKind::DeviceLost, "did not answer within 2.05s");
    drop(hold);
    rig.finish(engine);
}

/// Non-maximum suppression, which a GPU leaves to the CPU. It compares every two boxes that do not overlap.
fn suppressor() -> ModelSpec {
    let mut graph = Graph::default();
    let count = Axis::Dynamic(Some("count".into()));
    let shapes = [
        ("boxes", [Axis::Fixed(1), count.clone(), Axis::Fixed(4)]),
        ("scores", [Axis::Fixed(1), Axis::Fixed(1), count]),
    ];
    let [boxes, scores] =
        shapes.map(|(name, axes)| graph.add_input(TensorInfo::new(name, DType::F32, Some(axes.into()))));
    let limit = graph.add_constant(Tensor::vector(vec![i64::from(i32::MAX)]));
    let kept =
        graph.apply("suppress", Op::NonMaxSuppression { centered_boxes: false }, &[boxes, scores, limit]).unwrap();
    graph.add_output("kept", kept);
    ModelSpec::graph(graph)
}

#[test_needing(vulkan)]
fn a_node_on_the_cpu_is_no_stall_and_stops_when_its_request_expires() {
    let rig = Rig::vulkan();
    let stall_limit = AMPLE * 4;
    let engine = rig.builder().stall_timeout(stall_limit).start().unwrap();
    let model = engine.load("suppressor", suppressor()).wait().unwrap();
    let suppress = |count: usize| {
        let zeros = |shape: [usize; 3]| Tensor::new(shape, vec![0.0_f32; shape.iter().product()]).unwrap();
        model.infer([("boxes", zeros([1, count, 4])), ("scores", zeros([1, 1, count]))])
    };
    assert_fails(suppress(1 << 20).timeout(stall_limit + 10 * SHORT).wait(), ErrorKind::DeadlineExceeded, "");
    assert_eq!(suppress(5).timeout(Duration::from_secs(60)).wait().unwrap()["kept"].shape(), [5, 3]);
    assert_never_lost(&engine);
    rig.finish(engine);
}

#[test_needing(vulkan)]
fn an_error_in_planning_reaches_the_caller() {
    let rig = Rig::vulkan();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    rig.diagnostics.faults.inject(FaultSite::Plan, 0, Fault::Fail(ErrorKind::Internal));
    assert_fails(ask(&model, 2).wait(), ErrorKind::Internal, "injected fault at Plan");
    assert_scaled(ask(&model, 2).wait(), 2, 2);
    rig.finish(engine);
}

/// No test waits for this to end.
const DISK_HANG: Fault = Fault::Hang(Duration::from_secs(3600));

#[test]
fn a_disk_that_hangs_as_a_hang_is_recorded_does_not_hold_up_the_fallback() {
    let cache = tempfile::tempdir().unwrap();
    let rig = Rig::with(Script::gpus(1), DeviceChoice::Auto);
    let engine = rig.builder().cache_dir(cache.path()).shutdown_timeout(SHORT).start().unwrap();
    rig.diagnostics.faults.inject(FaultSite::Disk, 0, DISK_HANG);
    let _hold = rig.script().hold(FaultSite::Compile);
    let loading = engine.load("double", scaler(2).remember_hangs(true).timeout(AMPLE));
    eventually("the model is on the CPU", || engine.model("double").is_ok_and(|model| model.stats().device == "cpu"));
    assert_serves(&loading.wait().unwrap(), 2);
}
