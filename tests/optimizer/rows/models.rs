//! The verdicts on real models. A yes is checked on two random rows.

use std::path::Path;

use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_path;
use vkserve::testing::graph::Graph;
use vkserve::testing::optimize::padded_axes;
use vkserve::{Axis, DType, Tensor};

use super::{check_batch, check_same_plans, separate};
use crate::common;
use crate::net::optimize_on_host;

/// The fixtures of `tests/run`, each with a size for its dynamic axes.
const MERGED: &[(&str, usize)] = &[
    ("minilm", 7),
    ("ultraface", 0),
    ("ncnn-cunet", 76),
    ("ncnn-mobilenet-v2", 32),
    ("ncnn-nanodet", 64),
    ("ncnn-ultraface", 64),
    ("ncnn-upconv7", 20),
    ("ncnn-yolo11n", 64),
];

const MERGED_IN_FULL: &[(&str, usize)] = &[
    ("bert-dynamo", 7),
    ("bert-torchscript", 7),
    ("distilbert-dynamo", 7),
    ("distilbert-torchscript", 7),
    ("distilgpt2-dynamo", 7),
    ("distilgpt2-torchscript", 7),
    ("minilm-dynamo", 7),
    ("minilm-torchscript", 7),
    ("ncnn-resnet50", 224),
    ("ncnn-vit-pnnx", 224),
    ("ncnn-yolo11n-pnnx", 160),
    ("ocr-classifier", 48),
    ("ocr-detector", 64),
    ("ocr-recogniser", 48),
    ("resnet50-dynamo", 0),
    ("resnet50-torchscript", 0),
    ("vit-dynamo", 0),
    ("vit-torchscript", 0),
    ("yolo11n-dynamic", 64),
    ("yolo11n-static", 0),
];

fn load(path: &Path) -> Graph {
    let cpu_pool = CpuPool::new(Some(1));
    optimize_on_host(read_path(path, &|op, inputs| cpu_pool.evaluate(op, inputs)).unwrap())
}

fn fixture(name: &str) -> Option<Graph> {
    let folder = common::fixture(name)?;
    Some(load(&folder.join(if name.starts_with("ncnn") { "model.param" } else { "model.onnx" })))
}

/// One row. Integers are 0 or 1, which suits tokens, types and masks alike.
fn request(graph: &Graph, size: usize, seed: u64) -> Vec<Tensor> {
    let mut random = fastrand::Rng::with_seed(seed);
    let tensors = graph.inputs().iter().map(|port| {
        let mut shape: Vec<_> = port.info.shape().unwrap().iter().map(|axis| axis.size().unwrap_or(size)).collect();
        shape[0] = 1;
        let elements = 0..shape.iter().product();
        match port.info.dtype() {
            DType::F32 => Tensor::new(shape, elements.map(|_: usize| random.f32()).collect()),
            _ => Tensor::new(shape, elements.map(|at| i64::from(at == 0 || random.bool())).collect()),
        }
    });
    tensors.map(Result::unwrap).collect()
}

fn check_merged(graph: &Graph, size: usize) {
    let rows = separate(graph, false).unwrap();
    let requests = [1, 2].map(|seed| request(graph, size, seed));
    assert!(!rows.stacked.contains(&false));
    check_batch(graph, &rows, &requests);
    let input = &graph.inputs()[0].info;
    if input.shape().unwrap()[0] == Axis::Fixed(1) {
        check_same_plans(graph, &rows.graph, &requests[0]);
    }
    if input.name() == "input_ids" {
        let padded: Vec<_> = (0..graph.inputs().len()).map(|input| (input, 1)).collect();
        assert_eq!(padded_axes(&rows.graph, &padded), Ok(vec![vec![1]]));
    }
}

#[test]
fn real_models_are_merged() {
    for &(name, size) in MERGED.iter().chain(if common::full() { MERGED_IN_FULL } else { &[] }) {
        println!("{name}");
        fixture(name).inspect(|graph| check_merged(graph, size));
    }
}

#[test]
fn the_models_of_the_demo_are_merged() {
    for name in ["biopsy", "digits", "wine"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("src/cli/demo/models/{name}.onnx"));
        check_merged(&load(&path), 0);
    }
}

#[test]
fn real_models_that_mix_rows_are_refused() {
    let mixed = [
        ("minilm-quantised", "QuantizeLinear\" (ReduceMin) works across the rows"),
        ("silero-sequence", "(Lstm) works across the rows"),
        ("yolo11n-nms", "node \""),
    ];
    for (name, expected) in mixed.into_iter().filter(|_| common::full()) {
        let Some(graph) = fixture(name) else { continue };
        let reason = separate(&graph, false).unwrap_err();
        println!("{name}: {reason}");
        assert!(reason.contains(expected), "{name}: {reason}");
    }
}
