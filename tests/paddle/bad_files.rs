//! Each fault in a file gets an error that names it.

use std::fs;

use serde_json::json;
use test_macros::test_needing;
use vkserve::ErrorKind::{Internal, InvalidInput, InvalidModel, NotFound, Unsupported};
use vkserve::ModelSpec;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::paddle::proto::OpAttr;
use vkserve::testing::format::read_paddle;

use crate::build::*;
use crate::common::fixtures::Fixture;
use crate::operators::cases;

fn programs() -> [Vec<u8>; 2] {
    [old::program(), new::program().into_bytes()]
}

#[test]
fn one_error_lists_every_unsupported_operator() {
    let mut branch = new::op("if", &[7], &[9], json!({}));
    let inner = vec![new::op("3.my_kernel", &[7], &[8], json!({})), new::op("2.yield", &[8], &[], json!({}))];
    branch["regions"] = json!([new::region(&[], inner)]);
    let more = vec![new::op("svd", &[5], &[6], json!({})), new::op("erfinv", &[6], &[7], json!({})), branch];
    let words = "unsupported operators: custom_op.my_kernel, erfinv, svd";
    assert_refused(ModelSpec::paddle(new::with(more, 9), params()), Unsupported, words);

    let more = ["svd X=y > U=y", "erfinv X=y > Out=y", "svd X=y > U=y"].map(|text| old::op(text, vec![]));
    let error = assert_refused(ModelSpec::paddle(old::with(more.into(), vec![]), params()), Unsupported, "operators");
    assert!(error.to_string().ends_with("unsupported operators: erfinv, svd"), "{error}");
}

#[test]
fn quantised_models_are_refused() {
    let more =
        vec![new::op("quantize_linear", &[5], &[6], json!({})), new::op("dequantize_linear", &[6], &[7], json!({}))];
    let words = "dequantize_linear (quantised), quantize_linear (quantised)";
    assert_refused(ModelSpec::paddle(new::with(more, 7), params()), Unsupported, words);
    for (text, mark, words) in [
        ("fake_quantize_abs_max X=y > Out=y", old::attribute("name"), "fake_quantize_abs_max (quantised)"),
        ("mul X=y Y=w > Out=y", OpAttr { floats: vec![0.1], ..old::attribute("w_quant_scale") }, "mul (quantised)"),
        ("mul X=y Y=w > Out=y", OpAttr { flag: vec![1], ..old::attribute("enable_int8") }, "mul (quantised)"),
    ] {
        let program = old::with(vec![old::op(text, vec![mark])], vec![]);
        assert_refused(ModelSpec::paddle(program, params()), Unsupported, words);
    }
}

#[test]
fn a_fault_in_a_node_is_named_with_the_node() {
    let full = |shape: i64| new::op("full", &[], &[6], json!({"shape": [shape], "value": 1.0}));
    for (more, kind, words) in [
        (
            vec![new::op("relu", &[5], &[7], json!({"slope": 2}))],
            Unsupported,
            "node \"%7\" (relu): the attribute \"slope\"",
        ),
        (vec![new::op("relu", &[5, 3], &[7], json!({}))], Unsupported, "(relu): the input \"x\" is not supported"),
        (vec![new::op("add", &[5], &[7], json!({}))], InvalidModel, "(add): operand 1 (Y) is missing"),
        (vec![new::op("add", &[5, 8], &[7], json!({}))], InvalidModel, "%8 is not an input, a weight or the result"),
        (vec![new::op("softmax", &[5], &[7], json!({"axis": "last"}))], InvalidModel, "\"axis\" must be integers"),
        (vec![new::op("cast", &[5], &[7], json!({"dtype": "complex64"}))], Unsupported, "the type complex64"),
        (vec![full(3), new::op("add", &[5, 6], &[7], json!({}))], InvalidModel, "node \"%7\" (Add)"),
        (vec![new::op("unsqueeze", &[5, 3], &[7], json!({}))], Unsupported, "must be known when the model loads"),
        (vec![new::op("dropout", &[5], &[6, 7], json!({"p": 0.5}))], Unsupported, "output \"y\": it is not one tensor"),
    ] {
        assert_refused(ModelSpec::paddle(new::with(more, 7), params()), kind, words);
    }
    for (text, kind, words) in [
        ("relu X=z > Out=y", InvalidModel, "node \"y\" (relu): it reads a variable that nothing has assigned"),
        ("relu X=y ResidualData=x > Out=y", Unsupported, "the input \"x\" is not supported"),
        ("feed > Out=x", InvalidModel, "two inputs are called \"x\""),
    ] {
        assert_refused(ModelSpec::paddle(old::with(vec![old::op(text, vec![])], vec![]), params()), kind, words);
    }
}

