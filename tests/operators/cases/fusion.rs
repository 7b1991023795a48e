//! Graphs whose nodes share kernels or lose their copies. Most cases also state their number of steps.

use vkserve::testing::graph::{Binary, Op, Padding, PoolKind, Unary, ValueId};
use vkserve::{DType, Tensor};

use crate::builder::{Builder, Distribution, Epilogue, FLAGS, ORDINARY, PLAIN, Table, View, window};

const RELU: Epilogue = Epilogue::activation(Unary::Relu);

pub fn add(table: &mut Table) {
    chains(table);
    chain_ends(table);
    copies(table);
    lookups(table);
}

fn with_scalar(g: &mut Builder, function: Binary, x: ValueId, number: f32) -> ValueId {
    let number = g.scalar(number);
    g.binary(function, x, number)
}

fn chains(table: &mut Table) {
    let case = table.add("a function written out, whose input is read four times", |g| {
        let x = g.varying([&[3, 37], &[1, 5]]);
        let cube = with_scalar(g, Binary::Pow, x, 3.0);
        let cube = with_scalar(g, Binary::Mul, cube, 0.044715);
        let sum = g.binary(Binary::Add, x, cube);
        let gate = g.unary(Unary::Tanh, sum);
        let gate = with_scalar(g, Binary::Add, gate, 1.0);
        let product = g.binary(Binary::Mul, x, gate);
        g.binary(Binary::Sub, product, x)
    });
    case.in_steps(1);
    let case = table.add("several functions with parameters", |g| {
        let x = g.input(&[70]);
        let x = g.unary(Unary::LeakyRelu { alpha: 0.3 }, x);
        let x = with_scalar(g, Binary::Sub, x, 0.25);
        let x = g.unary(Unary::HardSwish { alpha: 0.2, beta: 0.4 }, x);
        g.unary(Unary::Clip { min: -0.1, max: 0.9 }, x)
    });
    case.in_steps(1);
    let case = table.add("a chain through a transpose, a slice and a reshape", |g| {
        let x = g.input(&[6, 4, 10]);
        let bias = g.constant(&[10]);
        let x = g.binary(Binary::Add, x, bias);
        let x = g.transpose(x, &[1, 0, 2]);
        let x = g.unary(Unary::Sigmoid, x);
        let x = g.reshape(x, &[4, 6, 2, 5]);
        let [first, second] = [0, 1].map(|half| g.slice(x, 2, [half, half + 1, 1]));
        g.binary(Binary::Div, first, second)
    });
    case.in_steps(2);
    table.add("a chain through a reshape that a broadcast input cannot follow", |g| {
        let x = g.varying([&[3, 5, 6], &[1, 1, 6]]);
        let bias = g.constant(&[6]);
        let x = g.binary(Binary::Add, x, bias);
        let x = g.reshape(x, &[-1, 2]);
        g.unary(Unary::Tanh, x)
    });
    let case = table.add("a mask from integers and booleans", |g| {
        let tokens = g.random_input(&[2, 9], Distribution::Whole(DType::I64, -2, 3));
        let large = g.scalar(1_i64 << 40);
        let scaled = g.binary(Binary::Mul, tokens, large);
        let is_padding = g.binary(Binary::Less, scaled, large);
        let is_visible = g.unary(Unary::Not, is_padding);
        let columns = g.with_lists(Op::Unsqueeze, is_visible, &[&[1]]);
        let mask = g.expand(columns, &[2, 9, 9]);
        let inputs = [mask, g.scalar(0.0_f32), g.scalar(f32::NEG_INFINITY)];
        g.op(Op::Select, &inputs)
    });
    case.in_steps(1);
    let case = table.add("narrow integers wrap inside a chain", |g| {
        let x = g.random_input(&[50], Distribution::Whole(DType::I32, -300, 300));
        let x = g.op(Op::Cast(DType::I8), &[x]);
        let factor = g.scalar(-7_i8);
        let x = g.binary(Binary::Mul, x, factor);
        let x = g.op(Op::Cast(DType::I64), &[x]);
        g.op(Op::Cast(DType::F32), &[x])
    });
    case.in_steps(1);
    table.add("a chain of many blocks, with a small factor and short, strided and repeated rows", |g| {
        let x = g.input_per_round(|g, round| g.random(&[[7, 50, 61], [0, 50, 61]][round % 2], ORDINARY));
        let transposed = g.viewed(View::Transposed, &[50, 61]);
        let [rows, columns] = [[50, 1], [1, 61]].map(|shape| g.input(&shape));
        let gate = g.unary(Unary::Sigmoid, columns);
        let gated = g.binary(Binary::Mul, x, gate);
        let sum = g.binary(Binary::Add, gated, transposed);
        let larger = g.binary(Binary::Max, rows, sum);
        g.binary(Binary::Sub, larger, gated)
    });
    table.add("four inputs that each broadcast in their own way", |g| {
        let shapes = [[2, 3, 4, 5, 6], [2, 1, 4, 1, 6], [1, 3, 1, 5, 1], [2, 1, 1, 5, 6]];
        let [first, rest @ ..] = shapes.map(|shape| g.input(&shape));
        rest.into_iter().fold(first, |sum, term| g.binary(Binary::Sub, sum, term))
    });
    let case = table.add("a chain writes a convolution's layout and storage", |g| {
        let x = g.input(&[2, 3, 9, 10]);
        let [mean, deviation] = [(); 2].map(|()| g.constant(&[3, 1, 1]));
        let x = g.binary(Binary::Sub, x, mean);
        let x = g.binary(Binary::Mul, x, deviation);
        let x = g.conv(x, [8, 3, 3], 1, RELU);
        g.transpose(x, &[0, 2, 3, 1])
    });
    case.in_steps(2);
}

