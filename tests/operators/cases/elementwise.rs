//! Unary and binary functions, selection and casts.

use vkserve::DType::{self, Bool, F16, F32, I8, I32, I64, U8};
use vkserve::testing::graph::Binary::{self, *};
use vkserve::testing::graph::Op;
use vkserve::testing::graph::Unary::*;
use vkserve::{Tensor, f16};

use super::{ACTIVATIONS, EDGE_SIZES};
use crate::builder::Distribution::{self, Among, Between, Whole};
use crate::builder::{FLAGS, ORDINARY, Table, VIEWS};

pub fn add(table: &mut Table) {
    unary(table);
    binary(table);
    broadcasts(table);
    integers(table);
    casts(table);
}

fn unary(table: &mut Table) {
    let halves = Among(&[-2.5, -1.5, -0.75, -0.5, 0.0, 0.25, 0.5, 1.0, 1.5, 2.5, 3.0]);
    let domains: [(&[_], _); 7] = [
        (&ACTIVATIONS, Between(-6.0, 6.0)),
        (&[Abs, Neg, Exp, Erf, Sin, Cos, Atan, Sinh, Cosh, Asinh], Between(-3.0, 3.0)),
        (&[Sign, Floor, Ceil, Round], halves),
        (&[Sqrt, Reciprocal, Log], Between(0.05, 9.0)),
        (&[Tan, Asin, Acos, Atanh], Between(-0.95, 0.95)),
        (&[Acosh], Between(1.1, 9.0)),
        (&[IsNan], Among(&[f32::NAN, 0.0, 1.0, f32::INFINITY])),
    ];
    for (functions, distribution) in domains {
        for &function in functions {
            table.add(format!("unary {}", Op::Unary(function).name()), move |g| {
                let x = g.random_input(&[3, 67], distribution);
                g.unary(function, x)
            });
        }
    }
    for size in EDGE_SIZES {
        table.add(format!("elementwise over {size}"), move |g| {
            let a = g.input(&[size]);
            let b = g.input(&[size]);
            let a = g.unary(Sigmoid, a);
            g.binary(Add, a, b)
        });
    }
    for view in VIEWS {
        table.add(format!("elementwise on views, {view:?}"), move |g| {
            let a = g.viewed(view, &[3, 5, 4, 8]);
            let b = g.viewed(view, &[3, 5, 4, 8]);
            let a = g.unary(Sigmoid, a);
            let dense = g.input(&[3, 5, 4, 8]);
            let sum = g.binary(Add, b, dense);
            g.binary(Sub, a, sum)
        });
    }
}

fn pair(table: &mut Table, name: &str, function: Binary, a: Distribution, b: Distribution) {
    table.add(format!("{name} {function:?}"), move |g| {
        let a = g.random_input(&[5, 33], a);
        let b = g.random_input(&[5, 33], b);
        g.binary(function, a, b)
    });
}

fn binary(table: &mut Table) {
    for function in [Add, Sub, Mul, Min, Max, PRelu] {
        pair(table, "binary", function, ORDINARY, ORDINARY);
    }
    // No quotient is near a whole number, where a rounded division would move the remainder by a whole divisor.
    let dividends = Among(&[-7.25, -3.25, -0.25, 0.25, 1.25, 5.75]);
    let divisors = Among(&[-2.0, -1.5, 1.0, 3.0]);
    for function in [Div, Rem, Mod] {
        pair(table, "binary", function, dividends, divisors);
    }
    pair(table, "binary", Pow, Between(0.1, 3.0), ORDINARY);
    for function in [Equal, Less, LessOrEqual] {
        pair(table, "binary", function, Whole(F32, -2, 2), Whole(F32, -2, 2));
    }
}

