//! Recurrent layers.

use vkserve::Tensor;
use vkserve::testing::graph::Unary::{Relu, Sigmoid, Tanh};
use vkserve::testing::graph::{Cell, Direction, Op, Recurrence, Unary, ValueId};

use crate::builder::{Builder, Distribution, Source, Table};

pub fn add(table: &mut Table) {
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
