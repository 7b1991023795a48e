//! A LayerNorm or RMSNorm followed by a matmul, which the MMA kernels fuse.

use vkserve::testing::graph::{Op, Unary, ValueId};
use vkserve::{Tensor, f16};

use crate::builder::{Builder, Distribution, Epilogue, PLAIN, Table};

pub fn add(table: &mut Table) {
    for (rows, width, columns, center) in [(5, 8, 3, true), (53, 264, 70, true), (9, 96, 40, false), (3, 1536, 8, true)]
    {
        let name = format!("fused norm and matmul {rows}x{width}x{columns}, centred {center}");
        table.add(name, move |g| {
            let x = g.varying([&[1, rows, 16], &[2, 1, 16]]);
            let x = g.linear(x, [16, width], PLAIN);
            let x = norm(g, x, width, center);
            g.linear(x, [width, columns], PLAIN)
        });
    }
    table.add("fused norm and matmul whose norm is also a residual", |g| {
        let x = g.varying([&[1, 11, 64], &[2, 21, 64]]);
        let x = g.linear(x, [64, 64], PLAIN);
        let x = norm(g, x, 64, true);
        let inner = g.linear(x, [64, 64], Epilogue::activation(Unary::Gelu));
        g.linear(inner, [64, 64], PLAIN.with_residual(x))
    });
    for (name, axis, range, depth) in [("every third row", 0, [1, 9, 3], 64), ("half of each row", 1, [32, 64, 1], 32)]
    {
        table.add(format!("fused norm and matmul of {name}"), move |g| {
            let x = g.input(&[9, 16]);
            let x = g.linear(x, [16, 64], PLAIN);
            let x = norm(g, x, 64, true);
            let x = g.slice(x, axis, range);
            g.linear(x, [depth, 24], PLAIN)
        });
    }
    table.add("fused norm and matmul whose norm has a scale", |g| {
        let x = g.input(&[9, 16]);
        let inputs = [g.linear(x, [16, 64], PLAIN), g.constant(&[64])];
        let x = g.op(Op::Normalize { axes: vec![-1], epsilon: 1e-5, center: true }, &inputs);
        g.linear(x, [64, 24], PLAIN)
    });
    table.add("fused norm and matmul of rows that are flat, zero, huge, tiny, off centre or not finite", |g| {
        let ranges = [(37.0, 37.0), (0.0, 0.0), (-6e4, 6e4), (-1e-3, 1e-3), (20.0, 22.0), (f32::NAN, 0.0), (-1.0, 1.0)];
        norm_and_matmul_of(g, &ranges)
    });
    table.add("fused norm and matmul of nearly constant rows", |g| {
        // The widths of these ranges go from one f16 step to a sixteenth of their mean.
        let ranges = [(1000.0, 1000.5), (-3.004, -3.0), (200.0, 201.0), (6e4, 6.01e4), (0.1, 0.103), (9.0, 11.0)];
        norm_and_matmul_of(g, &ranges)
    });
}

/// Each row is drawn from one of `ranges`. The norm's own result is the first output.
fn norm_and_matmul_of(g: &mut Builder, ranges: &[(f32, f32)]) -> ValueId {
    let x = g.input_per_round(|g, _| {
        let mut values = Vec::new();
        for &(low, high) in ranges {
            let row = g.random(&[264], Distribution::Between(low, high));
            values.extend(row.iter_f64().map(|value| f16::from_f64(value).to_f32()));
        }
        Tensor::new([ranges.len(), 264], values).unwrap()
    });
    // The output of a matmul is f16, unlike a request's input.
    let identity = (0..264 * 264).map(|at| f32::from(at % 265 == 0));
    let identity = g.graph.add_constant(Tensor::new([264, 264], identity.collect()).unwrap());
    let x = g.op(Op::MatMul { activation: None }, &[x, identity]);
    let x = norm(g, x, 264, true);
    g.output(x);
    g.linear(x, [264, 40], PLAIN)
}

/// A norm as the optimiser leaves it, with its scale and bias folded into the next layer.
fn norm(g: &mut Builder, x: ValueId, width: usize, center: bool) -> ValueId {
    let ones = g.graph.add_constant(Tensor::vector(vec![1.0_f32; width]));
    g.op(Op::Normalize { axes: vec![-1], epsilon: 1e-12, center }, &[x, ones])
}
