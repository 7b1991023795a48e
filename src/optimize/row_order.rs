//! Turns chains of transposes, slices and concatenations that only reorder rows into single gathers. A row is the last
//! axis, and the first axis is left alone.
//!
//! Norms and matmuls treat each row on its own, so a gather can move past them. In a transformer with shifted windows,
//! the residual stream then stays in the order of the latest windows, and each block needs just one gather.

use std::collections::HashMap;

use super::editor::GraphEditor;
use super::epilogue::takes_epilogue;
use super::matcher::with_input;
use super::movement::{reshape_to, reshaped};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Dim, Node, Op, ValueId};
use crate::tensor::Tensor;

/// The most nodes that are visited to trace one value.
const MAX_VISITS: usize = 48;
/// The most rows for each position of the first axis.
const MAX_ROWS: usize = 1 << 18;
/// The most norms and matmuls that a gather moves past at once.
const MAX_LAYERS: usize = 4;

/// Describes a value as the rows of `source` in another order.
struct RowOrder {
    source: ValueId,
    /// The rows of `source` are reordered in groups of this many. It is 0 if none has moved.
    group: usize,
    /// For each row of a group, the row that it comes from.
    rows: Vec<i32>,
    moves: usize,
    /// Set if one of the moves needs a kernel of its own.
    has_copy: bool,
}

/// Remembers the gathers that it has made, by source and rows.
#[derive(Default)]
pub struct RowReorderer(HashMap<(ValueId, Vec<i32>), ValueId>);

impl RowReorderer {
    pub fn rewrite(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        match node.op {
            Op::MatMul { .. } => {
                self.gather_before_norm(editor, node).or_else(|| self.gather_after_block(editor, node))
            }
            Op::Binary(Binary::Add) => self.add_before_gather(editor, node),
            Op::Normalize { .. } => None,
            Op::Reshape { .. } if without_reshapes(editor, node.outputs[0]) == node.outputs[0] => None,
            _ => return None,
        }
        .or_else(|| self.merge_moves(editor, node))
    }

    /// Replaces several moves before `node` by one gather.
    fn merge_moves(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        node.inputs.iter().enumerate().find_map(|(at, &input)| {
            let order = trace(editor, input?).filter(|order| order.has_copy && order.moves > 1)?;
            let gathered = self.gather(editor, node, order.source, order.rows, input?)?;
            editor.add_node(with_input(node, at, Some(gathered)))
        })
    }

    /// Reorders a norm's input instead of its result, so that the norm is next to the matmul that reads it.
    fn gather_before_norm(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let input = node.input(0)?;
        let order = trace(editor, input).filter(|order| order.moves > 0)?;
        let norm = editor.producer(order.source).filter(|norm| matches!(norm.op, Op::Normalize { .. }))?.clone();
        (treats_rows_alike(editor, &norm) && editor.is_closed_pattern(&only_input(node), &[norm.input(0)?]))
            .then_some(())?;
        let (source, rows) = compose(editor, norm.input(0)?, order.rows);
        let gathered = self.gather(editor, &norm, source, rows, input)?;
        let normalized = editor.add_node(with_input(&norm, 0, Some(gathered)))?;
        editor.add_node(with_input(node, 0, Some(normalized)))
    }

    /// Adds a residual in the epilogue of a matmul whose rows are then reordered, if it is at hand in that order.
    fn add_before_gather(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        editor.operands_of(Binary::Add, node.outputs[0]).find_map(|(moved, residual)| {
            (editor.shape(moved)? == editor.shape(residual)?).then_some(())?;
            let order = trace(editor, moved).filter(|order| order.moves > 0)?;
            let layer = editor.producer(order.source).filter(|layer| layer.input(3).is_none())?;
            let layer =
                (matches!(layer.op, Op::MatMul { .. }) && takes_epilogue(layer, node)).then(|| layer.clone())?;
            let leaves: Vec<_> = layer.inputs.iter().flatten().copied().chain([residual]).collect_small();
            editor.is_closed_pattern(node, &leaves).then_some(())?;

            let key = compose(editor, residual, inverse(&order.rows)?);
            (key.1.is_sorted() || self.0.contains_key(&key)).then_some(())?;
            let residual = self.gather(editor, node, key.0, key.1, order.source)?;
            let sum = editor.add_node(with_input(&layer, 3, Some(residual)))?;
            self.gather(editor, node, sum, order.rows, moved)
        })
    }

