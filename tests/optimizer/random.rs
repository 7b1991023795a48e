//! Random graphs, made of the pieces that rules look for, with outputs taken from anywhere among them.

use std::collections::BTreeSet;
use std::f32::consts::SQRT_2;

use test_macros::test_needing;
use vkserve::testing::graph::{Binary, Op, PadMode, Unary, ValueId};

use crate::functions::layer_norm;
use crate::net::{MATMUL, Net, Value};

/// The size of every axis that is not 1, so that a rule which takes one axis for another still builds a graph.
pub const SIZE: usize = 3;

pub fn pick<T: Clone>(net: &Net, choices: &[T]) -> T {
    choices[net.random.borrow_mut().usize(..choices.len())].clone()
}

fn some_shape(net: &Net) -> Vec<usize> {
    (0..pick(net, &[0, 1, 1, 2, 3, 3, 4])).map(|_| pick(net, &[1, 1, SIZE])).collect()
}

/// Adds a random node after `x`. Returns `None` if the node that was drawn does not fit.
pub fn step<'a>(x: Value<'a>, other: Value<'a>) -> Option<Value<'a>> {
    let net = x.net;
    let shape = x.tensor().shape().to_vec();
    let rank = shape.len();
    let apply = |op, inputs: &[Value]| net.try_apply(op, inputs).ok();
    let arithmetic = Op::Binary(pick(net, &[Binary::Add, Binary::Add, Binary::Mul, Binary::Sub]));
    let mut order: Vec<_> = (0..rank).collect();
    net.random.borrow_mut().shuffle(&mut order);
    let axes: Vec<_> = order.iter().map(|&axis| axis as i64).collect();
    match pick(net, &Vec::from_iter(0..20)) {
        0 => Some(x.map(pick(net, &[Unary::Relu, Unary::Tanh, Unary::Sigmoid, Unary::Neg]))),
        1 | 2 => apply(arithmetic, &[x, other]),
        3 | 4 => apply(arithmetic, &[x, net.weight(&some_shape(net))]),
        5 => apply(arithmetic, &[net.number(pick(net, &[0.0, 1.0, 0.5])), x]),
        6 => Some(x * x.map(Unary::Sigmoid)),
        7 => Some(x * ((x / SQRT_2).map(Unary::Erf) + 1.0) * 0.5),
        8 if rank > 0 => Some(layer_norm(x)),
        9 | 10 => apply(MATMUL, &[x, net.weight(&[*shape.last()?, pick(net, &[1, SIZE, SIZE])])]),
        11 if rank == 4 => Some(x.conv(pick(net, &[1, SIZE, SIZE]))),
        12 if rank == 4 => {
            let pads = net.list(&[0, 0, 1, 0, 0, 0, pick(net, &[-1, 1]), 2]);
            Some(x.then(Op::Pad(PadMode::Constant), &[pads]).conv(SIZE))
        }
        13 => Some(x.transpose(&order)),
        14 => Some(x.reshape(&[x.sizes(&axes)])),
        15 => Some(x.reshape(&[net.list(&[-1]), x.sizes(axes.get(2..)?)])),
        16 => apply(Op::Reshape { allow_zero: pick(net, &[false, true]) }, &[x, other.shape()]),
        17 => apply(Op::Expand, &[pick(net, &[x, net.number(0.0), net.number(2.0)]), other.shape()]),
        18 => apply(Op::Unsqueeze, &[x, net.list(&[pick(net, &[0, 1, -1])])]).filter(|_| rank < 4),
        19 => {
            let scores = apply(MATMUL, &[x * 0.25, other])?;
            let masked = apply(Op::Binary(Binary::Add), &[scores, net.weight(&some_shape(net))])?;
            apply(MATMUL, &[apply(Op::Softmax { axis: pick(net, &[-1, -1, 0]), log: false }, &[masked])?, other])
        }
        _ => None,
    }
}

pub fn grow<'a>(net: &'a Net, step: impl Fn(Value<'a>, Value<'a>) -> Option<Value<'a>>) {
    let size = SIZE as isize;
    let input = |rank| net.input(&Vec::from_iter((0..rank).map(|_| pick(net, &[size, size, size, -size, 1, -1]))));
    let mut values = vec![input(pick(net, &[1, 2, 3, 4])), input(4)];
    for _ in 0..16 {
        let last = values[values.len() - 1];
        let next = step(pick(net, &[last, last, pick(net, &values)]), pick(net, &values));
        // Rounding errors in large values would hide real differences in the small ones computed from them.
        values.extend(next.filter(|next| next.tensor().as_slice::<f32>().unwrap().iter().all(|x| x.abs() < 30.0)));
    }
    values[values.len() - 1].output();
    let inner = |_| ValueId(net.random.borrow_mut().usize(..net.graph.borrow().facts().len()));
    for id in (0..pick(net, &[0, 1, 3])).map(inner) {
        Value { net, id }.output();
    }
}

#[test]
fn random_graphs_give_the_same_answers_once_optimised() {
    check_random_graphs(1500);
}

#[test_needing(full)]
fn many_more_random_graphs_give_the_same_answers_once_optimised() {
    check_random_graphs(20_000);
}

fn check_random_graphs(graphs: u64) {
    let mut seen = BTreeSet::new();
    for seed in 0..graphs {
        println!("seed {seed}");
        let net = Net::new(seed);
        grow(&net, step);
        for node in net.check().nodes() {
            seen.insert(format!("{}/{}", node.op.name(), node.inputs.len()));
        }
    }
    for fused in
        ["Attention/4", "Conv/3", "Conv/4", "Gelu/1", "MatMul/3", "MatMul/4", "Normalize/3", "Silu/1", "Slice/4"]
    {
        assert!(seen.contains(fused), "no graph led to {fused}: {seen:?}");
    }
}
