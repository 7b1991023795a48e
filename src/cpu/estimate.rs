//! Estimates a lower bound on a run's peak working memory from its input shapes, before anything is allocated.
//!
//! The estimate leaves out the kernels' scratch memory and every size that depends on data. So a run that is refused
//! for its estimate could not have fitted. What the estimate misses is checked when it is allocated.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash, Hasher};

use super::memory::counted_bytes;
use super::ops;
use super::read_counts::ReadCounts;
use crate::collections::{CollectSmall, SortedMap};
use crate::graph::{Fact, Graph, Node, Op, Symbols, ValueId, infer};

const MAX_CACHED: usize = 1024;

pub struct MemoryEstimate {
    /// The most bytes that are in use at one time.
    pub peak_bytes: u64,
    /// The facts of the inputs and of the computed values, as far as the shape rules could follow.
    pub facts: HashMap<ValueId, Fact>,
}

impl MemoryEstimate {
    /// Estimates a run of `nodes` that takes the values in `given`, and returns the `wanted` ones.
    pub fn new(graph: &Graph, nodes: &[usize], given: HashMap<ValueId, Fact>, wanted: &[ValueId]) -> Self {
        let mut estimate = Self { peak_bytes: 0, facts: given };
        let mut reads = ReadCounts::new(graph, nodes, wanted);

        let mut symbols = Symbols::default();
        let mut buffers = SortedMap::<ValueId, u64>::new();
        let mut live_bytes = 0_u128;
        for (position, &index) in nodes.iter().enumerate() {
            let node = &graph.nodes()[index];
            let Some(outputs) = estimate.infer(graph, node, &mut symbols) else { return estimate };
            estimate.facts.extend(node.outputs.iter().copied().zip(outputs));
            let next = nodes.get(position + 1).map(|&next| &graph.nodes()[next]);
            let is_fused = next.is_some_and(|next| {
                ops::is_fusable([&node.op, &next.op].into_iter()) || ops::can_compute_input(&next.op, &node.op)
            });
            let allocates = !is_fused && estimate.allocates(graph, node);
            let output_bytes = |id: ValueId| if allocates { estimate.bytes(id) } else { 0 };
            let output_sizes: Vec<_> = node.outputs.iter().map(|&id| (id, output_bytes(id))).collect_small();
            estimate.raise_peak(live_bytes + output_sizes.iter().map(|&(_, bytes)| u128::from(bytes)).sum::<u128>());

            // A reshape or a transpose that reads its input last inherits the input's buffer.
            let mut inherited_bytes = 0;
            for (input, id) in node.inputs.iter().enumerate().filter_map(|(input, id)| Some((input, (*id)?))) {
                let freed = if reads.record_read(id) { buffers.remove(&id).unwrap_or(0) } else { 0 };
                live_bytes -= u128::from(freed);
                if input == 0 && keeps_all_elements(&node.op) {
                    inherited_bytes = freed;
                }
            }
            for (id, bytes) in output_sizes.into_iter().filter(|(id, _)| reads.remaining(*id) > 0) {
                buffers.insert(id, bytes.max(inherited_bytes));
                live_bytes += u128::from(bytes.max(inherited_bytes));
            }
        }
        // The outputs are copied out one by one, and each buffer is freed after its copy.
        let copies: u128 = wanted.iter().map(|&id| u128::from(estimate.bytes(id))).sum();
        let last_buffer = wanted.last().and_then(|id| buffers.get(id)).copied().unwrap_or(0);
        estimate.raise_peak(copies + u128::from(last_buffer));
        estimate
    }

    /// Estimates a run of the whole `graph` on inputs of these shapes.
    pub fn of_graph(graph: &Graph, shapes: &[Vec<usize>]) -> Self {
        let nodes: Vec<_> = (0..graph.nodes().len()).collect();
        let inputs = graph.inputs().iter().zip(shapes);
        let given = inputs.map(|(port, shape)| (port.value, Fact::of_shape(graph.fact(port.value).dtype, shape)));
        let wanted: Vec<_> = graph.outputs().iter().map(|port| port.value).collect_small();
        Self::new(graph, &nodes, given.collect_small(), &wanted)
    }

    /// Returns the bytes that a value counts against the budget, or 0 if its size is not known.
    pub fn bytes(&self, id: ValueId) -> u64 {
        let sized = self.facts.get(&id).and_then(|fact| Some(counted_bytes(fact.dtype, &fact.sizes()?)));
        sized.unwrap_or(0)
    }

    pub fn fact<'a>(&'a self, graph: &'a Graph, id: ValueId) -> Option<&'a Fact> {
        self.facts.get(&id).or_else(|| graph.constant(id).map(|_| graph.fact(id)))
    }

