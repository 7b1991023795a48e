//! Requests that share a run: merging, splitting and padding. A scripted GPU is held while they queue.

use std::time::Duration;

use test_macros::{test_needing, test_on};
use vkserve::testing::backend::scripted::MODEL_BYTES;
use vkserve::testing::backend::{Fault, FaultSite};
use vkserve::testing::graph::{Binary, Graph, Op, Reduction};
use vkserve::{Axis, DType, ErrorKind, Inference, Model, ModelSpec, Picture, Pooling, Tensor, TensorInfo};

use crate::rig::*;

const OPEN: Axis = Axis::Dynamic(None);

fn input(graph: &mut Graph, name: &str, dtype: DType, axes: &[Axis]) -> vkserve::testing::graph::ValueId {
    graph.add_input(TensorInfo::new(name, dtype, Some(axes.to_vec())))
}

fn counting(first: usize, rows: usize, factor: usize) -> Tensor {
    Tensor::new([rows, 8], (first * 8..(first + rows) * 8).map(|at| (at * factor) as f32).collect()).unwrap()
}

fn ask_rows(model: &Model, first: usize, rows: usize) -> Inference {
    model.infer([("x", counting(first, rows, 1))])
}

/// `y = 10 * ids`, looked up in a table of four.
fn lookup() -> ModelSpec {
    let mut graph = Graph::default();
    let ids = input(&mut graph, "ids", DType::I64, &[OPEN, OPEN]);
    let table = graph.add_constant(Tensor::vector(vec![0.0_f32, 10.0, 20.0, 30.0]));
    let y = graph.apply("look up", Op::Gather { axis: 0 }, &[table, ids]).unwrap();
    let axes = graph.add_constant(Tensor::vector(vec![1_i64]));
    let sum = graph.apply("add up", Op::Reduce { kind: Reduction::Sum, keep_axes: false }, &[y, axes]).unwrap();
    graph.add_output("y", y);
    graph.add_output("sum", sum);
    ModelSpec::graph(graph)
}

fn look_up(model: &Model, ids: &[i64]) -> Inference {
    model.infer([("ids", Tensor::new([1, ids.len()], ids.to_vec()).unwrap())])
}

#[track_caller]
fn assert_looked_up(asked: Inference, ids: &[i64]) {
    let outputs = asked.wait().unwrap();
    let y = Vec::from_iter(ids.iter().map(|&id| 10.0 * id as f32));
    assert_eq!(outputs["sum"], Tensor::vector(vec![y.iter().sum::<f32>()]));
    assert_eq!(outputs["y"], Tensor::new([1, ids.len()], y).unwrap());
}

#[test]
fn what_queued_while_the_device_was_busy_runs_as_one_batch_of_a_round_size() {
    let rig = Rig::scripted();
    let model = load(&rig.start(), "double", 2);
    let spans = [(0, 10), (10, 2), (12, 10)];
    let asked = rig.behind(|| ask_rows(&model, 99, 1), || spans.map(|(first, rows)| ask_rows(&model, first, rows)));
    for (asked, (first, rows)) in asked.into_iter().zip(spans) {
        assert_eq!(asked.wait().unwrap()["y"], counting(first, rows, 2));
    }
    assert_eq!(rig.runs(), [24]);
    let stats = model.stats();
    assert_eq!((stats.batches, stats.rows, stats.max_batch, stats.unbatchable), (2, 23, 32, None));
}

#[test_on(cpu, scripted, vulkan)]
fn every_row_equals_its_solo_run_on_every_device(rig: Rig) {
    let engine = rig.start();
    // Only a full batch ends the delay.
    let model = engine.load("double", scaler(2).max_batch(22).batch_delay(Duration::MAX)).wait().unwrap();
    for round in 0..6 {
        let spans = [(round, 10), (40, 2), (50 + round, 10)];
        for (asked, (first, rows)) in spans.map(|it| ask_rows(&model, it.0, it.1)).into_iter().zip(spans) {
            assert_eq!(asked.wait().unwrap()["y"], counting(first, rows, 2));
        }
    }
    assert_eq!(model.stats().batches, 6);
    rig.finish(engine);
}

