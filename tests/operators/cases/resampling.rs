//! Pooling and resizing.

use vkserve::testing::graph::Coordinates::*;
use vkserve::testing::graph::Filter::*;
use vkserve::testing::graph::{Op, Padding, PoolKind, Resampling, Rounding, Window};
use vkserve::testing::plan::Kernel;
use vkserve::{DType, ResizeFilter, Tensor};

use crate::barriers;
use crate::builder::{Distribution, PLAIN, Table, VIEWS, pads, window};

const MEAN: PoolKind = PoolKind::Average { count_padding: false };
const PADDED_MEAN: PoolKind = PoolKind::Average { count_padding: true };
const LINEAR: Resampling = Resampling { filter: Linear { antialias: false }, coordinates: HalfPixel };

pub fn add(table: &mut Table) {
    pools(table);
    resizes(table);
    joined_resizes(table);
    for view in VIEWS {
        table.add(format!("pool and resize views, {view:?}"), move |g| {
            let x = g.viewed(view, &[2, 4, 6, 5]);
            let window = window(&[2, 2], &[1, 1], Padding::SameUpper);
            let pooled = g.op(Op::Pool { kind: PoolKind::Max, kernel: vec![3, 3], window, ceil: false }, &[x]);
            g.output(pooled);
            let sizes = g.list(&[2, 4, 9, 4]);
            g.node(Op::Resize(LINEAR), &[Some(x), None, Some(sizes)])
        });
    }
}

type Pool = (&'static str, &'static [usize], &'static [usize], Window, bool, &'static [PoolKind]);

fn pools(table: &mut Table) {
    let square = |stride: usize, pad: isize| window(&[stride; 2], &[1; 2], pads(&[(pad, pad); 2]));
    let all = &[PoolKind::Max, MEAN, PADDED_MEAN];
    let two = &[PoolKind::Max, MEAN];
    let pools: [Pool; 12] = [
        ("stem", &[2, 16, 13, 12], &[3, 3], square(2, 1), false, all),
        ("halving", &[1, 3, 9, 65], &[2, 2], square(2, 0), false, two),
        ("pyramid", &[1, 65, 4, 6], &[5, 5], square(1, 2), false, two),
        ("whole", &[2, 8, 7, 7], &[7, 7], square(1, 0), false, &[MEAN]),
        ("ceil", &[1, 4, 8, 10], &[3, 3], square(2, 1), true, all),
        ("ceil without a last window", &[1, 4, 2, 5], &[3, 3], square(3, 1), true, &[PADDED_MEAN]),
        ("dilated", &[1, 5, 9, 9], &[2, 3], window(&[1, 2], &[3, 2], pads(&[(1, 0), (2, 1)])), true, all),
        ("same lower", &[1, 4, 6, 7], &[2, 4], window(&[1, 2], &[1, 1], Padding::SameLower), false, &[PADDED_MEAN]),
        ("empty batch", &[0, 4, 6, 6], &[2, 2], square(2, 0), false, &[PoolKind::Max]),
        ("1-D", &[2, 6, 257], &[4], window(&[3], &[1], pads(&[(1, 2)])), false, two),
        ("one channel", &[3, 1, 5, 5], &[3, 3], square(1, 1), false, &[MEAN]),
        ("3-D", &[2, 3, 5, 4, 6], &[3, 2, 3], window(&[2, 1, 2], &[1, 2, 1], pads(&[(1, 1); 3])), true, all),
    ];
    for (name, shape, kernel, window, ceil, kinds) in pools {
        for &kind in kinds {
            let op = Op::Pool { kind, kernel: kernel.to_vec(), window: window.clone(), ceil };
            // Mostly negative, so that padding that counted as 0 would show in a maximum.
            let case = table.add(format!("pool {name}, {kind:?}"), move |g| {
                let x = g.random_input(shape, Distribution::Between(-4.0, 1.0));
                g.op(op.clone(), &[x])
            });
            if kernel.len() == 3 {
                case.anywhere();
            }
        }
    }
}

