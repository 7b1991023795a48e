//! Random graphs whose operators work on any axis, so that some keep rows apart and most do not.

use std::collections::BTreeSet;

use test_macros::test_needing;
use vkserve::testing::graph::{Binary, Op, PadMode, Reduction, Unary};

use super::cases::{bits, floats, row_indices};
use super::prove_and_check;
use crate::net::{MATMUL, Net, Value, window};

fn pick<T: Clone>(net: &Net, choices: &[T]) -> T {
    choices[net.random.borrow_mut().usize(..choices.len())].clone()
}

/// Adds a random node after `x`. Returns `None` if the node that was drawn does not fit.
fn step<'a>(x: Value<'a>, other: Value<'a>) -> Option<Value<'a>> {
    let net = x.net;
    let shape = x.tensor().shape().to_vec();
    let rank = shape.len();
    let apply = |op, inputs: &[Value]| net.try_apply(op, inputs).ok();
    let mut order: Vec<_> = (0..rank).collect();
    net.random.borrow_mut().shuffle(&mut order);
    let axes: Vec<_> = order.iter().map(|&axis| axis as i64).collect();
    let size = shape[*order.first()?];
    let along = axes[0] - pick(net, &[0, rank as i64]);
    let axis = along as isize;
    let axis_list = net.list(&[along]);
    let one_of = |choices: &[i64]| net.list(&[pick(net, choices)]);
    let weight = || net.weight(&Vec::from_iter(shape[pick(net, &order)..].iter().map(|&size| pick(net, &[1, size]))));
    let operand = || pick(net, &[x, other, other, weight()]);
    let reshape = Op::Reshape { allow_zero: pick(net, &[false, false, true]) };
    let some_size = || pick(net, &[one_of(&[-1, -1, 0, 1, 2, 3]), x.sizes(&[pick(net, &axes)]), x.sizes(&axes[..1])]);
    let some_sizes = |count| net.apply(Op::Concat { axis: 0 }, &Vec::from_iter((0..count).map(|_| some_size())));
    let keys = |source: Value<'a>| apply(Op::Unsqueeze, &[bits(source), net.list(&[-1])]);
    match pick(net, &Vec::from_iter(0..34)) {
        0 => Some(x.map(Unary::Tanh)),
        1 | 2 => apply(Op::Binary(pick(net, &[Binary::Add, Binary::Mul, Binary::Max])), &[x, operand()]),
        3 | 4 => Some(x.transpose(&order)),
        5 | 6 => apply(reshape, &[x, some_sizes(pick(net, &[1, 2, 2, 3, 3, 4]))]),
        7 => Some(x.reshape(&[x.sizes(&axes)])),
        8 => apply(reshape, &[x, other.shape()]),
        9 => apply(Op::Unsqueeze, &[x, one_of(&[0, 1, -1])]).filter(|_| rank < 4),
        10 => apply(Op::Squeeze, &[x, axis_list][..pick(net, &[1, 2, 2])]),
        11 => apply(Op::Expand, &[operand(), pick(net, &[other.shape(), some_sizes(rank)])]),
        12 => Some(x.softmax(axis)),
        13 => apply(Op::Reduce { kind: Reduction::Sum, keep_axes: pick(net, &[false, true]) }, &[x, axis_list]),
        14 => apply(Op::CumSum { exclusive: false, reverse: true }, &[x, axis_list]),
        15 => apply(Op::Normalize { axes: vec![axis], epsilon: 0.1, center: true }, &[x, operand()]),
        16 => apply(Op::TopK { axis, largest: true }, &[x, some_size()]),
        17 => apply(Op::ArgExtreme { axis, largest: true, last: false }, &[floats(bits(x))]).map(floats),
        18 => apply(Op::Concat { axis }, &[operand(), x]),
        19 => {
            let end = pick(net, &[one_of(&[1, 2, i64::MAX, i64::MIN]), some_size()]);
            apply(Op::Slice, &[x, one_of(&[0, 0, 1, -1]), end, axis_list, one_of(&[1, 1, 2, -1])])
        }
        20 => apply(Op::Pad(PadMode::Wrap), &[x, net.list(&[1, pick(net, &[0, -1])]), net.number(0.0), axis_list]),
        21 => apply(Op::Gather { axis }, &[operand(), pick(net, &[one_of(&[0, -1]), bits(other), row_indices(other)])]),
        22 => apply(Op::GatherElements { axis }, &[operand(), bits(operand())]),
        23 => apply(Op::GatherNd { batch_axes: pick(net, &[0, 1, 2]) }, &[operand(), keys(operand())?]),
        24 => apply(Op::ScatterElements { axis, combine: Some(Binary::Add) }, &[operand(), bits(operand()), x]),
        25 => {
            let indices = pick(net, &[net.list(&[0]), keys(other)?]);
            let updates = apply(Op::GatherNd { batch_axes: 0 }, &[operand(), indices])?;
            apply(Op::ScatterNd { combine: Some(Binary::Add) }, &[x, indices, updates])
        }
        26 => apply(MATMUL, &[operand(), pick(net, &[x, x.transpose(&order), net.weight(&[size])])]),
        27 => apply(MATMUL, &[x, net.weight(&[shape[rank - 1], 2])]),
        28 => {
            let inputs = [operand(), x, operand(), operand()];
            apply(Op::Attention { scale: 0.5, zero_masked_rows: false }, &inputs[..pick(net, &[3, 4])])
        }
        29 if rank == 4 => Some(x.conv(2)),
        30 => apply(Op::Conv { window: window(1), groups: 1, activation: None }, &[operand(), operand()]),
        31 => apply(Op::Binary(Binary::Add), &[x, floats(pick(net, &[some_size() * some_size(), row_indices(x)]))]),
        32 => {
            let starts = apply(Op::Unsqueeze, &[row_indices(other) * some_size(), net.list(&[1])])?;
            let flat = apply(reshape, &[x, net.list(&[-1])])?;
            apply(Op::Gather { axis: 0 }, &[pick(net, &[x, flat]), starts + one_of(&[0, 1, -1])])
        }
        _ => None,
    }
}

