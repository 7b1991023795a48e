//! Values and sizes at which other engines have gone wrong.

use vkserve::Tensor;
use vkserve::testing::graph::{Binary, Coordinates, Filter, Op, Reduction, Resampling, Unary, ValueId};

use super::attention::{attention, mask, operands};
use crate::builder::{Builder, Distribution, PLAIN, Source, Table, pads, window};

const LARGE: [f32; 7] = [-1e4, -100.0, -14.0, 0.5, 14.0, 100.0, 1e4];
const SOFTMAX: Op = Op::Softmax { axis: -1, log: false };
const MEAN: Op = Op::Reduce { kind: Reduction::Mean, keep_axes: true };

pub fn add(table: &mut Table) {
    large_arguments(table);
    large_sums(table);
    special_values(table);
    windows_with_nan(table);
    many_workgroups(table);
}

fn large_arguments(table: &mut Table) {
    use Unary::*;
    for function in [Tanh, Gelu, GeluTanh, Sigmoid, Silu, Softplus, Mish, Erf, Elu { alpha: 1.0 }] {
        table.add(format!("{} of large arguments", Op::Unary(function).name()), move |g| {
            let x = g.listed(&[7, 1], &LARGE);
            let one = g.from(Source::Constant, &[1, 8], Distribution::Among(&[1.0]));
            let fused = g.op(Op::MatMul { activation: Some(function) }, &[x, one]);
            g.output(fused);
            g.unary(function, x)
        });
    }
    for log in [false, true] {
        table.add(format!("softmax of large arguments, log {log}"), move |g| {
            let x = g.random_input(&[60, 3], Distribution::Among(&LARGE));
            g.op(Op::Softmax { axis: -1, log }, &[x])
        });
    }
    for (shape, each) in [(&[2, 12][..], 1.0 / 12.0), (&[2, 3, 4], 0.25)] {
        let case = table.add(format!("softmax of zeros as {shape:?}"), move |g| {
            let x = g.listed(&[2, 3, 4], &[0.0_f32; 24]);
            let x = g.reshape(x, shape);
            g.op(SOFTMAX, &[x])
        });
        case.giving(&[each]);
    }
    let case = table.add("powers of a negative base", |g| {
        let base = g.listed(&[1], &[-2.0_f32]);
        let exponent = g.listed(&[5], &[2.0_f32, 3.0, 0.0, -1.0, 1.0]);
        g.binary(Binary::Pow, base, exponent)
    });
    case.giving(&[4.0, -8.0, 1.0, -0.5, -2.0]);
    for exponent in [2.0_f32, 3.0] {
        let case = table.add(format!("a negative base to the constant power {exponent}"), move |g| {
            let base = g.listed(&[2], &[-2.0_f32, 0.0]);
            let exponent = g.scalar(exponent);
            g.binary(Binary::Pow, base, exponent)
        });
        case.giving(&[if exponent == 2.0 { 4.0 } else { -8.0 }, 0.0]);
    }
}

/// Each of these sums passes 65,504, the largest f16, on the way to a small result.
fn large_sums(table: &mut Table) {
    let case = table.add("the mean of a 256x256 map of 2", |g| {
        let x = g.input_per_round(|_, round| Tensor::new([1, 1, 256, 256], vec![2.0 + round as f32; 1 << 16]).unwrap());
        g.with_lists(MEAN, x, &[&[2, 3]])
    });
    case.giving(&[2.0]);
    table.add("layer norm whose squares are large", |g| {
        let x = g.random_input(&[3, 64], Distribution::Between(-3000.0, 3000.0));
        g.op(Op::Normalize { axes: vec![-1], epsilon: 1e-12, center: true }, &[x])
    });
    let case = table.add("a matmul whose partial sums are large", |g| {
        let weights = (0..64 * 16).map(|at| if at < 32 * 16 { 64.0_f32 } else { -63.75 });
        let weights = g.graph.add_constant(Tensor::new([64, 16], weights.collect()).unwrap());
        let x = g.input_per_round(|_, round| Tensor::new([16, 64], vec![100.0 + round as f32; 16 * 64]).unwrap());
        g.op(Op::MatMul { activation: None }, &[x, weights])
    });
    case.giving(&[800.0]);
}