fn resizes(table: &mut Table) {
    let cubic = |a, exclude_outside, antialias| Cubic { a, exclude_outside, antialias };
    let by_scales = [
        (Nearest(Rounding::Floor), Asymmetric, [2.0, 2.0]),
        (Nearest(Rounding::Ceil), HalfPixel, [4.0, 0.5]),
        (Nearest(Rounding::HalfDown), Asymmetric, [2.0, 4.0]),
        (Nearest(Rounding::HalfUp), Asymmetric, [2.0, 1.0]),
        (Nearest(Rounding::Floor), TfHalfPixelForNearest, [0.5, 3.0]),
        (LINEAR.filter, HalfPixel, [2.0, 2.0]),
        (LINEAR.filter, Asymmetric, [1.7, 0.6]),
        (LINEAR.filter, AlignCorners, [0.6, 2.0]),
        (LINEAR.filter, HalfPixelSymmetric, [2.3, 0.6]),
        (Linear { antialias: true }, HalfPixel, [0.6, 0.3]),
        (cubic(-0.75, false, false), HalfPixel, [2.0, 1.5]),
        (cubic(-0.5, true, false), Asymmetric, [0.8, 2.0]),
        (cubic(-0.75, false, true), HalfPixel, [0.6, 0.4]),
    ];
    for (filter, coordinates, [height, width]) in by_scales {
        table.add(format!("resize by {height} and {width}, {filter:?}, {coordinates:?}"), move |g| {
            let x = g.input(&[2, 3, 7, 9]);
            let x = g.conv(x, [if height == 2.0 { 8 } else { 3 }, 3, 1], 1, PLAIN);
            let scales = g.graph.add_constant(Tensor::vector(vec![1.0_f32, 1.0, height, width]));
            g.op(Op::Resize(Resampling { filter, coordinates }), &[x, scales])
        });
    }
    let by_sizes: [(_, _, &[usize], &[i64]); 7] = [
        (LINEAR.filter, AlignCorners, &[1, 4, 5, 5], &[1, 4, 65, 1]),
        (LINEAR.filter, PytorchHalfPixel, &[1, 4, 5, 6], &[1, 4, 1, 11]),
        (LINEAR.filter, HalfPixel, &[2, 3, 63], &[2, 3, 257]),
        (LINEAR.filter, HalfPixel, &[2, 3, 4, 3, 4], &[3, 2, 5, 4, 3]),
        (LINEAR.filter, HalfPixel, &[1, 2, 3, 3], &[1, 2, 3, 3]),
        (LINEAR.filter, HalfPixel, &[1, 2, 3, 3], &[1, 2, 0, 5]),
        (Nearest(Rounding::Floor), Asymmetric, &[1, 5, 1, 5], &[1, 5, 4, 13]),
    ];
    for (filter, coordinates, shape, sizes) in by_sizes {
        table.add(format!("resize {shape:?} to {sizes:?}, {coordinates:?}"), move |g| {
            let x = g.input(shape);
            let sizes = g.list(sizes);
            g.node(Op::Resize(Resampling { filter, coordinates }), &[Some(x), None, Some(sizes)])
        });
    }
    for filter in [ResizeFilter::OpenCvBilinear, ResizeFilter::PillowBilinear, ResizeFilter::PillowBicubic] {
        for shape in [[2, 9, 70, 3], [1, 50, 7, 2]] {
            table.add(format!("resize and crop pictures {shape:?}, {filter}"), move |g| {
                let bytes: Vec<_> = (0..shape.iter().product()).map(|at: usize| (at * at % 251) as u8).collect();
                let mut x = g.listed(&shape, &bytes);
                if filter == ResizeFilter::OpenCvBilinear {
                    x = g.op(Op::Cast(DType::F32), &[x]);
                }
                g.with_lists(Op::ResizePicture(filter), x, &[&[13, 29], &[2, 1], &[11, 25]])
            });
        }
    }
    table.add("resize a channels-last image with infinities, which taps of no weight must not spread", |g| {
        let x = g.random_input(&[1, 1, 4, 5], Distribution::Among(&[1.0, 2.0, -3.0, 0.5, f32::INFINITY]));
        let x = g.conv(x, [6, 1, 1], 1, PLAIN);
        let scales = g.graph.add_constant(Tensor::vector(vec![1.0_f32, 1.0, 1.0, 2.0]));
        g.op(Op::Resize(Resampling { coordinates: Asymmetric, ..LINEAR }), &[x, scales])
    });
    table.add("resize an image of dynamic size", |g| {
        let x = g.varying([&[1, 4, 3, 5], &[2, 4, 8, 6]]);
        let scales = g.graph.add_constant(Tensor::vector(vec![1.0_f32, 1.0, 2.0, 2.0]));
        g.op(Op::Resize(LINEAR), &[x, scales])
    });
}

fn joined_resizes(table: &mut Table) {
    table.add("resize two images and join their channels", |g| {
        let x = g.varying([&[2, 3, 6, 8], &[1, 3, 4, 2]]);
        let parts = [(72, 1), (8, 2)].map(|(channels, stride)| {
            let part = g.conv(x, [channels, 3, 1], stride, PLAIN);
            let scale = 2.0 * stride as f32;
            let scales = g.graph.add_constant(Tensor::vector(vec![1.0, 1.0, scale, scale]));
            g.op(Op::Resize(LINEAR), &[part, scales])
        });
        let joined = g.op(Op::Concat { axis: 1 }, &parts);
        g.conv(joined, [8, 80, 1], 1, PLAIN)
    });
}

#[test]
fn a_resize_is_one_step_that_writes_into_a_concatenation() {
    let mut table = Table::default();
    joined_resizes(&mut table);
    for plan in barriers::plans(&table.0[0]) {
        let kernels = plan.steps().map(|step| &step.kernel).skip_while(|kernel| **kernel != Kernel::Resize);
        let kernels: Vec<_> = kernels.take(3).collect();
        assert!(matches!(kernels[..], [Kernel::Resize, Kernel::Resize, Kernel::Gemm(_)]), "{kernels:?}");
    }
}
