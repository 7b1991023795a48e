//! Real networks as MNN's converter writes them, against the wheel's answers and against their ONNX twins.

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
    ($($test:ident: $name:literal, [$($need:ident),+] $(, $large:ident)?;)+) => {$(
        reference_tests!($test, $name, [cpu, portable_f32; $($need),+] $(, $large)?);
    )+};
}

models! {
    ultraface_2019: "mnn-ultraface-2019", [fixtures, data];
    ultraface: "mnn-ultraface", [fixtures, data];
    minilm: "mnn-minilm", [fixtures], with_large_cases;
    minilm_exact: "mnn-minilm-exact", [fixtures], with_large_cases;
    ocr_detector: "mnn-ocr-detector", [fixtures];
    ocr_recogniser: "mnn-ocr-recogniser", [fixtures];
    ocr_recogniser_external: "mnn-ocr-recogniser-external", [fixtures];
    ocr_classifier: "mnn-ocr-classifier", [fixtures];
    ocr_classifier_f16: "mnn-ocr-classifier-f16", [fixtures];
    resnet50: "mnn-resnet50-torchscript", [fixtures, full];
    vit: "mnn-vit-torchscript", [fixtures, full];
    yolo11n_static: "mnn-yolo11n-static", [fixtures, full];
    yolo11n_dynamic: "mnn-yolo11n-dynamic", [fixtures, full];
}

macro_rules! twins {
    ($($test:ident: $name:literal, [$($need:ident),+];)+) => {
        mod costs_what_its_onnx_twin_does {
            use super::*;

            $(#[test_needing($($need),+)]
            fn $test() {
                check_against_onnx_twin($name);
            })+
        }
    };
}

twins! {
    ultraface: "mnn-ultraface", [fixtures, data];
    minilm: "mnn-minilm", [fixtures];
    ocr_detector: "mnn-ocr-detector", [fixtures];
    ocr_recogniser: "mnn-ocr-recogniser", [fixtures];
    ocr_classifier: "mnn-ocr-classifier", [fixtures];
    resnet50: "mnn-resnet50-torchscript", [fixtures, full];
    vit: "mnn-vit-torchscript", [fixtures, full];
    yolo11n_static: "mnn-yolo11n-static", [fixtures, full];
    yolo11n_dynamic: "mnn-yolo11n-dynamic", [fixtures, full];
}