    fn raise_peak(&mut self, bytes: u128) {
        self.peak_bytes = self.peak_bytes.max(u64::try_from(bytes).unwrap_or(u64::MAX));
    }

    /// Returns `None` for an `If` or a `Loop`, whose work depends on data, and for bad inputs, which the run itself reports.
    fn infer(&self, graph: &Graph, node: &Node, symbols: &mut Symbols) -> Option<Vec<Fact>> {
        if node.op.has_subgraphs() {
            return None;
        }
        let operand = |input: &Option<ValueId>| input.map_or(Some(None), |id| self.fact(graph, id).map(Some));
        infer(&node.op, &node.inputs.iter().map(operand).collect_small::<Option<Vec<_>>>()?, symbols).ok()
    }

    /// Returns true if the outputs of `node` are sure to be new buffers, and not views of an input.
    fn allocates(&self, graph: &Graph, node: &Node) -> bool {
        let input = |index: usize| node.input(index).and_then(|id| self.fact(graph, id));
        let output = node.outputs.first().and_then(|id| self.facts.get(id));
        match node.op {
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Concat { .. } | Op::Range => true,
            Op::GatherElements { .. } | Op::GatherNd { .. } | Op::ScatterElements { .. } | Op::ScatterNd { .. } => true,
            Op::Reduce { .. } | Op::ArgExtreme { .. } | Op::CumSum { .. } | Op::TopK { .. } => true,
            Op::Softmax { .. } | Op::Normalize { .. } | Op::MatMul { .. } | Op::Attention { .. } => true,
            Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Pool { .. } | Op::Recurrent(_) => true,
            Op::Dequantize(_) | Op::QuantizeDynamic { .. } | Op::VarlenAttention { .. } => true,
            // A single index gives a view.
            Op::Gather { .. } => input(1).and_then(Fact::sizes).is_some_and(|sizes| sizes.iter().any(|&size| size > 1)),
            Op::Cast(dtype) => input(0).is_some_and(|x| x.dtype != dtype),
            // Cropping gives a view, as does leaving the size as it is.
            Op::Pad(_) | Op::Resize(_) | Op::ResizePicture(_) => {
                let sizes = input(0).and_then(Fact::sizes).zip(output.and_then(Fact::sizes));
                sizes.is_some_and(|(from, to)| from.iter().zip(to).any(|(&from, to)| to > from))
            }
            _ => false,
        }
    }
}

/// Returns true if the output of `op` is its first input under another layout, or a copy of the same size.
fn keeps_all_elements(op: &Op) -> bool {
    matches!(op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. })
}

/// A bounded cache of peaks, by a hash of the shapes that they were estimated for.
#[derive(Default)]
pub struct PeakCache(HashMap<u64, u64>);

impl PeakCache {
    pub fn get(&mut self, key: impl IntoIterator<Item = impl Hash>, estimate: impl FnOnce() -> MemoryEstimate) -> u64 {
        let mut hasher = self.0.hasher().build_hasher();
        for part in key {
            part.hash(&mut hasher);
        }
        if self.0.len() == MAX_CACHED {
            self.0.clear();
        }
        *self.0.entry(hasher.finish()).or_insert_with(|| estimate().peak_bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Binary, Unary};
    use crate::{Axis, DType, Tensor, TensorInfo};

    fn peak(build: impl Fn(&mut Graph, ValueId) -> ValueId) -> u64 {
        let mut graph = Graph::default();
        let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None)])));
        let y = build(&mut graph, x);
        graph.add_output("y", y);
        MemoryEstimate::of_graph(&graph, &[vec![2500]]).peak_bytes
    }

    #[test]
    fn a_buffer_counts_until_its_last_read_and_a_view_only_once_it_is_an_output() {
        let negate = |graph: &mut Graph, x| graph.apply("", Op::Unary(Unary::Neg), &[x]).unwrap();
        assert_eq!(peak(|graph, x| (0..5).fold(x, |x, _| negate(graph, x))), 20_000);
        let residual = |graph: &mut Graph, x| {
            let first = negate(graph, x);
            let second = negate(graph, first);
            graph.apply("", Op::Binary(Binary::Add), &[first, second]).unwrap()
        };
        assert_eq!(peak(residual), 30_000);
        let expand = |graph: &mut Graph, x| {
            let shape = graph.add_constant(Tensor::vector(vec![100_i64, 1]));
            graph.apply("", Op::Expand, &[x, shape]).unwrap()
        };
        assert_eq!(peak(expand), 1_000_000);
    }

    #[test]
    fn the_cache_is_bounded() {
        let mut cache = PeakCache::default();
        for key in 0..3 * MAX_CACHED as u64 {
            assert_eq!(cache.get([key], || MemoryEstimate { peak_bytes: key, facts: HashMap::new() }), key);
            assert!(cache.0.len() <= MAX_CACHED);
        }
    }
}
