//! The planner's result: segments of kernel steps, with their buffers and transfers.

use std::ops::Range;
use std::sync::Arc;

use super::stages::NextStage;
use super::step::Step;
use super::view::View;
use super::weight::Weight;
use crate::graph::ValueId;
use crate::tensor::{DType, Tensor};

/// Everything needed to run one stage of a graph at one set of input shapes. Most graphs have one stage.
#[derive(Debug, Default)]
pub struct Plan {
    /// The buffers that views refer to by index. One that turned out to be unused is `None`.
    pub buffers: Vec<Option<PlanBuffer>>,
    pub segments: Vec<Segment>,
    /// Constant-folded tensors that kernels read, with their places in the upload region.
    pub literals: Vec<(Tensor, View)>,
    /// The places in the upload region that get a fresh seed in every run.
    pub seeds: Vec<View>,
    /// Constant-folded values that are outputs, or that host nodes or the next stage read.
    pub known: Vec<(ValueId, Tensor)>,
    /// Bytes needed in each [`Region`].
    pub region_bytes: [usize; 3],
    /// The end of the arena that kernels use as they like within one step.
    pub scratch: Range<usize>,
    /// One message for each node that falls back to the CPU, with the reason.
    pub fallbacks: Vec<String>,
    pub next_stage: Option<NextStage>,
}

/// Uploads, then steps on the device, then downloads, then nodes on the host. Most plans have one segment.
#[derive(Debug, Default)]
pub struct Segment {
    pub uploads: Vec<Transfer>,
    pub steps: Vec<Step>,
    pub downloads: Vec<Transfer>,
    /// The indices of the nodes that run on the CPU, in ascending order.
    pub host_nodes: Vec<usize>,
    /// The values that the host nodes read, other than constants and each other's outputs.
    pub host_inputs: Vec<ValueId>,
    /// The outputs of the host nodes that later segments, or the caller, need.
    pub host_outputs: Vec<ValueId>,
}

/// A value that is copied between host and device. The view is dense.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub value: ValueId,
    pub dtype: DType,
    pub view: View,
}

#[derive(Clone, Debug)]
pub enum PlanBuffer {
    /// A range of the working memory that all of a model's plans share.
    Placed { region: Region, bytes: Range<usize> },
    /// A constant, packed once for all of a model's plans.
    Weight(Arc<Weight>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Region {
    /// Device memory for activations. Buffers whose lifetimes do not overlap share it.
    Arena,
    /// Mapped memory that the host writes. Kernels may be reading it over PCIe, so only a small kernel reads an
    /// element more than once.
    Upload,
    /// Mapped memory that kernels write and the host reads.
    Download,
}

impl Region {
    pub const ALL: [Self; 3] = [Self::Arena, Self::Upload, Self::Download];
}

/// Every buffer starts at a multiple of this many bytes, and kernels may read up to the next multiple.
pub const ALIGNMENT: usize = 256;
/// The bytes at the start of the upload region that hold no buffer. Kernels keep flags and counters there.
pub const UPLOAD_HEADER: usize = 20 * ALIGNMENT;

impl Plan {
    /// Adds [`Self::scratch`] to the arena, as the last of the buffers.
    pub fn add_scratch(&mut self, bytes: usize) {
        let arena_bytes = &mut self.region_bytes[Region::Arena as usize];
        self.scratch = *arena_bytes..*arena_bytes + bytes;
        *arena_bytes += bytes;
        self.buffers.push(Some(PlanBuffer::Placed { region: Region::Arena, bytes: self.scratch.clone() }));
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.segments.iter().flat_map(|segment| &segment.steps)
    }

    pub fn weights(&self) -> impl Iterator<Item = &Arc<Weight>> {
        self.buffers.iter().filter_map(|buffer| match buffer {
            Some(PlanBuffer::Weight(weight)) => Some(weight),
            _ => None,
        })
    }

    /// Returns the region that `view` lies in and the byte offset of its buffer, or `None` for a weight.
    pub fn place(&self, view: &View) -> Option<(Region, usize)> {
        match &self.buffers[view.buffer] {
            Some(PlanBuffer::Placed { region, bytes }) => Some((*region, bytes.start)),
            _ => None,
        }
    }
}
