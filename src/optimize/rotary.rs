//! Rewrites a rotary embedding, `x * cos + concat(-x₂, x₁) * sin`, so that it is a single chain of elementwise
//! operators.
//!
//! With the last axis split into its halves, the result is `x₁ * [cos₁, sin₂] + x₂ * [-sin₁, cos₂]`, where each half of
//! `x` is broadcast to both halves. Every layer shares those two tables.

use std::collections::HashMap;
use std::ops::Range;

use super::editor::GraphEditor;
use super::matcher::with_input;
use super::movement::{last_axis_slice, slice, transposed};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Dim, Node, Op, Unary, ValueId};
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
struct Rotation {
    x: ValueId,
    cos: ValueId,
    sin: ValueId,
    /// Half the size of the last axis.
    half: usize,
}

/// Identifies a table. Constant folding may have made several values of one constant, which then share an address.
#[derive(Clone, PartialEq, Eq, Hash)]
enum TableKey {
    Constant(*const u8, Vec<usize>),
    Value(ValueId),
}

/// Some columns of a fused projection, split into heads and perhaps transposed.
struct Heads {
    projection: ValueId,
    columns: Range<usize>,
    transpose: Option<Node>,
    /// The axis of the heads, after the transpose.
    axis: usize,
}

#[derive(Default)]
pub struct RotaryFuser {
    /// The factors of the two halves, for each pair of cosines and sines.
    tables: HashMap<[TableKey; 2], [ValueId; 2]>,
    /// The constants behind those keys, kept so that no other constant gets one of their addresses.
    constants: Vec<Tensor>,
    /// For each rotation whose heads follow or precede those of another, the columns of both.
    joint_columns: HashMap<ValueId, Range<usize>>,
    /// The results of rotating such columns, by projection.
    joint_results: HashMap<ValueId, ValueId>,
}

impl RotaryFuser {
    /// Pairs up the queries and keys that lie side by side in one projection, so that one kernel rotates both.
    pub fn new(editor: &GraphEditor) -> Self {
        let mut fuser = Self::default();
        let mut members = HashMap::<ValueId, Vec<_>>::new();
        for node in editor.nodes() {
            let Some(rotation) = rotation(editor, node) else { continue };
            let Some(heads) = heads(editor, rotation) else { continue };
            let order = transposed(editor, rotation.x).map(|(_, order)| order);
            let kind = (table_keys(editor, rotation), rotation.half, order, node.precision);
            let member = (node.outputs[0], heads.columns.clone(), kind.clone());
            let earlier = members.entry(heads.projection).or_default();
            earlier.push(member);
            let [(output, columns, first_kind), _] = &earlier[..] else { continue };
            if *first_kind == kind && (columns.end == heads.columns.start || columns.start == heads.columns.end) {
                let both = columns.start.min(heads.columns.start)..columns.end.max(heads.columns.end);
                fuser.joint_columns.insert(*output, both.clone());
                fuser.joint_columns.insert(node.outputs[0], both);
            }
        }
        fuser
    }

    pub fn rewrite(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let rotation = rotation(editor, node)?;
        let Some(both) = self.joint_columns.remove(&node.outputs[0]) else {
            return self.rotate(editor, node, rotation);
        };
        let Heads { projection, columns, transpose, axis } = heads(editor, rotation)?;
        let head_size = 2 * rotation.half;
        let earlier = self.joint_results.get(&projection).and_then(|&earlier| editor.surviving(earlier));
        let joint = earlier.or_else(|| {
            let x = slice(editor, node, projection, -1, both.clone())?;
            let x = reshape_end(editor, node, x, 1, &[both.len() / head_size, head_size])?;
            let x = transpose.map_or(Some(x), |transpose| editor.add_node(with_input(&transpose, 0, Some(x))))?;
            self.rotate(editor, node, Rotation { x, ..rotation })
        })?;
        self.joint_results.insert(projection, joint);
        let own_heads = (columns.start - both.start) / head_size..(columns.end - both.start) / head_size;
        slice(editor, node, joint, axis as i64, own_heads)
    }

    fn rotate(&mut self, editor: &mut GraphEditor, like: &Node, rotation: Rotation) -> Option<ValueId> {
        let key = table_keys(editor, rotation);
        let earlier = self.tables.get(&key).filter(|tables| tables.iter().all(|&table| editor.readers(table) > 0));
        let tables = earlier.copied().or_else(|| tables(editor, like, rotation))?;
        self.tables.insert(key, tables);
        self.constants
            .extend([rotation.cos, rotation.sin].into_iter().filter_map(|table| editor.constant(table).cloned()));
        let halves = reshape_end(editor, like, rotation.x, 1, &[2, rotation.half])?;
        let mut terms = Vec::new();
        for (index, table) in tables.into_iter().enumerate() {
            let half = slice(editor, like, halves, -2, index..index + 1)?;
            terms.push(editor.add(like, Op::Binary(Binary::Mul), &[half, table])?);
        }
        let sum = editor.add(like, Op::Binary(Binary::Add), &terms)?;
        reshape_end(editor, like, sum, 2, &[2 * rotation.half])
    }
}

