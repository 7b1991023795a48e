//! Runs nodes in order: checks each against its shape rule, picks the thread for it, and frees values as they die.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::checked::Checked;
use super::context::Context;
use super::estimate::{MemoryEstimate, PeakCache};
use super::memory::{WorkingMemory, counted_bytes};
use super::ops::{self, Call, Packed};
use super::thread_pool::CpuPool;
use super::tiles::TilePlan;
use super::value::Value;
use crate::backend::HostMemory;
use crate::error::{Result, error};
use crate::graph::{Fact, Graph, Node, Op, ValueId};
use crate::tensor::{DType, Tensor};

/// How long a run keeps a worker before it queues again, behind the other models.
const TURN: Duration = Duration::from_millis(4);
/// Bytes of packed weights that any model may keep, on top of what its graph has to spare.
const PACKING_ROOM: usize = 128 << 20;

impl CpuPool {
    /// Computes one operator.
    ///
    /// Its outputs are allocated on the calling thread. An allocator keeps freed memory apart for each thread, so a load
    /// that had its constants folded on one worker after another would take more memory for every core.
    pub fn evaluate(&self, op: &Op, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        let memory = WorkingMemory::plain();
        let cx = Context::new(self, &memory);
        let inputs = inputs.iter().map(|input| input.clone().map(Value::from)).collect();
        let mut checked = Checked::new(cx, op, inputs)?;
        // A constant that is only rearranged stays encoded.
        let (bits, encoding) = ops::as_bits(op, &checked.inputs).unzip();
        checked.inputs = bits.unwrap_or(checked.inputs);
        let outputs = Kept::default().compute(if checked.heavy { cx.with_workers() } else { cx }, checked)?;
        let finish = |value: Value| match encoding {
            Some(encoding) if value.dtype == DType::F16 => value.to_tensor(cx)?.encoded_as(encoding),
            _ => value.to_tensor(cx),
        };
        outputs.into_iter().map(finish).collect()
    }
}

/// Runs nodes of one graph, and keeps their packed weights and working memory between runs.
///
/// The working memory counts against the budget of its [`CpuPool`].
pub struct Interpreter {
    cpu_pool: CpuPool,
    memory: Arc<WorkingMemory>,
    peaks: PeakCache,
    program: Program,
}

impl Interpreter {
    /// Packs nothing yet: a node's weights are packed when it first runs.
    pub fn new(cpu_pool: CpuPool, graph: Arc<Graph>) -> Self {
        let memory = WorkingMemory::recycling(cpu_pool.budget(), None);
        Self { cpu_pool, memory, peaks: PeakCache::default(), program: Program::new(graph) }
    }

    /// Packs the weights of each node that there is room for. The others read theirs as they are, more slowly.
    pub(super) fn packed(cpu_pool: CpuPool, graph: Arc<Graph>, memory: Arc<WorkingMemory>) -> Result<Self> {
        let mut room = graph.load_headroom_bytes().saturating_add(PACKING_ROOM);
        let mut program = Program::new(graph);
        let scratch = memory.for_packing();
        program.pack(Context::new(&cpu_pool, &scratch), &mut room)?;
        scratch.free_spares();
        Ok(Self { cpu_pool, memory, peaks: PeakCache::default(), program })
    }

