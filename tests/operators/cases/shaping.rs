//! Views, joins, padding and shape arithmetic.

use vkserve::testing::graph::{Binary, Op, PadMode, Unary};
use vkserve::{DType, Tensor};

use crate::builder::{Distribution, FLAGS, PLAIN, Table, VIEWS};

pub fn add(table: &mut Table) {
    views(table);
    joins(table);
    padding(table);
    arithmetic(table);
}

fn views(table: &mut Table) {
    let transposes: [(&[usize], &[usize]); 6] = [
        (&[63, 65], &[1, 0]),
        (&[257, 3], &[1, 0]),
        (&[2, 7, 3, 16], &[0, 2, 1, 3]),
        (&[2, 5, 9, 11], &[0, 2, 3, 1]),
        (&[2, 3, 2, 2, 3, 4], &[0, 3, 4, 1, 5, 2]),
        (&[3, 0, 2], &[2, 0, 1]),
    ];
    for (shape, order) in transposes {
        table.add(format!("transpose {shape:?} by {order:?}"), move |g| {
            let x = g.input(shape);
            g.transpose(x, order)
        });
    }
    let slices =
        [[1, 4, 1], [-5, i64::MAX, 2], [64, 65, 1], [3, 3, 1], [-1, i64::MIN, -1], [60, 2, -7], [9, 0, i64::MIN]];
    for slice in slices {
        table.add(format!("slice {slice:?}"), move |g| {
            let x = g.input(&[3, 65, 4]);
            g.slice(x, -2, slice)
        });
    }
    table.add("slice several axes, both ways", |g| {
        let x = g.input(&[4, 6, 9]);
        let x = g.with_lists(Op::Slice, x, &[&[-1, 1, 7], &[-9, 6, 0], &[0, 1, 2], &[-1, 2, -3]]);
        g.unary(Unary::Abs, x)
    });
    table.add("slice without axes or steps", |g| {
        let x = g.input(&[4, 6, 9]);
        g.with_lists(Op::Slice, x, &[&[1, 2], &[3, -1]])
    });
    for view in VIEWS {
        table.add(format!("reshape views, {view:?}"), move |g| {
            let x = g.viewed(view, &[2, 6, 4, 5]);
            let split = g.reshape(x, &[0, 2, 3, -1, 5]);
            g.output(split);
            g.reshape(x, &[-1, 8])
        });
    }
    table.add("squeeze and unsqueeze", |g| {
        let x = g.input(&[1, 3, 1, 5]);
        let all = g.op(Op::Squeeze, &[x]);
        g.output(all);
        let x = g.with_lists(Op::Squeeze, x, &[&[-2]]);
        g.with_lists(Op::Unsqueeze, x, &[&[-1, 1]])
    });
    table.add("reshape to a size of zero", |g| {
        let x = g.input(&[3, 0]);
        g.with_lists(Op::Reshape { allow_zero: true }, x, &[&[0, 7]])
    });
    table.add("expand both ways", |g| {
        let x = g.input(&[3, 1, 5]);
        g.expand(x, &[2, 1, 4, 1])
    });
    for (name, distribution) in [
        ("i64", Distribution::Whole(DType::I64, -999, 999)),
        ("u8", Distribution::Whole(DType::U8, 0, 255)),
        ("bool", FLAGS),
    ] {
        table.add(format!("views of {name}"), move |g| {
            let x = g.random_input(&[5, 1, 7], distribution);
            let x = g.expand(x, &[5, 3, 7]);
            let x = g.transpose(x, &[2, 0, 1]);
            let x = g.slice(x, 0, [1, 7, 2]);
            g.reshape(x, &[-1])
        });
    }
}

