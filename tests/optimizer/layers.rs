//! Folding and epilogue fusion into convolutions and matmuls.

use vkserve::Tensor;
use vkserve::testing::graph::Unary::*;
use vkserve::testing::graph::{Op, PadMode, Padding, Window};

use crate::functions::layer_norm;
use crate::net::{Function, MATMUL, Net, Value, optimized, window};

type Cases<'a> = &'a [(&'a str, Function)];

fn check(shape: &[isize], cases: Cases) {
    for (index, &(names, layer)) in cases.iter().enumerate() {
        assert_eq!(optimized(|net| layer(net.input(shape))), names, "case {index}");
    }
}

fn on_images(cases: Cases) {
    check(&[-2, 4, 4, 4], cases);
}

fn on_rows(cases: Cases) {
    check(&[-2, 4, 4], cases);
}

fn batch_norm(x: Value) -> Value {
    let shape = [x.tensor().shape()[1], 1, 1];
    x * x.net.weight(&shape) + x.net.weight(&shape)
}

fn dense(x: Value, columns: usize) -> Value {
    x.matmul(x.net.weight(&[4, columns]))
}

fn pad<'a>(x: Value<'a>, mode: PadMode, pads: [i64; 8], fill: f32) -> Value<'a> {
    x.then(Op::Pad(mode), &[x.net.list(&pads), x.net.number(fill)])
}

#[test]
fn scales_and_shifts_of_channels_go_into_weights_and_bias() {
    on_images(&[
        ("Conv", |x| batch_norm(x.conv(6))),
        ("Conv", |x| batch_norm(batch_norm(x.conv(4)) / 3.0 - 1.0)),
        ("Conv", |x| {
            let grouped = Op::Conv { window: window(0), groups: 2, activation: None };
            batch_norm(x.then(grouped, &[x.net.weight(&[6, 2, 3, 3]), x.net.weight(&[6])]))
        }),
        ("ConvTranspose", |x| {
            let grouped = Op::ConvTranspose { window: window(0), groups: 2, output_padding: vec![0; 2] };
            batch_norm(x.then(grouped, &[x.net.weight(&[4, 3, 2, 2]), x.net.weight(&[6])]))
        }),
    ]);
    on_rows(&[
        ("MatMul", |x| (x.net.weight(&[5]) + dense(x, 5)) * x.net.weight(&[1, 5]) - x.net.weight(&[5])),
        ("MatMul", |x| x.matmul(x.net.weight(&[5, 4]).transpose(&[1, 0])) * 0.5 + x.net.weight(&[5]) * 2.0),
        ("MatMul", |x| x.matmul(x.net.weight(&[2, 4, 5])) * x.net.weight(&[5])),
        ("MatMul", |x| x.matmul(x) + x.net.weight(&[4])),
    ]);
}

#[test]
fn other_factors_stay_outside() {
    on_images(&[
        ("Conv Mul", |x| x.conv(4) * x.net.weight(&[4])),
        ("Conv Mul", |x| x.conv(1) * x.net.weight(&[4, 1, 1])),
        ("Conv Mul", |x| x.conv(4).output() * 2.0),
        ("Conv Mul", |x| x.conv(4).map(Relu) * -2.0),
        ("Conv Mul", |x| (x.conv(4) + x) * 2.0),
        ("Conv Mul", |x| x.conv(4) * f32::INFINITY),
        ("Conv Div", |x| x.conv(4) / 0.0),
        ("Conv Div", |x| 2.0 / x.conv(4)),
        ("Conv Sub", |x| 2.0 - x.conv(4)),
    ]);
    on_rows(&[
        ("MatMul Mul", |x| dense(x, 4) * x.net.weight(&[4, 1])),
        ("MatMul Mul", |x| x.matmul(x.net.weight(&[4])) * x.net.weight(&[4])),
        ("MatMul Mul", |x| x.matmul(x) * 2.0),
        // Another matmul reads the weight too.
        ("MatMul MatMul", |x| {
            let weight = x.net.weight(&[4, 4]);
            (x.matmul(weight) * 2.0).matmul(weight)
        }),
    ]);
}

#[test]
fn residuals_and_activations_join_the_layer() {
    on_images(&[
        ("Conv", |x| (batch_norm(x.conv(4)) + x).map(Relu)),
        ("Conv", |x| x.net.input(&[-2, 4, 1, 1]) + x.conv(4) + x.net.weight(&[4, 1, 1])),
        ("Conv", |x| {
            let y = batch_norm(x.conv(4));
            y * y.map(Sigmoid)
        }),
        ("Conv Add", |x| x.conv(4).map(Relu) + x),
        ("Conv Add", |x| x.conv(4) + x + x.net.input(&[4])),
        ("Conv Add", |x| x.conv(1) + x),
        ("Conv Relu", |x| x.conv(4).output().map(Relu)),
        ("Conv Tanh", |x| x.conv(4).map(Relu).map(Tanh)),
        ("Conv IsNan", |x| x.conv(4).map(IsNan)),
        ("Conv Add", |x| {
            let y = x.conv(4);
            y + y
        }),
    ]);
    on_rows(&[
        ("MatMul", |x| (dense(x, 4) + x.net.weight(&[4]) + x).map(Gelu)),
        ("MatMul Add", |x| dense(x, 4) + x.net.input(&[3, 1, 1, 4])),
    ]);
}

