//! A bad model, request or option gets a typed error that names the cause. Nothing leaks, and the engine serves on.

use test_macros::test_on;
use vkserve::{DeviceChoice, Engine, ErrorKind, ModelSpec, Tensor};

use crate::rig::*;

const MODEL: &[u8] = include_bytes!("../../src/cli/demo/models/digits.onnx");

/// The model with its `Relu` operators renamed to something that ONNX does not have.
fn with_unknown_operator() -> Vec<u8> {
    let mut bytes = MODEL.to_vec();
    let places: Vec<_> = (0..bytes.len()).filter(|&at| bytes[at..].starts_with(b"\x22\x04Relu")).collect();
    assert!(!places.is_empty());
    places.into_iter().for_each(|at| bytes[at + 2..at + 6].copy_from_slice(b"Frob"));
    bytes
}

#[test_on(cpu, scripted, vulkan)]
fn a_bad_model_is_refused_by_its_cause_and_leaves_nothing_behind(rig: Rig) {
    let folder = tempfile::tempdir().unwrap();
    let file = |name: &str, bytes: &[u8]| {
        std::fs::write(folder.path().join(name), bytes).unwrap();
        ModelSpec::file(folder.path().join(name))
    };
    let engine = rig.start();
    let good = load(&engine, "double", 2);
    let live = rig.live();
    for (spec, kind, words) in [
        (ModelSpec::file(folder.path().join("missing.onnx")), ErrorKind::NotFound, "missing.onnx: no such file"),
        (file("cut.onnx", &MODEL[..MODEL.len() / 2]), ErrorKind::InvalidModel, "truncated"),
        (ModelSpec::bytes(&MODEL[..MODEL.len() / 2]), ErrorKind::InvalidModel, "truncated"),
        (file("empty.onnx", b""), ErrorKind::InvalidModel, "the file is empty"),
        (file("page.onnx", b"<!DOCTYPE html>"), ErrorKind::InvalidModel, "an HTML page"),
        (ModelSpec::bytes(with_unknown_operator()), ErrorKind::Unsupported, "Frob"),
    ] {
        assert_fails(engine.load("bad", spec.cpu_fallback(true)).wait(), kind, words);
        assert_eq!(rig.live(), live);
        assert_eq!(engine.models().len(), 1);
    }
    assert_serves(&good, 2);
    engine.load("bad", file("whole.onnx", MODEL)).wait().unwrap();
    engine.load("in memory", ModelSpec::bytes(MODEL)).wait().unwrap();
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_bad_request_is_refused_by_its_cause_and_the_next_is_served(rig: Rig) {
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    let good = || tagged(0, 1);
    let zeros = |shape: &[usize]| Tensor::new(shape, vec![0.0_f32; shape.iter().product()]).unwrap();
    let cases = [
        (vec![("image", good())], "the model has no input \"image\"; it has [\"x\"]"),
        (vec![("x", good()), ("mask", good())], "the model has no input \"mask\"; it has [\"x\"]"),
        (vec![("x", good()), ("x", good())], "input \"x\" was given twice"),
        (vec![], "input \"x\" is missing; give x: f32[N,8]"),
        (vec![("x", Tensor::vector(vec![0_i64; 8]))], "input \"x\" has type i64; the model expects f32"),
        (vec![("x", zeros(&[8]))], "input \"x\" has shape [8]; the model expects [N,8]"),
        (vec![("x", zeros(&[2, 9]))], "input \"x\" has shape [2,9]; the model expects [N,8]"),
    ];
    for (inputs, message) in cases.clone() {
        assert_fails(model.infer(inputs).wait(), ErrorKind::InvalidInput, message);
        assert_serves(&model, 2);
    }
    assert_eq!(model.stats().requests.invalid, cases.len() as u64);
    rig.finish(engine);
}

#[test_on(cpu, scripted, vulkan)]
fn a_request_that_only_the_back_end_can_refuse_fails_alone(rig: Rig) {
    let engine = rig.start();
    let model = engine.load("convolver", convolver(4)).wait().unwrap();
    let too_small = Tensor::new([1, 3, 1, 1], vec![1.0_f32; 3]).unwrap();
    assert_fails(model.infer([("x", too_small)]).wait(), ErrorKind::InvalidInput, "node \"convolve\"");
    convolve(&model, 4, 8).unwrap();
    assert_eq!(model.stats().restarts, 0);
    rig.finish(engine);
}

#[test]
fn options_that_cannot_work_are_refused() {
    let builder = || Engine::builder().device(DeviceChoice::Cpu);
    assert_fails(builder().cpu_threads(0).start(), ErrorKind::InvalidInput, "at least 1 CPU thread");
    assert_fails(builder().stall_timeout(Default::default()).start(), ErrorKind::InvalidInput, "stall timeout");
    let engine = builder().start().unwrap();
    assert_fails(engine.load("", scaler(2)).wait(), ErrorKind::InvalidInput, "name must not be empty");
    assert_fails(engine.load("m", scaler(2).queue_capacity(0)).wait(), ErrorKind::InvalidInput, "at least 1 request");
}

#[test]
fn extreme_options_and_odd_names_work() {
    let forever = std::time::Duration::MAX;
    let builder = Rig::scripted().builder().restarts(u32::MAX, forever);
    let engine = builder.start_timeout(forever).stall_timeout(forever).shutdown_timeout(forever).start().unwrap();
    let spec = scaler(2).timeout(forever).queue_capacity(usize::MAX);
    assert_serves(&engine.load("nul\0 and a very long name, modèle", spec).wait().unwrap(), 2);
}
