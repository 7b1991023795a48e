//! One small graph for each way in which the rows of a batch stay independent, or fail to.

use std::sync::Arc;

use vkserve::testing::graph::*;
use vkserve::{DType, Tensor};

use super::{check_batch, check_same_plans, first_request, prove, prove_and_check, run};
use crate::net::{Function, Net, Value, optimize_graph};

const RESHAPE: Op = Op::Reshape { allow_zero: false };
const ATTENTION: Op = Op::Attention { scale: 0.5, zero_masked_rows: false };
const NEAREST: Op =
    Op::Resize(Resampling { filter: Filter::Nearest(Rounding::Floor), coordinates: Coordinates::Asymmetric });

/// Functions of an input `[N,4,6]` that keep rows independent, where N is dynamic or 1.
const INDEPENDENT: &[(&str, Function)] = &[
    ("softmax of features", |x| x.softmax(-1)),
    ("mean of tokens", |x| x.mean(&[1])),
    ("weights on either side", |x| x.net.weight(&[3, 4]).matmul(x.matmul(x.net.weight(&[6, 2])))),
    ("a vector as a factor", |x| x.matmul(x.net.weight(&[6]))),
    ("heads in the batch", |x| {
        let heads = to(to(x, &[0, 4, 2, 3]).transpose(&[0, 2, 1, 3]), &[-1, 4, 3]);
        like(heads.then(ATTENTION, &[heads, heads]), x)
    }),
    ("sequence first", |x| {
        let moved = x.transpose(&[1, 0, 2]);
        let flat = to(moved, &[-1, 6]).matmul(x.net.weight(&[6, 6]));
        let heads = to(flat, &[4, -1, 3]).transpose(&[1, 0, 2]);
        like(heads.then(ATTENTION, &[heads, heads]).transpose(&[1, 0, 2]), moved).transpose(&[1, 0, 2])
    }),
    ("a class token", |x| join(1, &[x.net.weight(&[1, 1, 6]).then(Op::Expand, &[rows_and(x, &[1, 1])]), x])),
    ("a recurrent layer", |x| recur(x.transpose(&[1, 0, 2]), None).transpose(&[2, 0, 1, 3])),
    ("a first state of zeros", |x| recur_from(x, x.net.number(0.0))),
    ("a slice of all rows", |x| x.then(Op::Slice, &[x.net.list(&[0, 1]), rows_and(x, &[3]), x.net.list(&[0, 1])])),
    ("padded tokens", |x| x.then(Op::Pad(PadMode::Edge), &[x.net.list(&[0, 1, 0, 0, 2, 0])])),
    ("resized to sizes", |x| resize(x, rows_and(x, &[8, 3]))),
    ("resized by computed scales", |x| rescale(x, [1.0, 2.0, 1.0])),
    ("a count of rows that cancels", |x| x / floats(x.sizes(&[0]) * x.sizes(&[2]) / x.sizes(&[0]))),
    ("an embedding", |x| x.net.weight(&[2, 5]).then(Op::Gather { axis: 0 }, &[bits(x)])),
    ("a pick in each row", |x| x.then(Op::GatherElements { axis: 1 }, &[bits(x)])),
    ("another size as data", |x| x / floats(x.shape()).then(Op::Gather { axis: 0 }, &[x.net.list(&[2])])),
    ("a lookup by coordinates", |x| lookup_by_keys(x, row_indices(x), true)),
    ("a flat lookup", |x| flat_lookup(x, 24, &[0, 5, 23])),
];

