//! Reductions, rankings, softmax and the norms.

use vkserve::DType::{F32, I8, I32, I64};
use vkserve::Tensor;
use vkserve::testing::graph::Op;
use vkserve::testing::graph::Reduction::{self, *};

use super::EDGE_SIZES;
use crate::builder::Distribution::{Between, Whole};
use crate::builder::{FLAGS, ORDINARY, PLAIN, Source, Table, VIEWS};

pub fn add(table: &mut Table) {
    reductions(table);
    rankings(table);
    cumulative_sums(table);
    softmax(table);
    norms(table);
}

fn reduce(kind: Reduction) -> Op {
    Op::Reduce { kind, keep_axes: matches!(kind, Mean | Max) }
}

fn norm(axes: &[isize], center: bool) -> Op {
    Op::Normalize { axes: axes.to_vec(), epsilon: 1e-3, center }
}

fn reductions(table: &mut Table) {
    for kind in [Sum, Mean, Product, Min, Max] {
        for (shape, axes) in [([3, 4, 37], &[-1][..]), ([2, 9, 70], &[1]), ([4, 3, 5], &[0, 2]), ([2, 0, 3], &[1])] {
            table.add(format!("reduce {kind:?} of {shape:?} over {axes:?}"), move |g| {
                let x = g.random_input(&shape, if kind == Product { Between(0.7, 1.4) } else { ORDINARY });
                g.with_lists(reduce(kind), x, &[axes])
            });
        }
    }
    table.add("reduce Mean down columns in several blocks of rows", |g| {
        let x = g.input(&[2, 123, 300]);
        g.with_lists(reduce(Mean), x, &[&[1]])
    });
    for size in EDGE_SIZES.into_iter().chain([5000]) {
        table.add(format!("reduce rows of {size}"), move |g| {
            let x = g.random_input(&[5, size], Between(-1.0, 2.0));
            g.with_lists(reduce(Sum), x, &[&[1]])
        });
    }
    for (shape, axis) in [([2, 9001], 1), ([700, 13], 0)] {
        table.add(format!("reduce, rank, sum up and normalise the few long rows of {shape:?}"), move |g| {
            let x = g.random_input(&shape, Whole(F32, -9, 9));
            let integers = g.op(Op::Cast(I64), &[x]);
            let inputs = [integers, g.scalar(axis as i64)];
            let outputs = [
                g.with_lists(reduce(Sum), integers, &[&[axis as i64]]),
                g.op(Op::CumSum { exclusive: false, reverse: false }, &inputs),
                g.op(Op::ArgExtreme { axis, largest: true, last: false }, &[x]),
                g.op(Op::Softmax { axis, log: true }, &[x]),
            ];
            outputs.into_iter().for_each(|output| g.output(output));
            g.op(norm(&[axis], true), &[x])
        });
    }
    table.add("reduce every axis, and none", |g| {
        let x = g.input(&[3, 1, 65]);
        let none = g.with_lists(reduce(Sum), x, &[&[]]);
        g.output(none);
        g.op(reduce(Min), &[x])
    });
    for channels in [5, 32, 300] {
        table.add(format!("global average of {channels} channels after a convolution"), move |g| {
            let x = g.varying([&[2, 3, 7, 7], &[1, 3, 4, 9]]);
            let x = g.conv(x, [channels, 3, 1], 1, PLAIN);
            g.with_lists(reduce(Mean), x, &[&[2, 3]])
        });
    }
    for kind in [Mean, Max] {
        table.add(format!("reduce {kind:?} of a large image, a side at a time"), move |g| {
            let x = g.varying([&[2, 3, 33, 41], &[1, 3, 5, 4]]);
            let x = g.conv(x, [6, 1, 1], 1, PLAIN);
            g.with_lists(reduce(kind), x, &[&[2, 3]])
        });
    }
    for view in VIEWS {
        table.add(format!("reduce views, {view:?}"), move |g| {
            let x = g.viewed(view, &[3, 5, 6, 7]);
            g.with_lists(reduce(Sum), x, &[&[2, 1]])
        });
    }
    let integers = [(Sum, Whole(I8, -128, 127)), (Mean, Whole(I32, -99, 9)), (Product, Whole(I64, 1, 3)), (Min, FLAGS)];
    for (kind, distribution) in integers {
        table.add(format!("reduce {kind:?} of integers"), move |g| {
            let x = g.random_input(&[9, 3, 4], distribution);
            g.with_lists(reduce(kind), x, &[&[1]])
        });
    }
    // The sums of the mean, and the product, pass 32 bits.
    let any = Whole(I32, i32::MIN.into(), i32::MAX.into());
    for (kind, distribution) in [(Sum, Whole(I64, -9999, 9999)), (Mean, any), (Max, any), (Product, Whole(I32, 1, 9))] {
        table.add(format!("reduce {kind:?} of long rows of integers"), move |g| {
            let x = g.random_input(&[5, if kind == Product { 18 } else { 1030 }], distribution);
            g.with_lists(reduce(kind), x, &[&[1]])
        });
    }
    table.add("a product of integers is 0 though a part of it leaves 32 bits", |g| {
        let x = g.listed(&[1, 9], &[1_i64 << 20, 1 << 20, 3, 3, 3, 3, 3, 3, 0]);
        g.with_lists(reduce(Product), x, &[&[1]])
    });
}

