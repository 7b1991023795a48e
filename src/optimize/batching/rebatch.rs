//! Rewrites a graph that was exported for a batch of one into a graph for any batch size.
//!
//! Every change here leaves the run of one row as it was, and is shape arithmetic or a view, which cost no kernel. A
//! change need not be right for more rows, because the proof checks each node of the new graph.

use super::proof::{BatchProof, refusal};
use super::roles::{BatchAxis, BatchRole, FIXED_BATCH_SIZE};
use super::sizes::{self, ONE, entries, integers};
use super::{axes, requests, reshape};
use crate::collections::CollectSmall;
use crate::graph::{Binary, Dim, Evaluator, Fact, Graph, Node, Op, ValueId, resolve_axes, resolve_axis};
use crate::optimize::matcher::with_input;
use crate::signature::{Axis, TensorInfo};
use crate::tensor::{DType, Tensor};

/// Axis 0 of each `stacked` input has size 1, and there is at least one.
pub fn rebatch(original: &Graph, stacked: &[bool], evaluate: Evaluator) -> Result<Graph, String> {
    let mut graph = Graph::default();
    graph.stored_bytes = original.stored_bytes;
    let mut ids: Vec<_> = (0..original.facts().len()).map(ValueId).collect_small();
    let mut sample = ValueId(0);
    for (port, &is_stacked) in original.inputs().iter().zip(stacked) {
        ids[port.value.0] = graph.add_input(if is_stacked { batched(&port.info) } else { port.info.clone() });
        if is_stacked {
            sample = ids[port.value.0];
        }
    }
    for (id, fact) in ids.iter_mut().zip(original.facts()) {
        if let Some(tensor) = fact.constant() {
            *id = graph.add_constant(tensor.clone());
        }
    }

    let mut copy = Rebatcher { proof: BatchProof::new(&graph, stacked, evaluate), graph, sample, batch_size: None };
    for old in original.nodes() {
        let inputs = old.inputs.iter().map(|input| input.map(|value| ids[value.0])).collect_small();
        let node = Node { inputs, ..old.clone() };
        let node = copy.revise(&node).unwrap_or(node);
        for (old, new) in old.outputs.iter().zip(copy.add(node)?) {
            ids[old.0] = new;
        }
    }
    for port in original.outputs() {
        let value = ids[port.value.0];
        copy.proof.check_output(port.info.name(), value)?;
        copy.graph.add_described_output(batched(&port.info), value);
    }
    requests::separate_requests(&mut copy.graph, &copy.proof);
    Ok(copy.graph)
}

fn batched(info: &TensorInfo) -> TensorInfo {
    let mut axes = info.shape().map(<[_]>::to_vec);
    if let Some([first, ..]) = axes.as_deref_mut() {
        *first = Axis::Dynamic(Some("batch".into()));
    }
    TensorInfo::new(info.name(), info.dtype(), axes)
}

struct Rebatcher<'a> {
    graph: Graph,
    proof: BatchProof<'a>,
    /// Any one of the stacked inputs, from whose shape N is read.
    sample: ValueId,
    /// The vector `[N]`, once something has needed it.
    batch_size: Option<ValueId>,
}

