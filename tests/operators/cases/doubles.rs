//! Operators in f64. A Vulkan device leaves them to the CPU.

use vkserve::DType::{F32, F64, I64};
use vkserve::Tensor;
use vkserve::testing::graph::{
    Binary, Cell, Coordinates, Direction, Filter, Op, Padding, PoolKind, Recurrence, Reduction, Resampling, Unary,
    ValueId,
};

use super::ACTIVATIONS;
use crate::builder::{Builder, Table, window};

/// Between `low` and `high`, with all of their digits in use.
fn between(g: &mut Builder, shape: &[usize], low: f64, high: f64) -> ValueId {
    g.input_per_round(|_, round| {
        let mut rng = fastrand::Rng::with_seed((shape.iter().sum::<usize>() + round) as u64);
        let values = (0..shape.iter().product()).map(|_| low + (high - low) * rng.f64());
        Tensor::new(shape, values.collect()).unwrap()
    })
}

fn doubles(g: &mut Builder, shape: &[usize]) -> ValueId {
    between(g, shape, -0.9, 0.9)
}

pub fn add(table: &mut Table) {
    functions(table);
    let layers = [
        (Op::MatMul { activation: None }, vec![vec![2, 5, 19], vec![19, 7], vec![7]]),
        (Op::Softmax { axis: 1, log: false }, vec![vec![3, 9, 2]]),
        (Op::Softmax { axis: -1, log: true }, vec![vec![3, 9]]),
        (Op::Normalize { axes: vec![-1], epsilon: 1e-5, center: true }, vec![vec![3, 9], vec![9], vec![1, 9]]),
        (Op::Reduce { kind: Reduction::Mean, keep_axes: false }, vec![vec![3, 40]]),
        (Op::Reduce { kind: Reduction::Product, keep_axes: false }, vec![vec![5]]),
        (Op::Reduce { kind: Reduction::Max, keep_axes: false }, vec![vec![3, 40]]),
        (Op::ArgExtreme { axis: 1, largest: true, last: false }, vec![vec![3, 40]]),
        (
            Op::Attention { scale: 0.5, zero_masked_rows: false },
            vec![vec![3, 4], vec![2, 5, 4], vec![2, 5, 6], vec![3, 5]],
        ),
        (
            Op::Conv { window: window(&[2, 1], &[1, 1], Padding::SameUpper), groups: 2, activation: None },
            vec![vec![1, 4, 6, 5], vec![6, 2, 3, 3], vec![6]],
        ),
        (
            Op::Conv { window: window(&[1], &[1], Padding::SameUpper), groups: 4, activation: None },
            vec![vec![1, 4, 9], vec![4, 1, 3]],
        ),
        (
            Op::ConvTranspose { window: window(&[2], &[1], Padding::SameUpper), groups: 1, output_padding: vec![0] },
            vec![vec![1, 4, 6], vec![4, 3, 3], vec![3]],
        ),
        (pool(PoolKind::Max), vec![vec![1, 3, 7]]),
        (pool(PoolKind::Average { count_padding: false }), vec![vec![1, 3, 7]]),
        (
            Op::Recurrent(Recurrence::usual(Cell::Lstm, Direction::Both)),
            vec![vec![4, 2, 3], vec![2, 20, 3], vec![2, 20, 5]],
        ),
    ];
    for (index, (op, shapes)) in layers.into_iter().enumerate() {
        let case = table.add(format!("{} in f64, layer {index}", op.name()), move |g| {
            let inputs: Vec<_> = shapes.iter().map(|shape| doubles(g, shape)).collect();
            g.op(op.clone(), &inputs)
        });
        case.anywhere();
    }
    let case = table.add("a resize in f64", |g| {
        let how = Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::HalfPixel };
        let inputs = [Some(doubles(g, &[2, 3])), None, Some(g.list(&[2, 7]))];
        g.node(Op::Resize(how), &inputs)
    });
    case.anywhere();
    let case = table.add("differences of timestamps go on in f32", |g| {
        let stamps = g.listed(&[3, 1], &[1_700_000_003_i64, 1_700_000_050, 1_700_000_111]);
        let stamps = g.op(Op::Cast(F64), &[stamps]);
        let epoch = g.scalar(1.7e9_f64);
        let elapsed = g.binary(Binary::Sub, stamps, epoch);
        let whole = g.op(Op::Cast(I64), &[elapsed]);
        g.output(whole);
        let elapsed = g.op(Op::Cast(F32), &[elapsed]);
        g.unary(Unary::Sqrt, elapsed)
    });
    case.anywhere().giving(&[3.0, 50.0, 111.0]);
}

fn pool(kind: PoolKind) -> Op {
    Op::Pool { kind, kernel: vec![3], window: window(&[2], &[1], Padding::SameUpper), ceil: false }
}

fn functions(table: &mut Table) {
    use Unary::*;
    let anywhere = [Abs, Neg, Sign, IsNan, Floor, Ceil, Round, Reciprocal, Exp, Erf, Sin, Cos, Tan, Asin, Acos, Atan];
    let case = table.add("every function of one f64", move |g| {
        let x = doubles(g, &[33]);
        for function in anywhere.into_iter().chain([Sinh, Cosh, Asinh, Atanh]).chain(ACTIVATIONS) {
            let y = g.unary(function, x);
            g.output(y);
        }
        let x = between(g, &[33], 1.0, 9.0);
        for function in [Sqrt, Log] {
            let y = g.unary(function, x);
            g.output(y);
        }
        g.unary(Acosh, x)
    });
    case.anywhere();
    let case = table.add("every function of two f64", |g| {
        use Binary::*;
        let a = between(g, &[5, 1], 0.5, 9.0);
        let b = doubles(g, &[7]);
        for function in [Add, Sub, Mul, Div, Rem, Mod, Pow, Min, Max, Less] {
            let y = g.binary(function, a, b);
            g.output(y);
        }
        g.binary(PRelu, b, a)
    });
    case.anywhere();
}
