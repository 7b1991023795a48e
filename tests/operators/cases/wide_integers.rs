//! Integers that need all of their 64 bits.

use vkserve::DType::{Bool, F32, I8, I32, I64, U8};
use vkserve::Tensor;
use vkserve::testing::graph::{Binary, Op, PadMode, Reduction, Unary};

use crate::builder::{Distribution, FLAGS, Source, Table};

const EXTREMES: [i64; 11] =
    [i64::MIN, i64::MAX, -1, 3, 1 << 53 | 1, 1 << 31, -(1 << 31), 1 << 32, (1 << 32) - 1, -(7 << 40) - 5, 1_000_003];
const ANY: Distribution = Distribution::Whole(I64, i64::MIN, i64::MAX);

pub fn add(table: &mut Table) {
    arithmetic(table);
    casts(table);
    movement(table);
    sums(table);
}

fn arithmetic(table: &mut Table) {
    use Binary::*;
    for function in [Add, Sub, Mul, Div, Rem, Mod, Min, Max, Equal, Less, LessOrEqual, And, Or, Xor] {
        table.add(format!("{function:?} of i64 extremes"), move |g| {
            let column = g.listed(&[11, 1], &EXTREMES);
            let row = g.listed(&[11], &EXTREMES);
            g.binary(function, column, row)
        });
    }
    for function in [Unary::Abs, Unary::Neg, Unary::Sign, Unary::Relu] {
        table.add(format!("{function:?} of i64 extremes"), move |g| {
            let x = g.listed(&[11], &EXTREMES);
            g.unary(function, x)
        });
    }
    table.add("a hash of wide ids picks rows of a table", |g| {
        let ids = g.random_input(&[2, 65], ANY);
        let [factor, buckets] = [0x2545_f491_4f6c_dd1d_i64, 97].map(|number| g.scalar(number));
        let hashes = g.binary(Mul, ids, factor);
        let inputs = [g.constant(&[97, 4]), g.binary(Mod, hashes, buckets)];
        g.op(Op::Gather { axis: 0 }, &inputs)
    });
    table.add("an i32 that was cast to i64 no longer wraps", |g| {
        let x = g.listed(&[3], &[i32::MAX, i32::MIN, -7]);
        let x = g.op(Op::Cast(I64), &[x]);
        g.binary(Mul, x, x)
    });
}

fn casts(table: &mut Table) {
    table.add("i64 extremes cast to narrower types", |g| {
        let x = g.listed(&[11], &EXTREMES);
        for to in [Bool, I8, U8] {
            let cast = g.op(Op::Cast(to), &[x]);
            g.output(cast);
        }
        let narrowed = g.op(Op::Cast(I32), &[x]);
        g.op(Op::Cast(I64), &[narrowed])
    });
    table.add("floats of any size cast to integers", |g| {
        let floats =
            [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1e19, -9e18, 3e9, -2_147_483_648.0, 5e12, -0.9, 300.7];
        let x = g.listed(&[10], &floats);
        for to in [I32, U8] {
            let cast = g.op(Op::Cast(to), &[x]);
            g.output(cast);
        }
        g.op(Op::Cast(I64), &[x])
    });
    // Models do this to find the bucket of a relative position.
    table.add("the logarithm of 0 is cast to i64, and then discarded", |g| {
        let distance = g.listed(&[6], &[0_i64, 1, 7, 9, 21, 500]);
        let real = g.op(Op::Cast(F32), &[distance]);
        let logarithm = g.unary(Unary::Log, real);
        let bucket = g.op(Op::Cast(I64), &[logarithm]);
        let exact = g.scalar(8_i64);
        let inputs = [g.binary(Binary::Less, distance, exact), distance, g.binary(Binary::Add, bucket, exact)];
        g.op(Op::Select, &inputs)
    });
}

fn movement(table: &mut Table) {
    table.add("wide values are gathered, transposed, joined to narrow ones and padded with a sentinel", |g| {
        let inputs = [g.from(Source::Constant, &[9, 5], ANY), g.random_input(&[7], Distribution::Whole(I64, -9, 8))];
        let picked = g.op(Op::Gather { axis: 0 }, &inputs);
        let narrow = g.random_input(&[5, 2], Distribution::Whole(I32, -9, 9));
        let parts = [g.op(Op::Cast(I64), &[narrow]), g.transpose(picked, &[1, 0])];
        let joined = g.op(Op::Concat { axis: 1 }, &parts);
        g.output(joined);
        let inputs = [parts[0], g.list(&[1, 0, 0, 2]), g.scalar(i64::MAX)];
        g.op(Op::Pad(PadMode::Constant), &inputs)
    });
    table.add("wide values are scattered", |g| {
        let inputs = [g.random_input(&[6], ANY), g.listed(&[2], &[4_i64, -6]), g.random_input(&[2], ANY)];
        g.op(Op::ScatterElements { axis: 0, combine: None }, &inputs)
    });
    let case = table.add("an index is out of range by its upper word alone", |g| {
        let index =
            g.input_per_round(|_, round| Tensor::vector(vec![0, if round == 1 { (1_i64 << 32) + 1 } else { 1 }]));
        let inputs = [g.constant(&[3, 4]), index];
        g.op(Op::Gather { axis: 0 }, &inputs)
    });
    case.failing();
    table.add("bytes are read from an odd offset", |g| {
        let x = g.random_input(&[23], Distribution::Whole(U8, 0, 255));
        let x = g.slice(x, 0, [3, 22, 1]);
        g.op(Op::Cast(I32), &[x])
    });
}

fn sums(table: &mut Table) {
    use Reduction::*;
    for kind in [Sum, Mean, Product, Max] {
        table.add(format!("{kind:?} of wide integers"), move |g| {
            let x =
                g.random_input(&[3, 70], if kind == Mean { Distribution::Whole(I64, -1 << 55, 1 << 55) } else { ANY });
            // Odd factors, so that a product does not wrap to 0.
            let one = g.scalar(1_i64);
            let x = g.binary(Binary::Or, x, one);
            g.with_lists(Op::Reduce { kind, keep_axes: false }, x, &[&[1]])
        });
    }
    table.add("the least value that no sentinel replaces, and its index", |g| {
        let inputs = [g.random_input(&[40, 3], FLAGS), g.random_input(&[40, 3], ANY), g.scalar(i64::MAX)];
        let x = g.op(Op::Select, &inputs);
        let index = g.op(Op::ArgExtreme { axis: 1, largest: false, last: false }, &[x]);
        g.output(index);
        g.with_lists(Op::Reduce { kind: Min, keep_axes: false }, x, &[&[1]])
    });
    table.add("running sums of wide integers", |g| {
        let x = g.random_input(&[2, 300], ANY);
        g.with_lists(Op::CumSum { exclusive: false, reverse: false }, x, &[&[1]])
    });
}
