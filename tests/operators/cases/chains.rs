//! Graphs of several nodes, where barriers, reused memory and layouts between layers can go wrong.

use vkserve::DType;
use vkserve::testing::graph::{
    Binary, Coordinates, Filter, Op, Padding, PoolKind, Reduction, Resampling, Rounding, Unary, ValueId,
};

use super::attention::self_attention;
use crate::builder::{Builder, Distribution, Epilogue, PLAIN, Table, window};

const RELU: Epilogue = Epilogue::activation(Unary::Relu);
const SILU: Epilogue = Epilogue::activation(Unary::Silu);

pub fn add(table: &mut Table) {
    memory(table);
    images(table);
    text(table);
}

fn memory(table: &mut Table) {
    table.add("a long chain whose first value is read last", |g| {
        let x = g.input(&[5, 257]);
        let first = g.unary(Unary::Tanh, x);
        let last = (0..12).fold(first, |value, _| {
            let permuted = g.slice(value, 1, [-1, i64::MIN, -1]);
            let sum = g.binary(Binary::Add, permuted, x);
            g.unary(Unary::Tanh, sum)
        });
        g.binary(Binary::Add, first, last)
    });
    table.add("branches of different lengths that join", |g| {
        let x = g.input(&[9, 32]);
        let ends = [1, 3, 2, 4].map(|length| (0..length).fold(x, |x, _| g.linear(x, [32, 32], RELU)));
        g.op(Op::Concat { axis: 1 }, &ends)
    });
    table.add("a view keeps its source alive", |g| {
        let x = g.input(&[32, 32]);
        let source = g.unary(Unary::Tanh, x);
        let view = g.transpose(source, &[1, 0]);
        let later = (0..4).fold(x, |x, _| g.linear(x, [32, 32], RELU));
        g.binary(Binary::Add, later, view)
    });
    table.add("a value meets its own transpose, and itself", |g| {
        let x = g.input(&[65, 65]);
        let x = g.unary(Unary::Tanh, x);
        let permuted = g.transpose(x, &[1, 0]);
        let sum = g.binary(Binary::Add, x, permuted);
        g.binary(Binary::Mul, sum, sum)
    });
    table.add("outputs that are inputs, constants, repeats and read again", |g| {
        let x = g.input(&[40, 33]);
        let constant = g.constant(&[3]);
        let _unused = g.input(&[2]);
        let middle = g.unary(Unary::Tanh, x);
        let _dead = g.unary(Unary::Abs, x);
        let row = g.slice(middle, 0, [2, 3, 1]);
        [x, constant, middle, middle, row].into_iter().for_each(|value| g.output(value));
        g.binary(Binary::Add, middle, row)
    });
    let case = table.add("work on both sides of an operator that has no GPU kernel", |g| {
        let x = g.input(&[6, 32]);
        let before = g.linear(x, [32, 32], RELU);
        let inputs = [before, g.scalar(0_i64)];
        let sums = g.op(Op::CumSum { exclusive: false, reverse: false }, &inputs);
        g.linear(sums, [32, 32], PLAIN.with_residual(before))
    });
    case.anywhere();
}

fn max_pool(g: &mut Builder, x: ValueId, stride: usize) -> ValueId {
    let window = window(&[stride; 2], &[1; 2], Padding::SameUpper);
    g.op(Op::Pool { kind: PoolKind::Max, kernel: vec![3, 3], window, ceil: false }, &[x])
}