fn special_values(table: &mut Table) {
    let case = table.add("a whole quotient is not rounded down", |g| {
        let divisors: Vec<_> = (1..=500).map(|divisor| divisor as f32).collect();
        let dividends: Vec<_> = divisors.iter().map(|divisor| 3.0 * divisor).collect();
        let a = g.listed(&[500], &dividends);
        let b = g.listed(&[500], &divisors);
        let quotient = g.binary(Binary::Div, a, b);
        g.unary(Unary::Floor, quotient)
    });
    case.giving(&[3.0]);
    let lowest = |round: usize| mask([9, 40], -3.4e38, |query, key| key > 4 * query + round);
    table.add("an attention mask of -3.4e38", move |g| {
        let inputs = [operands(g, 2, [9, 40, 16]), vec![g.input_per_round(|_, round| lowest(round))]].concat();
        g.op(attention(16), &inputs)
    });
    // Where the constant is stored as -∞, the product is NaN at every visible key.
    table.add("an attention mask computed as 0 or 1 times -3.4e38", |g| {
        let hidden = g.input_per_round(|_, round| mask([1, 40], 1.0, |_, key| key > 20 + round));
        let lowest = g.scalar(-3.4e38_f32);
        let inputs = [operands(g, 2, [9, 40, 16]), vec![g.binary(Binary::Mul, hidden, lowest)]].concat();
        g.op(attention(16), &inputs)
    });
    table.add("softmax after adding a mask of -3.4e38", move |g| {
        let scores = g.input(&[2, 9, 40]);
        let mask = g.graph.add_constant(lowest(0));
        let scores = g.binary(Binary::Add, scores, mask);
        g.op(SOFTMAX, &[scores])
    });
    table.add("softmax with -∞ in some places, and in all", |g| {
        let x = g.input_per_round(|_, round| mask([4, 70], f32::NEG_INFINITY, |row, at| row == round || at < 22 * row));
        g.op(SOFTMAX, &[x])
    });
    const SPECIAL: [f32; 5] = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -1.5];
    for function in [Binary::Add, Binary::Min, Binary::Max, Binary::Equal, Binary::LessOrEqual] {
        table.add(format!("{function:?} of NaN and infinities"), move |g| {
            let a = g.listed(&[5, 1], &SPECIAL);
            let b = g.listed(&[5], &SPECIAL);
            g.binary(function, a, b)
        });
    }
    table.add("NaN in one row stays in that row of a matmul", |g| {
        let x = g.input(&[5, 20]);
        let poison = g.listed(&[5, 1], &[0.0, f32::NAN, 0.0, 0.0, 0.0]);
        let x = g.binary(Binary::Add, x, poison);
        g.linear(x, [20, 12], PLAIN)
    });
}

/// An image of `shape` with one NaN near its middle, at an odd column in one round and an even one in the next.
fn with_one_nan(g: &mut Builder, shape: [usize; 4]) -> ValueId {
    let x = g.input(&shape);
    let poison = g.input_per_round(|_, round| {
        let mut values = vec![0.0_f32; shape.iter().product()];
        values[shape[2] / 2 * shape[3] + shape[3] / 2 + round] = f32::NAN;
        Tensor::new(shape, values).unwrap()
    });
    g.binary(Binary::Add, x, poison)
}

fn windows_with_nan(table: &mut Table) {
    for (kernel, stride, pad) in [(7, 2, 3), (3, 2, 0), (1, 2, 0), (3, 4, 1)] {
        table.add(format!("NaN under a first layer of kernel {kernel}, stride {stride}, pad {pad}"), move |g| {
            let inputs = [with_one_nan(g, [1, 3, 9, 16]), g.constant(&[4, 3, kernel, kernel])];
            let window = window(&[stride; 2], &[1; 2], pads(&[(pad, pad); 2]));
            g.op(Op::Conv { window, groups: 1, activation: None }, &inputs)
        });
    }
    for (kernel, stride, dilation) in [(3, 2, 1), (2, 3, 1), (5, 3, 1), (3, 1, 2), (3, 2, 3), (4, 4, 2)] {
        table.add(format!("NaN under a transposed kernel {kernel}, stride {stride}, dilation {dilation}"), move |g| {
            let inputs = [with_one_nan(g, [1, 8, 7, 7]), g.constant(&[8, 2, kernel, kernel]), g.constant(&[2])];
            let window = window(&[stride; 2], &[dilation; 2], pads(&[(1, 0), (0, 1)]));
            g.op(Op::ConvTranspose { window, groups: 1, output_padding: vec![0, 0] }, &inputs)
        });
    }
    table.add("NaN under a resize whose outputs fall on inputs", |g| {
        let how = Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::Asymmetric };
        let inputs = [Some(with_one_nan(g, [1, 1, 1, 6])), None, Some(g.list(&[1, 1, 1, 12]))];
        g.node(Op::Resize(how), &inputs)
    });
}

/// A workgroup for each row, or for each matrix, makes more than the 65,535 that a device must allow along one axis.
fn many_workgroups(table: &mut Table) {
    table.add("the means of 65,600 rows", |g| {
        let x = g.input(&[65_600, 2]);
        g.with_lists(MEAN, x, &[&[1]])
    });
    table.add("a batch of 65,600 matmuls", |g| {
        let inputs = [g.input(&[65_600, 1, 2]), g.input(&[65_600, 2, 1])];
        g.op(Op::MatMul { activation: None }, &inputs)
    });
}
