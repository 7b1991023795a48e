//! Matmuls and their epilogues.

use vkserve::DType;
use vkserve::testing::graph::{Op, Unary};

use super::ACTIVATIONS;
use crate::builder::{Distribution, Epilogue, ORDINARY, PLAIN, Source, Table, VIEWS};

const MATMUL: Op = Op::MatMul { activation: None };

pub fn add(table: &mut Table) {
    sizes(table);
    batches(table);
    epilogues(table);
}

fn sizes(table: &mut Table) {
    let either = [[1, 1, 1], [3, 63, 65], [65, 257, 3], [64, 64, 64], [1, 512, 100], [130, 40, 72], [3, 0, 5]];
    let constant = [
        [0, 8, 8],
        [5, 8, 0],
        [1, 1030, 257],
        [2, 1024, 96],
        [5, 2203, 13],
        [7, 1536, 32],
        [17, 1100, 20],
        [16, 16, 16],
        [33, 36, 132],
        [63, 3, 257],
        [128, 96, 128],
        [257, 65, 63],
        [300, 32, 1],
        [394, 24, 48],
    ];
    let all = either.iter().chain(&constant).map(|sizes| (sizes, Source::Constant));
    for (&[m, k, n], source) in all.chain(either.iter().map(|sizes| (sizes, Source::Input))) {
        table.add(format!("matmul {m}x{k}x{n}, {source:?}"), move |g| {
            let inputs = [g.input(&[m, k]), g.weights(source, &[k, n], k), g.from(source, &[n], ORDINARY)];
            g.op(MATMUL, &inputs)
        });
    }
    table.add("matmul with infinite weights", |g| {
        let weights = (0..1120 * 8).map(|at| if at % 8 == 3 { f32::INFINITY } else { 0.01 }).collect();
        let weights = g.graph.add_constant(vkserve::Tensor::new([1120, 8], weights).unwrap());
        let inputs = [g.random_input(&[3, 1120], Distribution::Between(0.5, 1.0)), weights];
        g.op(MATMUL, &inputs)
    });
    table.add("matmul of infinities and NaN by round weights", |g| {
        let weights = g.graph.add_constant(vkserve::Tensor::new([2, 2], vec![1.0_f32, -2.0, 0.5, 4.0]).unwrap());
        let x = g.listed(&[4, 2], &[f32::INFINITY, 1.0, 0.3, f32::NEG_INFINITY, f32::NAN, 1.0, 0.3, 0.7]);
        g.op(MATMUL, &[x, weights])
    });
    // Sums that are rounded toward zero would drift here.
    table.add("matmul of 40,000 positive terms", |g| {
        let positive = Distribution::Between(0.1, 0.2);
        let inputs = [g.random_input(&[2, 40_000], positive), g.from(Source::Constant, &[40_000, 8], positive)];
        g.op(MATMUL, &inputs)
    });
    table.add("matmul with a dynamic batch and length", |g| {
        let x = g.varying([&[1, 5, 48], &[3, 47, 48]]);
        g.linear(x, [48, 40], PLAIN)
    });
    for source in [Source::Constant, Source::Input] {
        // The sums pass 2^24, beyond which f32 skips integers.
        let case = table.add(format!("matmul of i32, {source:?}"), move |g| {
            let distribution = Distribution::Whole(DType::I32, 100, 255);
            let inputs = [
                g.random_input(&[2, 5, 1030], distribution),
                g.from(source, &[1030, 67], distribution),
                g.from(source, &[67], distribution),
            ];
            g.op(MATMUL, &inputs)
        });
        case.anywhere();
    }
}

