//! Identity removal, common subexpression elimination, and the merging of transposes and reshapes.

use vkserve::testing::graph::Unary::*;
use vkserve::testing::graph::{Op, PadMode};
use vkserve::{DType, Tensor};

use crate::net::{Function, Value, optimized};

fn check(cases: &[(&str, Function)]) {
    for (index, &(names, function)) in cases.iter().enumerate() {
        assert_eq!(optimized(|net| function(net.input(&[-2, 3, -4, 6]))), names, "case {index}");
    }
}

fn slice(x: Value, bounds: [i64; 4]) -> Value {
    x.then(Op::Slice, &bounds.map(|bound| x.net.list(&[bound])))
}

fn literal<'a>(x: Value<'a>, shape: &[i64]) -> Value<'a> {
    x.reshape(&[x.net.list(shape)])
}

#[test]
fn nodes_that_change_nothing_are_dropped() {
    check(&[
        ("", |x| (1.0 * (x + 0.0) - 0.0) / 1.0),
        ("", |x| x.then(Op::Cast(DType::F32), &[]).then(Op::Concat { axis: 1 }, &[])),
        ("", |x| x.then(Op::Pad(PadMode::Edge), &[x.net.list(&[0; 8])])),
        ("", |x| slice(slice(x, [0, i64::MAX, 2, 1]), [-9, 9, 1, 1])),
        ("", |x| x.reshape(&[x.shape()]).then(Op::Expand, &[x.sizes(&[2, 3])]).mean(&[])),
        ("", |x| {
            let everywhere = x.net.constant(Tensor::scalar(true)).then(Op::Expand, &[x.sizes(&[2, 3])]);
            x + everywhere.select(x.net.number(0.0), x.net.number(f32::MIN))
        }),
        ("Sub", |x| 0.0 - x),
        ("Div", |x| 1.0 / x),
        ("Slice", |x| slice(x, [-1, i64::MIN, 1, -1])),
        ("Slice", |x| slice(x, [0, 4, 2, 1])),
        ("Pad", |x| x.then(Op::Pad(PadMode::Constant), &[x.net.list(&[0, 1, 0, 0, 0, -1, 0, 0])])),
        ("Add", |x| x + x.net.constant(Tensor::new([2, 1, 1, 1, 1], vec![0.0_f32; 2]).unwrap())),
    ]);
}

#[test]
fn what_no_output_needs_is_dropped() {
    check(&[("Relu", |x| {
        x.conv(2).map(Tanh).softmax(1);
        x.map(Relu)
    })]);
}

#[test]
fn equal_work_is_done_once() {
    check(&[
        ("Mul Tanh Sub", |x| (x * 2.0).map(Tanh) - (x * 2.0).map(Tanh)),
        ("Mul Mul Sub", |x| x * 2.0 - x * 3.0),
        ("Elu Elu Sub", |x| x.map(Elu { alpha: 1.0 }) - x.map(Elu { alpha: 1.000_001 })),
        ("Shape Gather Add", |x| x.sizes(&[2]) + x.map(Tanh).transpose(&[2, 0, 1, 3]).sizes(&[0])),
    ]);
}

#[test]
fn transposes_and_reshapes_in_a_row_become_one() {
    check(&[
        ("Transpose", |x| x.transpose(&[1, 2, 0, 3]).transpose(&[0, 3, 2, 1])),
        ("", |x| x.transpose(&[1, 2, 0, 3]).transpose(&[2, 0, 1, 3])),
        ("Reshape", |x| literal(literal(x, &[-1, 2]), &[-1, 9])),
        ("Reshape", |x| literal(x.then(Op::Unsqueeze, &[x.net.list(&[0])]), &[-1])),
        ("", |x| literal(x, &[-1]).reshape(&[x.shape()])),
        // The 0 copies a size that only the first reshape has.
        ("Reshape Reshape", |x| literal(literal(x, &[0, -1, 2]), &[2, 0, -1])),
    ]);
}

#[test]
fn a_reshape_needs_no_arithmetic_for_sizes_that_stay_in_place() {
    check(&[
        ("Reshape", |x| x.reshape(&[x.sizes(&[0, 1, 2]), x.net.list(&[2, -1])])),
        ("Reshape", |x| x.reshape(&[x.sizes(&[0]) * x.sizes(&[2]), x.net.list(&[18])])),
        ("Shape Gather Reshape", |x| x.reshape(&[x.sizes(&[2, 1, 0, 3])])),
    ]);
}

#[test]
fn a_transpose_between_flattening_and_restoring_needs_neither() {
    fn through<'a>(x: Value<'a>, order: &[usize], restored: &[i64]) -> Value<'a> {
        x.reshape(&[x.net.list(&[-1]), x.sizes(&[2, 3])]).transpose(order).reshape(&[x.sizes(restored)])
    }
    check(&[("Transpose", |x| through(x, &[0, 2, 1], &[0, 1, 3, 2]))]);
    for (order, restored) in [([0, 2, 1], [1, 0, 3, 2]), ([0, 2, 1], [0, 1, 2, 3]), ([1, 0, 2], [0, 1, 2, 3])] {
        let names = optimized(|net| through(net.input(&[-2, 3, -4, 6]), &order, &restored));
        assert_eq!(names.matches("Reshape").count(), 2, "{order:?} to {restored:?}: {names}");
    }
}
