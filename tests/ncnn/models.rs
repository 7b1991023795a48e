//! Real models, each at several image sizes where its graph allows, and at batch 3.
//!
//! Each row says which run has the model in f32, and which has it on the matrix tier.

use vkserve::{Precision, Tier};

use crate::fixture::{Fixture, Set};
use crate::target::Target;

macro_rules! models {
    ($($module:ident: $name:literal, $set:ident, $matrix:ident;)+) => {$(
        mod $module {
            use super::*;

            #[test]
            fn matches_on_the_cpu() {
                Fixture::find($name, Set::$set).inspect(|fixture| Target::Cpu.check(fixture));
            }

            #[test]
            fn matches_on_vulkan_portable_f32() {
                let target = Target::Vulkan(Tier::Portable, Precision::F32);
                Fixture::find($name, Set::$set).inspect(|fixture| target.check(fixture));
            }

            #[test]
            fn matches_on_vulkan_portable_f16() {
                let target = Target::Vulkan(Tier::Portable, Precision::F16);
                Fixture::find($name, Set::Full).inspect(|fixture| target.check(fixture));
            }

            #[test]
            fn matches_on_vulkan_matrix_f16() {
                let target = Target::Vulkan(Tier::Matrix, Precision::F16);
                Fixture::find($name, Set::$matrix).inspect(|fixture| target.check(fixture));
            }
        }
    )+};
}

models! {
    cunet: "ncnn-cunet", Default, Full;
    upconv7: "ncnn-upconv7", Default, Default;
    nanodet: "ncnn-nanodet", Default, Full;
    ultraface: "ncnn-ultraface", Default, Default;
    yolo11n: "ncnn-yolo11n", Default, Full;
    mobilenet_v2: "ncnn-mobilenet-v2", Default, Full;
    resnet50: "ncnn-resnet50", Full, Full;
    yolo11n_pnnx: "ncnn-yolo11n-pnnx", Full, Full;
    vit_pnnx: "ncnn-vit-pnnx", Full, Full;
}
