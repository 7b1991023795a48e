//! Trained models for OCR, speech, detection and text match ONNX Runtime on the CPU and on Vulkan.

use test_macros::test_on;
use vkserve::{Model, ModelSpec, Tensor};

use crate::common::fixtures::{Case, Fixture};
use crate::common::relative_error;
use crate::common::target::{LONG_TIMEOUT, Target, compare, each_output, reference_tests};

const TOLERANCE: f64 = 1e-4;

// These convolutional networks come from a wheel, so every run has them, also without the outside data.
reference_tests!(ocr_detector, "ocr-detector", [cpu, portable_f32; fixtures]);
reference_tests!(ocr_recogniser, "ocr-recogniser", [cpu, portable_f32; fixtures]);
reference_tests!(
    ocr_classifier,
    "ocr-classifier",
    [cpu, portable_f32, portable_f16, matrix_f16, hopper_f32, hopper_f16; fixtures]
);

reference_tests!(silero, "silero", [cpu, portable_f32, hopper_f32; fixtures]);
reference_tests!(silero_16k, "silero-16k", [cpu, portable_f32; fixtures, full]);
reference_tests!(silero_sequence, "silero-sequence", [cpu, portable_f32; fixtures, full]);
reference_tests!(yolo11n_static, "yolo11n-static", [cpu, portable_f32; fixtures, full]);
reference_tests!(yolo11n_dynamic, "yolo11n-dynamic", [cpu, portable_f32; fixtures, full]);
reference_tests!(distilbert_torchscript, "distilbert-torchscript", [cpu, portable_f32; fixtures, full]);
reference_tests!(distilbert_dynamo, "distilbert-dynamo", [cpu, portable_f32; fixtures, full]);
reference_tests!(distilgpt2_torchscript, "distilgpt2-torchscript", [cpu, portable_f32; fixtures, full]);
reference_tests!(distilgpt2_dynamo, "distilgpt2-dynamo", [cpu, portable_f32; fixtures, full]);
reference_tests!(bert_trained_torchscript, "bert-trained-torchscript", [cpu, portable_f32; fixtures, full]);
reference_tests!(bert_trained_dynamo, "bert-trained-dynamo", [cpu, portable_f32; fixtures, full]);
reference_tests!(mpnet, "mpnet-torchscript", [cpu, portable_f32; fixtures, full]);
reference_tests!(flan_t5_small, "flan-t5-small-torchscript", [cpu, portable_f32; fixtures, full]);
reference_tests!(kokoro, "kokoro", [cpu, portable_f32, hopper_f32; fixtures, full]);
reference_tests!(whisper_merged, "whisper-merged", [cpu, portable_f32, hopper_f32; fixtures, full]);

#[test_on(cpu, portable_f32, hopper_f32; fixtures, full)]
fn piper(target: Target) {
    check_with_cpu_fallbacks(target, "piper", assert_close);
}

#[test_on(cpu, portable_f32; fixtures, full)]
fn yolo11n_nms(target: Target) {
    check_with_cpu_fallbacks(target, "yolo11n-nms", assert_same_boxes);
}

/// Checks a model of which a GPU leaves a few nodes to the CPU. None may be a matmul or a convolution.
fn check_with_cpu_fallbacks(target: Target, name: &str, check_case: fn(&Model, &Case)) {
    let fixture = Fixture::named(name);
    let engine = target.start();
    let spec = ModelSpec::file(fixture.model()).precision(target.precision()).cpu_fallback(false).timeout(LONG_TIMEOUT);
    let model = engine.load("model", spec).wait().unwrap();
    let cases = fixture.cases();
    assert!(!cases.is_empty(), "the fixture has no cases");
    cases.iter().for_each(|case| check_case(&model, case));
    let stats = model.stats();
    stats.fallbacks.iter().for_each(|fallback| eprintln!("{fallback}"));
    let is_gemm =
        |fallback: &&String| ["(MatMul)", "(Conv", "(Attention)", "(Lstm)"].iter().any(|it| fallback.contains(it));
    assert_eq!(stats.fallbacks.iter().find(is_gemm), None);
    assert_eq!((stats.tier, stats.precision), (target.tier(), target.precision()));
}

fn assert_close(model: &Model, case: &Case) {
    compare(model, case, TOLERANCE);
}

/// Returns the slices along the last axis.
fn rows(tensor: &Tensor) -> impl Iterator<Item = &[f32]> {
    tensor.as_slice().unwrap().chunks(*tensor.shape().last().unwrap())
}

/// One different rounding changes a value by a whole quantisation step, so vectors are compared by cosine similarity.
pub fn assert_similar_by_cosine(model: &Model, case: &Case) {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    each_output(model, case, |label, actual, expected| {
        let cosines = rows(actual).zip(rows(expected)).map(|(a, e)| dot(a, e) / (dot(a, a) * dot(e, e)).sqrt());
        let least = cosines.map(|cosine| if cosine.is_nan() { -1.0 } else { cosine }).fold(1.0, f64::min);
        eprintln!("{label} has a cosine of {least:.5}");
        assert!(least >= 0.99, "{label} has a cosine of {least}");
    });
}

/// A row has four coordinates, a score and a class. Unused rows are zero.
fn boxes(tensor: &Tensor) -> Vec<&[f32]> {
    rows(tensor).filter(|row| row != &[0.0; 6]).collect()
}

/// Boxes with nearly equal scores may come in any order.
fn assert_same_boxes(model: &Model, case: &Case) {
    let distance = |a: &[f32], e: &[f32]| {
        [0..4, 4..5, 5..6].map(|part| relative_error(&a[part.clone()], &e[part])).into_iter().fold(0.0, f64::max)
    };
    each_output(model, case, |label, actual, expected| {
        let mut found = boxes(actual);
        let wanted = boxes(expected);
        assert!(wanted.len() > 1, "{label} has too few boxes to show anything");
        assert_eq!(found.len(), wanted.len(), "{label}");
        let mut worst = 0.0_f64;
        for row in &wanted {
            let errors = found.iter().map(|candidate| distance(candidate, row)).enumerate();
            let (nearest, error) = errors.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            assert!(error <= TOLERANCE, "{label} lacks {row:?}; the nearest is {:?}", found[nearest]);
            found.swap_remove(nearest);
            worst = worst.max(error);
        }
        eprintln!("{label} has {} boxes, off by {worst:.1e}", wanted.len());
    });
}
