//! Copies an export for one row into a graph for any number.
//!
//! Every change here leaves the run of one row as it was, and is shape arithmetic or a view, which cost no kernel. It
//! need not be right for more rows: the proof follows each node of the copy.

use super::proof::{Proof, refusal};
use super::sizes::{self, ONE, entries, integers};
use super::step::{FIXES, Place, Role};
use super::{axes, reshape};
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

    let mut copy = Rebatcher { proof: Proof::new(&graph, stacked, evaluate), graph, sample, count: None };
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
    proof: Proof<'a>,
    /// A stacked input.
    sample: ValueId,
    /// The vector `[N]`, once something has needed it.
    count: Option<ValueId>,
}

impl Rebatcher<'_> {
    /// What should stand for `node`, if not itself.
    fn revise(&mut self, node: &Node) -> Option<Node> {
        if let Op::Random { seed: None } = node.op {
            return (entries(self.fact(node, 0)?)?.first() == Some(&ONE)).then(|| self.scale(node, 0, 0))?;
        }
        let Role::Stacked(place, _) = self.proof.value(node.input(0)?).role else { return self.widen(node) };
        let is_whole_axis = place.size == self.proof.batch;
        match node.op {
            Op::Reshape { .. } => self.reshape(node, place),
            Op::Unsqueeze if !is_whole_axis => self.reshape(node, place),
            Op::Squeeze if self.proof.examine(node, |step| axes::destination(step)).is_err() => {
                self.reshape(node, place)
            }
            Op::Gather { axis } if resolve_axis(axis as i64, self.fact(node, 0)?.rank()?) == Ok(place.axis) => {
                self.gather(node, place)
            }
            Op::GatherNd { batch_axes: 0 } if place.axis == 0 => self.gather_nd(node, place),
            Op::Expand => {
                let sizes = entries(self.fact(node, 1)?)?;
                let entry = (place.axis + sizes.len()).checked_sub(self.fact(node, 0)?.rank()?)?;
                (sizes[entry] != ONE).then(|| self.scale(node, 1, entry))?
            }
            Op::Resize(_) => self.scale(node, 2, place.axis),
            Op::Slice => self.slice(node, place),
            _ => self.widen(node),
        }
    }

    /// For any node that only gives its first input another shape.
    fn reshape(&mut self, node: &Node, place: Place) -> Option<Node> {
        let (old, new) = self.shapes_for_one_row(node, place)?;
        let axis = reshape::choose_axis(&mut self.proof.symbols, &old, place, &new)?;
        // A -1 is proved only if the sizes around it are known to divide.
        if matches!(node.op, Op::Reshape { .. }) && old.iter().chain(&new).any(|dim| dim.size().is_none()) {
            return self.scale(node, 1, axis);
        }
        self.literal_reshape(node, node.input(0)?, &new, axis)
    }

    /// Picks along the axis that holds the batch become picks within each row.
    fn gather(&mut self, node: &Node, place: Place) -> Option<Node> {
        let (old, new) = self.shapes_for_one_row(node, place)?;
        let axis = reshape::choose_axis(&mut self.proof.symbols, &old, place, &new)?;
        let split = self.split_off_batch(node, place, old)?;
        let inputs = vec![Some(split), node.input(1)];
        let picked = self.add(Node { op: Op::Gather { axis: place.axis as isize + 1 }, inputs, ..node.clone() });
        self.literal_reshape(node, picked.ok()?.pop()?, &new, axis)
    }

    /// The same for picks by coordinates, whose first axis must be free for the batch.
    fn gather_nd(&mut self, node: &Node, place: Place) -> Option<Node> {
        let (old, _) = self.shapes_for_one_row(node, place)?;
        self.fact(node, 1)?.rank().filter(|&rank| rank > 1)?;
        let indices = self.repeat_for_rows(node.input(1)?, 0)?;
        let inputs = vec![Some(self.split_off_batch(node, place, old)?), Some(indices)];
        Some(Node { op: Op::GatherNd { batch_axes: 1 }, inputs, ..node.clone() })
    }

    /// The first input, whose shape for one row is `shape`, with the batch on an axis of its own.
    fn split_off_batch(&mut self, node: &Node, place: Place, mut shape: Vec<Dim>) -> Option<ValueId> {
        (place.outer == ONE).then(|| shape.insert(place.axis, ONE))?;
        let split = self.literal_reshape(node, node.input(0)?, &shape, place.axis)?;
        self.add(split).ok()?.pop()
    }

    /// The shapes of the first input and of the output. `None` unless the second input is shared or absent.
    fn shapes_for_one_row(&mut self, node: &Node, place: Place) -> Option<(Vec<Dim>, Vec<Dim>)> {
        let mut row = self.fact(node, 0)?.clone();
        let second = if node.input(1).is_some() { Some(self.shared(node, 1)?.clone()) } else { None };
        let symbols = &mut self.proof.symbols;
        row.shape.as_mut()?[place.axis] = symbols.ratio(&[place.size], &[self.proof.batch])?;
        let result = sizes::outputs(&node.op, &[Some(&row), second.as_ref()], symbols).ok()?.pop()?;
        row.shape.zip(result.shape)
    }

    /// A node that gives `x` the fixed `shape`, but for `axis`, which takes the batch.
    fn literal_reshape(&mut self, like: &Node, x: ValueId, shape: &[Dim], axis: usize) -> Option<Node> {
        let mut sizes: Vec<_> =
            shape.iter().map(|dim| dim.value().filter(|&size| size > 0)).collect_small::<Option<_>>()?;
        sizes[axis] = -1;
        let inputs = vec![Some(x), Some(self.list(sizes))];
        Some(Node { op: Op::Reshape { allow_zero: false }, inputs, ..like.clone() })
    }

    /// A slice that runs to the end of the one row runs to the end of all.
    fn slice(&mut self, node: &Node, place: Place) -> Option<Node> {
        let mut ends = integers(self.fact(node, 2)?)?;
        let axes = self.fact(node, 3).map_or_else(|| Some((0..ends.len() as i64).collect_small()), integers)?;
        let entry =
            resolve_axes(axes, self.fact(node, 0)?.rank()?).ok()?.iter().position(|&axis| axis == place.axis)?;
        let size = self.proof.symbols.ratio(&[place.size], &[self.proof.batch])?.value()?;
        *ends.get_mut(entry).filter(|end| **end >= size)? = i64::MAX;
        Some(with_input(node, 2, Some(self.list(ends))))
    }

    /// Repeats for each row what is joined to it and cannot be broadcast, such as a class token.
    fn widen(&mut self, node: &Node) -> Option<Node> {
        let (misfits, _) = self.proof.examine(node, |step| axes::misfits(step, axes::destination(step)?)).ok()?;
        let mut node = node.clone();
        for (index, axis) in misfits {
            node.inputs[index] = if matches!((&node.op, index), (Op::Recurrent(_), 5 | 6)) {
                // A first state that is left out is zero. To repeat any other would cost a copy to the host.
                let state = self.fact(&node, index)?.constant()?;
                state.all_floats(|element| element == 0.0).then_some(None)?
            } else {
                Some(self.repeat_for_rows(node.input(index)?, axis)?)
            };
        }
        Some(node)
    }

    /// `None` unless `value` is shared, and `axis` has size 1.
    fn repeat_for_rows(&mut self, value: ValueId, axis: usize) -> Option<ValueId> {
        let known = self.proof.value(value);
        let shape = known.fact.shape.as_ref().filter(|_| matches!(known.role, Role::Shared { .. }))?;
        let rank = (shape.get(axis) == Some(&ONE)).then_some(shape.len())?;
        let sizes = self.count_among_ones(axis, rank)?;
        self.apply(Op::Expand, &[value, sizes])
    }

    /// Multiplies by N one entry of the sizes in input `index`.
    fn scale(&mut self, node: &Node, index: usize, entry: usize) -> Option<Node> {
        let parameter = self.shared(node, index)?;
        let sizes = entries(parameter)?;
        let dtype = parameter.dtype;
        sizes.get(entry).filter(|&&size| size.is_size() && size != Dim::Fixed(0))?;
        let mut factors = self.count_among_ones(entry, sizes.len())?;
        if dtype != DType::I64 {
            factors = self.apply(Op::Cast(dtype), &[factors])?;
        }
        let scaled = self.apply(Op::Binary(Binary::Mul), &[node.input(index)?, factors])?;
        Some(with_input(node, index, Some(scaled)))
    }

    /// A vector of `length` with N at `entry`.
    fn count_among_ones(&mut self, entry: usize, length: usize) -> Option<ValueId> {
        if self.count.is_none() {
            let shape = self.apply(Op::Shape, &[self.sample])?;
            let first = self.list(vec![0]);
            self.count = self.apply(Op::Gather { axis: 0 }, &[shape, first]);
        }
        let mut parts = vec![self.list(vec![1]); length];
        parts[entry] = self.count?;
        self.apply(Op::Concat { axis: 0 }, &parts)
    }

    fn fact(&self, node: &Node, index: usize) -> Option<&Fact> {
        Some(&self.proof.value(node.input(index)?).fact)
    }

    fn shared(&self, node: &Node, index: usize) -> Option<&Fact> {
        let known = self.proof.value(node.input(index)?);
        matches!(known.role, Role::Shared { .. }).then_some(&known.fact)
    }

    fn list(&mut self, integers: Vec<i64>) -> ValueId {
        let value = self.graph.add_constant(Tensor::vector(integers));
        self.proof.catch_up(&self.graph);
        value
    }

    fn apply(&mut self, op: Op, inputs: &[ValueId]) -> Option<ValueId> {
        let inputs = inputs.iter().copied().map(Some).collect_small();
        self.add(Node::new("batch", op, inputs)).ok()?.pop()
    }

    /// Adds `node` with outputs of its own, and returns them.
    fn add(&mut self, mut node: Node) -> Result<Vec<ValueId>, String> {
        let outputs = self.graph.add(node.clone());
        node.outputs = outputs.map_err(|_| refusal(&node, FIXES))?;
        self.proof.catch_up(&self.graph);
        self.proof.follow(&node)?;
        Ok(node.outputs)
    }
}