fn rotation(editor: &GraphEditor, node: &Node) -> Option<Rotation> {
    for (straight, crossed) in editor.operands_of(Binary::Add, *node.outputs.first()?) {
        for (rotated, sin) in editor.operands_of(Binary::Mul, crossed) {
            let Some((x, half)) = rotated_halves(editor, rotated) else { continue };
            let Some((_, cos)) = editor.operands_of(Binary::Mul, straight).find(|pair| pair.0 == x) else { continue };
            let size = Dim::from(2 * half);
            let spans_the_axis = |table| editor.shape(table).is_some_and(|shape| shape.last() == Some(&size));
            let is_exclusive = [straight, crossed, rotated].iter().all(|&value| editor.readers(value) == 1);
            let is_float = editor.fact(x).dtype.is_float();
            if is_exclusive && is_float && spans_the_axis(cos) && editor.shape(cos) == editor.shape(sin) {
                return Some(Rotation { x, cos, sin, half });
            }
        }
    }
    None
}

/// Returns the `x`, and half the size of its last axis, for which `value` is `concat(-x₂, x₁)`.
fn rotated_halves(editor: &GraphEditor, value: ValueId) -> Option<(ValueId, usize)> {
    let concat = editor.producer(value)?;
    let (Op::Concat { .. }, &[Some(negated), Some(first)]) = (&concat.op, &concat.inputs[..]) else { return None };
    let (x, first) = last_axis_slice(editor, first)?;
    let second = last_axis_slice(editor, editor.operand_of(Unary::Neg, negated)?)?;
    let half = first.end;
    let size = Dim::from(2 * half);
    let swaps_halves = half > 0 && first.start == 0 && second == (x, half..2 * half);
    (swaps_halves && editor.shape(x)?.last() == Some(&size) && editor.shape(value)?.last() == Some(&size))
        .then_some((x, half))
}

/// Finds the projection behind the input of `rotation`. The tables must be the same for every head.
fn heads(editor: &GraphEditor, rotation: Rotation) -> Option<Heads> {
    let rank = editor.fact(rotation.x).rank()?;
    let (split, order) = transposed(editor, rotation.x).unwrap_or((rotation.x, (0..rank).collect_small()));
    let reshape = editor.producer(split).filter(|node| matches!(node.op, Op::Reshape { .. }))?;
    let (projection, columns) = last_axis_slice(editor, reshape.input(0)?)?;
    let axis = order.iter().position(|&source| source + 2 == rank)?;
    let is_shared = |table| {
        editor.shape(table).is_some_and(|shape| {
            shape.len() <= rank && shape.iter().nth_back(rank - 1 - axis).is_none_or(|&dim| dim == Dim::Fixed(1))
        })
    };
    let splits_columns = editor.shape(projection)?.split_last()?.1 == &editor.shape(split)?[..rank - 2];
    let transpose = editor.producer(rotation.x).filter(|_| split != rotation.x).cloned();
    (splits_columns && order[rank - 1] == rank - 1 && is_shared(rotation.cos) && is_shared(rotation.sin))
        .then_some(Heads { projection, columns, transpose, axis })
}

fn table_keys(editor: &GraphEditor, rotation: Rotation) -> [TableKey; 2] {
    [rotation.cos, rotation.sin].map(|table| match editor.constant(table) {
        Some(tensor) => TableKey::Constant(tensor.as_bytes().as_ptr(), tensor.shape().to_vec()),
        None => TableKey::Value(table),
    })
}

/// Makes `[cos₁, sin₂]` and `[-sin₁, cos₂]`.
fn tables(editor: &mut GraphEditor, like: &Node, rotation: Rotation) -> Option<[ValueId; 2]> {
    let Rotation { cos, sin, half, .. } = rotation;
    let negated = editor.add(like, Op::Unary(Unary::Neg), &[sin])?;
    let mut join = |first, second| {
        let halves = [slice(editor, like, first, -1, 0..half)?, slice(editor, like, second, -1, half..2 * half)?];
        let table = editor.add(like, Op::Concat { axis: -1 }, &halves)?;
        reshape_end(editor, like, table, 1, &[2, half])
    };
    Some([join(cos, sin)?, join(negated, cos)?])
}

/// Gives the last `axes` axes of `x` the shape `sizes`.
fn reshape_end(editor: &mut GraphEditor, like: &Node, x: ValueId, axes: usize, sizes: &[usize]) -> Option<ValueId> {
    let mut shape = vec![0; editor.fact(x).rank()? - axes];
    shape.extend(sizes.iter().map(|&size| size as i64));
    let shape = editor.add_constant(Tensor::vector(shape));
    editor.add(like, Op::Reshape { allow_zero: false }, &[x, shape])
}