/// Functions of an input `[N,4,6]` with a dynamic N that mix rows, and what the refusal says.
const MIXED: &[(&str, Function)] = &[
    ("(Softmax) works across", |x| x.softmax(0)),
    ("(ReduceMean) works across", |x| x - x.mean(&[0])),
    ("(ReduceMax) works across", |x| x / x.then(Op::Reduce { kind: Reduction::Max, keep_axes: false }, &[])),
    ("(Softmax) works across", |x| like(to(x, &[-1, 6]).softmax(0), x)),
    ("(CumSum) works across", |x| x.then(Op::CumSum { exclusive: false, reverse: false }, &[x.net.list(&[-3])])),
    ("(Normalize) works across", |x| x.then(Op::Normalize { axes: vec![0, 2], epsilon: 1e-5, center: true }, &[])),
    ("(MatMul) works across", |x| to(x, &[0, -1]).matmul(to(x, &[0, -1]).transpose(&[1, 0]))),
    ("(Attention) works across", |x| {
        let moved = x.transpose(&[1, 0, 2]);
        moved.then(ATTENTION, &[moved, moved]).transpose(&[1, 0, 2])
    }),
    ("(Rnn) works across", |x| recur(x, None)),
    ("(Add) works across", |x| like(to(x, &[-1, 6]) + to(x.transpose(&[1, 0, 2]), &[-1, 6]), x)),
    ("(Reshape) reshapes", |x| like(x.transpose(&[1, 0, 2]), x)),
    ("(Reshape) reshapes", |x| to(x, &[1, 24])),
    ("(Concat) works across", |x| join(0, &[x, x])),
    ("(Concat) works", |x| join(1, &[x.net.weight(&[1, 1, 6]), x])),
    ("(Gather) works across", |x| x.then(Op::Gather { axis: 0 }, &[x.net.list(&[0])])),
    ("(Slice) may change", |x| x.then(Op::Slice, &[-1, i64::MIN, 0, -1].map(|entry| x.net.list(&[entry])))),
    ("(Slice) depends on the number", |x| x.then(Op::Slice, &[x.net.list(&[0]), x.sizes(&[0]), x.net.list(&[1])])),
    ("(Pad) may change", |x| x.then(Op::Pad(PadMode::Constant), &[x.net.list(&[1, 0, 0, -1, 0, 0])])),
    ("(Resize) may change", |x| resize(x, x.net.list(&[1, 4, 3]))),
    ("(Resize) may change", |x| rescale(x, [2.0, 1.0, 1.0])),
    ("(Resize) depends on the number", |x| resize(x, x.sizes(&[0, 0, 2]))),
    ("(Div) depends on the number", |x| x / floats(x.sizes(&[0]))),
    ("(Expand) depends on the number", |x| {
        x.net.number(1.0).then(Op::Expand, &[x.sizes(&[0]) + x.net.list(&[1])]).mean(&[0]) * x
    }),
    ("(Cast) depends on a row's position", |x| x + to(floats(row_indices(x)), &[-1, 1, 1])),
    ("(Gather) depends on a row's position", |x| x.net.weight(&[9, 2]).then(Op::Gather { axis: 0 }, &[row_indices(x)])),
    ("(Concat) depends on a row's position", |x| lookup_by_keys(x, row_indices(x), false)),
    ("(Concat) depends on a row's position", |x| lookup_by_keys(x, row_indices(x) * x.net.list(&[2]), true)),
    ("(Gather) works across", |x| flat_lookup(x, 12, &[0, 5])),
    ("(Gather) works across", |x| flat_lookup(x, 24, &[0, -1])),
    ("(NonZero) gives one list", |x| x.then(Op::NonZero, &[])),
    ("(TopK) takes a shape", |x| {
        let k = bits(x).then(Op::Reduce { kind: Reduction::Max, keep_axes: false }, &[x.net.list(&[1, 2])]);
        x.then(Op::TopK { axis: 1, largest: true }, &[k])
    }),
    ("output \"output0\" does not have one row", |x| x.transpose(&[1, 0, 2])),
    ("output \"output0\" does not have one row", |x| to(x, &[-1, 6])),
    ("output \"output0\" does not have one row", |x| x.net.weight(&[1, 3])),
    ("output \"output0\" depends on the number", |x| x.shape()),
    ("output \"output0\" depends on the number", |x| row_indices(x)),
];

