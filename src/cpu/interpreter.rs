//! Runs a graph, or some of its nodes, on the CPU and within the memory budget.

use std::collections::HashMap;
use std::sync::Arc;

use super::context::OpContext;
use super::estimate::{MemoryEstimate, PeakCache};
use super::executor::Executor;
use super::memory::{WorkingMemory, counted_bytes};
use super::read_counts::ReadCounts;
use super::thread_pool::CpuPool;
use super::tiles::TilePlan;
use super::value::CpuValue;
use crate::backend::{BatchedInput, HostMemory, RunControl};
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Fact, Graph, ValueId};
use crate::process::return_freed_memory;
use crate::tensor::Tensor;
use crate::weights::{OnRepack, PackedModel};

/// Any model may keep this many bytes of packed weights, on top of its graph's headroom.
const PACKING_ALLOWANCE: usize = 128 << 20;
/// Each stripping copies the graph, so it waits for this many bytes of weights.
const STRIPPED_AT_ONCE: usize = 4 << 20;

/// Runs nodes of one graph, and keeps their packed weights and working memory between runs.
///
/// The working memory counts against the budget of its [`CpuPool`].
pub struct Interpreter {
    cpu_pool: CpuPool,
    memory: Arc<WorkingMemory>,
    peaks: PeakCache,
    executor: Arc<Executor>,
}

impl Interpreter {
    /// Creates an interpreter that packs a node's weights when the node first runs.
    pub fn new(cpu_pool: CpuPool, graph: Arc<Graph>) -> Self {
        let memory = WorkingMemory::recycling(cpu_pool.budget(), None);
        Self { cpu_pool, memory, peaks: PeakCache::default(), executor: Arc::new(Executor::new(graph)) }
    }

    /// Creates an interpreter, and packs the weights of each node that there is room for. The other nodes read their
    /// weights as they are, more slowly.
    ///
    /// A matrix that only one matmul reads is then stripped from `model`, so that the host holds it once.
    pub(super) fn packed(
        cpu_pool: CpuPool,
        model: &mut PackedModel,
        memory: Arc<WorkingMemory>,
        on_repack: OnRepack,
    ) -> Result<Self> {
        let mut executor = Executor::new(model.stripped_graph().clone());
        let mut room = executor.graph.load_headroom_bytes().saturating_add(PACKING_ALLOWANCE);
        let nodes: Vec<_> = (0..executor.graph.nodes().len()).collect();
        let outputs: Vec<_> = executor.graph.outputs().iter().map(|port| port.value).collect_small();
        let reads = ReadCounts::new(&executor.graph, &nodes, &outputs);
        let scratch = memory.for_packing();
        let mut held_twice = Vec::new();
        let mut bytes_held_twice = 0;
        for &index in &nodes {
            executor.pack_node(OpContext::new(&cpu_pool, &scratch), index, &mut room)?;
            if let Some((source, restore)) =
                executor.packed_matrix(index).filter(|packed| reads.remaining(packed.0) == 1)
            {
                bytes_held_twice += executor.graph.constant(source).map_or(0, |matrix| matrix.as_bytes().len());
                held_twice.push((source, restore));
            }
            if bytes_held_twice >= STRIPPED_AT_ONCE || (bytes_held_twice > 0 && index + 1 == nodes.len()) {
                model.strip_restorable(std::mem::take(&mut held_twice));
                executor.graph = model.stripped_graph().clone();
                on_repack(model.clone());
                return_freed_memory();
                bytes_held_twice = 0;
            }
        }
        scratch.free_spares();
        Ok(Self { cpu_pool, memory, peaks: PeakCache::default(), executor: Arc::new(executor) })
    }

    /// Returns an interpreter that shares the weights of this one, and can run at the same time in another `memory`.
    pub(super) fn with_memory(&self, memory: Arc<WorkingMemory>) -> Self {
        Self { cpu_pool: self.cpu_pool.clone(), memory, peaks: PeakCache::default(), executor: self.executor.clone() }
    }

