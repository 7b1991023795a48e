//! Real models, through the public API, against the answers of ONNX Runtime that `tests/fixtures/make.py` recorded.
//!
//! A test's name has its model and its target, so `tests/run --test models minilm::` picks a few.
//! `pictures` and `pooling` test the options that wrap a model.

mod applications;
#[cfg(feature = "text")]
mod checkpoints;
#[path = "../common/mod.rs"]
mod common;
mod fusions;
mod pictures;
mod pooling;
mod quantised;
#[cfg(feature = "text")]
mod text_calls;
mod together;

use test_macros::test_needing;

use common::fixtures::Fixture;
use common::target::reference_tests;
use fusions::Family;

/// Each row has the fixture's name, the resources that it needs, and its architecture.
macro_rules! models {
    ($($module:ident: $name:literal, [$($need:ident),+], $family:expr $(, $large:ident)?;)+) => {$(
        mod $module {
            use super::*;

            reference_tests!(
                matches,
                $name,
                [cpu, portable_f32, portable_f16, matrix_f16, hopper_f32, hopper_f16; $($need),+]
                $(, $large)?
            );

            #[test_needing($($need),+)]
            fn is_fused_and_safely_planned() {
                $family.check(&Fixture::named($name));
            }
        }
    )+};
}

models! {
    minilm: "minilm", [fixtures], Family::Bert { layers: 6 }, with_large_cases;
    ultraface: "ultraface", [fixtures, data], Family::UltraFace;
    resnet50_torchscript: "resnet50-torchscript", [fixtures, full], Family::ResNet50;
    resnet50_dynamo: "resnet50-dynamo", [fixtures, full], Family::ResNet50;
    vit_torchscript: "vit-torchscript", [fixtures, full], Family::Vit;
    vit_dynamo: "vit-dynamo", [fixtures, full], Family::Vit;
    minilm_torchscript: "minilm-torchscript", [fixtures, full], Family::Bert { layers: 6 };
    minilm_dynamo: "minilm-dynamo", [fixtures, full], Family::Bert { layers: 6 };
    bert_torchscript: "bert-torchscript", [fixtures, full], Family::Bert { layers: 12 };
    bert_dynamo: "bert-dynamo", [fixtures, full], Family::Bert { layers: 12 };
}