fn rankings(table: &mut Table) {
    // Few distinct values, so that there are ties.
    let tied = Whole(F32, -9, 9);
    for (axis, largest, last) in [(-1, true, false), (-1, true, true), (1, false, false), (0, false, true)] {
        table.add(format!("arg extreme along {axis}, largest {largest}, last {last}"), move |g| {
            let x = g.random_input(&[3, 20, 257], tied);
            g.op(Op::ArgExtreme { axis, largest, last }, &[x])
        });
    }
    for (largest, last) in [(true, false), (false, true)] {
        table.add(format!("arg extreme of integers, largest {largest}, last {last}"), move |g| {
            let x = g.random_input(&[3, 70], Whole(I64, -9, 9));
            g.op(Op::ArgExtreme { axis: 1, largest, last }, &[x])
        });
    }
    for (axis, k, largest) in [(-1, 5, true), (0, 4, false), (1, 0, true)] {
        let case = table.add(format!("top {k} along {axis}"), move |g| {
            let inputs = [g.random_input(&[4, 3, 30], if largest { tied } else { Whole(I32, -2, 2) }), g.list(&[k])];
            g.op(Op::TopK { axis, largest }, &inputs)
        });
        case.anywhere();
    }
    for (centered_boxes, given) in [(false, 5), (true, 5), (false, 3), (false, 2)] {
        let case = table.add(format!("suppression, centred {centered_boxes}, with {given} inputs"), move |g| {
            let boxes = g.random_input(&[2, 30, 4], Between(0.0, 4.0));
            let scores = g.random_input(&[2, 3, 30], Between(0.0, 1.0));
            let inputs = [boxes, scores, g.list(&[9]), g.scalar(0.3_f32), g.scalar(0.6_f32)];
            g.op(Op::NonMaxSuppression { centered_boxes }, &inputs[..given])
        });
        case.anywhere();
    }
}

fn cumulative_sums(table: &mut Table) {
    const PLAINLY: Op = Op::CumSum { exclusive: false, reverse: false };
    for (axis, exclusive, reverse) in [(1, false, false), (-1, true, false), (0, false, true), (1, true, true)] {
        table.add(format!("running sum along {axis}, exclusive {exclusive}, reverse {reverse}"), move |g| {
            let inputs =
                [g.random_input(&[3, 9, 5], if axis == 1 { ORDINARY } else { Whole(I64, -9, 9) }), g.scalar(axis)];
            g.op(Op::CumSum { exclusive, reverse }, &inputs)
        });
    }
    for size in EDGE_SIZES.into_iter().chain([1100]) {
        table.add(format!("positions from a mask of {size}"), move |g| {
            let inputs = [g.random_input(&[2, size], Whole(I64, 0, 1)), g.scalar(1)];
            g.op(PLAINLY, &inputs)
        });
    }
    for view in VIEWS {
        table.add(format!("running sum of views, {view:?}"), move |g| {
            let inputs = [g.viewed(view, &[2, 37, 20]), g.scalar(1)];
            g.op(PLAINLY, &inputs)
        });
    }
    table.add("a running sum of bytes wraps", |g| {
        let inputs = [g.random_input(&[2, 40], Whole(I8, -128, 127)), g.scalar(1)];
        g.op(PLAINLY, &inputs)
    });
}

