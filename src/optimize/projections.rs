//! Fuses matmuls of one input with several weights, such as the Q, K and V projections, into one matmul and slices.

use std::collections::HashMap;
use std::ops::Range;

use super::editor::GraphEditor;
use super::matcher::with_input;
use crate::collections::CollectSmall;
use crate::graph::{Node, Op, ValueId};
use crate::tensor::Tensor;

pub struct ProjectionFuser {
    groups: Vec<ProjectionGroup>,
    /// For each member's output, the index of its group and its columns of the fused matmul.
    members: HashMap<ValueId, (usize, Range<usize>)>,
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
        let mut group_indices = HashMap::new();
        let mut groups = Vec::<Vec<Projection>>::new();
        for node in editor.nodes() {
            if let Some(member) = projection(editor, node) {
                let kind = format!("{:?} in {}", node.op, node.precision);
                let index = *group_indices.entry((node.input(0), member.rows, kind)).or_insert(groups.len());
                if index == groups.len() {
                    groups.push(Vec::new());
                }
                groups[index].push(member);
            }
        }
        let mut projections = Self { groups: Vec::new(), members: HashMap::new() };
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
        let fused = match &self.groups[group] {
            ProjectionGroup::Separate(members) => fuse(editor, node, members),
            ProjectionGroup::Fused(fused) => *fused,
        };
        self.groups[group] = ProjectionGroup::Fused(fused);
        let start = editor.add_constant(Tensor::vector(vec![columns.start as i64]));
        let end = editor.add_constant(Tensor::vector(vec![columns.end as i64]));
        let axis = editor.add_constant(Tensor::vector(vec![-1_i64]));
        editor.add(node, Op::Slice, &[fused?, start, end, axis])
    }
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
