//! Runs the nodes of a graph in order: picks the thread for each, fuses convolutions and elementwise operators, and
//! frees values after their last read.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::checked::CheckedOp;
use super::context::OpContext;
use super::ops::{self, OpCall, WeightCache};
use super::read_counts::ReadCounts;
use super::repetition::run_loop;
use super::value::CpuValue;
use super::workers::TIME_SLICE;
use crate::collections::CollectSmall;
use crate::error::{Result, error};
use crate::graph::{Graph, Node, Op, ValueId};
use crate::tensor::DType;
use crate::weights::Restore;

/// A graph, and what its nodes keep between runs. Several runs may use it at once.
pub struct Executor {
    pub graph: Arc<Graph>,
    /// One for each node, made when the node is packed or first runs.
    states: Vec<OnceLock<NodeState>>,
}

/// The state that a node keeps between runs.
#[derive(Default)]
pub struct NodeState {
    weight_cache: WeightCache,
    /// One for each of the operator's subgraphs.
    subgraphs: OnceLock<Vec<Executor>>,
}

impl NodeState {
    fn new(graph: &Graph, node: &Node) -> Self {
        let constant = |input: &Option<ValueId>| input.is_some_and(|value| graph.constant(value).is_some());
        let bound = |subgraph: &Arc<Graph>| Executor::new(Arc::new(subgraph.with_captures(node, graph)));
        let subgraphs = node.op.subgraphs().map(bound).collect_small::<Vec<_>>().into();
        Self { weight_cache: WeightCache::new(node.inputs.iter().map(constant).collect_small()), subgraphs }
    }

    pub fn compute(&self, cx: OpContext, checked: CheckedOp) -> Result<Vec<CpuValue>> {
        if !checked.op.has_subgraphs() {
            return checked.compute(cx, &self.weight_cache, &[]);
        }
        let subgraphs = self.subgraphs.get_or_init(|| checked.op.subgraphs().cloned().map(Executor::new).collect());
        let mut inputs: Vec<_> = checked.inputs.into_iter().flatten().collect_small();
        if let &Op::Loop { states, .. } = checked.op {
            let body = &subgraphs[0];
            return run_loop(cx, checked.op, &body.graph, states, inputs, &|inputs| body.run_whole(cx, inputs));
        }
        let condition = inputs.remove(0).first::<bool>()?;
        subgraphs[usize::from(!condition)].run_whole(cx, inputs)
    }
}

impl Executor {
    pub fn new(graph: Arc<Graph>) -> Self {
        Self { states: graph.nodes().iter().map(|_| OnceLock::new()).collect_small(), graph }
    }

    /// Packs the weights of the node at `index` if they fit in `room`, and lowers `room` by what they take.
    pub fn pack_node(&mut self, cx: OpContext, index: usize, room: &mut usize) -> Result<()> {
        let node = &self.graph.nodes()[index];
        let mut state = NodeState::new(&self.graph, node);
        for subgraph in state.subgraphs.get_mut().into_iter().flatten() {
            (0..subgraph.states.len()).try_for_each(|index| subgraph.pack_node(cx, index, room))?;
        }
        let constant = |input: &Option<ValueId>| Some(CpuValue::from(self.graph.constant((*input)?)?.clone()));
        let inputs: Vec<_> = node.inputs.iter().map(constant).collect_small();
        if ops::packing_bytes(&node.op, &inputs) > *room {
            state.weight_cache = WeightCache::default();
        } else {
            let weight_cache = &state.weight_cache;
            let pack = |cx: OpContext| ops::pack(&node.op, &OpCall { cx, inputs: &inputs, shape: &[], weight_cache });
            let is_parallel = inputs.iter().flatten().any(|input| cx.cpu_pool.is_worth_parallelizing(input.len()));
            let outcome = if is_parallel { cx.on_worker(pack) } else { pack(cx) };
            outcome.map_err(|error| node.add_context(error))?;
            *room = room.saturating_sub(weight_cache.bytes());
        }
        self.states[index] = state.into();
        Ok(())
    }