fn batches(table: &mut Table) {
    let shapes: [(&[usize], &[usize], Source); 12] = [
        (&[2, 3, 17, 32], &[2, 3, 32, 19], Source::Input),
        (&[3, 70, 16], &[3, 16, 80], Source::Input),
        (&[2, 1, 5, 9], &[3, 9, 7], Source::Input),
        (&[6, 24], &[4, 24, 16], Source::Input),
        (&[3, 5, 16], &[3, 16, 8], Source::Constant),
        (&[3, 5, 16], &[1, 1, 16, 8], Source::Constant),
        (&[0, 4, 3], &[0, 3, 2], Source::Input),
        (&[65], &[65], Source::Input),
        (&[33], &[33, 12], Source::Constant),
        (&[9], &[2, 9, 5], Source::Input),
        (&[2, 7, 40], &[40], Source::Constant),
        (&[40, 1, 8], &[40, 8, 1], Source::Input),
    ];
    for (a, b, source) in shapes {
        table.add(format!("matmul {a:?} @ {b:?}, {source:?}"), move |g| {
            let inputs = [g.input(a), g.weights(source, b, a[a.len() - 1])];
            g.op(MATMUL, &inputs)
        });
    }
    table.add("matmul with a constant on the left", |g| {
        let inputs = [g.weights(Source::Constant, &[12, 20], 20), g.input(&[2, 20, 9])];
        g.op(MATMUL, &inputs)
    });
    table.add("matmul with a transposed constant", |g| {
        let weight = g.weights(Source::Constant, &[24, 40], 40);
        let inputs = [g.input(&[9, 40]), g.transpose(weight, &[1, 0])];
        g.op(MATMUL, &inputs)
    });
    for view in VIEWS {
        table.add(format!("matmul of views, {view:?}"), move |g| {
            let a = g.viewed(view, &[2, 19, 16]);
            let b = g.viewed(view, &[2, 16, 24]);
            let residual = g.viewed(view, &[2, 19, 32]);
            let layer = g.linear(a, [16, 32], PLAIN.with_residual(residual));
            g.output(layer);
            g.op(MATMUL, &[a, b])
        });
    }
}

fn epilogues(table: &mut Table) {
    for activation in ACTIVATIONS {
        table.add(format!("matmul then {}", Op::Unary(activation).name()), move |g| {
            let x = g.input(&[2, 9, 32]);
            let residual = g.input(&[2, 9, 72]);
            g.linear(x, [32, 72], Epilogue::activation(activation).with_residual(residual))
        });
    }
    for (source, weight) in [(Source::Constant, &[260, 140][..]), (Source::Input, &[2, 260, 140])] {
        table.add(format!("matmul with large weights and a whole epilogue, {source:?}"), move |g| {
            let x = g.input(&[2, 35, 260]);
            let residual = g.input(&[2, 35, 140]);
            let inputs = [x, g.weights(source, weight, 260), g.constant(&[140]), residual];
            g.op(Op::MatMul { activation: Some(Unary::Silu) }, &inputs)
        });
    }
    let residuals: [(&[usize], usize, &[usize]); 7] = [
        (&[2, 9, 16], 20, &[]),
        (&[2, 9, 16], 20, &[20]),
        (&[2, 9, 16], 20, &[9, 20]),
        (&[2, 9, 16], 20, &[2, 9, 1]),
        (&[2, 1, 16], 20, &[2, 9, 20]),
        (&[9, 16], 20, &[3, 1, 20]),
        (&[9, 16], 1, &[9, 6]),
    ];
    for (shape, columns, residual) in residuals {
        table.add(format!("matmul of {shape:?} to {columns} with the residual {residual:?}"), move |g| {
            let x = g.input(shape);
            let residual = g.input(residual);
            g.linear(x, [16, columns], Epilogue::activation(Unary::Silu).with_residual(residual))
        });
    }
    table.add("matmul of inputs with a constant residual and no bias", |g| {
        let a = g.input(&[3, 7, 12]);
        let b = g.input(&[3, 12, 5]);
        let residual = g.constant(&[7, 5]);
        g.node(Op::MatMul { activation: Some(Unary::Relu) }, &[Some(a), Some(b), None, Some(residual)])
    });
    table.add("matmul with a vector, whose bias runs along the rows", |g| {
        let inputs = [g.input(&[2, 7, 12]), g.weights(Source::Constant, &[12], 12), g.constant(&[7]), g.input(&[2, 7])];
        g.op(Op::MatMul { activation: Some(Unary::Tanh) }, &inputs)
    });
}
