//! The rewrites that span a part of a block: rotary embeddings, shifted windows, and epilogues behind views.

use vkserve::testing::graph::{Graph, Op, Unary};

use crate::batching::prove_and_check;
use crate::common::hazards;
use crate::net::{Function, Net, Value};

/// Optimises `function` of an input with a dynamic first axis of 2, and also checks that it batches from one row.
/// Returns the operators other than views, and the steps of the last GPU plan.
fn optimize(shape: &[isize], function: Function) -> (String, usize) {
    let single = Net::new(0);
    function(single.input(&[&[1], shape].concat())).output();
    prove_and_check(&single).unwrap();

    let net = Net::new(0);
    let x = net.input(&[&[-2], shape].concat());
    function(x).output();
    let graph = net.check();
    let plans = hazards::plans(&graph, &[x.tensor().shape().to_vec()]);
    plans.iter().for_each(|plan| hazards::check(plan).unwrap());
    (kernels(&graph), plans[2].steps().count())
}

fn kernels(graph: &Graph) -> String {
    let is_view = |op: &Op| matches!(op, Op::Reshape { .. } | Op::Transpose { .. } | Op::Slice);
    Vec::from_iter(graph.nodes().iter().filter(|node| !is_view(&node.op)).map(|node| node.op.name())).join(" ")
}

fn to<'a>(x: Value<'a>, shape: &[i64]) -> Value<'a> {
    x.reshape(&[x.net.list(shape)])
}

fn cut(x: Value, axis: i64, start: i64, end: i64) -> Value {
    x.then(Op::Slice, &[x.net.list(&[start]), x.net.list(&[end]), x.net.list(&[axis])])
}

fn join<'a>(axis: isize, a: Value<'a>, b: Value<'a>) -> Value<'a> {
    a.then(Op::Concat { axis }, &[b])
}

fn dense(x: Value, columns: usize) -> Value {
    x.matmul(x.net.weight(&[*x.tensor().shape().last().unwrap(), columns]) * 0.25)
}

fn norm(x: Value) -> Value {
    let size = *x.tensor().shape().last().unwrap();
    x.then(
        Op::Normalize { axes: vec![-1], epsilon: 0.1, center: true },
        &[x.net.weight(&[size]), x.net.weight(&[size])],
    )
}