    /// If the node at `index` is a matmul whose weights are packed, returns those and the function that makes them
    /// again. The node then never reads the constant itself.
    pub fn packed_matrix(&self, index: usize) -> Option<(ValueId, Restore)> {
        let node = &self.graph.nodes()[index];
        let source = node.input(1).filter(|_| matches!(node.op, Op::MatMul { .. }))?;
        Some((source, self.states[index].get()?.weight_cache.restorer(self.graph.constant(source)?)?))
    }

    pub fn packed_bytes(&self) -> usize {
        let mut bytes = 0;
        for state in self.states.iter().filter_map(OnceLock::get) {
            bytes += state.weight_cache.bytes();
            bytes += state.subgraphs.get().into_iter().flatten().map(Self::packed_bytes).sum::<usize>();
        }
        bytes
    }

    fn run_whole(&self, cx: OpContext, inputs: Vec<CpuValue>) -> Result<Vec<CpuValue>> {
        let nodes: Vec<_> = (0..self.graph.nodes().len()).collect();
        let inputs = self.graph.inputs().iter().map(|port| port.value).zip(inputs).collect_small();
        let outputs: Vec<_> = self.graph.outputs().iter().map(|port| port.value).collect_small();
        self.run(cx, &nodes, inputs, &outputs)
    }

    /// Runs `nodes` on `inputs` and the graph's constants, and returns the values of `outputs`.
    pub fn run(
        &self,
        cx: OpContext,
        mut nodes: &[usize],
        inputs: HashMap<ValueId, CpuValue>,
        outputs: &[ValueId],
    ) -> Result<Vec<CpuValue>> {
        cx.cpu_pool.ensure_running()?;
        let reads = ReadCounts::new(&self.graph, nodes, outputs);
        let mut run = Execution { graph: &self.graph, states: &self.states, values: inputs, reads };

        while let Some(step) = run.next(cx, &mut nodes)? {
            if cx.is_on_worker() || !step.last.is_parallel {
                run.compute(cx, step)?;
                continue;
            }
            // The following nodes run on the worker too, so that a model changes threads a few times and not for each
            // layer.
            cx.on_worker(|cx| {
                let start = Instant::now();
                let _awake = cx.stay_awake();
                run.compute(cx, step)?;
                while start.elapsed() < TIME_SLICE
                    && let Some(step) = run.next(cx, &mut nodes)?
                {
                    run.compute(cx, step)?;
                }
                Ok(())
            })?;
        }
        outputs.iter().map(|&id| run.read(id)?.dequantized(cx)).collect_small()
    }
}

/// A node, and the nodes before it that are fused into it. Each has its index in the graph.
struct FusedStep<'a> {
    index: usize,
    last: CheckedOp<'a>,
    earlier: Vec<(usize, CheckedOp<'a>)>,
}

/// One run of an [`Executor`].
struct Execution<'a> {
    graph: &'a Graph,
    states: &'a [OnceLock<NodeState>],
    values: HashMap<ValueId, CpuValue>,
    reads: ReadCounts,
}

impl<'a> Execution<'a> {
    /// The last read of a value takes it, so that its buffer is free once the reader is done.
    fn read(&mut self, id: ValueId) -> Result<CpuValue> {
        let is_last = self.reads.record_read(id);
        let value = if is_last { self.values.remove(&id) } else { self.values.get(&id).cloned() };
        let value = value.or_else(|| Some(self.graph.constant(id)?.clone().into()));
        value.ok_or_else(|| error!(Internal, "value {} was neither given nor computed", id.0))
    }

