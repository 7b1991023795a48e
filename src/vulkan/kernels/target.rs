//! The device, tier and precision for which kernels are chosen.

use crate::collections::CollectSmall;
use crate::device::Tier;
use crate::error::{Result, ensure};
use crate::plan::{Narrowing, PlanConfig, Storage};
use crate::vulkan::api::{CoopMatShape, DeviceCaps, KernelCode, MmaSupport, PipelineDesc};

/// The lanes of one of NVIDIA's warps.
pub const WARP_SIZE: u32 = 32;

/// The ids of specialisation constants in `memory.glsl`.
const KEEP_LOOPS_ID: usize = 15;
const SATURATES_ID: usize = 30;

/// The instructions with which a device multiplies 8-bit activations by 8-bit weights.
#[derive(Clone, Copy, Debug)]
pub enum IntegerKernels {
    DotProducts,
    CoopMat(CoopMatShape),
    Wgmma,
}

impl IntegerKernels {
    /// Those that a device with `caps` offers in `tier`, fastest first.
    pub fn offered(caps: &DeviceCaps, tier: Tier) -> impl Iterator<Item = Self> + use<> {
        let coopmat = caps.integer_coopmat.filter(|_| tier >= Tier::Matrix).map(Self::CoopMat);
        [(tier == Tier::Hopper).then_some(Self::Wgmma), coopmat, caps.has_dot_products.then_some(Self::DotProducts)]
            .into_iter()
            .flatten()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::DotProducts => "integer dot products",
            Self::CoopMat(_) => "integer cooperative matrices",
            Self::Wgmma => "integer wgmma",
        }
    }
}

/// How a kernel's variant is chosen.
#[derive(Clone, Copy, Debug)]
pub enum VariantChoice {
    /// By its place in the cost model's order, from 0 for the cheapest.
    Rank(usize),
    /// By its index.
    Measured(usize),
}

/// A device, as one model uses it.
#[derive(Clone, Copy, Debug)]
pub struct KernelTarget {
    pub caps: DeviceCaps,
    /// The storage of the nodes that may be narrowed to f16.
    pub storage: Storage,
    pub narrowing: Narrowing,
    /// The fragment shape of the tensor cores, if the model's shaders use them.
    pub coopmat: Option<CoopMatShape>,
    /// Set if the model may also use the MMA kernels, which rely on NVIDIA's fragment layout.
    pub mma: Option<MmaSupport>,
    /// Set if the model may also use the Hopper tier's PTX kernels.
    pub wgmma: bool,
    /// Without these, a quantised layer runs in floats.
    pub integers: Option<IntegerKernels>,
    /// See [`PlanConfig::is_batch_invariant`].
    pub is_batch_invariant: bool,
    pub choice: VariantChoice,
}

impl KernelTarget {
    pub fn portable(caps: DeviceCaps, storage: Storage) -> Self {
        Self {
            caps,
            storage,
            narrowing: Narrowing::Everywhere,
            coopmat: None,
            mma: None,
            wgmma: false,
            integers: None,
            is_batch_invariant: false,
            choice: VariantChoice::Rank(0),
        }
    }

    pub fn tier(&self) -> Tier {
        match self.coopmat {
            _ if self.wgmma => Tier::Hopper,
            Some(_) => Tier::Matrix,
            None => Tier::Portable,
        }
    }

    /// Returns whether a value that is too large for f16 is clamped, instead of becoming infinite.
    pub fn saturates(&self) -> bool {
        self.storage == Storage::F16 && self.narrowing.saturates()
    }

    /// The target for the models and nodes that stay in f32.
    pub fn in_f32(&self) -> Self {
        Self {
            wgmma: self.wgmma,
            integers: self.integers,
            is_batch_invariant: self.is_batch_invariant,
            choice: self.choice,
            ..Self::portable(self.caps, Storage::F32)
        }
    }

    /// The number of elements that matmul and attention kernels load at once.
    pub(super) fn vector_width(&self) -> usize {
        if self.coopmat.is_some() { 8 } else { PlanConfig::F32_VECTOR_WIDTH }
    }

    /// The shared memory that an MMA kernel has for itself. Emulating the fragment layout takes 24 bytes per thread.
    pub(super) fn mma_shared_bytes(&self, threads: u32) -> u32 {
        let emulation_bytes = if self.mma == Some(MmaSupport::Emulated) { 24 * threads } else { 0 };
        self.caps.shared_bytes.saturating_sub(emulation_bytes)
    }

    /// The workgroup size of the kernels that have no tiles, which is a power of two.
    pub(super) fn workgroup_size(&self) -> u32 {
        1 << self.caps.workgroup_threads.min(256).ilog2()
    }

    /// Returns the `count` of rows or images to go by in a choice that changes the order of a sum.
    pub(super) fn batch_for_choices(&self, count: usize) -> usize {
        if self.is_batch_invariant { PlanConfig::NOMINAL_BATCH } else { count }
    }

    /// Returns the index of the chosen one of `count` variants, unless a test forces another.
    pub(super) fn choose(&self, count: usize, cost: &dyn Fn(usize) -> f32) -> Result<usize> {
        /// A variant that is expected to take more than this many times as long as the cheapest is not worth measuring.
        const MAX_COST_RATIO: f32 = 2.0;
        ensure!(count > 0, Unsupported, "no variant of a kernel fits the device's limits");
        let rank = match self.caps.forced_variant.map_or(self.choice, VariantChoice::Measured) {
            VariantChoice::Measured(index) => return Ok(index % count),
            VariantChoice::Rank(rank) => rank,
        };
        let mut ranked: Vec<_> = (0..count).map(|index| (cost(index), index)).collect_small();
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        let cheapest = ranked[0];
        Ok(ranked.get(rank).filter(|(cost, _)| *cost <= MAX_COST_RATIO * cheapest.0).unwrap_or(&cheapest).1)
    }

    /// Appends to a tiled kernel's own `constants` those of `memory.glsl` and `tensor_cores_coopmat.glsl`.
    pub(super) fn with_device_constants(&self, constants: &[u32]) -> Vec<u32> {
        let mut constants = constants.to_vec();
        constants.resize(KEEP_LOOPS_ID, 0);
        constants.push(self.caps.keep_loops.into());
        let fragment = self.coopmat.map(|shape| [shape.m, shape.n, shape.k, self.caps.subgroup_size]);
        constants.extend_from_slice(&fragment.unwrap_or_default());
        constants
    }

    /// Makes `pipeline` saturate what it writes to `storage`, if the model saturates. A PTX kernel has been told
    /// already.
    pub(super) fn set_saturation(&self, pipeline: &mut PipelineDesc, storage: Storage) {
        if storage == Storage::F16 && self.saturates() && matches!(pipeline.shader.code, KernelCode::SpirV { .. }) {
            pipeline.constants.resize(SATURATES_ID, 0);
            pipeline.constants.push(true.into());
        }
    }
}