fn joins(table: &mut Table) {
    let joins: [(isize, &[&[usize]]); 6] = [
        (0, &[&[1], &[63], &[3]]),
        (1, &[&[2, 8, 5, 5], &[2, 16, 5, 5]]),
        (1, &[&[2, 3, 4, 5], &[2, 0, 4, 5], &[2, 6, 4, 5], &[2, 1, 4, 5]]),
        (-1, &[&[3, 4, 65], &[3, 4, 1]]),
        (1, &[&[2, 7]]),
        (1, &[&[2usize, 3] as &[usize]; 11]),
    ];
    for (axis, shapes) in joins {
        table.add(format!("concat {} of {:?} along {axis}", shapes.len(), shapes[0]), move |g| {
            let parts: Vec<_> = shapes.iter().map(|shape| g.input(shape)).collect();
            g.op(Op::Concat { axis }, &parts)
        });
    }
    table.add("concat views, a constant and one input twice", |g| {
        let mut parts = VIEWS.map(|view| g.viewed(view, &[2, 3, 4, 5])).to_vec();
        parts.extend([g.constant(&[2, 3, 1, 5]), parts[0]]);
        g.op(Op::Concat { axis: 2 }, &parts)
    });
    let case = table.add("concat and pad integers", |g| {
        let parts = [[2, 3], [2, 5]].map(|shape| g.random_input(&shape, Distribution::Whole(DType::I8, -128, 127)));
        let inputs = [g.op(Op::Concat { axis: 1 }, &parts), g.list(&[1, 0, 0, 2]), g.scalar(-7_i8)];
        g.op(Op::Pad(PadMode::Constant), &inputs)
    });
    case.anywhere();
}

fn padding(table: &mut Table) {
    for mode in [PadMode::Constant, PadMode::Edge, PadMode::Reflect, PadMode::Wrap] {
        table.add(format!("pad an image, {mode:?}"), move |g| {
            let x = g.input(&[2, 3, 5, 6]);
            let x = g.conv(x, [4, 3, 1], 1, PLAIN);
            g.with_lists(Op::Pad(mode), x, &[&[0, 0, 2, 1, 0, 0, 0, 3]])
        });
        table.add(format!("pad past the size and crop, {mode:?}"), move |g| {
            let x = g.input(&[1, 3, 7]);
            g.with_lists(Op::Pad(mode), x, &[&[2, 7, -2, 1, 5, 2]])
        });
    }
    table.add("pad named axes with a value from the request", |g| {
        let inputs = [g.viewed(VIEWS[0], &[3, 4, 5]), g.list(&[1, 2, 3, 0]), g.input(&[]), g.list(&[-1, 0])];
        g.op(Op::Pad(PadMode::Constant), &inputs)
    });
    table.add("pad an empty tensor", |g| {
        let inputs = [g.input(&[0, 3]), g.list(&[1, 0, 1, 2]), g.scalar(1.5_f32)];
        g.op(Op::Pad(PadMode::Constant), &inputs)
    });
}

fn arithmetic(table: &mut Table) {
    table.add("reshape by shape arithmetic", |g| {
        let x = g.varying([&[2, 5, 12], &[3, 7, 12]]);
        let shape = g.op(Op::Shape, &[x]);
        g.output(shape);
        let parts = [g.slice(shape, 0, [0, 2, 1]), g.list(&[3, 4])];
        let inputs = [g.unary(Unary::Relu, x), g.op(Op::Concat { axis: 0 }, &parts)];
        g.op(Op::Reshape { allow_zero: false }, &inputs)
    });
    table.add("positions from a range over a dynamic axis", |g| {
        let x = g.varying([&[2, 9], &[2, 65]]);
        let inputs = [g.op(Op::Shape, &[x]), g.scalar(1_i64)];
        let inputs = [g.scalar(0_i64), g.op(Op::Gather { axis: 0 }, &inputs), g.scalar(1_i64)];
        let positions = g.op(Op::Range, &inputs);
        let positions = g.op(Op::Cast(DType::F32), &[positions]);
        g.binary(Binary::Mul, x, positions)
    });
    let case = table.add("range whose length depends on data", |g| {
        let limit = g.input_per_round(|_, round| Tensor::scalar([-3.1_f32, 9.0, 0.0][round]));
        let inputs = [g.scalar(2.0_f32), limit, g.scalar(-0.5_f32)];
        g.op(Op::Range, &inputs)
    });
    case.anywhere();
    let case = table.add("reshape to a shape from the request", |g| {
        let x = g.input(&[24]);
        let shape = g.input_per_round(|_, round| Tensor::vector(vec![[4_i64, 5, 3][round], -1]));
        let x = g.op(Op::Reshape { allow_zero: false }, &[x, shape]);
        g.op(Op::Softmax { axis: 1, log: false }, &[x])
    });
    case.anywhere().failing();
}
