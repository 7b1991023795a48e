//! The models of the full set that show breadth: each matches ONNX Runtime on the CPU and on Vulkan in f32.

use vkserve::{Model, ModelSpec, Precision, Tensor, Tier};

use crate::common::relative_error;
use crate::fixture::{Case, Fixture, Set};
use crate::target::{PATIENCE, Target, compare, each_output};

const TOLERANCE: f64 = 1e-4;

macro_rules! applications {
    ($($module:ident: $name:literal, $check:expr;)+) => {$(
        mod $module {
            use super::*;

            #[test]
            fn matches_on_the_cpu() {
                Fixture::find($name, Set::Full).inspect(|fixture| $check(Target::Cpu, fixture));
            }

            #[test]
            fn matches_on_vulkan_portable_f32() {
                let target = Target::Vulkan(Tier::Portable, Precision::F32);
                Fixture::find($name, Set::Full).inspect(|fixture| $check(target, fixture));
            }
        }
    )+};
}

applications! {
    ocr_detector: "ocr-detector", Target::check;
    ocr_recogniser: "ocr-recogniser", Target::check;
    ocr_classifier: "ocr-classifier", Target::check;
    minilm_quantised: "minilm-quantised", partly_on_the_host(points_the_same_way);
    silero: "silero", Target::check;
    silero_16k: "silero-16k", Target::check;
    silero_sequence: "silero-sequence", Target::check;
    piper: "piper", partly_on_the_host(is_close);
    yolo11n_static: "yolo11n-static", Target::check;
    yolo11n_dynamic: "yolo11n-dynamic", Target::check;
    yolo11n_nms: "yolo11n-nms", partly_on_the_host(has_the_same_boxes);
    distilbert_torchscript: "distilbert-torchscript", Target::check;
    distilbert_dynamo: "distilbert-dynamo", Target::check;
    distilgpt2_torchscript: "distilgpt2-torchscript", Target::check;
    distilgpt2_dynamo: "distilgpt2-dynamo", Target::check;
    bert_trained_torchscript: "bert-trained-torchscript", Target::check;
    bert_trained_dynamo: "bert-trained-dynamo", Target::check;
    mpnet: "mpnet-torchscript", Target::check;
    flan_t5_small: "flan-t5-small-torchscript", Target::check;
}

/// For a model with integer products, or with shapes that its data decides.
fn partly_on_the_host(judge: fn(&Model, &Case)) -> impl Fn(Target, &Fixture) {
    move |target, fixture| {
        let Some((engine, tier, precision, _)) = target.start() else { return };
        let spec = ModelSpec::file(fixture.model()).precision(precision).cpu_fallback(false).timeout(PATIENCE);
        let model = engine.load("model", spec).wait().unwrap();
        let cases = fixture.cases();
        assert!(!cases.is_empty(), "the fixture has no cases");
        cases.iter().for_each(|case| judge(&model, case));
        let stats = model.stats();
        stats.fallbacks.iter().for_each(|fallback| eprintln!("{fallback}"));
        assert_eq!((stats.tier, stats.precision), (tier, precision));
    }
}

fn is_close(model: &Model, case: &Case) {
    compare(model, case, TOLERANCE);
}

/// The slices along the last axis.
fn rows(tensor: &Tensor) -> impl Iterator<Item = &[f32]> {
    tensor.as_slice().unwrap().chunks(*tensor.shape().last().unwrap())
}

/// One rounding that falls the other way moves a whole step, so a quantised model is judged by each vector's cosine.
fn points_the_same_way(model: &Model, case: &Case) {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    each_output(model, case, |label, actual, expected| {
        let cosines = rows(actual).zip(rows(expected)).map(|(a, e)| dot(a, e) / (dot(a, a) * dot(e, e)).sqrt());
        let least = cosines.map(|cosine| if cosine.is_nan() { -1.0 } else { cosine }).fold(1.0, f64::min);
        eprintln!("{label} has a cosine of {least:.5}");
        assert!(least >= 0.99, "{label} has a cosine of {least}");
    });
}

/// Rows are four corners, a score and a class, and then zeros. Boxes with nearly equal scores may come in any order.
fn has_the_same_boxes(model: &Model, case: &Case) {
    let distance = |a: &[f32], e: &[f32]| {
        [0..4, 4..5, 5..6].map(|part| relative_error(&a[part.clone()], &e[part])).into_iter().fold(0.0, f64::max)
    };
    each_output(model, case, |label, actual, expected| {
        let [mut found, wanted] = [actual, expected].map(|it| Vec::from_iter(rows(it).filter(|row| row != &[0.0; 6])));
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
