//! Joins products of one input with several weights, such as queries, keys and values, into one product and slices.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::draft::Draft;
use super::matcher::with_input;
use crate::collections::CollectSmall;
use crate::graph::{Node, Op, ValueId};
use crate::tensor::Tensor;

pub struct Projections {
    groups: Vec<Group>,
    /// For each member's output, its group and its columns of the joined product.
    members: HashMap<ValueId, (usize, Range<usize>)>,
}

enum Group {
    Apart(Vec<Member>),
    /// `None` if there was no room for the joined weights.
    Joined(Option<ValueId>),
}

#[derive(Clone, Copy)]
struct Member {
    output: ValueId,
    weight: ValueId,
    bias: Option<ValueId>,
    rows: usize,
    columns: usize,
}

impl Projections {
    pub fn new(draft: &Draft) -> Self {
        let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for node in draft.nodes() {
            if let Some(member) = projection(draft, node) {
                let kind = format!("{:?} in {}", node.op, node.precision);
                alike.entry((node.input(0), member.rows, kind)).or_default().push(member);
            }
        }
        let mut projections = Self { groups: Vec::new(), members: HashMap::new() };
        for group in alike.into_values().filter(|group| group.len() > 1) {
            let mut start = 0;
            for &Member { output, columns, .. } in &group {
                projections.members.insert(output, (projections.groups.len(), start..start + columns));
                start += columns;
            }
            projections.groups.push(Group::Apart(group));
        }
        projections
    }

    pub fn rewrite(&mut self, draft: &mut Draft, node: &Node) -> Option<ValueId> {
        let (group, columns) = self.members.remove(&node.outputs[0])?;
        let joined = match &self.groups[group] {
            Group::Apart(members) => join(draft, node, members),
            Group::Joined(joined) => *joined,
        };
        self.groups[group] = Group::Joined(joined);
        let bounds = [columns.start as i64, columns.end as i64, -1];
        let [start, end, axis] = bounds.map(|bound| draft.add_constant(Tensor::vector(vec![bound])));
        draft.add(node, Op::Slice, &[joined?, start, end, axis])
    }
}

/// A product with a constant matrix of its own, and no residual.
fn projection(draft: &Draft, node: &Node) -> Option<Member> {
    let (Op::MatMul { .. }, None) = (&node.op, node.input(3)) else { return None };
    let weight = node.input(1)?;
    let bias = node.input(2);
    let &[rows, columns] = draft.constant(weight)?.shape() else { return None };
    let is_fixed = rows > 0 && draft.readers(weight) == 1 && bias.is_none_or(|bias| draft.constant(bias).is_some());
    is_fixed.then_some(Member { output: node.outputs[0], weight, bias, rows, columns })
}

fn join(draft: &mut Draft, first: &Node, members: &[Member]) -> Option<ValueId> {
    let weights: Vec<_> = members.iter().map(|member| member.weight).collect_small();
    let mut joined = with_input(first, 1, Some(draft.compute(first, Op::Concat { axis: 1 }, &weights)?));
    if members.iter().any(|member| member.bias.is_some()) {
        let mut zeros = |count| draft.add_constant(Tensor::vector(vec![0.0_f32; count]));
        let biases: Vec<_> =
            members.iter().map(|member| member.bias.unwrap_or_else(|| zeros(member.columns))).collect_small();
        joined = with_input(&joined, 2, Some(draft.compute(first, Op::Concat { axis: 0 }, &biases)?));
    }
    draft.add_node(joined)
}
