//! Whole networks, each at several shapes: PP-OCRv4 as `.pdmodel`, and the others as Paddle 3 saves them.

use test_macros::test_needing;

use crate::common::fixtures::Fixture;
use crate::common::target::reference_tests;
use crate::common::twins::assert_costs_the_same;

fn check_against_onnx_twin(name: &str) {
    let fixture = Fixture::named(name);
    let model = fixture.model();
    assert_costs_the_same(&model, &model.with_file_name("twin.onnx"), &fixture.cases()[0]);
}

macro_rules! models {
    ($($module:ident: $name:literal $(, $large:ident)?;)+) => {$(
        mod $module {
            use super::*;

            reference_tests!(matches_in_f32, $name, [cpu, portable_f32; paddle_fixtures] $(, $large)?);
            reference_tests!(matches_on_the_matrix_tier, $name, [matrix_f16; paddle_fixtures, full]);

            #[test_needing(paddle_fixtures)]
            fn costs_what_its_onnx_twin_does() {
                check_against_onnx_twin($name);
            }
        }
    )+};
}

models! {
    ocr_detector: "paddle-ocr-detector";
    ocr_recogniser: "paddle-ocr-recogniser";
    ocr_classifier: "paddle-ocr-classifier";
    resnet50: "paddle-resnet50", with_large_cases;
    mobilenet_v2: "paddle-mobilenet-v2", with_large_cases;
    mobilenet_v3: "paddle-mobilenet-v3", with_large_cases;
    encoder: "paddle-encoder", with_large_cases;
}