fn rotate<'a>(x: Value<'a>, [cos, sin]: [Value<'a>; 2]) -> Value<'a> {
    x * cos + join(-1, cut(x, 3, 8, i64::MAX).map(Unary::Neg), cut(x, 3, 0, 8)) * sin
}

fn tables(net: &Net) -> [Value<'_>; 2] {
    [(); 2].map(|()| net.weight(&[1, 1, 5, 16]))
}

fn heads(x: Value, count: usize) -> Value {
    to(dense(x, 16 * count), &[0, 0, -1, 16]).transpose(&[0, 2, 1, 3])
}

#[test]
fn one_kernel_rotates_the_queries_and_keys_of_one_projection() {
    let shared: Function = |x| {
        let tables = tables(x.net);
        let [q, k] = [2, 1].map(|count| rotate(heads(x, count), tables));
        q.then(Op::Attention { scale: 0.1, zero_masked_rows: false }, &[k, heads(x, 1)])
    };
    assert_eq!(optimize(&[5, 8], shared), ("MatMul Mul Mul Add Attention".into(), 5));
    let separate: Function = |x| {
        let [q, k] = [2, 2].map(|count| rotate(heads(x, count), tables(x.net)));
        q.then(Op::Attention { scale: 0.1, zero_masked_rows: false }, &[k, k])
    };
    assert_eq!(optimize(&[5, 8], separate), ("MatMul Mul Mul Add Mul Mul Add Attention".into(), 6));
}

#[test]
fn computed_rotary_tables_are_made_once() {
    let twice: Function = |x| {
        let angles = x.mean(&[1]);
        let tables = [Unary::Cos, Unary::Sin].map(|function| angles.map(function));
        rotate(rotate(x, tables).softmax(-1), tables)
    };
    assert_eq!(optimize(&[3, 5, 16], twice).0, "ReduceMean Cos Sin Neg Concat Concat Mul Mul Add Softmax Mul Mul Add");
}

#[test]
fn what_only_resembles_a_rotation_is_left() {
    let cases: [Function; 3] = [
        |x| x * tables(x.net)[0] + join(3, cut(x, 3, 6, 16).map(Unary::Neg), cut(x, 3, 0, 6)) * tables(x.net)[1],
        |x| x * tables(x.net)[0] + join(3, cut(x, 3, 0, 8).map(Unary::Neg), cut(x, 3, 0, 8)) * tables(x.net)[1],
        |x| rotate(x, [x.net.weight(&[5, 1]), x.net.weight(&[5, 1])]),
    ];
    for function in cases {
        assert_eq!(optimize(&[3, 5, 16], function).0, "Mul Neg Concat Mul Add");
    }
}

fn roll(x: Value, shift: i64) -> Value {
    [1, 2].into_iter().fold(x, |x, axis| join(axis as isize, cut(x, axis, shift, i64::MAX), cut(x, axis, 0, shift)))
}

/// A block of a Swin transformer on `[N,4,6,8]`, with windows of 2×3.
fn window_block(x: Value, shift: i64) -> Value {
    let rolled = if shift > 0 { roll(norm(x), shift) } else { norm(x) };
    let windows = to(to(rolled, &[-1, 2, 2, 2, 3, 8]).transpose(&[0, 1, 3, 2, 4, 5]), &[-1, 6, 8]);
    let [q, k, v] = [(); 3].map(|()| to(dense(windows, 16), &[-1, 6, 2, 8]).transpose(&[0, 2, 1, 3]));
    let mut scores = (q * 0.3).matmul(k.transpose(&[0, 1, 3, 2])) + x.net.weight(&[1, 2, 6, 6]);
    if shift > 0 {
        scores = to(to(scores, &[-1, 4, 2, 6, 6]) + x.net.weight(&[1, 4, 1, 6, 6]), &[-1, 2, 6, 6]);
    }
    let attended = dense(to(scores.softmax(-1).matmul(v).transpose(&[0, 2, 1, 3]), &[-1, 6, 16]), 8);
    let image = to(to(attended, &[-1, 2, 2, 2, 3, 8]).transpose(&[0, 1, 3, 2, 4, 5]), &[-1, 4, 6, 8]);
    let x = to(x + if shift > 0 { roll(image, -shift) } else { image }, &[-1, 24, 8]);
    to(x + dense(dense(norm(x), 16).map(Unary::Gelu), 8), &[-1, 4, 6, 8])
}

#[test]
fn a_block_with_shifted_windows_needs_one_gather() {
    let stage: Function = |x| {
        let x = window_block(window_block(dense(x, 8), 0), 1);
        dense(norm(to(to(x, &[-1, 2, 2, 3, 2, 8]).transpose(&[0, 1, 3, 4, 2, 5]), &[-1, 2, 3, 32])), 8)
    };
    let block = "Gather Normalize MatMul Attention MatMul Normalize MatMul MatMul";
    assert_eq!(optimize(&[4, 6, 8], stage), (format!("MatMul {block} {block} Gather Normalize MatMul"), 16));
}

#[test]
fn only_moves_of_whole_rows_become_a_gather() {
    let cases: [(&str, Function); 6] = [
        ("Gather Add", |x| x + roll(x, 1)),
        ("Gather MatMul", |x| dense(join(1, cut(x, 1, 0, 2), cut(x, 1, 0, 2)), 8)),
        ("Concat MatMul", |x| dense(join(3, cut(x, 3, 2, 8), cut(x, 3, 0, 2)), 8)),
        ("Concat MatMul", |x| dense(join(1, cut(x, 1, 1, 4), x), 8)),
        ("Sin Concat MatMul", |x| dense(join(1, cut(x.map(Unary::Sin), 1, 1, 4), cut(x, 1, 0, 1)), 8)),
        ("MatMul", |x| dense(x.transpose(&[0, 2, 1, 3]), 8)),
    ];
    for (index, (operators, function)) in cases.into_iter().enumerate() {
        assert_eq!(optimize(&[4, 6, 8], function).0, operators, "case {index}");
    }
}

fn as_tokens(image: Value) -> Value {
    to(image, &[0, 0, -1]).transpose(&[0, 2, 1])
}

#[test]
fn epilogues_are_fused_through_transposes_and_reshapes() {
    fn mixed(image: Value) -> Value {
        dense(image.transpose(&[0, 2, 3, 1]), 8).transpose(&[0, 3, 1, 2])
    }
    let cases: [(&str, Function); 9] = [
        ("Conv MatMul", |x| {
            let x = x.conv(8);
            mixed(x) * x.net.weight(&[8, 1, 1]) + x
        }),
        ("Conv", |x| (as_tokens(x.conv(8)) + as_tokens(x)).map(Unary::Gelu)),
        ("MatMul", |x| (to(dense(to(x, &[-1, 6]), 6), &[-1, 8, 4, 6]) - x.net.weight(&[6]) + x).map(Unary::Relu)),
        ("MatMul", |x| mixed(x) / 3.0),
        // The factors vary along another axis than the matmul's columns.
        ("MatMul Mul", |x| mixed(x) * x.net.weight(&[6])),
        ("Conv Mul", |x| to(x.conv(8), &[0, 4, 8, 6]) * x.net.weight(&[8, 1])),
        // As a residual, these terms would need a copy.
        ("MatMul Add", |x| mixed(x) + x),
        ("MatMul Add", |x| dense(x.transpose(&[0, 1, 3, 2]), 4).transpose(&[0, 1, 3, 2]) + x),
        ("MatMul Relu", |x| mixed(x).output().map(Unary::Relu)),
    ];
    for (index, (operators, function)) in cases.into_iter().enumerate() {
        assert_eq!(optimize(&[8, 4, 6], function).0, operators, "case {index}");
    }
}

#[test]
fn a_gated_unit_is_one_matmul_and_one_elementwise_kernel() {
    let gated: Function = |x| dense(dense(x, 16).map(Unary::Silu) * dense(x, 16), 8);
    assert_eq!(optimize(&[5, 8], gated), ("MatMul Silu Mul MatMul".into(), 4));
}
