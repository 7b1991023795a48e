//! Gathers, scatters, and indices that are out of range.

use vkserve::DType::{F32, I32, I64};
use vkserve::Tensor;
use vkserve::testing::graph::{Binary, Op, ValueId};

use crate::builder::Distribution::Whole;
use crate::builder::{Builder, FLAGS, ORDINARY, PLAIN, Placement, Source, Table, VIEWS};

pub fn add(table: &mut Table) {
    gathers(table);
    scatters(table);
    out_of_range(table);
}

/// Indices into an axis of `size`, from both ends.
fn indices(g: &mut Builder, source: Source, shape: &[usize], size: usize) -> ValueId {
    g.from(source, shape, Whole(I64, -(size as i64), size as i64 - 1))
}

fn gathers(table: &mut Table) {
    for (width, tokens) in [(1, 257), (3, 63), (64, 65), (257, 3), (8, 0)] {
        table.add(format!("gather {tokens} embeddings of {width}"), move |g| {
            let inputs = [g.constant(&[50, width]), indices(g, Source::Input, &[2, tokens], 50)];
            g.op(Op::Gather { axis: 0 }, &inputs)
        });
    }
    let picks: [(isize, &[usize], Source); 4] = [
        (1, &[], Source::Constant),
        (1, &[], Source::Input),
        (-1, &[2, 3], Source::Constant),
        (1, &[9], Source::Input),
    ];
    for (axis, shape, source) in picks {
        table.add(format!("gather {shape:?} along {axis}, {source:?}"), move |g| {
            let inputs = [g.input(&[3, 5, 5]), indices(g, source, shape, 5)];
            g.op(Op::Gather { axis }, &inputs)
        });
    }
    for view in VIEWS {
        table.add(format!("gather from views, {view:?}"), move |g| {
            let inputs = [g.viewed(view, &[3, 6, 4]), g.random_input(&[7], Whole(I32, 0, 5))];
            g.op(Op::Gather { axis: 1 }, &inputs)
        });
    }
    for (name, distribution) in [("i64", Whole(I64, -99_999, 99_999)), ("bool", FLAGS)] {
        table.add(format!("gather {name} by transposed indices"), move |g| {
            let picks = indices(g, Source::Input, &[4, 3], 9);
            let inputs = [g.random_input(&[9, 5], distribution), g.transpose(picks, &[1, 0])];
            g.op(Op::Gather { axis: 0 }, &inputs)
        });
    }
    for (axis, shape) in [(0, [7, 5, 5]), (1, [3, 65, 2]), (-1, [5, 1, 3])] {
        table.add(format!("gather elements along {axis}"), move |g| {
            let inputs = [g.viewed(VIEWS[axis as usize % 3], &[5; 3]), indices(g, Source::Input, &shape, 5)];
            g.op(Op::GatherElements { axis }, &inputs)
        });
    }
    let rows: [(usize, &[usize]); 4] = [(0, &[3]), (0, &[2, 7, 2]), (0, &[5, 4]), (1, &[4, 6, 1])];
    for (batch_axes, shape) in rows {
        table.add(format!("gather nd {shape:?} with {batch_axes} batch axes"), move |g| {
            let inputs = [g.input(&[4, 5, 6, 7]), indices(g, Source::Input, shape, 4)];
            g.op(Op::GatherNd { batch_axes }, &inputs)
        });
    }
}

fn scatters(table: &mut Table) {
    for combine in [None, Some(Binary::Add), Some(Binary::Mul), Some(Binary::Max)] {
        let placement = if combine.is_some() { Placement::Anywhere } else { Placement::WhollyOnGpu };
        let elements = table.add(format!("scatter elements, {combine:?}"), move |g| {
            let inputs =
                [g.viewed(VIEWS[0], &[4, 5, 3]), indices(g, Source::Input, &[3, 7, 3], 5), g.input(&[3, 7, 3])];
            g.op(Op::ScatterElements { axis: 1, combine }, &inputs)
        });
        elements.placement = placement;
        let rows = table.add(format!("scatter nd, {combine:?}"), move |g| {
            let distribution = if combine == Some(Binary::Add) { Whole(I32, -99, 99) } else { ORDINARY };
            let inputs = [
                g.random_input(&[3, 4, 5], distribution),
                indices(g, Source::Input, &[2, 4, 2], 3),
                g.random_input(&[2, 4, 5], distribution),
            ];
            g.op(Op::ScatterNd { combine }, &inputs)
        });
        rows.placement = placement;
    }
    for (axis, count) in [(0, 1), (-1, 257)] {
        table.add(format!("scatter {count} integers along {axis}"), move |g| {
            let distribution = Whole(I64, -999, 999);
            let shape = [2, count];
            let inputs = [
                g.random_input(&[65, 300], distribution),
                indices(g, Source::Input, &shape, 65),
                g.random_input(&shape, distribution),
            ];
            g.op(Op::ScatterElements { axis, combine: None }, &inputs)
        });
    }
    table.add("scatter single elements into a constant, after a matmul", |g| {
        let x = g.input(&[63, 8]);
        let updates = g.linear(x, [8, 5], PLAIN);
        let inputs = [g.constant(&[9, 9]), indices(g, Source::Constant, &[63, 5, 2], 9), updates];
        g.op(Op::ScatterNd { combine: None }, &inputs)
    });
    table.add("scatter nothing", |g| {
        let inputs = [g.input(&[3, 4]), indices(g, Source::Input, &[0, 1], 3), g.input(&[0, 4])];
        g.op(Op::ScatterNd { combine: None }, &inputs)
    });
    for (name, distribution) in [("floats", Whole(F32, -1, 1)), ("flags", FLAGS), ("zeros", Whole(I32, 0, 0))] {
        let case = table.add(format!("non-zero of {name}"), move |g| {
            let x = g.random_input(&[3, 4, 5], distribution);
            let x = g.transpose(x, &[1, 2, 0]);
            g.op(Op::NonZero, &[x])
        });
        case.anywhere();
    }
}

fn out_of_range(table: &mut Table) {
    let gather = Op::Gather { axis: 0 };
    let elements = Op::GatherElements { axis: 0 };
    let cases = [
        (gather.clone(), 10),
        (gather.clone(), -11),
        (gather.clone(), i32::MAX.into()),
        // The low 32 bits of this index are a valid one.
        (gather, (1 << 32) + 1),
        (elements, 10),
        (Op::GatherNd { batch_axes: 0 }, -11),
        (Op::ScatterNd { combine: None }, 10),
    ];
    for (op, wrong) in cases {
        let scatters = matches!(op, Op::ScatterNd { .. });
        let case = table.add(format!("{} refuses the index {wrong}", op.name()), move |g| {
            let picks =
                g.input_per_round(|_, round| Tensor::new([3, 1], vec![9, [-10, wrong, 4_i64][round], 2]).unwrap());
            let inputs = [Some(g.constant(&[10, 4])), Some(picks), scatters.then(|| g.input(&[3, 4]))];
            g.node(op.clone(), &inputs)
        });
        case.failing();
    }
}
