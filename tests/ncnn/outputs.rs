//! Default and selected outputs of an ncnn model.

use vkserve::ErrorKind::{InvalidInput, InvalidModel, Unsupported};
use vkserve::{ModelSpec, Tensor};

use crate::build::*;

const FORKED: &str = "Input > x 0=1; Input > z 0=1; Split x > a b; ReLU a > c; AbsVal c > d; BinaryOp b z > e";

#[test]
fn the_default_outputs_are_the_blobs_that_nothing_reads() {
    assert_eq!(signature(spec(FORKED, 0)), "x: f32[N,W], z: f32[N,W] -> d: f32[N,W], e: f32[?,?]");
}

#[test]
fn named_blobs_become_the_outputs_and_unneeded_inputs_are_dropped() {
    assert_eq!(signature(spec(FORKED, 0).outputs(["c", "a"])), "x: f32[N,W] -> c: f32[N,W], a: f32[N,W]");
    assert_refused(spec(FORKED, 0).outputs(["out0"]), InvalidInput, "no value \"out0\" to make an output of");
}

#[test]
fn layers_that_are_left_out_need_not_be_supported() {
    let layers = "Input > x 0=1; Scale x > a 0=1; Mine a > b; ReLU b > c; Scale x > d 0=1; Mine d > e";
    let with = |weights: &[f32], output| ModelSpec::ncnn(param(layers), plain(weights)).outputs([output]);
    let number = |value: f32| [Tensor::new([1, 1], vec![value]).unwrap()];
    assert_eq!(run(with(&[2.0, 3.0], "d"), &number(5.0)), number(15.0));
    assert_refused(with(&[2.0, 3.0], "c"), Unsupported, "unsupported layers: Mine");
    // The skipped layer's weights do no harm after the last needed weights, but before those they would shift the rest.
    assert_eq!(run(with(&[2.0, 9.0, 3.0], "a"), &number(5.0)), number(10.0));
    assert_refused(
        with(&[2.0, 9.0, 3.0], "d"),
        InvalidModel,
        "line 5: layer \"b\" (Mine): weights may belong to this layer",
    );
}
