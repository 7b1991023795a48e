//! The planner's view of a device, and of the precision that a model runs in.

use super::quantized_rows::CodeOrder;
use super::view::Storage;
use crate::device::Precision;
use crate::graph::Graph;

/// Decides which values of a model may be stored as f16, and what happens to a value that is too large for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Narrowing {
    /// The default. Only values that the file declares as f16 are narrowed, and they overflow to infinity.
    AsDeclared,
    /// The user asked for f16, and the file has f16 matmuls. Its f32 parts stay f32, and its f16 values saturate.
    Saturating,
    /// The user asked for f16, and the file has no f16 matmuls. Every f32 value may be narrowed, and saturates.
    Everywhere,
}

impl Narrowing {
    /// Returns `None` if `graph` runs entirely in f32, given the precision that the user `asked` for.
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

/// The limits and preferences of the kernels that will run a plan.
#[derive(Clone, Copy, Debug)]
pub struct PlanConfig {
    /// The storage of the operands of matmuls and convolutions: `F32` or `F16`.
    pub storage: Storage,
    pub narrowing: Narrowing,
    /// Each row's sums must be added in the same order in a batch of any size, so that its answer has the same bits.
    pub is_batch_invariant: bool,
    /// Matmuls and convolutions load this many elements at once, so each row must start at a multiple of it.
    pub vector_width: usize,
    /// Pack f16 weights in an [`MmaLayout`](super::MmaLayout), for the tensor-core kernel that reads one.
    pub mma_weights: bool,
    /// Pack f16 and f32 weights for the Hopper tier's matmul instead, wherever that kernel applies.
    pub prefers_wgmma: bool,
    /// The order in which the integer kernels read weights, if the device has such kernels.
    pub code_order: Option<CodeOrder>,
    /// A norm is fused into the following MMA matmul if that has at most this many output elements.
    pub max_fused_norm_outputs: usize,
    /// The largest head size that the flash attention kernel takes.
    pub max_head_dim: usize,
    /// The largest head size for the nodes that stay in f32.
    pub max_f32_head_dim: usize,
    /// The largest single allocation.
    pub buffer_bytes: usize,
    /// The most bytes of host memory that one plan's constant-folded tensors may take.
    pub max_precomputed_bytes: u64,
    /// Unused bytes around every buffer, in which tests look for stray writes.
    pub guard_bytes: usize,
}

impl PlanConfig {
    /// The `vector_width` of the f32 kernels.
    pub const F32_VECTOR_WIDTH: usize = 4;
    /// A batch-invariant plan divides its sums as suits this many rows or images.
    pub const NOMINAL_BATCH: usize = 8;

    /// The configuration for a node of `precision`.
    pub(super) fn for_node(self, precision: Precision) -> Self {
        if precision == Precision::F16 || self.narrowing == Narrowing::Everywhere {
            return self;
        }
        Self {
            storage: Storage::F32,
            vector_width: Self::F32_VECTOR_WIDTH,
            mma_weights: false,
            max_fused_norm_outputs: 0,
            max_head_dim: self.max_f32_head_dim,
            ..self
        }
    }
}
