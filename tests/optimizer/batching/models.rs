//! Which real models can be batched. Each that can is checked on two random rows.

use std::path::Path;

use test_macros::test_needing;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::read_path;
use vkserve::testing::graph::Graph;
use vkserve::testing::optimize::padded_axes;
use vkserve::{Axis, DType, Tensor};

use super::{check_batch, check_same_plans, prove};
use crate::common;
use crate::net::optimize_graph;

fn load(path: &Path) -> Graph {
    let cpu_pool = CpuPool::new(Some(1));
    optimize_graph(read_path(path, &|op, inputs| cpu_pool.evaluate(op, inputs)).unwrap())
}

fn fixture(name: &str) -> Graph {
    let folder = common::fixture(name);
    load(&folder.join(if name.starts_with("ncnn") { "model.param" } else { "model.onnx" }))
}

/// Returns a request of one row. Integers are 0 or 1, which suits tokens, types and masks alike.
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
    let rows = prove(graph, false).unwrap();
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

/// Each row has a test's name, its fixture, a size for the dynamic axes, and the resources that it needs.
macro_rules! merged_models {
    ($($test:ident: $name:literal, $size:literal, [$($need:ident),+];)+) => {
        mod real_models_are_merged {
            use super::*;

            $(#[test_needing($($need),+)]
            fn $test() {
                check_merged(&fixture($name), $size);
            })+
        }
    };
}

merged_models! {
    minilm: "minilm", 7, [fixtures];
    ultraface: "ultraface", 0, [fixtures, data];
    ncnn_cunet: "ncnn-cunet", 76, [fixtures, data];
    ncnn_mobilenet_v2: "ncnn-mobilenet-v2", 32, [fixtures, data];
    ncnn_nanodet: "ncnn-nanodet", 64, [fixtures, data];
    ncnn_ultraface: "ncnn-ultraface", 64, [fixtures, data];
    ncnn_upconv7: "ncnn-upconv7", 20, [fixtures, data];
    ncnn_yolo11n: "ncnn-yolo11n", 64, [fixtures, data];
    bert_dynamo: "bert-dynamo", 7, [fixtures, full];
    bert_torchscript: "bert-torchscript", 7, [fixtures, full];
    distilbert_dynamo: "distilbert-dynamo", 7, [fixtures, full];
    distilbert_torchscript: "distilbert-torchscript", 7, [fixtures, full];
    distilgpt2_dynamo: "distilgpt2-dynamo", 7, [fixtures, full];
    distilgpt2_torchscript: "distilgpt2-torchscript", 7, [fixtures, full];
    minilm_dynamo: "minilm-dynamo", 7, [fixtures, full];
    minilm_torchscript: "minilm-torchscript", 7, [fixtures, full];
    ncnn_resnet50: "ncnn-resnet50", 224, [fixtures, data, full];
    ncnn_vit_pnnx: "ncnn-vit-pnnx", 224, [fixtures, full];
    ncnn_yolo11n_pnnx: "ncnn-yolo11n-pnnx", 160, [fixtures, full];
    ocr_classifier: "ocr-classifier", 48, [fixtures];
    ocr_detector: "ocr-detector", 64, [fixtures];
    ocr_recogniser: "ocr-recogniser", 48, [fixtures];
    resnet50_dynamo: "resnet50-dynamo", 0, [fixtures, full];
    resnet50_torchscript: "resnet50-torchscript", 0, [fixtures, full];
    vit_dynamo: "vit-dynamo", 0, [fixtures, full];
    vit_torchscript: "vit-torchscript", 0, [fixtures, full];
    yolo11n_dynamic: "yolo11n-dynamic", 64, [fixtures, full];
    yolo11n_static: "yolo11n-static", 0, [fixtures, full];
}

#[test]
fn the_models_of_the_demo_are_merged() {
    for name in ["biopsy", "digits", "wine"] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("src/cli/demo/models/{name}.onnx"));
        check_merged(&load(&path), 0);
    }
}

#[test_needing(fixtures, full)]
fn real_models_that_mix_rows_are_refused() {
    let mixed = [("silero-sequence", "(Lstm) works across the rows"), ("yolo11n-nms", "node \"")];
    for (name, expected) in mixed {
        let graph = fixture(name);
        let reason = prove(&graph, false).unwrap_err();
        println!("{name}: {reason}");
        assert!(reason.contains(expected), "{name}: {reason}");
    }
}
