//! Whole networks, each at several shapes: PP-OCRv4 as `.pdmodel`, and the others as Paddle 3 saves them.

use vkserve::{Precision, Tier};

use crate::fixture::{Fixture, Set};
use crate::target::Target;
use crate::twins::assert_costs_the_same;

macro_rules! models {
    ($($module:ident: $name:literal;)+) => {$(
        mod $module {
            use super::*;

            #[test]
            fn matches_on_the_cpu() {
                Fixture::find($name, Set::Default).inspect(|fixture| Target::Cpu.check(fixture));
            }

            #[test]
            fn matches_on_vulkan() {
                let target = Target::Vulkan(Tier::Portable, Precision::F32);
                Fixture::find($name, Set::Default).inspect(|fixture| target.check(fixture));
            }

            #[test]
            fn matches_on_vulkan_matrix_f16() {
                let target = Target::Vulkan(Tier::Matrix, Precision::F16);
                Fixture::find($name, Set::Full).inspect(|fixture| target.check(fixture));
            }

            #[test]
            fn costs_what_its_onnx_twin_does() {
                let Some(fixture) = Fixture::find($name, Set::Default) else { return };
                let model = fixture.model();
                assert_costs_the_same(&model, &model.with_file_name("twin.onnx"), &fixture.cases()[0]);
            }
        }
    )+};
}

models! {
    ocr_detector: "paddle-ocr-detector";
    ocr_recogniser: "paddle-ocr-recogniser";
    ocr_classifier: "paddle-ocr-classifier";
    resnet50: "paddle-resnet50";
    mobilenet_v2: "paddle-mobilenet-v2";
    mobilenet_v3: "paddle-mobilenet-v3";
    encoder: "paddle-encoder";
}
