//! Cuts a run into stages where data decides a shape, a branch or a number of steps.
//!
//! A node that waits for such data is deferred, with all that depends on it. Once the stage has run, the host has what the
//! deferred nodes read, and the next stage is planned for those shapes and numbers. Only a node that leads to a GEMM is
//! deferred. The rest, such as the lookups behind a detector's non-maximum suppression, take less time on the CPU.

use super::stages::{MAX_CONTROL_ELEMENTS, NextStage, Stage, StageInput};
use crate::collections::{CollectSmall, sort};
use crate::graph::{Fact, Graph, Node, Op, ValueId};

/// The last stage leaves to the CPU what would need another. Each stage's planning goes through the whole graph.
const MAX_STAGES: usize = 16;

/// The nodes that one planning pass leaves to the next stage.
pub(super) struct Deferral {
    stage_number: usize,
    /// By node: whether the node, or one that depends on it, is or holds a GEMM.
    leads_to_gemm: Vec<bool>,
    /// By value: whether a deferred node computes it.
    is_deferred: Vec<bool>,
    nodes: Vec<usize>,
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

    /// Describes the stage of the deferred nodes, if there are any.
    pub fn next_stage(&self, graph: &Graph, fact_of: &dyn Fn(ValueId) -> Fact) -> Option<NextStage> {
        if self.nodes.is_empty() {
            return None;
        }
        let read = self.nodes.iter().flat_map(|&index| graph.nodes()[index].inputs.iter().flatten().copied());
        let mut values: Vec<_> =
            read.filter(|&value| !self.is_deferred[value.0] && graph.constant(value).is_none()).collect_small();
        sort(&mut values);
        values.dedup();

        let controls = self.find_controls(graph, &self.nodes);
        let input = |value: ValueId| StageInput { value, fact: fact_of(value), is_control: controls[value.0] };
        let inputs = values.into_iter().map(input).collect_small();
        Some(NextStage { number: self.stage_number + 1, nodes: self.nodes.as_slice().into(), inputs })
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

pub(super) fn holds_gemm(op: &Op) -> bool {
    op.is_gemm() || op.subgraphs().any(|graph| graph.any_node(&|node| node.op.is_gemm()))
}

fn is_short_list(fact: &Fact) -> bool {
    let count = fact.sizes().map(|sizes| sizes.iter().product::<usize>());
    !fact.dtype.is_float() && count.is_some_and(|count| count <= MAX_CONTROL_ELEMENTS)
}
