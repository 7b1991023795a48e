//! The memory budget: parking, waking, pinning and loading on first use.

use test_macros::{test_needing, test_on};
use vkserve::testing::backend::scripted::{MODEL_BYTES, ScriptedCall};
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::testing::graph::{Graph, Op};
use vkserve::{Axis, DType, Engine, ErrorKind, Health, Model, ModelSpec, Precision, Residency, Tensor, TensorInfo};

use crate::rig::*;

/// A [`wide`] model's weights take [`MODEL_BYTES`] in f32.
const SIDE: usize = 512;

/// Rotates each row by one place, and scales it.
fn wide(factor: u16) -> ModelSpec {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None), Axis::Fixed(SIDE)])));
    let weight = (0..SIDE * SIDE).map(|at| if (at / SIDE + 1) % SIDE == at % SIDE { f32::from(factor) } else { 0.0 });
    let weight = graph.add_constant(Tensor::new([SIDE, SIDE], weight.collect()).unwrap());
    let y = graph.apply("rotate", Op::MatMul { activation: None }, &[x, weight]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

#[track_caller]
fn assert_rotates(model: &Model, factor: u16) {
    let x = Tensor::new([1, SIDE], (0..SIDE).map(|at| (at % 64) as f32).collect()).unwrap();
    let y = (0..SIDE).map(|at| ((at + SIDE - 1) % 64) as f32 * f32::from(factor));
    assert!(model.infer([("x", x)]).wait().unwrap()["y"] == Tensor::new([1, SIDE], y.collect()).unwrap());
}

/// A budget in which so many [`wide`] models fit on the rig's device, and no more.
fn room_for(rig: &Rig, models: u64) -> u64 {
    let stats = rig.start().load("probe", wide(1)).wait().unwrap().stats();
    (stats.weight_bytes + stats.working_bytes) * models + stats.weight_bytes / 2
}

fn scripted(models: u64) -> (Rig, Engine) {
    let rig = Rig::scripted();
    let engine = rig.builder().memory_budget(models * MODEL_BYTES).start().unwrap();
    (rig, engine)
}

fn resident(engine: &Engine) -> String {
    let models = engine.stats().models.into_iter();
    models.filter(|model| model.residency == Residency::Resident).map(|model| model.name).collect()
}

#[test_on(cpu, scripted, vulkan)]
fn the_least_recently_used_model_is_parked_and_its_next_request_brings_it_back(rig: Rig) {
    let budget = room_for(&rig, 2);
    let engine = rig.builder().memory_budget(budget).start().unwrap();
    let [a, b] = [("a", 2), ("b", 3)].map(|(name, factor)| engine.load(name, wide(factor)).wait().unwrap());
    assert_rotates(&a, 2);
    let c = engine.load("c", wide(4)).wait().unwrap();
    assert_eq!((resident(&engine), b.stats().health, b.stats().weight_bytes), ("ac".into(), Health::Ready, 0));

    let pipelines = device(&engine).pipelines;
    for (model, factor, expected) in [(&b, 3, "bc"), (&c, 4, "bc"), (&a, 2, "ac"), (&b, 3, "ab")] {
        assert_rotates(model, factor);
        assert_eq!(resident(&engine), expected);
    }
    assert_eq!((b.stats().evictions, b.stats().page_ins), (2, 2));
    let device = device(&engine);
    assert_eq!((device.pipelines, device.budget_bytes), (pipelines, Some(budget)));
    assert!(device.memory_bytes <= device.reserved_bytes && device.peak_reserved_bytes <= budget, "{device:?}");
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn many_callers_of_more_models_than_fit_all_get_right_answers(rig: Rig) {
    let budget = room_for(&rig, 2);
    let engine = rig.builder().memory_budget(budget).host_budget(2 * MODEL_BYTES).start().unwrap();
    let loads = Vec::from_iter((0..6).map(|index| engine.load(index.to_string(), wide(index + 1))));
    let models = Vec::from_iter(loads.into_iter().map(|load| load.wait().unwrap()));
    std::thread::scope(|scope| {
        for seed in 0..8 {
            let models = &models;
            let mut random = fastrand::Rng::with_seed(seed);
            let indices = std::iter::repeat_with(move || random.u16(0..6)).take(15);
            scope.spawn(move || indices.for_each(|index| assert_rotates(&models[usize::from(index)], index + 1)));
        }
    });
    assert!(device(&engine).peak_reserved_bytes <= budget);
    assert!(engine.stats().models.iter().all(|model| model.page_ins > 0));
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn parked_weights_over_the_host_budget_go_to_disk_and_come_back(rig: Rig) {
    let engine = rig.builder().memory_budget(room_for(&rig, 1)).host_budget(MODEL_BYTES).start().unwrap();
    let models = [1, 2, 3, 4].map(|factor| engine.load(factor.to_string(), wide(factor)).wait().unwrap());
    let bytes = || (engine.stats().parked_bytes, engine.stats().spilled_bytes);
    eventually("two of three are on disk", || bytes() == (MODEL_BYTES, 2 * MODEL_BYTES));
    (1..).zip(&models).for_each(|(factor, model)| assert_rotates(model, factor));
    models.iter().for_each(|model| engine.unload(model.name()).wait().unwrap());
    assert_eq!(bytes(), (0, 0));
    rig.finish(engine);
}

#[test_needing(vulkan)]
fn a_model_whose_graph_gave_up_its_weights_survives_the_loss_of_its_device_also_when_parked() {
    let rig = Rig::vulkan();
    let engine = rig.builder().memory_budget(room_for(&rig, 1)).host_budget(0).start().unwrap();
    let parked = engine.load("parked", wide(2).precision(Precision::F16)).wait().unwrap();
    let resident = engine.load("resident", wide(3)).wait().unwrap();
    assert_eq!(parked.stats().residency, Residency::Parked);
    rig.diagnostics.faults.inject(FaultSite::Submit, 0, Fault::Fail(ErrorKind::DeviceLost));
    let x = Tensor::new([1, SIDE], vec![0.0_f32; SIDE]).unwrap();
    assert_fails(resident.infer([("x", x)]).wait(), ErrorKind::DeviceLost, "");
    assert_rotates(&parked, 2);
    assert_rotates(&resident, 3);
    rig.finish(engine);
}

#[test]
fn a_pinned_model_stays_and_one_that_can_never_fit_is_refused_without_disturbing_any() {
    let (rig, engine) = scripted(2);
    engine.load("p", scaler(2).pinned(true)).wait().unwrap();
    let [a, _] = ["a", "b"].map(|name| load(&engine, name, 3));
    assert_serves(&a, 3);
    assert_eq!(resident(&engine), "ap");

    engine.load("q", scaler(2).pinned(true)).wait().unwrap();
    let words = "it needs 1048576 bytes; the memory budget leaves 2097152 to models, and pinned ones hold 2097152";
    assert_fails(engine.load("c", scaler(2)).wait(), ErrorKind::OutOfMemory, words);
    assert_fails(ask(&a, 0).wait(), ErrorKind::OutOfMemory, words);
    engine.unload("q").wait().unwrap();
    assert_serves(&a, 3);
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_model_that_is_larger_than_the_budget_is_refused(rig: Rig) {
    let engine = rig.builder().memory_budget(MODEL_BYTES / 2).start().unwrap();
    assert_fails(engine.load("wide", wide(2)).wait(), ErrorKind::OutOfMemory, "the memory budget leaves");
    rig.finish(engine);
}

#[test]
fn an_idle_model_is_parked_before_a_busy_one_and_a_busy_one_after_its_batch() {
    let (rig, engine) = scripted(2);
    let [a, _] = ["a", "b"].map(|name| load(&engine, name, 2));
    let loading = rig.behind(
        || ask(&a, 0),
        || {
            engine.load("c", scaler(2).pinned(true)).wait().unwrap();
            assert_eq!(resident(&engine), "ac");
            engine.load("d", scaler(2))
        },
    );
    loading.wait().unwrap();
    assert_eq!(resident(&engine), "cd");
}

#[test]
fn a_normal_request_succeeds_after_a_huge_one_to_another_model() {
    let (rig, engine) = scripted(6);
    rig.script().set_row_bytes(MODEL_BYTES);
    let [huge, normal] =
        ["huge", "normal"].map(|name| engine.load(name, scaler(2).max_batch(1).pinned(true)).wait().unwrap());
    let rows = |rows| huge.infer([("x", Tensor::new([rows, 8], vec![0.0_f32; rows * 8]).unwrap())]).wait();
    assert_fails(rows(5), ErrorKind::OutOfMemory, "it needs 6291456 bytes");
    assert!(rows(4).is_ok());
    assert_serves(&normal, 2);
    assert_eq!((resident(&engine), huge.stats().working_bytes), ("hugenormal".into(), 0));
    rig.finish(engine);
}

#[test]
fn a_batch_that_does_not_fit_is_halved() {
    let (rig, engine) = scripted(4);
    rig.script().set_row_bytes(MODEL_BYTES);
    let model = load(&engine, "double", 2);
    rig.runs();
    let ones = |value: f32| Tensor::new([8, 8], vec![value; 64]).unwrap();
    assert_eq!(model.infer([("x", ones(1.0))]).wait().unwrap()["y"], ones(2.0));
    assert_eq!(rig.runs(), [2, 2, 2, 2]);
}

#[test_needing(vulkan)]
fn the_memory_that_models_report_agrees_with_the_allocator() {
    let rig = Rig::vulkan();
    let engine = rig.start();
    let model = engine.load("heavy", convolver(32)).wait().unwrap();
    convolve(&model, 32, 130).unwrap();
    let stats = model.stats();
    let allocated = device(&engine).memory_bytes;
    assert!(stats.working_bytes > 32 * 128 * 128 * 4, "{stats:?}");
    // Each of its buffers is rounded up to the driver's alignment.
    assert!((0..4096).contains(&(allocated - stats.weight_bytes - stats.working_bytes)), "{allocated} {stats:?}");
    rig.finish(engine);
}

#[test]
fn a_lazy_model_is_checked_at_once_and_loaded_by_its_first_request() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let idle = rig.live();
    rig.script().journal();
    assert_fails(engine.load("none", ModelSpec::file("missing.onnx").lazy(true)).wait(), ErrorKind::NotFound, "");
    let model = engine.load("double", scaler(2).lazy(true)).wait().unwrap();
    assert_eq!(model.inputs()[0].to_string(), "x: f32[N,8]");
    assert_eq!((model.stats().residency, model.stats().health), (Residency::Registered, Health::Ready));
    eventually("it holds no thread", || rig.live() == idle);
    assert!(rig.script().journal().iter().all(|call| call.0 != ScriptedCall::Load));

    [1, 2].map(|tag| (ask(&model, tag), tag)).into_iter().for_each(|(asked, tag)| assert_scaled(asked.wait(), tag, 2));
    assert_eq!((model.stats().residency, model.stats().restarts), (Residency::Resident, 0));
    engine.load("unused", scaler(2).lazy(true)).wait().unwrap();
    rig.finish(engine);
}

#[test]
fn a_lazy_model_whose_file_has_become_another_network_fails() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let demo = std::path::Path::new("src/cli/demo/models");
    let put =
        |name| std::fs::copy(std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(demo).join(name), &path).unwrap();
    put("wine.onnx");
    let model = Rig::cpu().start().load("model", ModelSpec::file(&path).lazy(true)).wait().unwrap();
    put("digits.onnx");
    let input = model.inputs()[0].name();
    let width = model.inputs()[0].shape().unwrap()[1].size().unwrap();
    let answer = model.infer([(input, Tensor::new([1, width], vec![0.0_f32; width]).unwrap())]).wait();
    assert_fails(answer, ErrorKind::ModelUnavailable, "another network");
    assert_eq!(model.stats().health, Health::Failed);
}