impl Rebatcher<'_> {
    /// Returns the node that should replace `node`, if it needs a change.
    fn revise(&mut self, node: &Node) -> Option<Node> {
        if let Op::Random { seed: None } = node.op {
            return (entries(self.fact(node, 0)?)?.first() == Some(&ONE)).then(|| self.scale(node, 0, 0))?;
        }
        let BatchRole::Batched(batch_axis, _) = self.proof.value(node.input(0)?).role else {
            return self.repeat_invariant_inputs(node);
        };
        let is_whole_axis = batch_axis.size == self.proof.batch;
        match node.op {
            Op::Reshape { .. } => self.reshape(node, batch_axis),
            Op::Unsqueeze if !is_whole_axis => self.reshape(node, batch_axis),
            Op::Squeeze if self.proof.examine(node, |view| axes::destination(view)).is_err() => {
                self.reshape(node, batch_axis)
            }
            Op::Gather { axis } if resolve_axis(axis as i64, self.fact(node, 0)?.rank()?) == Ok(batch_axis.axis) => {
                self.gather(node, batch_axis)
            }
            Op::GatherNd { batch_axes: 0 } if batch_axis.axis == 0 => self.gather_nd(node, batch_axis),
            Op::Expand => {
                let sizes = entries(self.fact(node, 1)?)?;
                let entry = (batch_axis.axis + sizes.len()).checked_sub(self.fact(node, 0)?.rank()?)?;
                (sizes[entry] != ONE).then(|| self.scale(node, 1, entry))?
            }
            Op::Resize(_) => self.scale(node, 2, batch_axis.axis),
            Op::Slice => self.slice(node, batch_axis),
            _ => self.repeat_invariant_inputs(node),
        }
    }

    /// Rewrites any node that only gives its first input another shape.
    fn reshape(&mut self, node: &Node, batch_axis: BatchAxis) -> Option<Node> {
        let (old, new) = self.shapes_for_one_row(node, batch_axis)?;
        let axis = reshape::choose_axis(&mut self.proof.symbols, &old, batch_axis, &new)?;
        // A -1 is proved only if the sizes around it are known to divide.
        if matches!(node.op, Op::Reshape { .. }) && old.iter().chain(&new).any(|dim| dim.size().is_none()) {
            return self.scale(node, 1, axis);
        }
        self.literal_reshape(node, node.input(0)?, &new, axis)
    }

    /// Turns a gather along the batch axis into a gather within each row.
    fn gather(&mut self, node: &Node, batch_axis: BatchAxis) -> Option<Node> {
        let (old, new) = self.shapes_for_one_row(node, batch_axis)?;
        let axis = reshape::choose_axis(&mut self.proof.symbols, &old, batch_axis, &new)?;
        let split = self.split_off_batch(node, batch_axis, old)?;
        let inputs = vec![Some(split), node.input(1)];
        let picked = self.add(Node { op: Op::Gather { axis: batch_axis.axis as isize + 1 }, inputs, ..node.clone() });
        self.literal_reshape(node, picked.ok()?.pop()?, &new, axis)
    }

    /// Turns a `GatherNd` into one within each row. The first axis of the indices must be free for the batch.
    fn gather_nd(&mut self, node: &Node, batch_axis: BatchAxis) -> Option<Node> {
        let (old, _) = self.shapes_for_one_row(node, batch_axis)?;
        self.fact(node, 1)?.rank().filter(|&rank| rank > 1)?;
        let indices = self.repeat_for_rows(node.input(1)?, 0)?;
        let inputs = vec![Some(self.split_off_batch(node, batch_axis, old)?), Some(indices)];
        Some(Node { op: Op::GatherNd { batch_axes: 1 }, inputs, ..node.clone() })
    }

    /// Reshapes the first input, whose shape for one row is `shape`, so that the batch has an axis of its own.
    fn split_off_batch(&mut self, node: &Node, batch_axis: BatchAxis, mut shape: Vec<Dim>) -> Option<ValueId> {
        (batch_axis.outer == ONE).then(|| shape.insert(batch_axis.axis, ONE))?;
        let split = self.literal_reshape(node, node.input(0)?, &shape, batch_axis.axis)?;
        self.add(split).ok()?.pop()
    }

    /// Returns the shapes of the first input and of the output for one row. The second input must be invariant or
    /// absent.
    fn shapes_for_one_row(&mut self, node: &Node, batch_axis: BatchAxis) -> Option<(Vec<Dim>, Vec<Dim>)> {
        let mut row = self.fact(node, 0)?.clone();
        let second = if node.input(1).is_some() { Some(self.invariant(node, 1)?.clone()) } else { None };
        let symbols = &mut self.proof.symbols;
        row.shape.as_mut()?[batch_axis.axis] = symbols.ratio(&[batch_axis.size], &[self.proof.batch])?;
        let result = sizes::outputs(&node.op, &[Some(&row), second.as_ref()], symbols).ok()?.pop()?;
        row.shape.zip(result.shape)
    }

    /// Returns a node that gives `x` the fixed `shape`, except for `axis`, which takes the batch.
    fn literal_reshape(&mut self, like: &Node, x: ValueId, shape: &[Dim], axis: usize) -> Option<Node> {
        let mut sizes: Vec<_> =
            shape.iter().map(|dim| dim.value().filter(|&size| size > 0)).collect_small::<Option<_>>()?;
        sizes[axis] = -1;
        let inputs = vec![Some(x), Some(self.list(sizes))];
        Some(Node { op: Op::Reshape { allow_zero: false }, inputs, ..like.clone() })
    }

    /// A slice that runs to the end of the one row runs to the end of all.
    fn slice(&mut self, node: &Node, batch_axis: BatchAxis) -> Option<Node> {
        let mut ends = integers(self.fact(node, 2)?)?;
        let axes = self.fact(node, 3).map_or_else(|| Some((0..ends.len() as i64).collect_small()), integers)?;
        let entry =
            resolve_axes(axes, self.fact(node, 0)?.rank()?).ok()?.iter().position(|&axis| axis == batch_axis.axis)?;
        let size = self.proof.symbols.ratio(&[batch_axis.size], &[self.proof.batch])?.value()?;
        *ends.get_mut(entry).filter(|end| **end >= size)? = i64::MAX;
        Some(with_input(node, 2, Some(self.list(ends))))
    }

    /// Repeats for each row what is joined to it and cannot be broadcast, such as a class token.
    fn repeat_invariant_inputs(&mut self, node: &Node) -> Option<Node> {
        let (unbroadcast_axes, _) =
            self.proof.examine(node, |view| axes::unbroadcast_axes(view, axes::destination(view)?)).ok()?;
        let mut node = node.clone();
        for (index, axis) in unbroadcast_axes {
            node.inputs[index] = if matches!((&node.op, index), (Op::Recurrent(_), 5 | 6)) {
                // An initial state that is left out is zero. Repeating any other would cost a copy to the host.
                let state = self.fact(&node, index)?.constant()?;
                state.all_floats(|element| element == 0.0).then_some(None)?
            } else {
                Some(self.repeat_for_rows(node.input(index)?, axis)?)
            };
        }
        Some(node)
    }

    /// Broadcasts `axis` of `value` to N. Returns `None` unless `value` is invariant and that axis has size 1.
    fn repeat_for_rows(&mut self, value: ValueId, axis: usize) -> Option<ValueId> {
        let known = self.proof.value(value);
        let shape = known.fact.shape.as_ref().filter(|_| matches!(known.role, BatchRole::Invariant { .. }))?;
        let rank = (shape.get(axis) == Some(&ONE)).then_some(shape.len())?;
        let sizes = self.batch_size_among_ones(axis, rank)?;
        self.apply(Op::Expand, &[value, sizes])
    }

    /// Multiplies by N one entry of the sizes in input `index`.
    fn scale(&mut self, node: &Node, index: usize, entry: usize) -> Option<Node> {
        let parameter = self.invariant(node, index)?;
        let sizes = entries(parameter)?;
        let dtype = parameter.dtype;
        sizes.get(entry).filter(|&&size| size.is_size() && size != Dim::Fixed(0))?;
        let mut factors = self.batch_size_among_ones(entry, sizes.len())?;
        if dtype != DType::I64 {
            factors = self.apply(Op::Cast(dtype), &[factors])?;
        }
        let scaled = self.apply(Op::Binary(Binary::Mul), &[node.input(index)?, factors])?;
        Some(with_input(node, index, Some(scaled)))
    }

    /// Builds a vector of `length` ones with N at `entry`.
    fn batch_size_among_ones(&mut self, entry: usize, length: usize) -> Option<ValueId> {
        if self.batch_size.is_none() {
            let shape = self.apply(Op::Shape, &[self.sample])?;
            let first = self.list(vec![0]);
            self.batch_size = self.apply(Op::Gather { axis: 0 }, &[shape, first]);
        }
        let mut parts = vec![self.list(vec![1]); length];
        parts[entry] = self.batch_size?;
        self.apply(Op::Concat { axis: 0 }, &parts)
    }

    fn fact(&self, node: &Node, index: usize) -> Option<&Fact> {
        Some(&self.proof.value(node.input(index)?).fact)
    }

    fn invariant(&self, node: &Node, index: usize) -> Option<&Fact> {
        let known = self.proof.value(node.input(index)?);
        matches!(known.role, BatchRole::Invariant { .. }).then_some(&known.fact)
    }

    fn list(&mut self, integers: Vec<i64>) -> ValueId {
        let value = self.graph.add_constant(Tensor::vector(integers));
        self.proof.add_new_values(&self.graph);
        value
    }

    fn apply(&mut self, op: Op, inputs: &[ValueId]) -> Option<ValueId> {
        let inputs = inputs.iter().copied().map(Some).collect_small();
        self.add(Node::new("batch", op, inputs)).ok()?.pop()
    }

    /// Adds `node` with outputs of its own, and returns them.
    fn add(&mut self, mut node: Node) -> Result<Vec<ValueId>, String> {
        let outputs = self.graph.add(node.clone());
        node.outputs = outputs.map_err(|_| refusal(&node, FIXED_BATCH_SIZE))?;
        self.proof.add_new_values(&self.graph);
        self.proof.follow(&node)?;
        Ok(node.outputs)
    }
}