    fn check(&mut self, cx: OpContext, index: usize) -> Result<CheckedOp<'a>> {
        let node = &self.graph.nodes()[index];
        let inputs: Result<_> =
            node.inputs.iter().map(|input| input.map(|id| self.read(id)).transpose()).collect_small();
        inputs.and_then(|inputs| CheckedOp::new(cx, &node.op, inputs)).map_err(|error| node.add_context(error))
    }

    /// Takes the next node off `nodes`, and with it any nodes that can be fused.
    fn next(&mut self, cx: OpContext, nodes: &mut &[usize]) -> Result<Option<FusedStep<'a>>> {
        let after_chain = nodes.len() - self.chain_length(nodes);
        let Some(&first) = nodes.split_off_first() else { return Ok(None) };
        let mut step = FusedStep { index: first, last: self.check(cx, first)?, earlier: Vec::new() };
        while let (&[index, ..], &[output]) = (*nodes, &self.graph.nodes()[step.index].outputs[..]) {
            let reader = &self.graph.nodes()[index];
            let ops = step.earlier.iter().map(|(_, layer)| layer.op).chain([step.last.op, &reader.op]);
            let is_only_reader = reader.input(0) == Some(output) && self.reads.remaining(output) == 1;
            let continues_chain = nodes.len() > after_chain;
            // A convolution gains more from the block that it starts than from computing its own input.
            let after_reader = nodes.get(1).map(|&index| &self.graph.nodes()[index].op);
            let starts_block = after_reader.is_some_and(|op| ops::is_fusable([&reader.op, op].into_iter()));
            let is_fusable = ops::is_fusable(ops) || ops::can_compute_input(&reader.op, step.last.op) && !starts_block;
            let continues_block = is_only_reader && is_fusable && step.last.is_deferrable();
            if !continues_chain && !continues_block {
                break;
            }
            *nodes = &nodes[1..];
            if matches!(reader.op, Op::Slice) {
                let slice = FusedStep { index, last: self.check(cx, index)?, earlier: Vec::new() };
                self.compute(cx, slice)?;
                continue;
            }
            self.values.insert(output, step.last.placeholder()?);
            let mut last = self.check(cx, index)?;
            last.is_parallel |= step.last.is_parallel;
            step.earlier.push((step.index, step.last));
            last.sources = [0, 1].map(|at| {
                step.earlier
                    .iter()
                    .position(|(index, _)| reader.input(at) == Some(self.graph.nodes()[*index].outputs[0]))
            });
            step.index = index;
            step.last = last;
        }
        Ok(Some(step))
    }

    /// The number of nodes at the start of `nodes` that can run as one chain: functions from `F32` to `F32`, of which
    /// only the last has a result that anything else reads. Slices of other values may lie between them, as in a gated
    /// unit, and are taken first.
    fn chain_length(&self, nodes: &[usize]) -> usize {
        let is_f32 = |value: &ValueId| self.graph.fact(*value).dtype == DType::F32;
        let mut length = 0;
        // The results so far, each with the number of its reads that are still to come.
        let mut unread: Vec<(ValueId, usize)> = Vec::new();
        for (position, &index) in nodes.iter().take(ops::MAX_CHAIN_LENGTH).enumerate() {
            let node = &self.graph.nodes()[index];
            if position > 0 && matches!(node.op, Op::Slice) && unread.iter().all(|entry| node.input(0) != Some(entry.0))
            {
                continue;
            }
            let is_link = matches!(node.op, Op::Unary(_) | Op::Binary(_)) && node.outputs.iter().all(is_f32);
            if !is_link || self.reads.remaining(node.outputs[0]) == 0 {
                break;
            }
            for (value, reads) in &mut unread {
                *reads -= node.inputs.iter().filter(|&&input| input == Some(*value)).count();
            }
            if unread.iter().all(|&(_, reads)| reads == 0) {
                length = position + 1;
            }
            unread.push((node.outputs[0], self.reads.remaining(node.outputs[0])));
        }
        length
    }

    fn state(&self, index: usize) -> &'a NodeState {
        self.states[index].get_or_init(|| NodeState::new(self.graph, &self.graph.nodes()[index]))
    }

    fn compute(&mut self, cx: OpContext, FusedStep { index, last, earlier }: FusedStep) -> Result<()> {
        let outputs = if earlier.is_empty() {
            self.state(index).compute(cx, last)
        } else {
            let earlier: Vec<_> =
                earlier.iter().map(|(index, layer)| (layer, &self.state(*index).weight_cache)).collect_small();
            last.compute(cx, &self.state(index).weight_cache, &earlier)
        };
        let node = &self.graph.nodes()[index];
        let outputs = outputs.map_err(|error| node.add_context(error))?;
        for (&id, value) in node.outputs.iter().zip(outputs) {
            if self.reads.remaining(id) > 0 {
                self.values.insert(id, value);
            }
        }
        Ok(())
    }
}
