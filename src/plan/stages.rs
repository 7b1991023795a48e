//! Cuts a run into stages where data decides a shape, a branch or a number of steps.
//!
//! A node that waits for such data is deferred, with all that depends on it. Once the stage has run, the host has what the
//! deferred nodes read, and the next stage is planned for those shapes and numbers. Only a node that leads to a GEMM is
//! deferred. The rest, such as the lookups behind a detector's non-maximum suppression, take less time on the CPU.

use std::sync::Arc;

use super::node_builder::NodeContext;
use super::walk::GraphWalker;
use crate::collections::{CollectSmall, sort};
use crate::error::Result;
use crate::graph::{Binary, Dim, Fact, Graph, Node, Op, ValueId};
use crate::tensor::{DType, Tensor};

/// The last stage leaves to the CPU what would need another. Each stage's planning goes through the whole graph.
const MAX_STAGES: usize = 16;
/// A plan is made for the contents of a list of integers only if the graph fixes its length at this or less.
const MAX_CONTROL_ELEMENTS: usize = 64;
const MAX_GUESSED_NUMBERS: usize = 4;

/// All that the plan of one stage depends on.
#[derive(Clone, Debug, PartialEq)]
pub struct Stage {
    number: usize,
    /// The indices of the nodes that have not run, in ascending order.
    pub(super) nodes: Arc<[usize]>,
    /// The values that those nodes read from the host, with their shapes, and some with their contents.
    pub(super) inputs: Vec<(ValueId, Fact)>,
}

/// The stage after a plan, as far as it is known before that plan has run.
#[derive(Debug)]
pub struct NextStage {
    number: usize,
    nodes: Arc<[usize]>,
    inputs: Vec<StageInput>,
}

#[derive(Debug)]
struct StageInput {
    value: ValueId,
    fact: Fact,
    /// Set if the next stage is planned for the value's contents, and not only for its shape.
    is_control: bool,
}

/// The nodes that one planning pass leaves to the next stage.
pub(super) struct Deferral {
    stage_number: usize,
    /// By node: whether the node, or one that depends on it, is or holds a GEMM.
    leads_to_gemm: Vec<bool>,
    /// By value: whether a deferred node computes it.
    is_deferred: Vec<bool>,
    nodes: Vec<usize>,
}

impl Stage {
    /// The first stage of a run on inputs of `shapes`.
    pub fn first(graph: &Graph, shapes: &[Vec<usize>]) -> Self {
        let inputs = graph.inputs().iter().zip(shapes);
        let inputs = inputs.map(|(port, shape)| (port.value, Fact::of_shape(port.info.dtype(), shape)));
        Self { number: 0, nodes: (0..graph.nodes().len()).collect(), inputs: inputs.collect_small() }
    }
}

impl NextStage {
    pub fn reads(&self, value: ValueId) -> bool {
        self.inputs.iter().any(|input| input.value == value)
    }

    /// The stage that follows from the tensors that the host has by now.
    pub fn resolve(&self, on_host: &dyn Fn(ValueId) -> Result<Tensor>) -> Result<Stage> {
        self.with_facts(&|input| {
            let tensor = on_host(input.value)?;
            Ok(if input.is_control {
                Fact::of_constant(tensor)
            } else {
                Fact::of_shape(tensor.dtype(), tensor.shape())
            })
        })
    }

    /// Stages that might follow, for compiling ahead. Each unknown size is `size`. So is each integer at first, and then
    /// it is each number that the graph compares one with. A condition has both its values.
    pub fn guesses(&self, graph: &Graph, size: usize) -> Vec<Stage> {
        let is_control = |value| self.inputs.iter().any(|input| input.value == value && input.is_control);
        let mut numbers = vec![size as i64];
        for node in self.nodes.iter().map(|&index| &graph.nodes()[index]) {
            if let (Op::Binary(Binary::Equal), &[Some(a), Some(b)]) = (&node.op, &node.inputs[..])
                && let Some(number) = graph.constant(b).filter(|number| number.len() == 1 && is_control(a))
            {
                numbers.extend(number.to_i64s().unwrap_or_default());
            }
        }
        numbers.truncate(MAX_GUESSED_NUMBERS);
        if self.inputs.iter().any(|input| input.is_control && input.fact.dtype == DType::Bool) {
            numbers.push(0);
        }
        numbers.iter().filter_map(|&number| self.with_facts(&|input| input.guess(size, number)).ok()).collect_small()
    }

    fn with_facts(&self, fact_of: &dyn Fn(&StageInput) -> Result<Fact>) -> Result<Stage> {
        let inputs = self.inputs.iter().map(|input| Ok((input.value, fact_of(input)?))).collect_small::<Result<_>>()?;
        Ok(Stage { number: self.number, nodes: self.nodes.clone(), inputs })
    }
}