#[test]
fn a_delay_ends_by_itself_and_leaves_a_request_time_for_its_deadline() {
    let engine = Rig::cpu().start();
    assert_serves(&engine.load("brief", scaler(2).batch_delay(SHORT)).wait().unwrap(), 2);
    let endless = engine.load("endless", scaler(2).batch_delay(Duration::MAX)).wait().unwrap();
    assert_scaled(endless.request().timeout(2 * AMPLE).infer([("x", tagged(1, 1))]).wait(), 1, 2);

    let waiting = ask(&endless, 1);
    engine.unload("endless").wait().unwrap();
    assert_fails(waiting.wait(), ErrorKind::ModelUnavailable, "was unloaded");
}

#[test]
fn a_delay_ends_when_no_more_would_fit_or_another_model_needs_the_memory() {
    let rig = Rig::scripted();
    let engine = rig.builder().memory_budget(MODEL_BYTES).start().unwrap();
    let endless = || lookup().batch_delay(Duration::MAX);
    for (name, spec) in
        [("tokens", endless().pad("ids", 1, 0.0).token_budget(5)), ("queue", endless().queue_capacity(2))]
    {
        let model = engine.load(name, spec).wait().unwrap();
        [1, 2]
            .map(|id| (look_up(&model, &[id, 0]), id))
            .into_iter()
            .for_each(|(asked, id)| assert_looked_up(asked, &[id, 0]));
    }
    let waiting = look_up(&engine.load("waiting", endless()).wait().unwrap(), &[3]);
    assert_serves(&load(&engine, "double", 2), 2);
    assert_looked_up(waiting, &[3]);
}

#[test_on(cpu, scripted, vulkan)]
fn an_oversized_request_is_split_and_gets_one_answer(rig: Rig) {
    let engine = rig.start();
    let model = engine.load("double", scaler(2).max_batch(4)).wait().unwrap();
    assert_eq!(ask_rows(&model, 0, 41).wait().unwrap()["y"], counting(0, 41, 2));
    let stats = model.stats();
    assert_eq!((stats.batches, stats.rows, stats.requests.succeeded), (11, 41, 1));
    rig.finish(engine);
}

#[test]
fn the_next_batch_is_staged_while_one_runs() {
    let rig = Rig::scripted();
    let model = rig.start().load("double", scaler(2).max_batch(1)).wait().unwrap();
    let (asked, hold) =
        rig.behind(|| ask(&model, 0), || ([ask(&model, 1), ask(&model, 2)], rig.script().hold(FaultSite::Wait)));
    hold.reached();
    assert_eq!((rig.runs(), model.stats().queued), (vec![2], 0));
    drop(hold);
    (1..).zip(asked).for_each(|(tag, asked)| assert_scaled(asked.wait(), tag, 2));
}

#[test_on(cpu, scripted, vulkan)]
fn a_bad_request_fails_alone(rig: Rig) {
    let engine = rig.start();
    let model = engine.load("lookup", lookup().max_batch(5).batch_delay(AMPLE / 4)).wait().unwrap();
    let [a, b, bad, c, d] = [0, 1, 7, 2, 3].map(|id| look_up(&model, &[id, 1]));
    assert_fails(bad.wait(), ErrorKind::InvalidInput, "look up");
    (0..).zip([a, b, c, d]).for_each(|(id, asked)| assert_looked_up(asked, &[id, 1]));
    rig.finish(engine);
}

#[test]
fn a_panic_in_a_batch_costs_only_the_request_that_panics_alone() {
    let rig = Rig::scripted();
    let model = load(&rig.start(), "double", 2);
    let [first, second, third] = rig.behind(
        || ask(&model, 0),
        || {
            rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
            rig.diagnostics.faults.inject(FaultSite::Run, 0, Fault::Panic);
            [1, 2, 3].map(|tag| ask(&model, tag))
        },
    );
    assert_fails(first.wait(), ErrorKind::Internal, "injected panic");
    assert_scaled(second.wait(), 2, 2);
    assert_scaled(third.wait(), 3, 2);
}