fn softmax(table: &mut Table) {
    let rows = EDGE_SIZES.into_iter().chain([128, 3000]).map(|size| ([2, 3, size], -1, false));
    let others = [([2, 17, 9], 1, false), ([65, 2, 4], 0, true), ([2, 3, 65], 2, true)];
    for (shape, axis, log) in rows.chain(others) {
        table.add(format!("softmax of {shape:?} along {axis}, log {log}"), move |g| {
            let x = g.random_input(&shape, Between(-5.0, 5.0));
            g.op(Op::Softmax { axis, log }, &[x])
        });
    }
    for view in VIEWS {
        table.add(format!("softmax and layer norm of views, {view:?}"), move |g| {
            let x = g.viewed(view, &[3, 5, 24]);
            let softmax = g.op(Op::Softmax { axis: -1, log: false }, &[x]);
            g.output(softmax);
            g.op(norm(&[-1], true), &[x])
        });
    }
}

/// In an f16 model these norms read f16, whereas a norm of a request's input reads f32.
pub fn norms_of_matmuls(table: &mut Table) {
    for (width, center) in [(8, true), (32, true), (96, false), (160, true), (256, true), (384, false), (776, true)] {
        table.add(format!("norm of a matmul of {width}, centred {center}"), move |g| {
            let x = g.varying([&[1, 5, 16], &[3, 1, 16]]);
            let inputs = [g.linear(x, [16, width], PLAIN), g.constant(&[width]), g.constant(&[width])];
            g.op(norm(&[-1], center), &inputs[..if center { 3 } else { 2 }])
        });
    }
    table.add("norm of many short rows that are no matrix, with a scale of ones", |g| {
        let x = g.varying([&[3, 7, 5, 16], &[1, 3, 2, 16]]);
        let x = g.linear(x, [16, 72], PLAIN);
        let x = g.with_lists(Op::Slice, x, &[&[1, 1, 24], &[i64::MAX; 3], &[1, 2, 3]]);
        let ones = g.graph.add_constant(Tensor::vector(vec![1.0_f32; 48]));
        g.op(norm(&[-1], true), &[x, ones])
    });
}

fn norms(table: &mut Table) {
    norms_of_matmuls(table);
    for width in EDGE_SIZES.into_iter().chain([384, 5000]) {
        table.add(format!("layer norm of {width}"), move |g| {
            let inputs = [g.input(&[2, 3, width]), g.constant(&[width]), g.constant(&[width])];
            g.op(norm(&[-1], true), &inputs)
        });
    }
    table.add("layer norm over two axes, with scale and bias from the request", |g| {
        let inputs = [g.input(&[3, 5, 12]), g.input(&[5, 12]), g.input(&[12])];
        g.op(norm(&[1, 2], true), &inputs)
    });
    table.add("layer norm far from zero", |g| {
        let x = g.random_input(&[4, 256], Between(198.0, 202.0));
        g.op(norm(&[1], true), &[x])
    });
    table.add("rms norm", |g| {
        let inputs = [g.random_input(&[7, 96], Between(-1.0, 3.0)), g.constant(&[96])];
        g.op(norm(&[-1], false), &inputs)
    });
    for (name, axes) in [("instance", &[2, 3][..]), ("channel", &[1])] {
        table.add(format!("{name} norm after a convolution"), move |g| {
            let x = g.input(&[2, 3, 9, 7]);
            let inputs = [g.conv(x, [12, 3, 1], 1, PLAIN), g.constant(&[12, 1, 1]), g.constant(&[12, 1, 1])];
            g.op(norm(axes, true), &inputs)
        });
    }
    for (center, scale) in [(true, [19, 1]), (false, [19, 1]), (true, [1, 150])] {
        table.add(format!("norm down the columns of a long sequence, centred {center}, scale {scale:?}"), move |g| {
            let x = g.random_input(&[2, 150, 19], Between(18.0, 22.0));
            let inputs = [g.transpose(x, &[0, 2, 1]), g.constant(&scale), g.constant(&[19, 1])];
            g.op(norm(&[2], center), &inputs)
        });
    }
    table.add("group norm with a bias alone", |g| {
        let x = g.input(&[2, 12, 5, 5]);
        let x = g.reshape(x, &[2, 3, 4, 25]);
        let bias = g.from(Source::Constant, &[3, 4, 1], ORDINARY);
        g.node(norm(&[2, 3], true), &[Some(x), None, Some(bias)])
    });
}