/// Functions of an input `[1,4,6]` that only an export for one row would contain.
const REBATCHED: &[(&str, Function)] = &[
    ("a literal shape", |x| to(x, &[1, -1, 2]).softmax(1)),
    ("the row taken out", |x| add_axis(x.then(Op::Squeeze, &[]).softmax(-1))),
    ("the row picked", |x| {
        let row = x.then(Op::Gather { axis: 0 }, &[x.net.constant(Tensor::scalar(0_i64))]);
        add_axis(row.matmul(x.net.weight(&[6, 3])))
    }),
    ("an expansion", |x| x.mean(&[1]).then(Op::Expand, &[x.net.list(&[1, 3, 6])])),
    ("a folded expansion", |x| {
        to(to(x.mean(&[2]), &[4, 1]).then(Op::Expand, &[x.net.list(&[4, 5])]).softmax(1), &[1, 20])
    }),
];

pub fn to<'a>(x: Value<'a>, shape: &[i64]) -> Value<'a> {
    x.then(RESHAPE, &[x.net.list(shape)])
}

fn like<'a>(x: Value<'a>, other: Value<'a>) -> Value<'a> {
    x.then(RESHAPE, &[other.shape()])
}

pub fn join<'a>(axis: isize, parts: &[Value<'a>]) -> Value<'a> {
    parts[0].then(Op::Concat { axis }, &parts[1..])
}

fn rows_and<'a>(x: Value<'a>, sizes: &[i64]) -> Value<'a> {
    join(0, &[x.sizes(&[0]), x.net.list(sizes)])
}

fn add_axis(x: Value) -> Value {
    x.then(Op::Unsqueeze, &[x.net.list(&[0])])
}

pub fn floats(x: Value) -> Value {
    x.then(Op::Cast(DType::F32), &[])
}

/// Indices of 0 and 1.
pub fn bits(x: Value) -> Value {
    x.less(0.0).then(Op::Cast(DType::I64), &[])
}

/// Counts up to the size of axis 0.
pub fn row_indices(x: Value) -> Value {
    let scalar = |number: i64| x.net.constant(Tensor::scalar(number));
    scalar(0).then(Op::Range, &[x.sizes(&[0]), scalar(1)])
}

/// Adds a node that may have absent inputs. The node is not computed, so only `output` or another such node may follow.
fn sparse<'a>(op: Op, inputs: &[Option<Value<'a>>]) -> Value<'a> {
    let net = inputs[0].unwrap().net;
    let ids = inputs.iter().map(|input| input.map(|value| value.id)).collect();
    Value { net, id: net.graph.borrow_mut().add_node("node", op, ids).unwrap()[0] }
}

fn resize<'a>(x: Value<'a>, sizes: Value<'a>) -> Value<'a> {
    sparse(NEAREST, &[Some(x), None, Some(sizes)])
}

/// Resizes by `scales` if an input of the model says so.
fn rescale(x: Value, scales: [f32; 3]) -> Value {
    let is_idle = x.net.input(&[]).less(-9.0);
    x.then(NEAREST, &[is_idle.select(x.net.number(1.0), x.net.constant(Tensor::vector(scales.to_vec())))])
}

fn recur<'a>(x: Value<'a>, state: Option<Value<'a>>) -> Value<'a> {
    let net = x.net;
    let activations = vec![Unary::Tanh];
    let op = Op::Recurrent(Recurrence { cell: Cell::Rnn, direction: Direction::Forward, activations, clip: None });
    let mut inputs = vec![net.weight(&[1, 2, 6]), net.weight(&[1, 2, 2]), net.weight(&[1, 4])];
    if let Some(state) = state {
        inputs.extend([net.list(&[4]).then(Op::Expand, &[x.sizes(&[1])]), state]);
    }
    x.then(op, &inputs)
}