#[test]
fn the_later_of_two_layers_takes_the_other_as_its_residual() {
    for swapped in [false, true] {
        let net = Net::new(0);
        let x = net.input(&[1, 4, 4, 4]);
        let y = net.input(&[1, 2, 4, 4]);
        let first = x.conv(4);
        let second = y.conv(4);
        (if swapped { second + first } else { first + second }).output();
        let graph = net.check();
        let [earlier, later] = graph.nodes() else { panic!("{:?}", graph.nodes()) };
        assert_eq!((later.input(0), later.input(3)), (Some(graph.inputs()[1].value), Some(earlier.outputs[0])));
    }
}

#[test]
fn only_zeros_around_an_image_become_a_convolutions_padding() {
    const AROUND: [i64; 8] = [0, 0, 1, 0, 0, 0, 2, 3];
    on_images(&[
        ("Conv", |x| pad(x, PadMode::Constant, AROUND, 0.0).conv(2)),
        ("Pad Conv", |x| pad(x, PadMode::Constant, AROUND, 1.0).conv(2)),
        ("Pad Conv", |x| pad(x, PadMode::Reflect, AROUND, 0.0).conv(2)),
        ("Pad Conv", |x| pad(x, PadMode::Constant, AROUND, 0.0).output().conv(2)),
        ("Pad Conv", |x| pad(x, PadMode::Constant, [0, 1, 0, 0, 0, 0, 0, 0], 0.0).conv(2)),
        ("Pad Conv", |x| pad(x, PadMode::Constant, [0, 0, -1, 0, 0, 0, 0, 0], 0.0).conv(2)),
        ("Pad Conv", |x| {
            let same =
                Op::Conv { window: Window { padding: Padding::SameUpper, ..window(0) }, groups: 1, activation: None };
            pad(x, PadMode::Constant, AROUND, 0.0).then(same, &[x.net.weight(&[2, 4, 3, 3])])
        }),
    ]);
}

#[test]
fn matmuls_of_one_input_become_one() {
    on_rows(&[
        ("MatMul Slice Slice Slice", |x| {
            (dense(x, 3) + x.net.weight(&[3])).output();
            dense(x, 5).output();
            dense(x, 2) + x.net.weight(&[2])
        }),
        ("MatMul MatMul Mul", |x| dense(x, 3).map(Silu).output() * dense(x, 3)),
        ("MatMul MatMul Mul", |x| dense(x, 4) * (dense(x, 4) + x)),
        ("MatMul MatMul Mul", |x| dense(x, 3) * x.matmul(x.net.input(&[4, 3]))),
        ("MatMul MatMul Mul", |x| dense(x, 3) * x.then(MATMUL, &[x.net.weight(&[4, 3]), x.net.input(&[3])])),
        ("MatMul MatMul Mul", |x| {
            dense(x, 3) * x.matmul(x.net.constant(Tensor::new([1, 4, 3], vec![0.5_f32; 12]).unwrap()))
        }),
    ]);
}

#[test]
fn the_scale_and_bias_of_a_norm_go_into_the_matmuls_if_nothing_else_reads_it() {
    fn norm(x: Value, axis: isize) -> Value {
        x.then(
            Op::Normalize { axes: vec![axis], epsilon: 0.1, center: true },
            &[x.net.weight(&[4]), x.net.weight(&[4])],
        )
    }
    let cases: [(bool, Function); 10] = [
        (true, |x| dense(norm(x, -1), 3)),
        (true, |x| (dense(norm(x, 2), 4) + x.net.weight(&[4]) + x).map(Gelu)),
        (true, |x| dense(layer_norm(x) * x.net.weight(&[1, 4]), 3)),
        (true, |x| {
            let x = norm(x, -1);
            dense(x, 3).map(Silu) * dense(x, 3) * dense(x, 3)
        }),
        (false, |x| dense(norm(x, 1), 3)),
        (false, |x| dense(norm(x, -1).output(), 3)),
        (false, |x| dense(layer_norm(x) * x.net.weight(&[4, 1]), 3)),
        (false, |x| norm(x, -1).matmul(x.net.input(&[4, 3]))),
        (false, |x| {
            let shared = x.net.weight(&[4, 4]);
            norm(x, -1).matmul(shared).matmul(shared)
        }),
        (false, |x| {
            norm(x, -1).matmul(x.net.constant(Tensor::new([4, 1], vec![f32::INFINITY, 1.0, 1.0, 1.0]).unwrap()))
        }),
    ];
    for (index, (moves, build)) in cases.into_iter().enumerate() {
        let net = Net::new(0);
        build(net.input(&[-2, 4, 4])).output();
        let graph = net.check();
        let norms = Vec::from_iter(graph.nodes().iter().filter(|node| matches!(node.op, Op::Normalize { .. })));
        let [norm] = norms[..] else { panic!("case {index} has {} norms", norms.len()) };
        let scale = graph.constant(norm.input(1).unwrap()).unwrap();
        assert_eq!(*scale == Tensor::vector(vec![1.0_f32; 4]) && norm.input(2).is_none(), moves, "case {index}");
    }
}
