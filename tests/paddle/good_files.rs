//! Valid Paddle models, in the file layouts and encodings that real ones have.

use std::fs;

use serde_json::json;
use test_macros::test_needing;
use vkserve::ErrorKind::{InvalidInput, NotFound};
use vkserve::testing::format::paddle::proto::OpAttr;
use vkserve::{ModelSpec, Precision, Tensor, f16};

use crate::build::*;
use crate::common;
use crate::common::fixtures::Fixture;

const RIGHT: [f32; 2] = [12.0, 26.0];

#[test]
fn both_formats_load_from_a_path_a_folder_or_bytes() {
    for (name, program) in [("inference.pdmodel", old::program()), ("inference.json", new::program().into_bytes())] {
        let folder = tempfile::tempdir().unwrap();
        let path = write(folder.path(), name, &program, &params());
        fs::write(folder.path().join("config.json"), "{}").unwrap();
        for spec in [ModelSpec::file(path), ModelSpec::file(folder.path()), ModelSpec::paddle(program, params())] {
            assert_eq!(answer(spec).unwrap(), RIGHT);
        }
    }
}

#[test]
fn names_in_capitals_load_from_a_path_or_a_folder() {
    for (name, program) in [("NET.PDMODEL", old::program()), ("NET.JSON", new::program().into_bytes())] {
        let folder = tempfile::tempdir().unwrap();
        let path = write(folder.path(), name, &program, &params());
        fs::rename(path.with_extension("pdiparams"), path.with_extension("PDIPARAMS")).unwrap();
        for spec in [ModelSpec::file(path), ModelSpec::file(folder.path())] {
            assert_eq!(answer(spec).unwrap(), RIGHT);
        }
    }
}

#[test]
fn a_json_file_in_a_folder_counts_only_with_its_weights() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["config.json", "tokenizer.json", "digits.json"] {
        fs::write(folder.path().join(name), new::program()).unwrap();
    }
    assert_refused(ModelSpec::file(folder.path()), NotFound, "the folder holds no model");
    fs::write(folder.path().join("digits.onnx"), include_bytes!("../../src/cli/demo/models/digits.onnx")).unwrap();
    with_model(cpu(), ModelSpec::file(folder.path()), |_| Ok(())).unwrap();
    write(folder.path(), "other.json", new::program(), &params());
    assert_refused(ModelSpec::file(folder.path()), InvalidInput, "name one of digits.onnx, other.json");
}

#[test]
fn a_folder_with_both_programs_of_one_model_holds_one_model() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "model.json", new::program(), &params());
    write(folder.path(), "model.pdmodel", old::program(), &params());
    assert_eq!(answer(ModelSpec::file(folder.path())).unwrap(), RIGHT);
}

#[test_needing(paddle_fixtures)]
fn the_files_of_paddle_1_are_known_without_extensions() {
    let source = common::fixture("paddle-ocr-classifier");
    let folder = tempfile::tempdir().unwrap();
    fs::copy(source.join("model.pdmodel"), folder.path().join("__model__")).unwrap();
    fs::copy(source.join("model.pdiparams"), folder.path().join("__params__")).unwrap();
    with_model(cpu(), ModelSpec::file(folder.path().join("__model__")), |model| {
        crate::common::target::compare(model, &Fixture::at(&source).cases()[0], 1e-4);
        Ok(())
    })
    .unwrap();
}

#[test]
fn a_json_program_may_have_been_through_an_editor() {
    let tree: serde_json::Value = serde_json::from_str(&new::program()).unwrap();
    let text = format!("\u{feff}\r\n{tree:#}\n").replace('\n', "\r\n");
    assert_eq!(answer(ModelSpec::paddle(text, params())).unwrap(), RIGHT);
}

#[test]
fn a_program_without_weights_needs_no_other_file() {
    let program =
        new::file(vec![new::input(1, "f32", &[-1, 2]), new::op("square", &[1], &[2], json!({})), new::fetch(2)]);
    assert_eq!(answer(ModelSpec::bytes(program)).unwrap(), [1.0, 4.0]);
}

#[test]
fn a_later_reader_sees_what_was_written_in_place() {
    let more = vec![new::op("square_", &[5], &[6], json!({})), new::op("add", &[5, 3], &[7], json!({}))];
    assert_eq!(answer(ModelSpec::paddle(new::with(more, 7), params())).unwrap(), [145.0, 678.0]);
    let again = old::with(vec![old::op("square X=y > Out=y", vec![])], vec![]);
    assert_eq!(answer(ModelSpec::paddle(again, params())).unwrap(), [144.0, 676.0]);
}

