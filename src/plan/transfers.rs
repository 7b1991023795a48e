//! Plans the uploads and downloads of values, and the CPU fallback nodes that cut a plan into stages.

use super::execution_plan::{Region, Stage, Transfer};
use super::node_builder::{NodeBuilder, NodeContext};
use super::scope::{OnHost, PlannedValue};
use super::view::{Storage, View};
use super::walk::GraphWalker;
use crate::error::{Result, error};
use crate::graph::{Node, ValueId};
use crate::tensor::Layout;

impl GraphWalker<'_> {
    /// The view of a value that is already on the device, or whose contents are known.
    pub(super) fn view_of(&mut self, cx: &NodeContext, value: &PlannedValue) -> Result<View> {
        let mut builder = NodeBuilder::new(&mut self.builder, cx);
        match (&value.view, value.fact.constant(), value.weight) {
            (Some(view), ..) => Ok(view.clone()),
            (None, Some(tensor), Some(source)) => builder.constant(source, tensor),
            (None, Some(tensor), None) => builder.literal(tensor.clone()),
            (None, None, _) => Err(error!(Internal, "a value is not on the device")),
        }
    }

    pub(super) fn bring_to_device(&mut self, cx: &NodeContext, value: ValueId) -> Result<View> {
        let planned @ PlannedValue { fact, view, on_host, weight } = &self.scope.values[value.0];
        let view = match (view, fact.constant()) {
            (Some(view), _) => return Ok(view.clone()),
            // A weight's view is not remembered, because each reader gets the storage that its own precision allows.
            (None, Some(_)) if weight.is_some() => return self.view_of(cx, &planned.clone()),
            (None, Some(_)) => self.view_of(cx, &planned.clone())?,
            (None, None) => {
                let dtype = fact.dtype;
                let layout = Layout::dense(&fact.sizes().unwrap_or_default());
                let stage = if let Some(OnHost::Computed { stage }) = *on_host { stage + 1 } else { 0 };
                let mut builder = NodeBuilder::new(&mut self.builder, cx);
                let view = builder.reserve(Region::Upload, Storage::of(dtype)?, layout)?;
                self.builder.buffers[view.buffer].stage = stage;
                self.stage(stage).uploads.push(Transfer { value, dtype, view: view.clone() });
                self.keep_until(value, stage);
                view
            }
        };
        self.scope.values[value.0].view = Some(view.clone());
        Ok(view)
    }

    /// Returns the first stage whose host nodes can read `value`.
    pub(super) fn bring_to_host(&mut self, cx: &NodeContext, value: ValueId) -> Result<usize> {
        let PlannedValue { fact, view, on_host, .. } = &self.scope.values[value.0];
        if fact.constant().is_some() {
            self.host_constants.push(value);
            return Ok(0);
        }
        let view = match (on_host, view) {
            (Some(OnHost::Downloaded { stage } | OnHost::Computed { stage }), _) => return Ok(*stage),
            (None, Some(view)) => view,
            _ => return Ok(0),
        };
        let dtype = fact.dtype;
        let mut builder = NodeBuilder::new(&mut self.builder, cx);
        let download =
            builder.reserve(Region::Download, Storage::of(dtype)?.writable(), Layout::dense(view.shape()))?;
        builder.copy(view, &download)?;
        let stage = self.builder.buffers[download.buffer].stage;
        self.stage(stage).downloads.push(Transfer { value, dtype, view: download });
        self.scope.values[value.0].on_host = Some(OnHost::Downloaded { stage });
        Ok(stage)
    }

    /// Adds node number `index` to the host nodes of the first stage in which all its inputs are on the host.
    pub(super) fn run_on_host(&mut self, cx: &NodeContext, index: usize, node: &Node) -> Result<()> {
        let graph = self.scope.graph;
        let inputs = node.inputs.iter().flatten().copied().filter(|&input| graph.constant(input).is_none());
        let mut stage = 0;
        for input in inputs.clone() {
            stage = stage.max(self.bring_to_host(cx, input)?);
        }
        for input in inputs {
            self.keep_until(input, stage);
            let on_host = self.scope.values[input.0].on_host;
            if !matches!(on_host, Some(OnHost::Computed { stage: computed_in }) if computed_in == stage) {
                self.stage(stage).host_inputs.push(input);
            }
        }
        self.stage(stage).host_nodes.push(index);
        for output in &node.outputs {
            self.scope.values[output.0].on_host = Some(OnHost::Computed { stage });
        }
        Ok(())
    }

    /// If the host computes `value` before stage `reader`, makes it an output of that earlier stage.
    pub(super) fn keep_until(&mut self, value: ValueId, reader: usize) {
        if let Some(OnHost::Computed { stage }) = self.scope.values[value.0].on_host
            && stage < reader
        {
            self.stage(stage).host_outputs.push(value);
        }
    }

    /// The stage numbered `index`, which is created if it does not exist yet.
    fn stage(&mut self, index: usize) -> &mut Stage {
        let stages = &mut self.plan.stages;
        stages.resize_with(stages.len().max(index + 1), Stage::default);
        &mut stages[index]
    }
}
