//! Plans the uploads and downloads of values, and the CPU fallback nodes that cut a plan into segments.

use super::execution_plan::{Region, Segment, Transfer};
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
        let planned @ PlannedValue { fact, view, on_host, weight, .. } = &self.scope.values[value.0];
        let view = match (view, fact.constant()) {
            (Some(view), _) => return Ok(view.clone()),
            // A weight's view is not remembered, because each reader gets the storage that its own precision allows.
            (None, Some(_)) if weight.is_some() => return self.view_of(cx, &planned.clone()),
            (None, Some(_)) => self.view_of(cx, &planned.clone())?,
            (None, None) => {
                let dtype = fact.dtype;
                let layout = Layout::dense(&fact.sizes().unwrap_or_default());
                let segment = if let Some(OnHost::Computed { segment }) = *on_host { segment + 1 } else { 0 };
                let mut builder = NodeBuilder::new(&mut self.builder, cx);
                let view = builder.reserve(Region::Upload, Storage::of(dtype)?, layout)?;
                self.builder.buffers[view.buffer].segment = segment;
                self.segment(segment).uploads.push(Transfer { value, dtype, view: view.clone() });
                self.keep_until(value, segment);
                view
            }
        };
        self.scope.values[value.0].view = Some(view.clone());
        Ok(view)
    }

    /// Returns the first segment whose host nodes can read `value`.
    pub(super) fn bring_to_host(&mut self, cx: &NodeContext, value: ValueId) -> Result<usize> {
        let PlannedValue { fact, view, on_host, .. } = &self.scope.values[value.0];
        if fact.constant().is_some() {
            self.host_constants.push(value);
            return Ok(0);
        }
        let view = match (on_host, view) {
            (Some(OnHost::Downloaded { segment } | OnHost::Computed { segment }), _) => return Ok(*segment),
            (None, Some(view)) => view,
            _ => return Ok(0),
        };
        let dtype = fact.dtype;
        let mut builder = NodeBuilder::new(&mut self.builder, cx);
        let download =
            builder.reserve(Region::Download, Storage::of(dtype)?.writable(), Layout::dense(view.shape()))?;
        builder.copy(view, &download)?;
        let segment = self.builder.buffers[download.buffer].segment;
        self.segment(segment).downloads.push(Transfer { value, dtype, view: download });
        self.scope.values[value.0].on_host = Some(OnHost::Downloaded { segment });
        Ok(segment)
    }

    /// Adds node number `index` to the host nodes of the first segment in which all its inputs are on the host.
    pub(super) fn run_on_host(&mut self, cx: &NodeContext, index: usize, node: &Node) -> Result<()> {
        let graph = self.scope.graph;
        let inputs = node.inputs.iter().flatten().copied().filter(|&input| graph.constant(input).is_none());
        let mut segment = 0;
        for input in inputs.clone() {
            segment = segment.max(self.bring_to_host(cx, input)?);
        }
        for input in inputs {
            self.keep_until(input, segment);
            let on_host = self.scope.values[input.0].on_host;
            if !matches!(on_host, Some(OnHost::Computed { segment: computed_in }) if computed_in == segment) {
                self.segment(segment).host_inputs.push(input);
            }
        }
        self.segment(segment).host_nodes.push(index);
        for output in &node.outputs {
            self.scope.values[output.0].on_host = Some(OnHost::Computed { segment });
        }
        Ok(())
    }

    /// Brings to the host what the deferred nodes read, and notes their stage in the plan.
    pub(super) fn hand_over_to_next_stage(&mut self) -> Result<()> {
        let fact_of = |value: ValueId| self.scope.values[value.0].fact.clone();
        let Some(next_stage) = self.deferral.next_stage(self.scope.graph, &fact_of) else { return Ok(()) };
        let cx = NodeContext { label: "the end of a stage".into(), config: self.config };
        for input in &next_stage.inputs {
            self.bring_to_host(&cx, input.value).map_err(|error| error.context(&cx.label))?;
            self.keep_until(input.value, usize::MAX);
        }
        self.plan.next_stage = Some(next_stage);
        Ok(())
    }

    /// If the host computes `value` before segment `reader`, makes it an output of that earlier segment.
    pub(super) fn keep_until(&mut self, value: ValueId, reader: usize) {
        if let Some(OnHost::Computed { segment }) = self.scope.values[value.0].on_host
            && segment < reader
        {
            self.segment(segment).host_outputs.push(value);
        }
    }

    /// The segment numbered `index`, which is created if it does not exist yet.
    fn segment(&mut self, index: usize) -> &mut Segment {
        let segments = &mut self.plan.segments;
        segments.resize_with(segments.len().max(index + 1), Segment::default);
        &mut segments[index]
    }
}