    /// Runs `nodes` (indices, ascending) on `inputs` and the graph's constants, and returns the values of `outputs`.
    ///
    /// If the budget is full, this waits for other runs to end, or for models on the CPU to be parked.
    pub fn run(
        &mut self,
        nodes: &[usize],
        inputs: Vec<(ValueId, Tensor)>,
        outputs: &[ValueId],
        control: &RunControl,
    ) -> Result<Vec<Tensor>> {
        let mut needed = self.estimate(nodes, &inputs, outputs);
        loop {
            if !self.memory.try_reserve(needed) {
                self.memory.release();
                self.memory.reserve(self.cpu_pool.budget().charge_or_evict(needed)?);
            }
            let values = inputs.iter().map(|(id, tensor)| (*id, tensor.clone().into())).collect_small();
            let result = self.compute(nodes, values, outputs, None, control);
            match self.memory.end_run() {
                Some(bytes) if result.is_err() => needed = bytes,
                _ => return result,
            }
        }
    }

    /// Gives the working memory back to the system.
    pub fn trim(&mut self) {
        self.memory.trim();
    }

    pub fn host_memory(&self) -> HostMemory {
        HostMemory::read(self.memory.gauge())
    }

    /// Makes one attempt at a run of the whole graph. The caller must then call [`WorkingMemory::end_run`].
    pub(super) fn compute_batch(
        &self,
        inputs: &[BatchedInput],
        tiles: Option<&TilePlan>,
        control: &RunControl,
    ) -> Result<Vec<Tensor>> {
        let graph = &self.executor.graph;
        let merged = inputs.iter().filter(|input| input.pieces().len() > 1);
        let merged_bytes = merged.map(|input| counted_bytes(input.pieces()[0].dtype(), input.shape())).sum();
        let _merged = self.memory.charge_scratch(merged_bytes)?;
        let inputs =
            graph.inputs().iter().zip(inputs).map(|(port, input)| Ok((port.value, input.clone().join()?.into())));
        let nodes: Vec<_> = (0..graph.nodes().len()).collect();
        let outputs: Vec<_> = graph.outputs().iter().map(|port| port.value).collect_small();
        self.compute(&nodes, inputs.collect::<Result<_>>()?, &outputs, tiles, control)
    }

    /// Makes one attempt at a run, and never waits for memory.
    fn compute(
        &self,
        nodes: &[usize],
        inputs: HashMap<ValueId, CpuValue>,
        outputs: &[ValueId],
        tiles: Option<&TilePlan>,
        control: &RunControl,
    ) -> Result<Vec<Tensor>> {
        let _computing = self.cpu_pool.preemption().begin_run(control.priority);
        let cx = OpContext::new(&self.cpu_pool, &self.memory).in_run(control);
        let mut run = |nodes: &[usize], inputs, outputs: &[ValueId]| self.executor.run(cx, nodes, inputs, outputs);
        let values = match tiles {
            Some(tiles) => tiles.run(cx, inputs, outputs, &mut run)?,
            None => run(nodes, inputs, outputs)?,
        };
        let mut charges = Vec::new();
        let copy = |value: CpuValue| {
            let bytes = counted_bytes(value.dtype, value.shape());
            if bytes > 0 {
                charges.push(self.memory.charge_scratch(bytes)?);
            }
            value.to_tensor(cx)
        };
        values.into_iter().map(copy).collect_small()
    }

    /// Returns the size of the graph's constants and their packed forms.
    pub(super) fn weight_bytes(&self) -> usize {
        self.executor.graph.weight_bytes() + self.executor.packed_bytes()
    }

    fn estimate(&mut self, nodes: &[usize], inputs: &[(ValueId, Tensor)], outputs: &[ValueId]) -> u64 {
        if !self.cpu_pool.budget().is_limited() {
            return 0;
        }
        let key = inputs.iter().map(|(_, tensor)| tensor.shape()).chain([nodes]);
        let facts = inputs.iter().map(|(id, tensor)| (*id, Fact::of_shape(tensor.dtype(), tensor.shape())));
        self.peaks.get(key, || MemoryEstimate::new(&self.executor.graph, nodes, facts.collect_small(), outputs))
    }
}