    /// Moves a gather past a block of the form `x + layers(x)`, which ends in `node`, to where it may meet the next.
    fn gather_after_block(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let x = node.input(3).filter(|&x| editor.readers(x) == 2 && treats_rows_alike(editor, node))?;
        let order = trace(editor, x).filter(|order| order.has_copy)?;
        let mut layers = vec![node.clone()];
        let mut input = node.input(0)?;
        while input != x {
            let layer = editor.exclusive_producer(input).filter(|_| layers.len() < MAX_LAYERS)?;
            (treats_rows_alike(editor, layer) && layer.input(3).is_none()).then_some(())?;
            input = layer.input(0)?;
            layers.push(layer.clone());
        }
        let shape = editor.shape(x).filter(|&shape| Some(shape) == editor.shape(node.outputs[0]))?.to_vec();
        let unordered = reshape_to(editor, node, order.source, &shape)?;
        layers[0].inputs[3] = Some(unordered);
        let mut result = unordered;
        for layer in layers.iter().rev() {
            result = editor.add_node(with_input(layer, 0, Some(result)))?;
        }
        self.gather(editor, node, result, order.rows, x)
    }

    /// Returns the `rows` of each group of rows of `source`, in the shape of `shaped_like`.
    fn gather(
        &mut self,
        editor: &mut GraphEditor,
        like: &Node,
        source: ValueId,
        rows: Vec<i32>,
        shaped_like: ValueId,
    ) -> Option<ValueId> {
        let shape = editor.shape(shaped_like)?.to_vec();
        if rows.iter().zip(0..).all(|(&row, index)| row == index) {
            return reshape_to(editor, like, source, &shape);
        }
        let key = (source, rows);
        let gathered = self.0.get(&key).and_then(|&earlier| editor.surviving(earlier)).or_else(|| {
            let row_size = shape.last()?.value().filter(|&size| size > 0)?;
            let groups = editor.add_constant(Tensor::vector(vec![-1, key.1.len() as i64, row_size]));
            let groups = editor.add(like, Op::Reshape { allow_zero: false }, &[source, groups])?;
            let indices = editor.add_constant(Tensor::vector(key.1.clone()));
            editor.add(like, Op::Gather { axis: 1 }, &[groups, indices])
        })?;
        self.0.insert(key, gathered);
        reshape_to(editor, like, gathered, &shape)
    }
}

/// Returns `None` unless `value` has as many rows as its source.
fn trace(editor: &mut GraphEditor, value: ValueId) -> Option<RowOrder> {
    trace_part(editor, value, &mut 0).filter(|order| order.rows.len() == order.group)
}

/// Finds the order of the rows by putting their numbers through the same nodes.
fn trace_part(editor: &mut GraphEditor, value: ValueId, visits: &mut usize) -> Option<RowOrder> {
    let value = without_reshapes(editor, value);
    let mut order = RowOrder { source: value, group: 0, rows: Vec::new(), moves: 0, has_copy: false };
    let Some(node) = editor.producer(value).filter(|node| moves_whole_rows(editor, node)) else { return Some(order) };
    let mut node = node.clone();
    let parts = if matches!(node.op, Op::Concat { .. }) { node.inputs.len() } else { 1 };
    for at in 0..parts {
        *visits += 1;
        let input = node.input(at).filter(|_| *visits <= MAX_VISITS)?;
        let shape = table_shape(editor, input)?;
        let mut part = trace_part(editor, input, visits)?;
        if part.group == 0 {
            part.group = shape.iter().product();
            part.rows = (0..part.group as i32).collect_small();
        }
        (at == 0 || (part.source, part.group) == (order.source, order.group)).then_some(())?;
        node.inputs[at] = Some(editor.add_constant(Tensor::new(shape, part.rows).ok()?));
        order.source = part.source;
        order.group = part.group;
        order.moves = order.moves.max(part.moves + 1);
        order.has_copy |= part.has_copy || matches!(node.op, Op::Concat { .. } | Op::Gather { .. });
    }
    let table = editor.add_node(node)?;
    order.rows = editor.constant(table)?.as_slice::<i32>().ok()?.to_vec();
    Some(order)
}

