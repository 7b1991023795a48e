//! Collects a plan's buffers and steps, and tracks the dependencies between the steps.

use std::collections::HashMap;
use std::sync::Arc;

use super::execution_plan::Region;
use super::step::Step;
use super::view::{Storage, View};
use super::weight::Weight;
use crate::graph::ValueId;
use crate::tensor::{DType, Layout, Tensor};

pub enum BufferSource {
    Region { region: Region, bytes: usize },
    Weight(Arc<Weight>),
}

/// A buffer that has no offset yet.
pub struct BufferDecl {
    pub source: BufferSource,
    /// The first segment in which all of the buffer has been written.
    pub segment: usize,
    /// The steps that write the buffer, as indices into [`PlanBuilder::steps`].
    writers: Vec<usize>,
    /// Set if the first writer fills the whole buffer, and later ones overwrite parts of it.
    pub starts_with_fill: bool,
    /// Set if a step overwrites what another has written to the buffer, or reads the buffer as it writes it.
    pub is_overwritten: bool,
}

/// A step that has not been scheduled yet.
pub struct PendingStep {
    pub step: Step,
    pub segment: usize,
    /// The earlier steps whose results this one reads or overwrites.
    pub dependencies: Vec<usize>,
    /// Set if the step need not run. Whatever depends on it then depends on its dependencies.
    pub is_dropped: bool,
}

/// The parts of a plan under construction. Nodes add to it through a [`NodeBuilder`](super::node_builder::NodeBuilder).
#[derive(Default)]
pub struct PlanBuilder {
    pub buffers: Vec<BufferDecl>,
    pub steps: Vec<PendingStep>,
    pub literals: Vec<(Tensor, View)>,
    /// The places where the host writes a fresh random seed for every run.
    pub seeds: Vec<View>,
    /// The number of steps that can fail on a request's data, such as on an index out of range.
    pub fallible_steps: usize,
    /// The copies made so far, by source and by target layout and storage, so that none is made twice.
    pub copies: HashMap<(View, Layout, Storage), View>,
    pub constants: HashMap<(ValueId, Storage), View>,
}

impl PlanBuilder {
    pub fn add_buffer(&mut self, source: BufferSource, storage: Storage, layout: Layout) -> View {
        self.buffers.push(BufferDecl {
            source,
            segment: 0,
            writers: Vec::new(),
            starts_with_fill: false,
            is_overwritten: false,
        });
        View { buffer: self.buffers.len() - 1, storage, layout }
    }

    /// Adds `step`, which depends on the writers of its inputs and on the fill of its result, if there is one.
    pub fn add_step(&mut self, step: Step) {
        let mut dependencies = Vec::new();
        let mut segment = 0;
        let mut reads_own_buffer = false;
        for input in step.inputs.iter().flatten() {
            let read = &self.buffers[input.buffer];
            dependencies.extend_from_slice(&read.writers);
            segment = segment.max(read.segment);
            reads_own_buffer |= input.buffer == step.result.buffer;
        }

        let written = &mut self.buffers[step.result.buffer];
        written.is_overwritten |= written.starts_with_fill || reads_own_buffer;
        if written.starts_with_fill {
            let fill = written.writers[0];
            dependencies.push(fill);
            segment = segment.max(self.steps[fill].segment);
        }
        written.segment = written.segment.max(segment);
        if reads_own_buffer {
            // This step follows all earlier writers, so a later reader needs to depend only on this one. That keeps
            // the planning of a long recurrent chain linear in its length.
            written.writers.clear();
            written.starts_with_fill = false;
        }
        written.writers.push(self.steps.len());
        self.steps.push(PendingStep { step, segment, dependencies, is_dropped: false });
    }

    /// The weight that `view` is part of, if any.
    pub fn weight_of(&self, view: &View) -> Option<&Weight> {
        match &self.buffers[view.buffer].source {
            BufferSource::Weight(weight) => Some(weight),
            BufferSource::Region { .. } => None,
        }
    }

    /// The `F32` constant of which `view` shows every element once, if any. Only such a view may be repacked ahead of
    /// time, because a part of a constant can differ from request to request.
    pub fn whole_constant(&self, view: &View) -> Option<ValueId> {
        let weight = self.weight_of(view)?;
        let is_whole = view.layout.len() == weight.len && view.layout.permute(&view.layout.order()).is_dense();
        (is_whole && weight.pieces.is_empty() && weight.dtype == DType::F32 && weight.quantized.is_none())
            .then_some(weight.source)
    }

    /// The step that wrote `view`'s buffer, if there is exactly one.
    pub fn only_writer(&self, view: &View) -> Option<&Step> {
        let [index] = self.buffers[view.buffer].writers[..] else { return None };
        Some(&self.steps[index].step)
    }

    pub fn is_uploaded(&self, view: &View) -> bool {
        matches!(self.buffers[view.buffer].source, BufferSource::Region { region: Region::Upload, .. })
    }
}
