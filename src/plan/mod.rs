//! Turns a graph and concrete input shapes into kernel launches, memory offsets and barriers.
//!
//! Shape arithmetic folds away, and transposes, slices and most reshapes become strides. What has no kernel, or has a
//! shape that depends on data, is left to the host between two runs of the device. A plan is plain data: it holds no
//! memory, and making one needs no device.

mod builder;
mod conditional;
mod lower;
mod memory;
mod mma_layout;
mod narrow_io;
mod schedule;
mod step;
mod walk;
mod weight;

use std::ops::Range;
use std::sync::Arc;

pub use mma_layout::MmaLayout;
pub use step::{Function, Gemm, Kernel, Norm, Passes, Step, Storage, View, WindowKind};
pub use walk::plan;
pub use weight::{Weight, write_tensor};

use crate::device::Precision;
use crate::graph::{Graph, ValueId};
use crate::tensor::{DType, Tensor};

/// What may be held in f16 on a device that has been set up for it, and what becomes of a value that is too large.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Narrowing {
    /// The default: the values that the file declares as f16. They overflow to infinity, as that type does.
    AsDeclared,
    /// The user asked for f16 of a file that has f16 products. Its f32 parts stay, and its f16 values saturate.
    Saturating,
    /// The user asked for f16 of any other file. All its f32 values may be narrowed, and saturate.
    Everywhere,
}

impl Narrowing {
    /// `None` if `graph` runs in f32 throughout, given what the user has `asked` for.
    pub fn of(graph: &Graph, asked: Option<Precision>) -> Option<Self> {
        match asked {
            None => graph.has_f16_values().then_some(Self::AsDeclared),
            Some(Precision::F16) if graph.has_f16_gemms() => Some(Self::Saturating),
            Some(Precision::F16) => Some(Self::Everywhere),
            Some(Precision::F32) => None,
        }
    }

    pub fn saturates(self) -> bool {
        self != Self::AsDeclared
    }
}

/// What the planner must know of a device.
#[derive(Clone, Copy, Debug)]
pub struct PlanConfig {
    /// How products and convolutions hold their operands: `F32` or `F16`.
    pub storage: Storage,
    pub narrowing: Narrowing,
    /// They read rows in chunks of this many elements, so each row starts on such a boundary.
    pub vector_width: usize,
    /// Their weights, in f16, are wanted as [`MmaLayout`].
    pub mma_weights: bool,
    /// A product in blocks with up to so many results takes the norm of its rows itself.
    pub max_fused_norm_outputs: usize,
    /// The largest head that the attention kernel takes.
    pub max_head_dim: usize,
    /// The same for the nodes that stay in f32.
    pub max_f32_head_dim: usize,
    /// The largest single allocation.
    pub buffer_bytes: usize,
    /// Unused bytes around every buffer, in which tests look for stray writes.
    pub guard_bytes: usize,
}

impl PlanConfig {
    /// The `chunk` of the kernels for f32.
    pub const F32_CHUNK: usize = 4;

    /// Those that apply to a node of `precision`.
    fn for_node(self, precision: Precision) -> Self {
        if precision == Precision::F16 || self.narrowing == Narrowing::Everywhere {
            return self;
        }
        let max_head_dim = self.max_f32_head_dim;
        Self {
            storage: Storage::F32,
            vector_width: Self::F32_CHUNK,
            mma_weights: false,
            max_fused_norm_outputs: 0,
            max_head_dim,
            ..self
        }
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    /// What views refer to. `None` for one that turned out not to be needed.
    pub buffers: Vec<Option<PlanBuffer>>,
    pub stages: Vec<Stage>,
    /// Tensors worked out while planning that kernels read, and their places in the upload region.
    pub literals: Vec<(Tensor, View)>,
    /// The places in the upload region that get a fresh seed in every run.
    pub seeds: Vec<View>,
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
pub enum PlanBuffer {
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
/// The start of the upload region holds no buffer. Kernels report there that a value has saturated.
pub const UPLOAD_HEADER: usize = ALIGNMENT;

impl Plan {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stages.iter().flat_map(|stage| &stage.steps)
    }

    pub fn weights(&self) -> impl Iterator<Item = &Arc<Weight>> {
        self.buffers.iter().filter_map(|buffer| match buffer {
            Some(PlanBuffer::Weight(weight)) => Some(weight),
            _ => None,
        })
    }

    /// The region that `view` lies in, and the byte at which its buffer starts. `None` for a weight.
    pub fn place(&self, view: &View) -> Option<(Region, usize)> {
        match &self.buffers[view.buffer] {
            Some(PlanBuffer::Placed { region, bytes }) => Some((*region, bytes.start)),
            _ => None,
        }
    }
}