#[test]
fn what_a_branch_writes_in_place_is_seen_only_if_it_is_taken() {
    for (test, expected) in [("less_than", [144.0, 676.0]), ("greater_than", [-12.0, -26.0])] {
        let mut branch = new::op("if", &[7], &[], json!({}));
        let [square, negate] = [("square_", 8, json!({})), ("scale_", 9, json!({"scale": -1}))]
            .map(|(kind, id, attributes)| new::region(&[], vec![new::op(kind, &[5], &[id], attributes)]));
        branch["regions"] = json!([square, negate]);
        let more = vec![new::op(test, &[3, 5], &[6], json!({})), new::op("all", &[6], &[7], json!({})), branch];
        assert_eq!(answer(ModelSpec::paddle(new::with(more, 5), params())).unwrap(), expected);
    }
}

#[test]
fn one_tensor_is_picked_from_a_list() {
    let more =
        vec![new::op("0.combine", &[3, 4, 5], &[6], json!({})), new::op("0.slice", &[6], &[7], json!({"index": 1}))];
    assert_eq!(answer(ModelSpec::paddle(new::with(more, 7), params())).unwrap(), [2.0, 6.0]);
}

#[test]
fn attributes_that_are_off_or_that_choose_a_library_pass() {
    let attributes = vec![
        OpAttr { flag: vec![1], ..old::attribute("use_mkldnn") },
        OpAttr { flag: vec![0], ..old::attribute("fuse_relu") },
        OpAttr { float: vec![7.5], ..old::attribute("out_threshold") },
        old::attribute("op_callstack"),
    ];
    let program = old::with(vec![old::op("relu X=y > Out=y", attributes)], vec![]);
    assert_eq!(answer(ModelSpec::paddle(program, params())).unwrap(), RIGHT);
}

#[test]
fn named_outputs_leave_out_what_follows_them() {
    let json = new::with(vec![new::op("erfinv", &[5], &[6], json!({}))], 6);
    let pdmodel = old::with(vec![old::op("erfinv X=y > Out=y", vec![])], vec![]);
    for (program, name) in [(json.into_bytes(), "%4"), (pdmodel, "product")] {
        let spec = ModelSpec::paddle(program, params());
        assert_eq!(answer(spec.clone().outputs([name])).unwrap(), [2.0, 6.0]);
        assert_refused(spec.outputs(["z"]), InvalidInput, "the model has no value \"z\"");
    }
}

fn halves(values: [f32; 2]) -> Tensor {
    Tensor::new([1, 2], values.map(f16::from_f32).into()).unwrap()
}

/// Multiplies its input by `[2, 0.5]`.
fn model_in_f16() -> ModelSpec {
    let product = new::typed(new::op("multiply", &[1, 2], &[3], json!({})), "f16", &[-1, 2]);
    let program =
        new::file(vec![new::input(1, "f16", &[-1, 2]), new::weight(2, "w", "f16", &[1, 2]), product, new::fetch(3)]);
    ModelSpec::paddle(program, stored(F16, &[1, 2], halves([2.0, 0.5]).as_bytes()))
}

#[test]
fn a_model_in_f16_keeps_its_types() {
    let outputs = with_model(cpu(), model_in_f16(), |model| infer(model, &[halves([3.0, 5.0])]));
    assert_eq!(outputs.unwrap(), [halves([6.0, 2.5])]);
}

#[test_needing(vulkan)]
fn a_model_in_f16_prefers_f16_on_a_gpu() {
    let engine = crate::common::target::Target::portable_f16().start();
    let spec = model_in_f16();
    assert_eq!(with_model(&engine, spec, |model| Ok(model.stats().precision)).unwrap(), Precision::F16);
}

#[test]
fn an_index_out_of_range_fails_its_request() {
    let sources = vec![new::weight(1, "w", "f32", &[2]), new::weight(2, "b", "f32", &[2]), new::input(3, "i64", &[-1])];
    let program = new::file([sources, vec![new::op("gather", &[1, 3], &[4], json!({})), new::fetch(4)]].concat());
    let spec = ModelSpec::paddle(program, params());
    let look_up = |index: i64| with_model(cpu(), spec.clone(), |model| infer(model, &[Tensor::vector(vec![index])]));
    assert_eq!(look_up(-1).unwrap(), [Tensor::vector(vec![3.0_f32])]);
    assert_eq!(look_up(2).unwrap_err().kind(), InvalidInput);
}
