//! Real networks as MNN's converter writes them, against the wheel's answers and against their ONNX twins.

use vkserve::{Precision, Tier};

use crate::fixture::{Fixture, Set};
use crate::target::Target;
use crate::twins::assert_costs_the_same;

macro_rules! models {
    ($($module:ident: $name:literal, $set:ident $(, $twin:ident)?;)+) => {$(
        mod $module {
            use super::*;

            #[test]
            fn matches_on_the_cpu() {
                Fixture::find($name, Set::$set).inspect(|fixture| Target::Cpu.check(fixture));
            }

            #[test]
            fn matches_on_vulkan() {
                let target = Target::Vulkan(Tier::Portable, Precision::F32);
                Fixture::find($name, Set::$set).inspect(|fixture| target.check(fixture));
            }

            $(#[test]
            fn $twin() {
                let Some(fixture) = Fixture::find($name, Set::$set) else { return };
                let model = fixture.model();
                assert_costs_the_same(&model, &model.with_file_name("twin.onnx"), &fixture.cases()[0]);
            })?
        }
    )+};
}

models! {
    ultraface_2019: "mnn-ultraface-2019", Default;
    ultraface: "mnn-ultraface", Default, costs_what_its_twin_does;
    minilm: "mnn-minilm", Default, costs_what_its_twin_does;
    minilm_exact: "mnn-minilm-exact", Default;
    ocr_detector: "mnn-ocr-detector", Default, costs_what_its_twin_does;
    ocr_recogniser: "mnn-ocr-recogniser", Default, costs_what_its_twin_does;
    ocr_recogniser_external: "mnn-ocr-recogniser-external", Default;
    ocr_classifier: "mnn-ocr-classifier", Default, costs_what_its_twin_does;
    ocr_classifier_f16: "mnn-ocr-classifier-f16", Default;
    resnet50: "mnn-resnet50-torchscript", Full, costs_what_its_twin_does;
    vit: "mnn-vit-torchscript", Full, costs_what_its_twin_does;
    yolo11n_static: "mnn-yolo11n-static", Full, costs_what_its_twin_does;
    yolo11n_dynamic: "mnn-yolo11n-dynamic", Full, costs_what_its_twin_does;
}
