//! Loading, asking and unloading when nothing is wrong, and the queue in between.

use std::time::Duration;

use test_macros::test_on;
use vkserve::testing::backend::FaultSite;
use vkserve::testing::backend::scripted::MODEL_BYTES;
use vkserve::testing::graph::{Binary, Graph, Op, Unary};
use vkserve::{DType, ErrorKind, Health, Model, ModelSpec, Precision, Tensor, TensorInfo};

use crate::rig::*;

/// `difference = a - b` and `negated = -a`.
fn two_by_two() -> Graph {
    let mut graph = Graph::default();
    let [a, b] = ["a", "b"].map(|name| graph.add_input(TensorInfo::new(name, DType::F32, Some(Vec::new()))));
    let negated = graph.apply("negate", Op::Unary(Unary::Neg), &[a]).unwrap();
    let difference = graph.apply("subtract", Op::Binary(Binary::Sub), &[a, b]).unwrap();
    graph.add_output("negated", negated);
    graph.add_output("difference", difference);
    graph
}

#[test_on(cpu, scripted, vulkan)]
fn inputs_go_by_name_and_outputs_keep_the_models_order(rig: Rig) {
    let engine = rig.start();
    let model = engine.load("pair", ModelSpec::graph(two_by_two())).wait().unwrap();
    let [one, five] = [1.0_f32, 5.0].map(Tensor::scalar);
    let outputs = model.infer([("b", one), ("a", five)]).wait().unwrap();

    let expected = [("negated".to_owned(), Tensor::scalar(-5.0_f32)), ("difference".into(), Tensor::scalar(4.0_f32))];
    assert_eq!(outputs["difference"], expected[1].1);
    assert_eq!((outputs.len(), outputs.get("sum")), (2, None));
    assert_eq!(outputs.iter().map(|output| output.0).collect::<Vec<_>>(), ["negated", "difference"]);
    assert_eq!(outputs.into_iter().collect::<Vec<_>>(), expected);
    rig.finish(engine);
}

#[test]
fn an_engine_finds_and_describes_its_models() {
    let engine = Rig::cpu().start();
    load(&engine, "triple", 3);
    load(&engine, "double", 2);
    assert_eq!(engine.models().iter().map(Model::name).collect::<Vec<_>>(), ["double", "triple"]);

    let model = engine.model("triple").unwrap();
    assert_eq!([model.inputs()[0].to_string(), model.outputs()[0].to_string()], ["x: f32[N,8]", "y: f32[N,8]"]);
    assert_serves(&model, 3);
    assert_fails(engine.model("half"), ErrorKind::ModelUnavailable, "no model \"half\" is loaded");
    assert_fails(engine.unload("half").wait(), ErrorKind::ModelUnavailable, "no model \"half\" is loaded");
    assert_fails(engine.load("double", scaler(4)).wait(), ErrorKind::AlreadyLoaded, "\"double\"");
    assert_serves(&engine.model("double").unwrap(), 2);
}

#[test]
fn precision_follows_the_graph_unless_the_caller_chooses() {
    let engine = Rig::scripted().start();
    let mut half = two_by_two();
    half.declare_f16(0..);
    for (name, spec, expected) in [
        ("plain", ModelSpec::graph(two_by_two()), Precision::F32),
        ("half", ModelSpec::graph(half.clone()), Precision::F16),
        ("lowered", ModelSpec::graph(two_by_two()).precision(Precision::F16), Precision::F16),
        ("raised", ModelSpec::graph(half).precision(Precision::F32), Precision::F32),
    ] {
        assert_eq!(engine.load(name, spec).wait().unwrap().stats().precision, expected, "{name}");
    }
}

#[test]
fn calls_start_when_they_are_made() {
    let engine = Rig::cpu().start();
    let loading = engine.load("double", scaler(2));
    eventually("the model is loaded", || engine.model("double").is_ok());
    let model = loading.wait().unwrap();
    let asked = ask(&model, 1);
    eventually("the request has run", || model.stats().requests.succeeded == 1);
    assert_scaled(asked.wait(), 1, 2);
}

#[test]
fn a_handle_does_not_follow_its_name_to_another_model() {
    let engine = Rig::cpu().start();
    let old = load(&engine, "model", 2);
    drop(engine.unload("model"));
    assert_serves(&load(&engine, "model", 3), 3);
    assert_fails(ask(&old, 1).wait(), ErrorKind::ModelUnavailable, "model \"model\" was unloaded");
    assert_eq!(old.stats().health, Health::Stopped);
}

#[test]
fn a_full_queue_refuses_at_once_and_takes_requests_again() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).queue_capacity(2)).wait().unwrap();
    let hold = rig.script().hold(FaultSite::Wait);
    let running = ask(&model, 0);
    hold.reached();
    let queued = [ask(&model, 1), ask(&model, 2)];
    assert_fails(ask(&model, 3).wait(), ErrorKind::Overloaded, "it holds 2 requests");
    assert_eq!(model.stats().queued, 2);

    drop(hold);
    (0..).zip([running].into_iter().chain(queued)).for_each(|(tag, asked)| assert_scaled(asked.wait(), tag, 2));
    assert_serves(&model, 2);
}