fn chain_ends(table: &mut Table) {
    let case = table.add("a chain of more instructions than a kernel takes", |g| {
        let x = g.input(&[33]);
        (0..30).fold(x, |x, _| g.unary(Unary::Cos, x))
    });
    case.in_steps(3);
    let case = table.add("a chain of more inputs than a kernel takes", |g| {
        let [first, rest @ ..] = [(); 7].map(|()| g.input(&[5, 7]));
        rest.into_iter().fold(first, |sum, term| g.binary(Binary::Sub, term, sum))
    });
    case.in_steps(2);
    let case = table.add("a cast to f16 rounds in the middle of a chain", |g| {
        let x = g.listed(&[3], &[2049.0_f32, 1.0, 4099.0]);
        let rounded = g.op(Op::Cast(DType::F16), &[x]);
        let rounded = g.op(Op::Cast(DType::F32), &[rounded]);
        g.binary(Binary::Sub, x, rounded)
    });
    case.giving(&[1.0, 0.0, -1.0]);
    let case = table.add("an integer division fails in the middle of a chain", |g| {
        let x = g.input_per_round(|_, round| Tensor::vector(vec![4, 7, if round == 1 { 1 } else { -2 }]));
        let [one, large] = [1_i32, 1000].map(|number| g.scalar(number));
        let divisor = g.binary(Binary::Sub, x, one);
        let quotient = g.binary(Binary::Div, large, divisor);
        g.unary(Unary::Neg, quotient)
    });
    case.failing();
    table.add("a chain of booleans from a request", |g| {
        let rows = g.input_per_round(|g, round| g.random(&[[7, 1], [1, 1]][round % 2], FLAGS));
        let hidden = g.unary(Unary::Not, rows);
        let inputs = [hidden, g.input(&[5]), g.scalar(2.0_f32)];
        g.op(Op::Select, &inputs)
    });
}