fn grow(net: &Net, batch: isize) {
    let input = |rank| {
        net.input(&Vec::from_iter([batch].into_iter().chain((1..rank).map(|_| pick(net, &[1, 2, 2, 3, -2, -3])))))
    };
    let rank = pick(net, &[1, 2, 2, 3, 3, 4]);
    let mut values = vec![input(rank), input(pick(net, &[rank, 2]))];
    for _ in 0..pick(net, &[2, 4, 6, 10]) {
        let next = step(values[values.len() - 1], pick(net, &values));
        values.extend(next.filter(|next| (1..500).contains(&next.tensor().len()) && next.tensor().shape().len() <= 5));
    }
    // Brings some axis of size 1 to the front, in the hope that it is the batch.
    let last = values[values.len() - 1];
    let mut order: Vec<_> = (0..last.tensor().shape().len()).collect();
    net.random.borrow_mut().shuffle(&mut order);
    order.sort_by_key(|&axis| last.tensor().shape()[axis] != 1);
    last.transpose(&order).output();
}

#[test]
fn a_batch_equals_its_rows_whenever_merging_is_allowed() {
    check_random_graphs(4000);
}

#[test_needing(full)]
fn a_batch_equals_its_rows_in_many_more_random_graphs() {
    check_random_graphs(40_000);
}

fn check_random_graphs(graphs: u64) {
    let mut merged = BTreeSet::new();
    let mut refused = BTreeSet::new();
    for seed in 0..graphs {
        println!("seed {seed}");
        let net = Net::new(seed);
        grow(&net, if seed % 2 == 0 { -1 } else { 1 });
        match prove_and_check(&net) {
            Ok(rows) => merged.extend(rows.graph.nodes().iter().map(|node| node.op.name())),
            Err(reason) => refused.extend(reason.split(['(', ')']).nth(1).map(str::to_owned)),
        }
    }
    let operators = "Add ArgExtreme Attention Concat Conv CumSum Expand Gather GatherElements GatherNd MatMul Normalize \
        Pad ReduceSum Reshape ScatterElements ScatterNd Slice Softmax TopK";
    for name in operators.split(' ') {
        assert!(
            merged.contains(name) && refused.contains(name),
            "{name} lacks a prove_and_check: {merged:?}, {refused:?}"
        );
    }
}