fn moves_whole_rows(editor: &GraphEditor, node: &Node) -> bool {
    let ends = |value| editor.shape(value).and_then(|shape| Some((*shape.first()?, *shape.last()?)));
    let is_constant = |input: &Option<ValueId>| input.is_none_or(|input| editor.constant(input).is_some());
    let is_move = match &node.op {
        Op::Transpose { order } => order.first() == Some(&0) && order.last() == Some(&(order.len() - 1)),
        Op::Slice => {
            let runs_forwards = |steps| editor.integers(steps).is_some_and(|steps| steps.iter().all(|&step| step == 1));
            node.inputs[1..].iter().all(is_constant) && node.input(4).is_none_or(runs_forwards)
        }
        Op::Gather { axis: 1 } => is_constant(&node.inputs[1]),
        Op::Concat { .. } => true,
        _ => false,
    };
    is_move
        && table_shape(editor, node.outputs[0]).is_some()
        && node.input(0).is_some_and(|x| table_shape(editor, x).is_some() && ends(x) == ends(node.outputs[0]))
}

/// The shape of `value` with its first and last axes set to 1, if the others are fixed and not too large.
fn table_shape(editor: &GraphEditor, value: ValueId) -> Option<Vec<usize>> {
    let [_, middle @ .., Dim::Fixed(1..)] = editor.shape(value)? else { return None };
    let sizes: Vec<_> = middle.iter().map(|dim| dim.size()).collect_small::<Option<_>>()?;
    let rows = sizes.iter().try_fold(1_usize, |rows, &size| rows.checked_mul(size))?;
    (!sizes.is_empty() && (1..=MAX_ROWS).contains(&rows)).then(|| [&[1], &sizes[..], &[1]].concat())
}

/// Looks through the reshapes that keep the last axis.
fn without_reshapes(editor: &GraphEditor, mut value: ValueId) -> ValueId {
    let row_size = |value| editor.shape(value).and_then(|shape| shape.last().copied());
    for _ in 0..MAX_VISITS {
        match reshaped(editor, value) {
            Some(x) if row_size(x).is_some() && row_size(x) == row_size(value) => value = x,
            _ => break,
        }
    }
    value
}

/// Returns the source and the rows that give these `rows` of `value` in a single gather.
fn compose(editor: &mut GraphEditor, value: ValueId, rows: Vec<i32>) -> (ValueId, Vec<i32>) {
    match trace(editor, value).filter(|order| order.has_copy && order.group == rows.len()) {
        Some(order) => (order.source, rows.iter().map(|&row| order.rows[row as usize]).collect_small()),
        None => (without_reshapes(editor, value), rows),
    }
}

/// Returns `None` unless `rows` has every row once.
fn inverse(rows: &[i32]) -> Option<Vec<i32>> {
    let mut inverse = vec![-1; rows.len()];
    for (&row, index) in rows.iter().zip(0..) {
        inverse[row as usize] = index;
    }
    (!inverse.contains(&-1)).then_some(inverse)
}

/// Returns whether `node` applies the same function to each row of its first input, apart from adding a residual.
fn treats_rows_alike(editor: &GraphEditor, node: &Node) -> bool {
    let has_rank = |at, rank| {
        node.input(at).is_none_or(|input| editor.constant(input).is_some_and(|tensor| tensor.shape().len() == rank))
    };
    match &node.op {
        Op::MatMul { .. } => has_rank(1, 2) && has_rank(2, 1),
        Op::Normalize { axes, .. } => axes[..] == [-1] && has_rank(1, 1) && has_rank(2, 1),
        _ => false,
    }
}

/// `node` without its other inputs, as the root of a pattern.
fn only_input(node: &Node) -> Node {
    Node { inputs: vec![node.input(0)], ..node.clone() }
}
