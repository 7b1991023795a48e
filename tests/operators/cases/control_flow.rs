//! Conditionals, loops, and shapes that depend on data.

use std::sync::Arc;

use vkserve::testing::graph::Unary::Tanh;
use vkserve::testing::graph::{Binary, Graph, Op, ValueId};
use vkserve::{Axis, DType, Result, Tensor, TensorInfo};

use crate::builder::{Builder, Distribution, ORDINARY, PLAIN, Table};

pub fn add(table: &mut Table) {
    conditionals(table);
    loops(table);
    stages(table);
}

fn conditionals(table: &mut Table) {
    for (outputs, columns) in [("one shape", 8), ("different shapes", 20)] {
        table.add(format!("each branch of a conditional, with outputs of {outputs}"), move |g| {
            let inputs = [g.input_per_round(|_, round| Tensor::scalar(round == 1)), g.input(&[3, 16])];
            let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [16, columns]) };
            let chosen = g.op(op, &inputs);
            g.unary(Tanh, chosen)
        });
    }
    table.add("a conditional on a size, whose other branch does not take that size", |g| {
        let x = g.varying([&[3, 16], &[3, 4]]);
        let sixteen = g.list(&[16]);
        let shape = g.op(Op::Shape, &[x]);
        let width = g.slice(shape, 0, [1, 2, 1]);
        let inputs = [g.binary(Binary::Equal, width, sixteen), x];
        let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [4, 20]) };
        g.op(op, &inputs)
    });
    table.add("a conditional on data, whose other branch does not take the size", |g| {
        let inputs = [g.input_per_round(|_, round| Tensor::scalar(round != 1)), g.varying([&[3, 16], &[3, 4]])];
        let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [4, 8]) };
        g.op(op, &inputs)
    });
    table.add("a conditional on a result of the device", |g| {
        let x = g.input(&[3, 16]);
        let hidden = g.linear(x, [16, 16], PLAIN);
        let level = g.input_per_round(|_, round| Tensor::scalar([0.0_f32, 2.0, 0.5][round]));
        let one = g.scalar(1.0_f32);
        let inputs = [g.binary(Binary::Less, level, one), hidden];
        let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [16, 12]) };
        g.op(op, &inputs)
    });
    let case = table.add("a conditional that guards an index", |g| {
        let [short, long] = [2, 9].map(|rows| {
            let table = g.random(&[rows, 4], ORDINARY);
            branch(DType::I64, table, |graph, [index, table]| {
                graph.apply("row", Op::Gather { axis: 0 }, &[table, index])
            })
        });
        let is_small = g.input_per_round(|_, round| Tensor::scalar(round == 1));
        let index =
            g.input_per_round(|_, round| Tensor::new([1, 1], vec![if round == 1 { 1 } else { 7_i64 }]).unwrap());
        g.op(Op::If { then: short, otherwise: long }, &[is_small, index])
    });
    case.anywhere();
}

fn loops(table: &mut Table) {
    table.add("a loop over the rows of its input", |g| {
        let x = g.varying([&[5, 16], &[2, 16]]);
        let inputs = [g.op(Op::Shape, &[x]), g.scalar(0_i64)];
        let count = g.op(Op::Gather { axis: 0 }, &inputs);
        recurrence(g, x, count, None)
    });
    table.add("a loop whose count comes with the request", |g| {
        let x = g.input(&[5, 16]);
        let count = g.input_per_round(|_, round| Tensor::scalar([4_i64, 1, 5][round]));
        recurrence(g, x, count, None)
    });
    let case = table.add("a loop that data ends", |g| {
        let x = g.input(&[5, 16]);
        let count = g.scalar(i64::MAX);
        let last = g.input_per_round(|_, round| Tensor::scalar([2.5_f32, -1.0, 3.5][round]));
        recurrence(g, x, count, Some(last))
    });
    case.anywhere();
    let case = table.add("a loop that reads beyond its input", |g| {
        let x = g.input(&[5, 16]);
        let count = g.input_per_round(|_, round| Tensor::scalar([4_i64, 6, 5][round]));
        recurrence(g, x, count, None)
    });
    case.failing();
}

