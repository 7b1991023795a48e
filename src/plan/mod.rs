//! Turns a graph and concrete input shapes into kernel launches, memory offsets and barriers.
//!
//! Shape arithmetic folds away, and transposes, slices and most reshapes become strides. What has no kernel, or has a
//! shape that depends on data, is left to the host between two runs of the device. A plan is plain data: it holds no
//! memory, and making one needs no device.

mod blocks;
mod builder;
mod bus;
mod conditional;
mod lower;
mod memory;
mod schedule;
mod step;
mod walk;
mod weight;

use std::ops::Range;
use std::sync::Arc;

pub use blocks::Blocks;
pub use step::{Function, Kernel, Norm, Passes, Product, Step, Storage, View, WindowKind};
pub use walk::plan;
pub use weight::{Weight, write_tensor};

use crate::graph::ValueId;
use crate::tensor::{DType, Tensor};

/// What the planner must know of a device.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// How products and convolutions hold their operands: `F32` or `F16`.
    pub storage: Storage,
    /// They read rows in chunks of this many elements, so each row starts on such a boundary.
    pub chunk: usize,
    /// Their weights, in f16, are wanted as [`Blocks`].
    pub blocks: bool,
    /// A product in blocks with up to so many results takes the norm of its rows itself.
    pub normed_results: usize,
    /// The largest head that the attention kernel takes.
    pub attention_depth: usize,
    /// The largest single allocation.
    pub buffer_bytes: usize,
    /// Unused bytes around every buffer, in which tests look for stray writes.
    pub guard_bytes: usize,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// What views refer to. `None` for one that turned out not to be needed.
    pub buffers: Vec<Option<Buffer>>,
    pub stages: Vec<Stage>,
    /// Tensors worked out while planning that kernels read, and their places in the upload region.
    pub literals: Vec<(Tensor, View)>,
    /// Values worked out while planning that the host reads, or that are outputs.
    pub known: Vec<(ValueId, Tensor)>,
    /// Bytes needed in each [`Region`].
    pub region_bytes: [usize; 3],
    /// Why each node that runs on the host does so.
    pub fallbacks: Vec<String>,
}

/// Uploads, then steps on the device, then downloads, then nodes on the host. Most plans have one stage.
#[derive(Debug, Default)]
pub struct Stage {
    pub uploads: Vec<Transfer>,
    pub steps: Vec<Step>,
    pub downloads: Vec<Transfer>,
    /// Indices of nodes, ascending.
    pub host_nodes: Vec<usize>,
    /// What those nodes read, other than constants and each other's outputs.
    pub host_inputs: Vec<ValueId>,
    /// What is needed of them afterwards.
    pub host_outputs: Vec<ValueId>,
}

/// A value on its way between host and device. Its view is dense.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub value: ValueId,
    pub dtype: DType,
    pub view: View,
}

#[derive(Clone, Debug)]
pub enum Buffer {
    /// Part of memory that all of a model's plans share.
    Placed { region: Region, bytes: Range<usize> },
    /// A constant, packed once for all of a model's plans.
    Weight(Arc<Weight>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Region {
    /// Device memory for activations. Buffers whose lives do not overlap share it.
    Arena,
    /// The host writes it and kernels read it, perhaps across a bus: so each element is read once.
    Upload,
    /// Kernels write it and the host reads it.
    Download,
}

impl Region {
    pub const ALL: [Self; 3] = [Self::Arena, Self::Upload, Self::Download];
}

/// Every buffer starts on such a boundary, and may be read up to the next.
pub const ALIGNMENT: usize = 256;

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flat_map(|stage| &stage.steps)
    }

    pub fn weights(&self) -> impl Iterator<Item = &Arc<Weight>> {
        self.buffers.iter().filter_map(|buffer| match buffer {
            Some(Buffer::Weight(weight)) => Some(weight),
            _ => None,
        })
    }

    /// The region that `view` lies in, and the byte at which its buffer starts. `None` for a weight.
    pub fn place(&self, view: &View) -> Option<(Region, usize)> {
        match &self.buffers[view.buffer] {
            Some(Buffer::Placed { region, bytes }) => Some((*region, bytes.start)),
            _ => None,
        }
    }
}
