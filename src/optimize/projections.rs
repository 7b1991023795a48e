//! Fuses matmuls of one input with several weights, such as the Q, K and V projections, into one matmul and slices.
//!
//! The two projections of a gated unit, `activation(x @ a) * (x @ b)`, are fused although only one has an activation.
//! That then becomes a node again, which shares a kernel with the product.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::editor::GraphEditor;
use super::matcher::with_input;
use super::movement::slice;
use crate::collections::CollectSmall;
use crate::graph::{Binary, Node, Op, ValueId};
use crate::tensor::Tensor;

const PLAIN_MATMUL: Op = Op::MatMul { activation: None };

pub struct ProjectionFuser {
    groups: Vec<ProjectionGroup>,
    /// For each member's output, the index of its group and its columns of the fused matmul.
    members: HashMap<ValueId, (usize, Range<usize>)>,
    /// The outputs of the matmuls that belong to gated units.
    gated: HashSet<ValueId>,
}

enum ProjectionGroup {
    Separate(Vec<Projection>),
    /// The output of the fused matmul, or `None` if there was no room for the concatenated weights.
    Fused(Option<ValueId>),
}

#[derive(Clone, Copy)]
struct Projection {
    output: ValueId,
    weight: ValueId,
    bias: Option<ValueId>,
    rows: usize,
    columns: usize,
}

impl ProjectionFuser {
    pub fn new(editor: &GraphEditor) -> Self {
        let gated = gated_matmuls(editor);
        let mut group_indices = HashMap::new();
        let mut groups = Vec::<Vec<Projection>>::new();
        for node in editor.nodes() {
            if let Some(member) = projection(editor, node) {
                let op = if gated.contains(&member.output) { &PLAIN_MATMUL } else { &node.op };
                let weights = editor.constant(member.weight).and_then(Tensor::quantized);
                let codes = weights.map(|weights| (weights.matrix.format.bits, weights.matrix.format.block));
                let kind = format!("{op:?} in {} with {codes:?}", node.precision);
                let index = *group_indices.entry((node.input(0), member.rows, kind)).or_insert(groups.len());
                if index == groups.len() {
                    groups.push(Vec::new());
                }
                groups[index].push(member);
            }
        }
        let mut projections = Self { groups: Vec::new(), members: HashMap::new(), gated };
        for group in groups.into_iter().filter(|group| group.len() > 1) {
            let mut start = 0;
            for &Projection { output, columns, .. } in &group {
                projections.members.insert(output, (projections.groups.len(), start..start + columns));
                start += columns;
            }
            projections.groups.push(ProjectionGroup::Separate(group));
        }
        projections
    }

    pub fn rewrite(&mut self, editor: &mut GraphEditor, node: &Node) -> Option<ValueId> {
        let (group, columns) = self.members.remove(&node.outputs[0])?;
        let (matmul, activation) = match node.op {
            Op::MatMul { activation } if self.gated.contains(&node.outputs[0]) => {
                (Node { op: PLAIN_MATMUL, ..node.clone() }, activation)
            }
            _ => (node.clone(), None),
        };
        let fused = match &self.groups[group] {
            ProjectionGroup::Separate(members) => fuse(editor, &matmul, members),
            ProjectionGroup::Fused(fused) => *fused,
        };
        self.groups[group] = ProjectionGroup::Fused(fused);
        let part = slice(editor, node, fused?, -1, columns)?;
        activation.map_or(Some(part), |function| editor.add(node, Op::Unary(function), &[part]))
    }
}

/// Finds the pairs of matmuls of one input whose product is all that reads them.
fn gated_matmuls(editor: &GraphEditor) -> HashSet<ValueId> {
    let input_of = |value| editor.exclusive_producer(value).filter(|node| projection(editor, node).is_some())?.input(0);
    let mut gated = HashSet::new();
    for node in editor.nodes() {
        if let Some((a, b)) = editor.operands_of(Binary::Mul, node.outputs[0]).next()
            && input_of(a).is_some()
            && input_of(a) == input_of(b)
        {
            gated.extend([a, b]);
        }
    }
    gated
}

/// Matches a matmul that has a constant matrix of its own, and no residual.
fn projection(editor: &GraphEditor, node: &Node) -> Option<Projection> {
    let (Op::MatMul { .. }, None) = (&node.op, node.input(3)) else { return None };
    let weight = node.input(1)?;
    let bias = node.input(2);
    let &[rows, columns] = editor.constant(weight)?.shape() else { return None };
    let is_fixed = rows > 0 && editor.readers(weight) == 1 && bias.is_none_or(|bias| editor.constant(bias).is_some());
    is_fixed.then_some(Projection { output: node.outputs[0], weight, bias, rows, columns })
}

fn fuse(editor: &mut GraphEditor, first: &Node, members: &[Projection]) -> Option<ValueId> {
    let weights: Vec<_> = members.iter().map(|member| member.weight).collect_small();
    let mut fused = with_input(first, 1, Some(editor.compute(first, Op::Concat { axis: 1 }, &weights)?));
    if members.iter().any(|member| member.bias.is_some()) {
        let mut zeros = |count| editor.add_constant(Tensor::vector(vec![0.0_f32; count]));
        let biases: Vec<_> =
            members.iter().map(|member| member.bias.unwrap_or_else(|| zeros(member.columns))).collect_small();
        fused = with_input(&fused, 2, Some(editor.compute(first, Op::Concat { axis: 0 }, &biases)?));
    }
    editor.add_node(fused)
}
