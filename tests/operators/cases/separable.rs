//! Convolutions with the layers around them, which the CPU computes as one block.

use vkserve::testing::graph::{Binary, Op, Padding, Unary, ValueId};

use crate::builder::{Builder, Epilogue, PLAIN, Source, Table, VIEWS, pads, window};

const RELU6: Epilogue = Epilogue::activation(Unary::Clip { min: 0.0, max: 6.0 });

pub fn add(table: &mut Table) {
    let first = table.0.len();
    by_lines(table);
    by_bands(table);
    kept_apart(table);
    lazy_inputs(table);
    for case in &mut table.0[first..] {
        case.cpu_only();
    }
}

/// A 3×3 depthwise convolution of 20 channels.
fn depthwise(g: &mut Builder, x: ValueId, strides: [usize; 2], dilations: [usize; 2], padding: Padding) -> ValueId {
    let weight = g.weights(Source::Constant, &[20, 1, 3, 3], 9);
    g.op(Op::Conv { window: window(&strides, &dilations, padding), groups: 20, activation: None }, &[x, weight])
}

/// With 20 channels, these images are large enough for three threads to compute a few lines at a time.
fn by_lines(table: &mut Table) {
    table.add("block with a residual, small and large in turn", |g| {
        let x = g.varying([&[1, 4, 5, 6], &[2, 4, 137, 73]]);
        let wide = g.conv(x, [20, 4, 1], 1, Epilogue::activation(Unary::Silu));
        let filtered = g.conv(wide, [20, 1, 3], 1, Epilogue::activation(Unary::Tanh));
        g.conv(filtered, [4, 20, 1], 1, RELU6.with_residual(x))
    });
    table.add("block that starts with a 3x3 layer and ends with a depthwise one", |g| {
        let x = g.input(&[2, 1, 137, 73]);
        let wide = g.conv(x, [20, 1, 3], 1, RELU6);
        g.conv(wide, [20, 1, 5], 2, RELU6)
    });
    table.add("block with enough channels to slide along its lines", |g| {
        let x = g.input(&[2, 1, 77, 73]);
        let wide = g.conv(x, [36, 1, 1], 1, RELU6);
        let filtered = g.conv(wide, [36, 1, 3], 2, RELU6);
        g.conv(filtered, [5, 36, 1], 1, PLAIN)
    });
    for view in VIEWS {
        table.add(format!("depthwise layer that slides along a view, {view:?}"), move |g| {
            let x = g.viewed(view, &[2, 33, 4, 9]);
            g.conv(x, [33, 1, 3], 1, RELU6)
        });
    }
    let windows = [
        ("dilated", [2, 3], [3, 2], [(3, 1), (0, 2)]),
        ("that skips lines", [4, 2], [1, 1], [(0, 0), (0, 0)]),
        ("with windows wholly in the padding", [2, 2], [1, 1], [(5, 4), (4, 5)]),
    ];
    for (name, strides, dilations, padding) in windows {
        table.add(format!("block {name}"), move |g| {
            let x = g.input(&[2, 1, 137, 73]);
            let wide = g.conv(x, [20, 1, 1], 1, RELU6);
            let filtered = depthwise(g, wide, strides, dilations, pads(&padding));
            g.conv(filtered, [5, 20, 1], 1, PLAIN)
        });
    }
    table.add("block of images that are lower than its window", |g| {
        let x = g.input(&[140, 1, 2, 73]);
        let wide = g.conv(x, [20, 1, 1], 1, RELU6);
        depthwise(g, wide, [1, 2], [1, 1], pads(&[(1, 1); 2]))
    });
    table.add("block whose depthwise layer has a residual", |g| {
        let x = g.input(&[2, 1, 137, 73]);
        let residual = g.input(&[20, 1, 1]);
        let wide = g.conv(x, [20, 1, 1], 1, PLAIN);
        let filtered = g.conv(wide, [20, 1, 3], 2, RELU6.with_residual(residual));
        g.conv(filtered, [4, 20, 1], 1, PLAIN)
    });
}