    /// Runs `nodes` (indices, ascending) on `given` and the graph's constants, and returns the `wanted` values.
    ///
    /// If the budget is full, it waits for other runs to end, or for models of the CPU to be parked.
    pub fn run(&mut self, nodes: &[usize], given: Vec<(ValueId, Tensor)>, wanted: &[ValueId]) -> Result<Vec<Tensor>> {
        let mut needed = self.estimate(nodes, &given, wanted);
        loop {
            if !self.memory.try_reserve(needed) {
                self.memory.release();
                self.memory.reserve(self.cpu_pool.budget().charge_or_evict(needed)?);
            }
            let values = given.iter().map(|(id, tensor)| (*id, tensor.clone().into())).collect();
            let outputs = self.compute(nodes, values, wanted, None);
            match self.memory.end_run() {
                Some(bytes) if outputs.is_err() => needed = bytes,
                _ => return outputs,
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

    /// One attempt at a run, which never waits for memory. The caller must then end the run of the memory.
    pub(super) fn compute(
        &mut self,
        nodes: &[usize],
        given: HashMap<ValueId, Value>,
        wanted: &[ValueId],
        tiles: Option<&TilePlan>,
    ) -> Result<Vec<Tensor>> {
        let cx = Context::new(&self.cpu_pool, &self.memory);
        let mut run = |nodes: &[usize], given, wanted: &[ValueId]| self.program.run(cx, nodes, given, wanted);
        let values = match tiles {
            Some(tiles) => tiles.run(cx, given, wanted, &mut run)?,
            None => run(nodes, given, wanted)?,
        };
        let mut holds = Vec::new();
        let copy = |value: Value| {
            let bytes = counted_bytes(value.dtype, value.shape());
            if bytes > 0 {
                holds.push(self.memory.hold(bytes)?);
            }
            value.to_tensor(cx)
        };
        values.into_iter().map(copy).collect()
    }

    /// The graph's constants and their packed forms.
    pub(super) fn weight_bytes(&self) -> usize {
        self.program.graph.weight_bytes() + self.program.packed_bytes()
    }

    fn estimate(&mut self, nodes: &[usize], given: &[(ValueId, Tensor)], wanted: &[ValueId]) -> u64 {
        if !self.cpu_pool.budget().is_limited() {
            return 0;
        }
        let key = given.iter().map(|(_, tensor)| tensor.shape()).chain([nodes]);
        let facts = given.iter().map(|(id, tensor)| (*id, Fact::of_shape(tensor.dtype(), tensor.shape())));
        self.peaks.get(key, || MemoryEstimate::new(&self.program.graph, nodes, facts.collect(), wanted))
    }
}

struct Program {
    graph: Arc<Graph>,
    /// By node.
    kept: HashMap<usize, Kept>,
}

/// What a node keeps between runs.
#[derive(Default)]
struct Kept {
    packed: Packed,
    /// For `If`: the branch for false, and the one for true.
    branches: Option<Box<[Program; 2]>>,
}

impl Kept {
    fn new(graph: &Graph, node: &Node) -> Self {
        let constant = |input: &Option<ValueId>| input.is_some_and(|value| graph.constant(value).is_some());
        let bound = |branch: &Arc<Graph>| {
            let captures = node.inputs[1..].iter().flatten().map(|&value| graph.constant(value));
            Program::new(Arc::new(branch.with_captures(captures)))
        };
        let branches = match &node.op {
            Op::If { then, otherwise } => Some(Box::new([otherwise, then].map(bound))),
            _ => None,
        };
        Self { packed: Packed::new(node.inputs.iter().map(constant).collect()), branches }
    }

    fn compute(&mut self, cx: Context, checked: Checked) -> Result<Vec<Value>> {
        let Op::If { then, otherwise } = checked.op else { return checked.compute(cx, &self.packed, &[]) };
        let mut inputs = checked.inputs.into_iter().flatten();
        let condition = inputs.next().map(|value| value.first::<bool>()).transpose()?;
        self.branches(then, otherwise)[usize::from(condition == Some(true))].run_whole(cx, inputs)
    }

    fn branches(&mut self, then: &Arc<Graph>, otherwise: &Arc<Graph>) -> &mut [Program; 2] {
        self.branches.get_or_insert_with(|| Box::new([otherwise, then].map(|graph| Program::new(graph.clone()))))
    }
}

impl Program {
    fn new(graph: Arc<Graph>) -> Self {
        Self { graph, kept: HashMap::new() }
    }

    fn pack(&mut self, cx: Context, room: &mut usize) -> Result<()> {
        for (index, node) in self.graph.nodes().iter().enumerate() {
            let kept = self.kept.entry(index).or_insert_with(|| Kept::new(&self.graph, node));
            if let Op::If { then, otherwise } = &node.op {
                kept.branches(then, otherwise).iter_mut().try_for_each(|branch| branch.pack(cx, room))?;
            }
            let constant = |input: &Option<ValueId>| Some(Value::from(self.graph.constant((*input)?)?.clone()));
            let inputs: Vec<_> = node.inputs.iter().map(constant).collect();
            if ops::packing_bytes(&node.op, &inputs) > *room {
                kept.packed = Packed::default();
                continue;
            }
            let pack =
                |cx: Context| ops::pack(&node.op, &Call { cx, inputs: &inputs, shape: &[], packed: &kept.packed });
            let heavy = inputs.iter().flatten().any(|input| cx.cpu_pool.is_heavy(input.len()));
            if heavy { cx.hop(pack) } else { pack(cx) }.map_err(|error| node.add_context(error))?;
            *room = room.saturating_sub(kept.packed.bytes());
        }
        Ok(())
    }

    fn packed_bytes(&self) -> usize {
        let branches = self.kept.values().flat_map(|kept| kept.branches.iter().flat_map(|branches| branches.iter()));
        self.kept.values().map(|kept| kept.packed.bytes()).chain(branches.map(Self::packed_bytes)).sum()
    }

    fn run_whole(&mut self, cx: Context, inputs: impl Iterator<Item = Value>) -> Result<Vec<Value>> {
        let nodes: Vec<_> = (0..self.graph.nodes().len()).collect();
        let given = self.graph.inputs().iter().map(|port| port.value).zip(inputs).collect();
        let wanted: Vec<_> = self.graph.outputs().iter().map(|port| port.value).collect();
        self.run(cx, &nodes, given, &wanted)
    }

    fn run(
        &mut self,
        cx: Context,
        mut nodes: &[usize],
        given: HashMap<ValueId, Value>,
        wanted: &[ValueId],
    ) -> Result<Vec<Value>> {
        cx.cpu_pool.ensure_running()?;
        let mut run = Run { graph: &self.graph, kept: &mut self.kept, values: given, reads: HashMap::new() };
        let operands = nodes.iter().flat_map(|&index| self.graph.nodes()[index].inputs.iter().flatten());
        operands.chain(wanted).for_each(|&id| *run.reads.entry(id).or_default() += 1);

        while let Some(step) = run.next(cx, &mut nodes)? {
            if cx.is_on_worker() || !step.last.heavy {
                run.compute(cx, step)?;
                continue;
            }
            // The nodes that follow come along, so that a model pays for a few hops and not for one a layer.
            cx.hop(|cx| {
                let start = Instant::now();
                let _awake = cx.cpu_pool.stay_awake();
                run.compute(cx, step)?;
                while start.elapsed() < TURN
                    && let Some(step) = run.next(cx, &mut nodes)?
                {
                    run.compute(cx, step)?;
                }
                Ok(())
            })?;
        }
        wanted.iter().map(|&id| run.read(id)).collect()
    }
}

/// A node, and any layers before it that are computed along with it, each with its index.
struct Step<'a> {
    index: usize,
    last: Checked<'a>,
    earlier: Vec<(usize, Checked<'a>)>,
}

/// One run of a program.
struct Run<'a> {
    graph: &'a Graph,
    kept: &'a mut HashMap<usize, Kept>,
    values: HashMap<ValueId, Value>,
    /// How many reads of each value are still to come.
    reads: HashMap<ValueId, usize>,
}

impl<'a> Run<'a> {
    /// The last read of a value takes it, so that its buffer is free once the reader is done.
    fn read(&mut self, id: ValueId) -> Result<Value> {
        let left = self.reads.entry(id).or_insert(1);
        *left -= 1;
        let value = if *left == 0 { self.values.remove(&id) } else { self.values.get(&id).cloned() };
        let value = value.or_else(|| Some(self.graph.constant(id)?.clone().into()));
        value.ok_or_else(|| error!(Internal, "value {} was neither given nor computed", id.0))
    }

    fn check(&mut self, cx: Context, index: usize) -> Result<Checked<'a>> {
        let node = &self.graph.nodes()[index];
        let inputs: Result<_> = node.inputs.iter().map(|input| input.map(|id| self.read(id)).transpose()).collect();
        inputs.and_then(|inputs| Checked::new(cx, &node.op, inputs)).map_err(|error| node.add_context(error))
    }

    /// Takes the next step off `nodes`.
    fn next(&mut self, cx: Context, nodes: &mut &[usize]) -> Result<Option<Step<'a>>> {
        let Some(&first) = nodes.split_off_first() else { return Ok(None) };
        let mut step = Step { index: first, last: self.check(cx, first)?, earlier: Vec::new() };
        while let (&[index, ..], &[output]) = (*nodes, &self.graph.nodes()[step.index].outputs[..]) {
            let reader = &self.graph.nodes()[index];
            let ops = step.earlier.iter().map(|it| it.1.op).chain([step.last.op, &reader.op]);
            let joins = ops::is_block(ops) && reader.inputs[0] == Some(output) && self.reads[&output] == 1;
            let Some(stand_in) = (if joins { step.last.stand_in()? } else { None }) else { break };
            self.values.insert(output, stand_in);
            let mut last = self.check(cx, index)?;
            last.heavy |= step.last.heavy;
            step.earlier.push((step.index, step.last));
            step.index = index;
            step.last = last;
            *nodes = &nodes[1..];
        }
        Ok(Some(step))
    }

    fn kept(&mut self, index: usize) -> &mut Kept {
        self.kept.entry(index).or_insert_with(|| Kept::new(self.graph, &self.graph.nodes()[index]))
    }

    fn compute(&mut self, cx: Context, Step { index, last, earlier }: Step) -> Result<()> {
        let outputs = if earlier.is_empty() {
            self.kept(index).compute(cx, last)
        } else {
            for index in earlier.iter().map(|it| it.0).chain([index]) {
                self.kept(index);
            }
            let earlier = Vec::from_iter(earlier.iter().map(|(index, layer)| (layer, &self.kept[index].packed)));
            last.compute(cx, &self.kept[&index].packed, &earlier)
        };
        let node = &self.graph.nodes()[index];
        let outputs = outputs.map_err(|error| node.add_context(error))?;
        self.values.extend(node.outputs.iter().copied().zip(outputs).filter(|(id, _)| self.reads.contains_key(id)));
        Ok(())
    }
}