#[test]
fn a_timeout_is_answered_while_the_model_is_busy_and_the_request_never_runs() {
    let rig = Rig::scripted();
    let model = load(&rig.start(), "double", 2);
    rig.script().journal();
    let hold = rig.script().hold(FaultSite::Wait);
    let running = ask(&model, 0);
    hold.reached();
    // The watchdog is asleep until a far deadline when the near ones are set.
    let patient = ask(&model, 1).timeout(Duration::MAX);
    assert_fails(ask(&model, 2).timeout(SHORT).wait(), ErrorKind::DeadlineExceeded, "did not answer within 50ms");
    assert_fails(running.timeout(Duration::ZERO).wait(), ErrorKind::DeadlineExceeded, "\"double\"");

    drop(hold);
    assert_scaled(patient.wait(), 1, 2);
    assert_serves(&model, 2);
    assert_eq!(rig.runs().len(), 3);
    let requests = model.stats().requests;
    assert_eq!((requests.succeeded, requests.expired), (2, 2));
}

#[test]
fn a_dropped_request_never_runs() {
    let rig = Rig::scripted();
    let model = load(&rig.start(), "double", 2);
    let hold = rig.script().hold(FaultSite::Wait);
    let running = ask(&model, 0);
    hold.reached();
    drop(ask(&model, 1));
    drop(hold);
    assert_scaled(running.wait(), 0, 2);
    assert_serves(&model, 2);
    let stats = model.stats();
    assert_eq!((stats.requests.succeeded, stats.requests.cancelled, stats.run_time.count), (2, 1, 2));
}

#[test]
fn a_dropped_load_frees_its_name_and_its_memory_however_far_it_had_come() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let idle = rig.live();
    drop(engine.load("model", scaler(2)));
    eventually("the first load has gone", || engine.unload("model").wait().is_err() && rig.live() == idle);
    // Messages are handled in order, so after this one no earlier actor can be on its way.
    load(&engine, "model", 3);
    engine.unload("model").wait().unwrap();
    eventually("no actor is left", || rig.live() == idle);

    let hold = rig.script().hold(FaultSite::Compile);
    let halfway = engine.load("model", scaler(4));
    hold.reached();
    assert_fails(engine.model("model"), ErrorKind::ModelUnavailable, "still loading");
    drop(halfway);
    let finished = engine.load("model", scaler(5));
    eventually("the model is loaded", || engine.model("model").is_ok());
    drop((finished, hold));

    assert!(engine.models().is_empty());
    eventually("the memory is free", || rig.live() == idle && device(&engine).memory_bytes == 0);
}

#[test]
fn an_unload_cancels_a_load() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let hold = rig.script().hold(FaultSite::Compile);
    let loading = engine.load("model", scaler(2));
    hold.reached();
    let unloading = engine.unload("model");
    drop(hold);
    unloading.wait().unwrap();
    assert_eq!(device(&engine).memory_bytes, 0);
    assert_fails(loading.wait(), ErrorKind::ModelUnavailable, "was unloaded");
}

#[test]
fn an_unload_finishes_the_running_request_and_refuses_the_waiting_ones() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let hold = rig.script().hold(FaultSite::Wait);
    let running = ask(&model, 0);
    hold.reached();
    let queued = ask(&model, 1);
    let unloading = engine.unload("double");
    assert_fails(queued.wait(), ErrorKind::ModelUnavailable, "was unloaded");
    assert_eq!(device(&engine).memory_bytes, MODEL_BYTES);
    drop(hold);
    assert_scaled(running.wait(), 0, 2);
    unloading.wait().unwrap();
}

#[test]
fn two_models_take_turns_in_the_room_for_one() {
    let rig = Rig::scripted();
    rig.script().set_max_models(1);
    let engine = rig.start();
    for (name, factor) in [("double", 2), ("triple", 3)].into_iter().cycle().take(200) {
        // Pinned, so that no load makes room by parking the other.
        assert_serves(&engine.load(name, scaler(factor).pinned(true)).wait().unwrap(), factor);
        engine.unload(name).wait().unwrap();
    }
    engine.load("double", scaler(2).pinned(true)).wait().unwrap();
    assert_fails(
        engine.load("triple", scaler(3)).wait(),
        ErrorKind::OutOfMemory,
        "vulkan:0: the scripted device is full",
    );
    rig.finish(engine);
}

#[test_on(scripted, vulkan)]
fn unload_returns_after_memory_is_free(rig: Rig) {
    let engine = rig.start();
    let live = rig.live();
    let bytes = device(&engine).memory_bytes;
    for _ in 0..20 {
        assert_serves(&load(&engine, "double", 2), 2);
        assert!(device(&engine).memory_bytes > bytes);
        engine.unload("double").wait().unwrap();
        assert_eq!((rig.live(), device(&engine).memory_bytes), (live.clone(), bytes));
    }
    rig.finish(engine);
}