#[test]
fn a_model_that_mixes_rows_is_never_merged_or_split_unless_its_user_vouches() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let mut graph = Graph::default();
    let x = input(&mut graph, "x", DType::F32, &[OPEN]);
    let y = graph.apply("share", Op::Softmax { axis: 0, log: false }, &[x]).unwrap();
    graph.add_output("y", y);
    let spec = ModelSpec::graph(graph).max_batch(8);
    let zeros = |model: &Model, rows| model.infer([("x", Tensor::vector(vec![0.0_f32; rows]))]);

    let model = engine.load("mixer", spec.clone()).wait().unwrap();
    assert_mentions(model.stats().unbatchable.as_slice(), "\"share\"");
    for (asked, rows) in rig.behind(|| zeros(&model, 1), || [2, 2, 16].map(|rows| (zeros(&model, rows), rows))) {
        assert_eq!(asked.wait().unwrap()["y"], Tensor::vector(vec![1.0 / rows as f32; rows]));
    }
    assert_eq!(rig.runs(), [2, 2, 16]);

    let model = engine.load("vouched", spec.independent_rows(true)).wait().unwrap();
    let asked = rig.behind(|| zeros(&model, 1), || [2, 2].map(|rows| zeros(&model, rows)));
    asked.into_iter().for_each(|asked| assert_eq!(asked.wait().unwrap()["y"], Tensor::vector(vec![0.25_f32; 2])));
}

#[test]
fn an_export_for_one_row_is_batched_and_keeps_its_signature() {
    let rig = Rig::scripted();
    let mut graph = Graph::default();
    let x = input(&mut graph, "x", DType::F32, &[Axis::Fixed(1), Axis::Fixed(8)]);
    let shape = graph.add_constant(Tensor::vector(vec![1_i64, 2, 4]));
    let y = graph.apply("fold", Op::Reshape { allow_zero: false }, &[x, shape]).unwrap();
    graph.add_output("y", y);
    let model = rig.start().load("static", ModelSpec::graph(graph)).wait().unwrap();
    assert_eq!([model.inputs()[0].to_string(), model.outputs()[0].to_string()], ["x: f32[1,8]", "y: f32[1,2,4]"]);

    let asked = rig.behind(|| ask_rows(&model, 9, 1), || [0, 1].map(|row| ask_rows(&model, row, 1)));
    for (row, asked) in asked.into_iter().enumerate() {
        assert_eq!(asked.wait().unwrap()["y"], counting(row, 1, 1).reshape([1, 2, 4]).unwrap());
    }
    assert_eq!(rig.runs(), [2]);
}

#[test]
fn requests_merge_only_if_they_agree_on_inputs_without_rows() {
    let rig = Rig::scripted();
    let mut graph = Graph::default();
    let operands =
        [input(&mut graph, "x", DType::F32, &[OPEN, Axis::Fixed(8)]), input(&mut graph, "by", DType::F32, &[])];
    let y = graph.apply("scale", Op::Binary(Binary::Mul), &operands).unwrap();
    graph.add_output("y", y);
    let model = rig.start().load("scale", ModelSpec::graph(graph)).wait().unwrap();
    let scale = |by: usize| model.infer([("x", counting(by, 1, 1)), ("by", Tensor::scalar(by as f32))]);
    for (asked, by) in rig.behind(|| scale(1), || [2, 3, 2].map(|by| (scale(by), by))) {
        assert_eq!(asked.wait().unwrap()["y"], counting(by, 1, by));
    }
    assert_eq!(rig.runs(), [2, 1]);
}