fn recur_from<'a>(x: Value<'a>, state: Value<'a>) -> Value<'a> {
    let state = state.then(Op::Expand, &[join(0, &[x.net.list(&[1]), rows_and(x, &[2])])]);
    recur(x.transpose(&[1, 0, 2]), Some(state)).transpose(&[2, 0, 1, 3])
}

/// `x[row_indices, 0]`, or with the coordinates the other way round.
fn lookup_by_keys<'a>(x: Value<'a>, row_indices: Value<'a>, row_indices_first: bool) -> Value<'a> {
    let row_indices = to(row_indices, &[-1, 1]);
    let zeros = x.net.list(&[0]).then(Op::Expand, &[row_indices.shape()]);
    let keys = join(-1, &if row_indices_first { [row_indices, zeros] } else { [zeros, row_indices] });
    x.then(Op::GatherNd { batch_axes: 0 }, &[keys])
}

fn flat_lookup<'a>(x: Value<'a>, stride: i64, offsets: &[i64]) -> Value<'a> {
    let indices = to(row_indices(x), &[-1, 1]) * x.net.list(&[stride]) + x.net.list(offsets);
    to(x, &[-1]).then(Op::Gather { axis: 0 }, &[indices])
}

fn net_of(shape: &[isize], build: Function) -> Net {
    let net = Net::new(1);
    build(net.input(shape)).output();
    net
}

fn check_rebatched(name: &str, shape: &[isize], build: Function) {
    println!("{name}, of {shape:?}");
    let net = net_of(shape, build);
    let original = optimize_graph(net.graph.borrow().clone());
    prove_and_check(&net).unwrap();
    check_same_plans(&original, &prove(&original, false).unwrap().graph, &first_request(&net));
}

#[test]
fn rows_that_stay_apart_are_merged() {
    for (name, build) in INDEPENDENT {
        println!("{name}");
        prove_and_check(&net_of(&[-1, 4, 6], *build)).unwrap();
    }
}

#[test]
fn rows_that_meet_are_refused_with_the_node_in_the_way() {
    for (index, (expected, build)) in MIXED.iter().enumerate() {
        println!("case {index}");
        let reason = prove_and_check(&net_of(&[-1, 4, 6], *build)).unwrap_err();
        assert!(reason.contains(expected), "{reason}; expected {expected}");
    }
}

#[test]
fn an_export_for_one_row_is_rebatched_at_no_cost() {
    for (name, build) in INDEPENDENT.iter().chain(REBATCHED) {
        check_rebatched(name, &[1, 4, 6], *build);
    }
    check_rebatched("sizes that a reshape fixes", &[1, -4, -6], |x| to(x, &[1, 6, 4]).softmax(1));
    check_rebatched("a letterbox", &[1, -3, 6], |x| {
        let fitted = resize(x, join(0, &[x.net.list(&[1]), x.sizes(&[1]) + x.net.list(&[1]), x.net.list(&[6])]));
        sparse(RESHAPE, &[Some(fitted), Some(x.net.list(&[0, 4, 0]))])
    });
    check_rebatched("a computed shape", &[1, -4, -6], |x| x.reshape(&[x.net.list(&[1]), x.sizes(&[2, 1])]).softmax(1));
}

#[test]
fn an_export_for_one_row_that_would_mix_more_is_refused_even_if_trusted() {
    let graph = net_of(&[1, 4, 6], |x| x - x.mean(&[0, 1])).graph.into_inner();
    for trusted in [false, true] {
        assert_eq!(prove(&graph, trusted).unwrap_err(), "node \"node\" (ReduceMean) works across the rows of a batch");
    }
}

#[test]
fn a_learnt_first_state_is_merged_only_if_the_export_repeats_it() {
    let learnt: Function = |x| recur_from(x, x.net.weight(&[2]));
    prove_and_check(&net_of(&[-1, 4, 6], learnt)).unwrap();
    assert!(
        prove_and_check(&net_of(&[1, 4, 6], learnt)).unwrap_err().contains("(Rnn) works for one number of rows only")
    );
}