fn images(table: &mut Table) {
    table.add("a small residual classifier", |g| {
        let x = g.varying([&[1, 3, 20, 20], &[3, 3, 14, 18]]);
        let x = g.conv(x, [16, 3, 7], 2, RELU);
        let x = max_pool(g, x, 2);
        let shortcut = g.conv(x, [32, 16, 1], 2, PLAIN);
        let x = g.conv(x, [16, 16, 1], 1, RELU);
        let x = g.conv(x, [16, 16, 3], 2, RELU);
        let x = g.conv(x, [32, 16, 1], 1, RELU.with_residual(shortcut));
        let x = g.with_lists(Op::Reduce { kind: Reduction::Mean, keep_axes: true }, x, &[&[2, 3]]);
        let x = g.reshape(x, &[0, -1]);
        g.linear(x, [32, 10], PLAIN)
    });
    table.add("an inverted bottleneck with a channel gate", |g| {
        let x = g.input(&[2, 8, 7, 7]);
        let wide = g.conv(x, [24, 8, 1], 1, Epilogue::activation(Unary::Clip { min: 0.0, max: 6.0 }));
        let wide = g.conv(wide, [24, 1, 3], 1, SILU);
        let mean = g.with_lists(Op::Reduce { kind: Reduction::Mean, keep_axes: true }, wide, &[&[2, 3]]);
        let gate = g.conv(mean, [24, 24, 1], 1, Epilogue::activation(Unary::Sigmoid));
        let gated = g.binary(Binary::Mul, wide, gate);
        g.conv(gated, [8, 24, 1], 1, PLAIN.with_residual(x))
    });
    for half in [16, 6] {
        table.add(format!("split, join and shuffle halves of {half} channels"), move |g| {
            let x = g.input(&[2, 4, 5, 6]);
            let x = g.conv(x, [2 * half, 4, 1], 1, SILU);
            let [left, right] = [0, half as i64].map(|start| g.slice(x, 1, [start, start + half as i64, 1]));
            let convolved = g.conv(right, [half, half, 3], 1, SILU.with_residual(right));
            let x = g.op(Op::Concat { axis: 1 }, &[left, convolved]);
            let x = g.reshape(x, &[2, 2, -1, 5, 6]);
            let x = g.transpose(x, &[0, 2, 1, 3, 4]);
            let x = g.reshape(x, &[2, -1, 5, 6]);
            g.conv(x, [2 * half, 1, 3], 1, PLAIN)
        });
    }
    table.add("a feature pyramid with a detection head", |g| {
        let x = g.input(&[1, 8, 8, 6]);
        let fine = g.conv(x, [8, 8, 3], 1, SILU);
        let coarse = g.conv(fine, [16, 8, 3], 2, SILU);
        let pooled = max_pool(g, coarse, 1);
        let sizes = g.list(&[1, 16, 8, 6]);
        let nearest = Resampling { filter: Filter::Nearest(Rounding::Floor), coordinates: Coordinates::Asymmetric };
        let enlarged = g.node(Op::Resize(nearest), &[Some(pooled), None, Some(sizes)]);
        let joined = g.op(Op::Concat { axis: 1 }, &[enlarged, fine]);
        let heads = [(joined, 24), (coarse, 16)].map(|(features, channels)| {
            let head = g.conv(features, [12, channels, 1], 1, PLAIN);
            g.reshape(head, &[1, 12, -1])
        });
        let all = g.op(Op::Concat { axis: 2 }, &heads);
        let bins = g.reshape(all, &[1, 4, 3, -1]);
        g.op(Op::Softmax { axis: 2, log: false }, &[bins])
    });
}

fn layer_norm(g: &mut Builder, x: ValueId) -> ValueId {
    let inputs = [x, g.constant(&[32]), g.constant(&[32])];
    g.op(Op::Normalize { axes: vec![-1], epsilon: 1e-5, center: true }, &inputs)
}

fn encoder(g: &mut Builder, x: ValueId, mask: Option<ValueId>) -> ValueId {
    let attended = self_attention(g, x, [2, 16], mask);
    let x = g.linear(attended, [32, 32], PLAIN.with_residual(x));
    let x = layer_norm(g, x);
    let wide = g.linear(x, [32, 64], Epilogue::activation(Unary::Gelu));
    let x = g.linear(wide, [64, 32], PLAIN.with_residual(x));
    layer_norm(g, x)
}

fn text(table: &mut Table) {
    table.add("a text encoder from tokens and a mask", |g| {
        let [tokens, visible] = [99, 1].map(|most| {
            g.input_per_round(|g, round| {
                g.random(&[[2, 11], [1, 40]][round % 2], Distribution::Whole(DType::I64, 0, most))
            })
        });
        let inputs = [g.constant(&[100, 32]), tokens];
        let x = g.op(Op::Gather { axis: 0 }, &inputs);
        let visible = g.with_lists(Op::Unsqueeze, visible, &[&[1, 2]]);
        let inputs = [g.op(Op::Cast(DType::Bool), &[visible]), g.scalar(0.0_f32), g.scalar(-10_000.0_f32)];
        let mask = g.op(Op::Select, &inputs);
        encoder(g, x, Some(mask))
    });
    table.add("an image encoder from patches and a class token", |g| {
        let x = g.input(&[2, 3, 12, 16]);
        let x = g.conv(x, [32, 3, 4], 4, PLAIN);
        let x = g.reshape(x, &[2, 32, -1]);
        let patches = g.transpose(x, &[0, 2, 1]);
        let token = g.constant(&[1, 1, 32]);
        let token = g.expand(token, &[2, 1, 32]);
        let x = g.op(Op::Concat { axis: 1 }, &[token, patches]);
        let inputs = [encoder(g, x, None), g.scalar(0_i64)];
        let first = g.op(Op::Gather { axis: 1 }, &inputs);
        g.linear(first, [32, 10], PLAIN)
    });
}