fn broadcasts(table: &mut Table) {
    let shapes: [(&[usize], &[usize]); 9] = [
        (&[], &[]),
        (&[2, 3, 8], &[]),
        (&[1], &[2, 3, 7]),
        (&[2, 5, 64], &[64]),
        (&[2, 12, 5, 5], &[12, 1, 1]),
        (&[2, 1, 4, 1], &[3, 1, 5]),
        (&[2, 1, 3, 1, 2, 1, 3], &[2, 1, 2, 1, 3, 1]),
        (&[3, 0, 4], &[1, 4]),
        (&[3, 101, 129], &[101, 1]),
    ];
    for (a, b) in shapes {
        table.add(format!("broadcast {a:?} - {b:?}"), move |g| {
            let a = g.input(a);
            let b = g.input(b);
            g.binary(Sub, a, b)
        });
    }
    table.add("broadcast constants on both sides", |g| {
        let x = g.varying([&[2, 6, 5, 3], &[1, 6, 2, 9]]);
        let scale = g.constant(&[6, 1, 1]);
        let two = g.scalar(2.0_f32);
        let scaled = g.binary(Mul, x, scale);
        g.binary(Sub, two, scaled)
    });
    for (dtype, distribution) in [(F32, ORDINARY), (I64, Whole(I64, -999, 999)), (Bool, FLAGS)] {
        table.add(format!("select {dtype}"), move |g| {
            let inputs = [
                g.random_input(&[3, 1, 13], FLAGS),
                g.random_input(&[5, 13], distribution),
                g.random_input(&[3, 5, 1], distribution),
            ];
            g.op(Op::Select, &inputs)
        });
    }
}

fn integers(table: &mut Table) {
    let some = Whole(I32, -40, 40);
    let positive = Whole(I32, 1, 7);
    let negative = Whole(I32, -7, -1);
    for function in [Min, Max, Equal, Less, LessOrEqual, And, Or, Xor] {
        pair(table, "i32", function, some, some);
    }
    for function in [Div, Rem, Mod] {
        pair(table, "i32 by positive", function, some, positive);
        pair(table, "i32 by negative", function, some, negative);
    }
    let full = [Whole(I32, i32::MIN.into(), i32::MAX.into()), Whole(I8, -128, 127), Whole(U8, 0, 255)];
    for (function, distribution) in
        [Add, Sub, Mul].into_iter().flat_map(|function| full.map(|distribution| (function, distribution)))
    {
        let Whole(dtype, ..) = distribution else { unreachable!() };
        pair(table, &format!("{dtype} wrapping"), function, distribution, distribution);
    }
    pair(table, "u8", Less, full[2], full[2]);
    pair(table, "i64", Mul, Whole(I64, -30_000, 30_000), Whole(I64, -30_000, 30_000));
    for function in [And, Or, Xor, Equal] {
        pair(table, "bool", function, FLAGS, FLAGS);
    }
    for (function, distribution) in [(Abs, some), (Neg, full[1]), (Sign, Whole(I64, -3, 3)), (Relu, some), (Not, FLAGS)]
    {
        table.add(format!("integer {function:?}"), move |g| {
            let x = g.random_input(&[257], distribution);
            g.unary(function, x)
        });
    }
    let case = table.add("integer division by zero", move |g| {
        let a = g.random_input(&[3], some);
        let b = g.input_per_round(|_, round| Tensor::vector(vec![3, round as i32 - 1, 2]));
        g.binary(Div, a, b)
    });
    case.failing();
}

fn casts(table: &mut Table) {
    let casts: [(DType, Distribution, &[DType]); 7] = [
        (F32, Between(-100.0, 100.0), &[I64, I32, I8, F16]),
        (F32, Among(&[0.0, -0.0, 0.25, 1.0, 200.5, 255.0]), &[U8, Bool]),
        (I64, Whole(I64, -300, 300), &[F32, I32, U8, Bool]),
        (I32, Whole(I32, -300, 300), &[I64, I8, F16]),
        (I8, Whole(I8, -128, 127), &[F32, U8]),
        (U8, Whole(U8, 0, 255), &[F32, I32]),
        (Bool, FLAGS, &[F32, I64]),
    ];
    for (from, distribution, targets) in casts {
        for &to in targets {
            table.add(format!("cast {from} to {to}"), move |g| {
                let x = g.random_input(&[3, 67], distribution);
                g.op(Op::Cast(to), &[x])
            });
        }
    }
    table.add("cast f16 in and out", |g| {
        let x = g.listed(&[7], &[-65504.0, -1.5, 0.0, 0.001, 0.1, 7.0, 65504.0].map(f16::from_f32));
        let x = g.op(Op::Cast(F32), &[x]);
        let x = g.unary(Neg, x);
        g.op(Op::Cast(F16), &[x])
    });
}