#[test]
fn a_reshape_must_fit_each_row_and_not_only_the_batch() {
    let pairs: Function = |x| like(to(x, &[-1, 2]).softmax(1), x);
    prove_and_check(&net_of(&[-1, 4], pairs)).unwrap();
    assert!(prove_and_check(&net_of(&[-1, -4], pairs)).unwrap_err().contains("(Reshape)"));
}

#[test]
fn a_lookup_past_the_end_of_a_row_fails_in_a_batch_too() {
    let net = Net::new(0);
    let x = net.input(&[-1, -4]);
    let indices = to(row_indices(x), &[-1, 1]) * x.sizes(&[1]) + net.list(&[3]);
    to(x, &[-1]).then(Op::Gather { axis: 0 }, &[indices]).output();
    let rows = prove_and_check(&net).unwrap();
    let short = vec![net.weight(&[1, 3]).tensor()];
    assert!(run(&rows.graph, &short).is_err());
    check_batch(&rows.graph, &rows, &[short.clone(), short]);
}

#[test]
fn inputs_without_a_batch_axis_are_not_stacked() {
    for batch in [-1, 1] {
        let net = Net::new(0);
        let [x, scales, y, gain] = [&[batch, 3][..], &[3], &[batch, 1], &[]].map(|shape| net.input(shape));
        (x * scales + y * gain).output();
        assert_eq!(prove_and_check(&net).unwrap().stacked, [true, false, true, false]);
    }
}

#[test]
fn a_single_number_is_stacked_only_if_it_belongs_to_the_row() {
    for (shape, is_stacked) in [(&[1_i64, 1][..], true), (&[], false)] {
        let net = Net::new(0);
        (net.input(&[1, 3]) * to(net.input(&[1]), shape)).output();
        assert_eq!(prove_and_check(&net).unwrap().stacked, [true, is_stacked]);
    }
}

#[test]
fn trust_needs_only_ports_that_fit() {
    let trusted = |shape: &[isize], build| prove(&net_of(shape, build).graph.borrow(), true).map(|rows| rows.stacked);
    assert_eq!(trusted(&[-1, 4], |x| x.softmax(0)), Ok(vec![true]));
    assert!(trusted(&[-1, 4], |x| x.mean(&[0])).unwrap_err().starts_with("output \"output0\" has no batch axis"));
    assert!(trusted(&[2, 4], |x| x.softmax(1)).unwrap_err().starts_with("input \"input0\" has no batch axis"));
    assert_eq!(prove(&Graph::default(), true).unwrap_err(), "the model has no input");
}

#[test]
fn trust_does_not_give_merged_requests_one_dynamic_scale() {
    let graph = net_of(&[-1, 4], |x| x.softmax(0).then(Op::QuantizeDynamic { axis: 0 }, &[])).graph.into_inner();
    assert_eq!(prove(&graph, true).unwrap_err(), "node \"node\" (Softmax) works across the rows of a batch");
}

#[test]
fn a_branch_is_not_chosen_for_a_whole_batch() {
    let branch = |build: Function| Arc::new(net_of(&[-1, 4], build).graph.into_inner());
    let op = Op::If { then: branch(|x| x.softmax(0)), otherwise: branch(|x| x.softmax(1)) };
    let net = Net::new(0);
    sparse(op, &[Some(net.input(&[]).less(0.0)), Some(net.input(&[-1, 4]))]).output();
    assert!(prove_and_check(&net).unwrap_err().contains("(If)"));
}

#[test]
fn a_long_chain_needs_no_deep_stack() {
    let net = net_of(&[1, 4], |x| x.softmax(1));
    let mut graph = net.graph.into_inner();
    let mut x = graph.outputs()[0].value;
    for _ in 0..20_000 {
        x = graph.apply("link", Op::Unary(Unary::Sin), &[x]).unwrap();
    }
    graph.add_output("end", x);
    assert_eq!(prove(&graph, false).unwrap().graph.nodes().len(), graph.nodes().len());
}