#[test]
fn lengths_merge_only_with_padding_and_answers_are_trimmed_back() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let texts: [&[i64]; 4] = [&[1, 2], &[3, 1, 2, 2, 3], &[2], &[3, 3]];
    let padded = || lookup().pad("ids", 1, 0.0);
    for (spec, expected) in [
        (lookup(), vec![2, 1, 1]),
        (padded(), vec![4]),
        (padded().length_buckets([8, 3]), vec![4, 1]),
        (padded().token_budget(10), vec![2, 2]),
    ] {
        let model = engine.load("lookup", spec).wait().unwrap();
        let asked = rig.behind(|| look_up(&model, &[0]), || texts.map(|ids| look_up(&model, ids)));
        asked.into_iter().zip(texts).for_each(|(asked, ids)| assert_looked_up(asked, ids));
        assert_eq!(rig.runs(), expected);
        engine.unload("lookup").wait().unwrap();
    }
}

#[test]
fn images_and_pooled_vectors_are_batched() {
    let rig = Rig::scripted();
    let engine = rig.start();
    let mut graph = Graph::default();
    let x = input(&mut graph, "x", DType::F32, &[1, 3, 2, 2].map(Axis::Fixed));
    let shape = graph.add_constant(Tensor::vector(vec![1_i64, 3, 4]));
    let y = graph.apply("flatten", Op::Reshape { allow_zero: false }, &[x, shape]).unwrap();
    graph.add_output("y", y);
    let spec = ModelSpec::graph(graph).picture("x", Picture::new()).pool("y", Pooling::first_token());
    let model = engine.load("model", spec).wait().unwrap();
    let show = |first: u8| model.infer([("x", Tensor::new([1, 2, 2, 3], (first..first + 12).collect()).unwrap())]);

    let solo = [1, 50].map(|first| show(first).wait().unwrap()["y"].clone());
    assert_ne!(solo[0], solo[1]);
    let merged = rig.behind(|| show(0), || [1, 50].map(show));
    assert_eq!(merged.map(|asked| asked.wait().unwrap()["y"].clone()), solo);
    assert_eq!(rig.runs(), [2]);
}

#[test]
fn options_that_do_not_fit_the_model_fail_its_load() {
    let engine = Rig::scripted().start();
    for (spec, words) in [
        (lookup().pad("mask", 1, 0.0), "no input \"mask\""),
        (lookup().pad("ids", 0, 0.0), "no length on axis 0"),
        (lookup().pad("ids", 2, 0.0), "no length on axis 2"),
        (scaler(2).pad("x", 1, 0.0), "no length on axis 1"),
        (lookup().pad("ids", 1, 0.5), "cannot hold 0.5"),
        (lookup().token_budget(9), "needs a padded input"),
        (lookup().pad("ids", 1, 0.0).length_buckets([8, usize::MAX]), "must not be over"),
        (lookup().max_batch(0), "at least 1 row"),
        (lookup().replicas(0), "at least 1 replica"),
        (lookup().warm_up([("x", vec![1, 1])]), "warming up: the model has no input \"x\""),
        (scaler(2).warm_up([("x", vec![1, 9])]), "has shape [1,9]"),
    ] {
        assert_fails(engine.load("model", spec).wait(), ErrorKind::InvalidInput, words);
    }
}

#[test_needing(vulkan)]
fn warm_up_shapes_leave_nothing_for_the_first_request() {
    let rig = Rig::vulkan();
    let engine = rig.start();
    let model =
        engine.load("double", scaler(2).warm_up([("x", vec![7, 8])]).warm_up([("x", vec![30, 8])])).wait().unwrap();
    let state = || (model.stats().plans, model.stats().working_bytes, device(&engine).pipelines);
    let warm = state();
    [7, 30]
        .into_iter()
        .for_each(|rows| assert_eq!(ask_rows(&model, 0, rows).wait().unwrap()["y"], counting(0, rows, 2)));
    assert_eq!(state(), warm);
    assert_eq!(model.stats().requests.succeeded, 2);

    let kernels = model.profile([("x", counting(0, 7, 1))]).wait().unwrap();
    assert!(kernels.iter().any(|kernel| kernel.label.contains("\"scale\"") && kernel.flops > 0), "{kernels:?}");
    rig.finish(engine);
}