fn by_bands(table: &mut Table) {
    for (shape, filters) in [([2, 19, 9, 11], 24), ([1, 70, 3, 3], 200), ([0, 8, 4, 4], 8), ([1, 8, 13, 15], 3)] {
        table.add(format!("block of two, from {shape:?} to {filters}"), move |g| {
            let x = g.input(&shape);
            let filtered = g.conv(x, [shape[1], 1, 3], 1, Epilogue::activation(Unary::Silu));
            g.conv(filtered, [filters, shape[1], 1], 1, RELU6)
        });
    }
    for view in VIEWS {
        table.add(format!("block of a view, {view:?}, with a multiplier and a residual that widens it"), move |g| {
            let x = g.viewed(view, &[1, 6, 9, 8]);
            let residual = g.input(&[3, 7, 1, 1]);
            let filtered = g.conv(x, [12, 1, 3], 1, PLAIN);
            g.conv(filtered, [7, 12, 1], 1, RELU6.with_residual(residual))
        });
    }
}

/// A pointwise layer computes these inputs a band at a time, and a 3×3 layer computes them first.
fn lazy_inputs(table: &mut Table) {
    for size in [1, 3] {
        for view in VIEWS {
            table.add(format!("{size}x{size} layer of a concatenation with a view, {view:?}"), move |g| {
                let x = g.input(&[2, 3, 9, 11]);
                let viewed = g.viewed(view, &[2, 6, 9, 11]);
                let empty = g.input(&[2, 0, 9, 11]);
                let wide = g.conv(x, [20, 3, 1], 1, PLAIN);
                let half = g.slice(wide, 1, [10, 20, 1]);
                let all = g.op(Op::Concat { axis: 1 }, &[half, viewed, empty, wide, x]);
                g.conv(all, [3, 39, size], 1, RELU6.with_residual(x))
            });
        }
        for is_channels_last in [true, false] {
            table.add(format!("{size}x{size} layer of a gated image, channels last {is_channels_last}"), move |g| {
                let x = g.varying([&[2, 12, 1, 1], &[2, 12, 9, 11]]);
                let gate = g.input(&[2, 12, 1, 1]);
                let x = if is_channels_last { g.conv(x, [12, 12, 1], 1, PLAIN) } else { x };
                let gate = g.unary(Unary::Sigmoid, gate);
                let gated = g.binary(Binary::Mul, x, gate);
                g.conv(gated, [7, 12, size], 1, RELU6)
            });
        }
    }
}

fn kept_apart(table: &mut Table) {
    // The groups, filters and stride of the second layer, and the size and stride of the third.
    for (name, [groups, filters, stride], [size, last_stride]) in [
        ("a multiplier", [20, 40, 3], [1, 1]),
        ("groups of two", [10, 20, 3], [1, 1]),
        ("a 3x3 layer last", [20, 20, 3], [3, 1]),
        ("a strided layer last", [20, 20, 3], [1, 2]),
    ] {
        table.add(format!("block with {name}"), move |g| {
            let x = g.input(&[2, 1, 137, 73]);
            let wide = g.conv(x, [20, 1, 1], 1, PLAIN);
            let filtered = g.conv(wide, [filters, 20 / groups, 3], stride, PLAIN);
            g.conv(filtered, [4, filters, size], last_stride, PLAIN)
        });
    }
    table.add("block whose inner images are read again", |g| {
        let x = g.input(&[1, 4, 9, 8]);
        let wide = g.conv(x, [8, 4, 1], 1, PLAIN);
        let filtered = g.conv(wide, [8, 1, 3], 1, PLAIN);
        let narrow = g.conv(filtered, [8, 8, 1], 1, PLAIN.with_residual(filtered));
        g.binary(Binary::Add, narrow, wide)
    });
    table.add("block whose inner image is an output", |g| {
        let x = g.input(&[1, 8, 9, 8]);
        let filtered = g.conv(x, [8, 1, 3], 1, PLAIN);
        g.output(filtered);
        g.conv(filtered, [8, 8, 1], 1, PLAIN)
    });
    table.add("block whose first layer is only the residual of the second", |g| {
        let x = g.input(&[1, 8, 9, 8]);
        let y = g.input(&[1, 8, 9, 8]);
        let filtered = g.conv(x, [8, 1, 3], 1, PLAIN);
        g.conv(y, [8, 8, 1], 1, PLAIN.with_residual(filtered))
    });
}
