//! A small file cannot ask for much memory or time.

use serde_json::{Value, json};
use vkserve::ErrorKind::{InvalidModel, Unsupported};
use vkserve::ModelSpec;
use vkserve::testing::format::limits::MAX_NODES;
use vkserve::testing::format::paddle::proto::{OpAttr, OpDesc};

use crate::build::*;

fn full(id: i64, dtype: &str, shape: &[i64]) -> Value {
    new::op("full", &[], &[id], json!({"shape": shape, "value": 1, "dtype": dtype}))
}

fn refuse(more: Vec<Value>, output: i64, words: &str) {
    assert_refused(ModelSpec::paddle(new::with(more, output), params()), Unsupported, words);
}

#[test]
fn a_huge_weight_is_refused_before_it_is_allocated() {
    for (sizes, kind, words) in [
        (vec![1 << 30], InvalidModel, "truncated"),
        (vec![1 << 44], Unsupported, "larger than the limit"),
        (vec![i64::MAX, 0, 3], Unsupported, "larger than the limit"),
        (vec![1; 17], Unsupported, "rank 17"),
    ] {
        let program = new::file(vec![new::weight(1, "w", "f32", &sizes), new::fetch(1)]);
        assert_refused(ModelSpec::paddle(program, stored(F32, &sizes, &[0; 4])), kind, words);
    }
}

#[test]
fn a_huge_constant_is_refused() {
    refuse(vec![full(6, "float32", &[1 << 20, 1 << 20])], 6, "larger than the limit");
    refuse(vec![full(6, "float32", &[1 << 30])], 6, "would grow to");
}

#[test]
fn lists_cannot_multiply_without_end() {
    refuse((5..70).map(|id| new::op("0.combine", &[id, id], &[id + 1], json!({}))).collect(), 70, "more operands");
    refuse(vec![new::op("split_with_num", &[5], &[6], json!({"num": 1 << 30}))], 6, "more nodes");
}

#[test]
fn a_loop_must_end_and_be_known_to() {
    let repeat = |condition| {
        let mut repeat = new::op("while", &[condition, 5], &[7], json!({}));
        repeat["regions"] = json!([new::region(&[-1], vec![new::op("2.yield", &[condition, -1], &[], json!({}))])]);
        repeat
    };
    refuse(vec![full(6, "bool", &[]), repeat(6)], 7, "more nodes");
    let mut in_place = repeat(6);
    let body = vec![new::op("square_", &[3], &[8], json!({})), new::op("2.yield", &[6, -1], &[], json!({}))];
    in_place["regions"] = json!([new::region(&[-1], body)]);
    refuse(vec![full(6, "bool", &[]), in_place], 3, "while (overwriting a value from outside it)");
    refuse(vec![new::op("any", &[3], &[6], json!({})), repeat(6)], 7, "the number of a loop's steps must be known");
}

#[test]
fn arithmetic_on_constants_cannot_pile_up_in_a_loop() {
    let roll = new::op("roll", &[-1], &[8], json!({"shifts": vec![1; 64], "axis": vec![0; 64]}));
    let mut repeat = new::op("while", &[6, 7], &[9], json!({}));
    repeat["regions"] = json!([new::region(&[-1], vec![roll, new::op("2.yield", &[6, 8], &[], json!({}))])]);
    refuse(vec![full(6, "bool", &[]), full(7, "float32", &[2]), repeat], 9, "more values than the limit");
}

#[test]
fn what_branches_overwrite_is_counted_over_the_whole_program() {
    let values = || 100..500;
    let mut branch = new::op("if", &[3], &[], json!({}));
    let overwrites = new::region(&[], values().map(|id| new::op("square_", &[id], &[6], json!({}))).collect());
    branch["regions"] = [vec![overwrites], vec![new::region(&[], vec![]); 399]].concat().into();
    let sources = values().map(|id| new::op("square", &[3], &[id], json!({})));
    refuse(sources.chain([branch.clone(), branch]).collect(), 5, "more nodes than the limit");
}

#[test]
fn blocks_cannot_nest_without_end() {
    let enter = |block| {
        let flag = OpAttr { flag: vec![1], ..old::attribute("is_scalar_condition") };
        vec![old::op(
            "conditional_block Cond=x > Out=y",
            vec![flag, OpAttr { block: Some(block), ..old::attribute("sub_block") }],
        )]
    };
    let nested = old::with(enter(1), (2..5000).map(enter).collect());
    assert_refused(ModelSpec::paddle(nested, params()), Unsupported, "nest deeper");
    assert_refused(ModelSpec::paddle(old::with(enter(1), vec![enter(1)]), params()), InvalidModel, "used twice");

    let opening = r##"{"blocks":[{"args":[],"ops":[{"#":"1.if","A":[],"O":[],"regions":["##;
    let nested = format!(r#"{{"program":{{"regions":[{}"#, opening.repeat(5000));
    assert_refused(ModelSpec::paddle(nested, params()), InvalidModel, "recursion limit");
}

#[test]
fn a_program_is_measured_before_it_is_decoded() {
    let many = old::with(vec![OpDesc::default(); MAX_NODES], vec![]);
    assert_refused(ModelSpec::paddle(many, params()), Unsupported, "more nodes");
    let wordy = old::with(vec![old::op("relu X=y > Out=y", vec![OpAttr::default(); 1000]); 1000], vec![]);
    assert_refused(ModelSpec::paddle(wordy, params()), Unsupported, "take more than the limit");
    let wordy = new::program().replace("\"NCHW\"", &format!("[{}0]", "0,".repeat(2 << 20)));
    assert_refused(ModelSpec::paddle(wordy, params()), Unsupported, "take more than the limit");
}