fn stages(table: &mut Table) {
    table.add("layers behind two lengths that depend on data", |g| {
        let mut x = g.input(&[9, 16]);
        let first = g.linear(x, [16, 16], PLAIN);
        g.output(first);
        for lengths in [[7.0_f32, 3.0, 9.0], [2.0, 3.0, 0.0]] {
            let hidden = g.linear(x, [16, 16], PLAIN);
            let length = g.input_per_round(move |_, round| Tensor::vector(vec![lengths[round]]));
            let inputs = [hidden, g.list(&[0]), g.op(Op::Cast(DType::I64), &[length])];
            x = g.op(Op::Slice, &inputs);
        }
        let sum = g.slice(first, 0, [0, 1, 1]);
        let x = g.binary(Binary::Add, x, sum);
        g.linear(x, [16, 8], PLAIN)
    });
    table.add("a layer behind a shape that comes with the request", |g| {
        let x = g.input(&[6, 16]);
        let shape = g.input_per_round(|_, round| Tensor::vector(vec![[2_i64, 3, 1][round], -1, 16]));
        let x = g.op(Op::Reshape { allow_zero: false }, &[x, shape]);
        g.linear(x, [16, 8], PLAIN)
    });
    let case = table.add("a layer on the rows that a mask picks", |g| {
        let x = g.input(&[4, 16]);
        let masks = [[true, false, true, true], [false; 4], [false, true, false, false]];
        let mask = g.input_per_round(move |_, round| Tensor::vector(masks[round].to_vec()));
        let inputs = [x, g.op(Op::NonZero, &[mask])];
        let picked = g.op(Op::Gather { axis: 0 }, &inputs);
        g.linear(picked, [16, 8], PLAIN)
    });
    case.anywhere();
}

/// `h = tanh(h @ weights + x[step])`, for `count` steps or until the one after `last`. Gives the last `h`, and a layer on
/// every `h`.
fn recurrence(g: &mut Builder, x: ValueId, count: ValueId, last: Option<ValueId>) -> ValueId {
    let weights = g.random(&[16, 16], Distribution::Between(-0.3, 0.3));
    let build = |mut body: Graph| -> Result<Graph> {
        let mut input = |dtype, rank| body.add_input(TensorInfo::new("", dtype, Some(vec![Axis::Dynamic(None); rank])));
        let step = input(DType::I64, 0);
        let mut goes_on = input(DType::Bool, 0);
        let [h, x] = [(); 2].map(|()| input(DType::F32, 2));
        if let Some(last) = last.map(|_| input(DType::F32, 0)) {
            let number = body.apply("number", Op::Cast(DType::F32), &[step])?;
            goes_on = body.apply("goes on", Op::Binary(Binary::Less), &[number, last])?;
        }
        let weights = body.add_constant(weights);
        let row = body.apply("row", Op::Gather { axis: 0 }, &[x, step])?;
        let h = body.apply("layer", Op::MatMul { activation: Some(Tanh) }, &[h, weights, row])?;
        [goes_on, h, h].into_iter().for_each(|value| body.add_output("", value));
        Ok(body)
    };
    let op = Op::Loop { body: Arc::new(build(Graph::default()).unwrap()), states: 1 };
    let inputs = [Some(count), Some(g.scalar(true)), Some(g.input(&[1, 16])), Some(x)];
    let every_h = g.node(op, &[&inputs[..], &Vec::from_iter(last.map(Some))].concat());
    g.linear(every_h, [16, 8], PLAIN)
}

/// A graph that multiplies its one input by weights of its own.
pub fn matmul_graph(g: &mut Builder, shape: [usize; 2]) -> Arc<Graph> {
    let weight = g.random(&shape, Distribution::Between(-0.3, 0.3));
    branch(DType::F32, weight, |graph, inputs| graph.apply("product", Op::MatMul { activation: None }, &inputs))
}

/// A graph of one matrix and one constant.
fn branch(dtype: DType, constant: Tensor, build: fn(&mut Graph, [ValueId; 2]) -> Result<ValueId>) -> Arc<Graph> {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", dtype, Some(vec![Axis::Dynamic(None); 2])));
    let constant = graph.add_constant(constant);
    let y = build(&mut graph, [x, constant]).unwrap();
    graph.add_output("y", y);
    Arc::new(graph)
}
