//! Recurrent layers and conditionals.

use std::sync::Arc;

use vkserve::testing::graph::Unary::{Relu, Sigmoid, Tanh};
use vkserve::testing::graph::{Binary, Cell, Direction, Graph, Op, Recurrence, Unary, ValueId};
use vkserve::{Axis, DType, Result, Tensor, TensorInfo};

use crate::builder::Placement::{Anywhere, WhollyOnGpu};
use crate::builder::{Builder, Distribution, ORDINARY, Source, Table};

pub fn add(table: &mut Table) {
    layers(table);
    conditionals(table);
}

fn layers(table: &mut Table) {
    let gru = |linear_before_reset| Cell::Gru { linear_before_reset };
    for cell in [Cell::Rnn, gru(false), gru(true), Cell::Lstm] {
        for direction in [Direction::Forward, Direction::Reverse, Direction::Both] {
            table.add(format!("recurrent {cell:?}, {direction:?}"), move |g| recurrent(g, cell, direction));
        }
    }
    // A GPU takes the steps of a layer of up to 128 units in runs of 64, and those of a wider one singly.
    for (cell, steps, hidden) in
        [(Cell::Lstm, 130, 3), (gru(false), 65, 1), (Cell::Lstm, 3, 128), (Cell::Lstm, 3, 131), (gru(false), 2, 129)]
    {
        table.add(format!("recurrent {cell:?} of {hidden} units over {steps} steps"), move |g| {
            let lengths = g.listed(&[2], &[steps as i32, steps as i32 / 2]);
            bidirectional(g, cell, [steps, hidden], lengths)
        });
    }
    for wrong in [4, -1] {
        let case = table.add(format!("a recurrent layer of 3 steps refuses the length {wrong}"), move |g| {
            let lengths = g.input_per_round(|_, round| Tensor::vector(vec![2, if round == 1 { wrong } else { 3 }]));
            bidirectional(g, Cell::Lstm, [3, 5], lengths)
        });
        case.failing();
    }
}

fn conditionals(table: &mut Table) {
    for (outputs, columns, placement) in [("one shape", 8, WhollyOnGpu), ("different shapes", 20, Anywhere)] {
        let case = table.add(format!("each branch of a conditional, with outputs of {outputs}"), move |g| {
            let inputs = [g.input_per_round(|_, round| Tensor::scalar(round == 1)), g.input(&[3, 16])];
            let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [16, columns]) };
            let chosen = g.op(op, &inputs);
            g.unary(Tanh, chosen)
        });
        case.placement = placement;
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
    let case = table.add("a conditional on data, whose other branch does not take the size", |g| {
        let inputs = [g.input_per_round(|_, round| Tensor::scalar(round != 1)), g.varying([&[3, 16], &[3, 4]])];
        let op = Op::If { then: matmul_graph(g, [16, 8]), otherwise: matmul_graph(g, [4, 8]) };
        g.op(op, &inputs)
    });
    case.anywhere();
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

/// The number of a cell's gates, and its default activations.
fn gates_and_activations(cell: Cell) -> (usize, Vec<Unary>) {
    match cell {
        Cell::Rnn => (1, vec![Tanh]),
        Cell::Gru { .. } => (3, vec![Sigmoid, Tanh]),
        Cell::Lstm => (4, vec![Sigmoid, Tanh, Tanh]),
    }
}

/// A layer on a batch of two.
fn bidirectional(g: &mut Builder, cell: Cell, [steps, hidden]: [usize; 2], lengths: ValueId) -> ValueId {
    let (gates, activations) = gates_and_activations(cell);
    let [w, r] = [4, hidden].map(|depth| g.weights(Source::Constant, &[2, gates * hidden, depth], depth));
    let inputs = [Some(g.input(&[steps, 2, 4])), Some(w), Some(r), None, Some(lengths), Some(g.input(&[2, 2, hidden]))];
    let recurrence = Recurrence { cell, direction: Direction::Both, activations: activations.repeat(2), clip: None };
    g.node(Op::Recurrent(recurrence), &inputs)
}

/// A forward layer has the required inputs alone. A reverse one gets its weights with the request, and clips.
/// One that goes both ways has every input, and other activations on its way back.
fn recurrent(g: &mut Builder, cell: Cell, direction: Direction) -> ValueId {
    let (gates, mut activations) = gates_and_activations(cell);
    let both = direction == Direction::Both;
    let reverse = direction == Direction::Reverse;
    let directions = 1 + usize::from(both);
    let hidden = 18;
    let source = if reverse { Source::Input } else { Source::Constant };
    let x = if both { g.input(&[5, 3, 7]) } else { g.varying([&[4, 2, 7], &[1, 1, 7]]) };
    let mut inputs = vec![x];
    inputs.extend([7, hidden].map(|depth| g.weights(source, &[directions, gates * hidden, depth], depth)));
    if direction != Direction::Forward {
        inputs.push(g.weights(source, &[directions, 2 * gates * hidden], 4));
    }
    if both {
        activations
            .extend(activations.clone().into_iter().map(|function| if function == Tanh { Relu } else { function }));
        inputs.extend([g.listed(&[3], &[5, 0, 2]), g.random_input(&[2, 3, hidden], Distribution::Between(-1.0, 1.0))]);
        if cell == Cell::Lstm {
            inputs.extend([g.input(&[2, 3, hidden]), g.weights(source, &[2, 3 * hidden], 4)]);
        }
    }
    g.op(Op::Recurrent(Recurrence { cell, direction, activations, clip: reverse.then_some(0.8) }), &inputs)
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