#[test]
fn im2col_refuses_an_invalid_window() {
    let refuse = |operations: Vec<_>, words| {
        let program = new::file([vec![new::input(1, "ui8", &[-1; 4])], operations, vec![new::fetch(2)]].concat());
        assert_refused(ModelSpec::bytes(program), InvalidModel, words);
    };
    for (name, words) in [("strides", "stride 0"), ("dilations", "dilation 0"), ("kernel_sizes", "size 0")] {
        let unfold = new::op("unfold", &[1], &[2], json!({"paddings": [0, 0, 0, 0], name: [0, 0]}));
        refuse(vec![unfold], words);
    }
    let weight = new::typed(new::op("data", &[], &[3], json!({"name": "w"})), "ui8", &[-1, -1, 1, 1 << 33]);
    let deformable = new::op("deformable_conv", &[1, 1, 3], &[2], json!({"dilations": [i32::MAX, i32::MAX]}));
    refuse(vec![weight, deformable], "size 8589934592");
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for program in programs() {
        for length in 1..program.len() {
            assert_refused(ModelSpec::paddle(program[..length].to_vec(), params()), InvalidModel, "truncated");
        }
        for length in 0..params().len() {
            assert_refused(ModelSpec::paddle(program.clone(), params()[..length].to_vec()), InvalidModel, "truncated");
        }
    }
}

#[test]
fn weights_that_do_not_belong_are_named() {
    let with = |at: usize, byte: u8| [&params()[..at], &[byte], &params()[at + 1..]].concat();
    for (weights, words) in [
        ([params(), vec![0; 4]].concat(), "the .pdiparams has 4 of its 68 bytes left over"),
        (stored(F32, &[3], &[0; 12]), "at weight \"b\": it is float32[3] where the program has float32[2]"),
        (stored(3, &[2], &[0; 16]), "it is int64[2] where the program has float32[2]"),
        (with(0, 1), "no tensor starts here"),
        (with(11, 0x7f), "tables of sequence lengths"),
        (with(19, 0x7f), "no tensor starts here"),
        (POINTER.into(), "the file is a Git LFS pointer"),
        (b"<!DOCTYPE html>".into(), "the file is an HTML page"),
    ] {
        for program in programs() {
            assert_refused(ModelSpec::paddle(program, weights.clone()), InvalidModel, words);
        }
    }
    let weightless = new::file(vec![new::input(1, "f32", &[2]), new::fetch(1)]);
    assert_refused(ModelSpec::paddle(weightless, params()), InvalidModel, "64 of its 64 bytes left over");
}

#[test]
fn the_wrong_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents, words) in [
        ("config.json", "{\"hidden_size\": 384}", "config.json: the file is JSON, but not a Paddle program"),
        ("list.json", "[1, 2]", "is not a Paddle program"),
        ("model.pdmodel", POINTER, "a Git LFS pointer"),
        ("model.pdmodel", "", "the file is empty"),
    ] {
        assert_refused(ModelSpec::file(write(folder.path(), name, contents, &[])), InvalidModel, words);
    }
    let path = write(folder.path(), "model.json", new::program(), &params());
    let weights = path.with_extension("pdiparams");
    assert_refused(ModelSpec::file(&weights), InvalidInput, "these are the weights of a Paddle model");
    let outside = tempfile::tempdir().unwrap();
    fs::rename(&weights, outside.path().join("secret")).unwrap();
    assert_refused(ModelSpec::file(&path), NotFound, "model.pdiparams: no such file");
    #[cfg(unix)]
    {
        std::os::unix::fs::symlink(outside.path().join("secret"), weights).unwrap();
        assert_refused(ModelSpec::file(path), InvalidModel, "leads outside the model's folder");
    }
    assert_refused(ModelSpec::bytes(new::program()), InvalidInput, "a Paddle program needs its weights");
}

#[test_needing(paddle_fixtures)]
fn no_changed_byte_of_a_real_program_causes_an_internal_error() {
    let json = cases("json");
    let pdmodel = cases("pdmodel");
    let cpu_pool = CpuPool::new(Some(1));
    let mut rng = fastrand::Rng::with_seed(0);
    let mut outcomes = [0, 0];
    for path in json.iter().chain(&pdmodel).map(|case| Fixture::at(case).model()) {
        let program = fs::read(&path).unwrap();
        let params = fs::read(path.with_extension("pdiparams")).unwrap();
        for _ in 0..8 {
            let mut changed = program.clone();
            let at = rng.usize(..program.len());
            changed[at] =
                if changed[at].is_ascii_digit() { rng.digit(10) as u8 } else { changed[at] ^ 1 << rng.u8(..8) };
            let outcome = read_paddle(changed.into(), &params, &|op, inputs| cpu_pool.evaluate(op, inputs));
            assert_ne!(outcome.as_ref().err().map(|error| error.kind()), Some(Internal), "{}: {at}", path.display());
            outcomes[usize::from(outcome.is_ok())] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}