fn copies(table: &mut Table) {
    for (channels, steps) in [(16, 5), (6, 7)] {
        let case = table.add(format!("a skip connection of {channels} channels"), move |g| {
            let x = g.varying([&[2, 8, 6, 5], &[1, 8, 3, 7]]);
            let skip = g.conv(x, [channels, 8, 3], 1, RELU);
            let window = window(&[1; 2], &[1; 2], Padding::SameUpper);
            let pooled = g.op(Op::Pool { kind: PoolKind::Max, kernel: vec![3, 3], window, ceil: false }, &[skip]);
            let deep = g.conv(pooled, [channels, channels, 1], 1, RELU.with_residual(skip));
            let joined = g.op(Op::Concat { axis: 1 }, &[skip, deep]);
            let x = g.conv(joined, [8, 2 * channels, 3], 1, PLAIN);
            g.transpose(x, &[0, 2, 3, 1])
        });
        case.in_steps(steps);
    }
    let case = table.add("nested concatenations, of which one joins the halves of a split", |g| {
        let x = g.input(&[9, 16]);
        let x = g.linear(x, [16, 32], RELU);
        let [left, right] = [0, 16].map(|start| g.slice(x, 1, [start, start + 16, 1]));
        let third = g.linear(right, [16, 8], RELU);
        let inner = g.op(Op::Concat { axis: 1 }, &[left, right, third]);
        let fourth = g.linear(inner, [40, 8], RELU);
        let outer = g.op(Op::Concat { axis: 1 }, &[fourth, inner]);
        g.linear(outer, [48, 8], PLAIN)
    });
    case.in_steps(5);
    let case = table.add("a value is concatenated with itself", |g| {
        let x = g.input(&[9, 16]);
        let x = g.linear(x, [16, 8], RELU);
        let joined = g.op(Op::Concat { axis: 1 }, &[x, x]);
        g.linear(joined, [16, 8], PLAIN)
    });
    case.in_steps(4);
    let case = table.add("a sum reads through the copy of a reshape", |g| {
        let x = g.input(&[24, 8]);
        let x = g.linear(x, [8, 8], RELU);
        let windows = g.reshape(x, &[2, 3, 4, 8]);
        let moved = g.transpose(windows, &[0, 2, 1, 3]);
        let moved = g.reshape(moved, &[24, 8]);
        g.binary(Binary::Add, x, moved)
    });
    case.in_steps(3);
    for (width, steps) in [(64, 1), (4100, 2)] {
        let case =
            table.add(format!("an embedding of {width} columns reads its indices, or a copy of them"), move |g| {
                let tokens = g.random_input(&[32], Distribution::Whole(DType::I64, 0, 2));
                let embeddings = g.constant(&[3, width]);
                g.op(Op::Gather { axis: 0 }, &[embeddings, tokens])
            });
        case.in_steps(steps);
    }
    let case = table.add("chains write their parts of an output", |g| {
        let x = g.input(&[3, 70]);
        let parts = [Unary::Sigmoid, Unary::Abs].map(|function| g.unary(function, x));
        g.op(Op::Concat { axis: 1 }, &parts)
    });
    case.in_steps(2);
}

/// `[rows, 1, 3, 2]` coordinates into the rows of `x`, which follow from its shape: each row at three `columns`.
fn coordinates(g: &mut Builder, x: ValueId, columns: [i64; 3]) -> ValueId {
    let shape = g.op(Op::Shape, &[x]);
    let [zero, one] = [0_i64, 1].map(|number| g.scalar(number));
    let count = g.op(Op::Gather { axis: 0 }, &[shape, zero]);
    let rows = g.op(Op::Range, &[zero, count, one]);
    let rows = g.reshape(rows, &[-1, 1, 1, 1]);
    let [picks_rows, columns] = [[1, 0, 1, 0, 1, 0], [0, columns[0], 0, columns[1], 0, columns[2]]]
        .map(|table| g.graph.add_constant(Tensor::new([3, 2], table.to_vec()).unwrap()));
    let rows = g.binary(Binary::Mul, rows, picks_rows);
    g.binary(Binary::Add, rows, columns)
}

fn lookups(table: &mut Table) {
    let case = table.add("a lookup by coordinates that follow from shapes", |g| {
        let x = g.varying([&[4, 9], &[1, 6]]);
        let coordinates = coordinates(g, x, [5, -1, 0]);
        let x = g.unary(Unary::Abs, x);
        g.op(Op::GatherNd { batch_axes: 0 }, &[x, coordinates])
    });
    case.in_steps(2);
    let case = table.add("a lookup by such coordinates within each row", |g| {
        let x = g.varying([&[4, 5, 6], &[2, 2, 7]]);
        let coordinates = coordinates(g, x, [5, -1, 0]);
        let x = g.unary(Unary::Abs, x);
        g.op(Op::GatherNd { batch_axes: 1 }, &[x, coordinates])
    });
    case.in_steps(2);
    let case = table.add("such coordinates are out of range", |g| {
        let x = g.varying([&[4, 9], &[1, 5]]);
        let coordinates = coordinates(g, x, [5, -1, 0]);
        g.op(Op::GatherNd { batch_axes: 0 }, &[x, coordinates])
    });
    case.failing();
}
