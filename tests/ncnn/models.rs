//! Real models, each at several image sizes where its graph allows, and at batch 3.

use crate::common::target::reference_tests;

/// Each row has the resources that the model needs, and then what its tests on the matrix tier need besides.
macro_rules! models {
    ($($module:ident: $name:literal, [$($need:ident),+], [$($matrix_need:ident),*];)+) => {$(
        mod $module {
            use super::*;

            reference_tests!(matches_in_f32, $name, [cpu, portable_f32; $($need),+], with_large_cases);
            reference_tests!(matches_in_f16, $name, [portable_f16; $($need),+, full]);
            reference_tests!(
                matches_on_the_matrix_tier, $name, [matrix_f16; $($need),+ $(, $matrix_need)*], with_large_cases
            );
        }
    )+};
}

models! {
    cunet: "ncnn-cunet", [fixtures, data], [full];
    upconv7: "ncnn-upconv7", [fixtures, data], [];
    nanodet: "ncnn-nanodet", [fixtures, data], [full];
    ultraface: "ncnn-ultraface", [fixtures, data], [];
    yolo11n: "ncnn-yolo11n", [fixtures, data], [full];
    mobilenet_v2: "ncnn-mobilenet-v2", [fixtures, data], [full];
    resnet50: "ncnn-resnet50", [fixtures, data, full], [];
    yolo11n_pnnx: "ncnn-yolo11n-pnnx", [fixtures, full], [];
    vit_pnnx: "ncnn-vit-pnnx", [fixtures, full], [];
}