impl StageInput {
    fn guess(&self, size: usize, number: i64) -> Result<Fact> {
        let Fact { dtype, shape, .. } = &self.fact;
        let guess_size = |dim: &Dim| dim.size().unwrap_or(size);
        let shape: Vec<_> = shape.iter().flatten().map(guess_size).collect_small();
        if !self.is_control {
            return Ok(Fact::of_shape(*dtype, &shape));
        }
        let element = match dtype {
            _ if self.fact.constant().is_some() => return Ok(self.fact.clone()),
            DType::Bool => Tensor::scalar(number != 0),
            DType::I64 => Tensor::scalar(number),
            DType::I32 => Tensor::scalar(number as i32),
            _ => Tensor::scalar(1.0_f32),
        };
        let count = shape.iter().product::<usize>().min(MAX_CONTROL_ELEMENTS);
        Tensor::from_bytes(*dtype, shape, &element.as_bytes().repeat(count)).map(Fact::of_constant)
    }
}

impl Deferral {
    pub fn new(graph: &Graph, stage: &Stage) -> Self {
        let mut leads_to_gemm = vec![false; graph.nodes().len()];
        let mut feeds_gemm = vec![false; graph.facts().len()];
        for &index in stage.nodes.iter().rev() {
            let node = &graph.nodes()[index];
            leads_to_gemm[index] = holds_gemm(&node.op) || node.outputs.iter().any(|output| feeds_gemm[output.0]);
            for input in node.inputs.iter().flatten() {
                feeds_gemm[input.0] |= leads_to_gemm[index];
            }
        }
        let is_deferred = vec![false; graph.facts().len()];
        Self { stage_number: stage.number, leads_to_gemm, is_deferred, nodes: Vec::new() }
    }

    /// Says whether the node at `index` should wait for the next stage, if it needs data that this one computes.
    pub fn is_worth_a_stage(&self, index: usize) -> bool {
        self.leads_to_gemm[index] && self.stage_number + 1 < MAX_STAGES
    }

    pub fn waits_for_deferred(&self, node: &Node) -> bool {
        node.inputs.iter().flatten().any(|input| self.is_deferred[input.0])
    }

    pub fn defer(&mut self, index: usize, node: &Node) {
        self.nodes.push(index);
        for output in &node.outputs {
            self.is_deferred[output.0] = true;
        }
    }

    /// Says whether a request's own numbers decide a shape or a branch, as a sample rate may. The first stage is then
    /// left empty, so that those numbers need no trip to the device.
    pub fn is_controlled_by_inputs(&self, graph: &Graph, stage: &Stage) -> bool {
        stage.number == 0 && {
            let controls = self.find_controls(graph, &stage.nodes);
            stage.inputs.iter().any(|(value, _)| controls[value.0] && is_short_list(graph.fact(*value)))
        }
    }

    /// Marks by value what `nodes` need the contents of: their control inputs, and the short lists of integers that those
    /// are computed from.
    fn find_controls(&self, graph: &Graph, nodes: &[usize]) -> Vec<bool> {
        let mut controls = vec![false; graph.facts().len()];
        for &index in nodes.iter().rev() {
            let node = &graph.nodes()[index];
            let passes_on = !matches!(node.op, Op::Shape) && node.outputs.iter().any(|output| controls[output.0]);
            for (at, input) in node.inputs.iter().enumerate() {
                let Some(input) = input else { continue };
                controls[input.0] |= self.leads_to_gemm[index] && node.op.is_control(at);
                controls[input.0] |= passes_on && is_short_list(graph.fact(*input));
            }
        }
        controls
    }
}

impl GraphWalker<'_> {
    /// Brings to the host what the deferred nodes read, and describes their stage.
    pub(super) fn hand_over_to_next_stage(&mut self) -> Result<()> {
        let graph = self.scope.graph;
        let deferral = &self.deferral;
        if deferral.nodes.is_empty() {
            return Ok(());
        }
        let controls = deferral.find_controls(graph, &deferral.nodes);
        let read = deferral.nodes.iter().flat_map(|&index| graph.nodes()[index].inputs.iter().flatten().copied());
        let mut values: Vec<_> =
            read.filter(|&value| !deferral.is_deferred[value.0] && graph.constant(value).is_none()).collect_small();
        sort(&mut values);
        values.dedup();

        let cx = NodeContext { label: "the end of a stage".into(), config: self.config };
        let mut inputs = Vec::new();
        for value in values {
            self.bring_to_host(&cx, value).map_err(|error| error.context(&cx.label))?;
            self.keep_until(value, usize::MAX);
            let fact = self.scope.values[value.0].fact.clone();
            inputs.push(StageInput { value, fact, is_control: controls[value.0] });
        }
        let nodes = self.deferral.nodes.as_slice().into();
        self.plan.next_stage = Some(NextStage { number: self.deferral.stage_number + 1, nodes, inputs });
        Ok(())
    }
}

pub(super) fn holds_gemm(op: &Op) -> bool {
    op.is_gemm() || op.subgraphs().any(|graph| graph.any_node(&|node| node.op.is_gemm()))
}

fn is_short_list(fact: &Fact) -> bool {
    let count = fact.sizes().map(|sizes| sizes.iter().product::<usize>());
    !fact.dtype.is_float() && count.is_some_and(|count| count <= MAX_CONTROL_ELEMENTS)
}
