//! Chooses a pipeline for each step of a plan, and lays out its arguments. Plain data: nothing here calls a driver.
//!
//! Nothing that a request varies is a specialisation constant. So a step has a few variants, each valid for any shape,
//! and a new shape costs no compile.

mod attention;
mod codes;
mod lane_tiles;
mod layer_norm;
mod product;
mod recurrent;
mod rows;
mod strided;
mod tiles;
mod window;

use super::api::{CoopMatShape, DeviceCaps, MmaSupport, PUSH_WORDS, PipelineDesc};
use crate::device::Tier;
use crate::error::{Result, error};
use crate::plan::{Kernel, Narrowing, PlanConfig, Step, Storage, View};
pub use strided::{copies, describe_fault};

/// No kernel has more variants than the second of these, but `matmul_mma`.
#[cfg(feature = "testing")]
pub use {
    lane_tiles::{FUSED_NORM_VARIANTS, VARIANTS as MMA_VARIANTS},
    tiles::VARIANTS as MAX_VARIANTS,
};

/// The committed SPIR-V of `shaders/$name.comp`.
macro_rules! shader {
    ($name:literal) => {
        shader!($name, false)
    };
    ($name:expr, $matrix:expr) => {
        &$crate::vulkan::api::Shader {
            name: $name,
            code: include_bytes!(concat!("../../../shaders/spirv/", $name, ".spv")),
            uses_matrix_units: $matrix,
        }
    };
}
use shader;

/// The same for a shader that includes `tensor_cores_mma.glsl`, as `$target` runs it.
macro_rules! lanes_shader {
    ($name:literal, $target:expr) => {
        match $target.lanes {
            #[cfg(feature = "testing")]
            Some($crate::vulkan::api::MmaSupport::Emulated) => shader!(concat!($name, "_emulated"), false),
            _ => shader!($name, true),
        }
    };
}
use lanes_shader;

/// A device, as one model uses it.
#[derive(Clone, Copy, Debug)]
pub struct KernelTarget {
    pub caps: DeviceCaps,
    /// That of the nodes which may be narrowed.
    pub storage: Storage,
    pub narrowing: Narrowing,
    /// The matrix units, if the model runs on them.
    pub fragment: Option<CoopMatShape>,
    /// And whether the kernels that know their lanes can be used.
    pub lanes: Option<MmaSupport>,
}

impl KernelTarget {
    pub fn portable(caps: DeviceCaps, storage: Storage) -> Self {
        Self { caps, storage, narrowing: Narrowing::Everywhere, fragment: None, lanes: None }
    }

    pub fn tier(&self) -> Tier {
        if self.fragment.is_some() { Tier::Matrix } else { Tier::Portable }
    }

    /// Whether a value that is too large for f16 is stored as the largest that fits.
    pub fn saturates(&self) -> bool {
        self.storage == Storage::F16 && self.narrowing.saturates()
    }

    pub fn capabilities(&self, guard_bytes: usize) -> PlanConfig {
        PlanConfig {
            storage: self.storage,
            narrowing: self.narrowing,
            vector_width: self.chunk(),
            mma_weights: self.lanes.is_some(),
            max_fused_norm_outputs: lane_tiles::max_fused_norm_outputs(self),
            max_head_dim: attention::deepest_head(self),
            max_f32_head_dim: attention::deepest_head(&self.in_f32()),
            buffer_bytes: usize::try_from(self.caps.buffer_bytes).unwrap_or(usize::MAX),
            guard_bytes,
        }
    }

    pub fn launch(&self, step: &Step) -> Result<Launch> {
        let mut launch = self.launch_kernel(step)?;
        launch.variants.iter_mut().for_each(|pipeline| self.set_saturation(pipeline, step.result.storage));
        Ok(launch)
    }

    /// Makes `pipeline` saturate what it writes to `storage`, if the model does that.
    fn set_saturation(&self, pipeline: &mut PipelineDesc, storage: Storage) {
        const SATURATES_ID: usize = 30;
        if storage == Storage::F16 && self.saturates() {
            pipeline.constants.resize(SATURATES_ID, 0);
            pipeline.constants.push(true.into());
        }
    }

    fn launch_kernel(&self, step: &Step) -> Result<Launch> {
        // The rows of this input are in the precision of the step's node.
        let rows = optional(step, usize::from(matches!(step.kernel, Kernel::Recurrent(_))));
        let own = &if rows.is_some_and(|rows| rows.storage == Storage::F32) { self.in_f32() } else { *self };
        match step.kernel {
            Kernel::Pointwise(..) | Kernel::Gather | Kernel::Resample => strided::launch(self, step),
            Kernel::Normalize { .. }
            | Kernel::Softmax { .. }
            | Kernel::Reduce(..)
            | Kernel::ArgExtreme { .. }
            | Kernel::RunningSum { .. } => rows::launch(self, step),
            Kernel::Claim => strided::claim(self, step),
            Kernel::Random => strided::random(self, step),
            Kernel::Recurrent(passes) => recurrent::launch(own, step, passes),
            Kernel::Gemm(product) => product::launch(own, step, product),
            Kernel::Window { kind, window } => window::launch(own, step, kind, window),
            Kernel::Attention { scale, zero_masked_rows } => attention::launch(own, step, scale, zero_masked_rows),
        }
    }

    /// The same device, for a node that stays in f32.
    fn in_f32(&self) -> Self {
        Self::portable(self.caps, Storage::F32)
    }

    /// Elements that products read at once.
    fn chunk(&self) -> usize {
        if self.fragment.is_some() { 8 } else { PlanConfig::F32_CHUNK }
    }

    /// The bytes of shared memory that a kernel which includes `tensor_cores_mma.glsl` has for itself.
    fn room_beside_lanes(&self, threads: u32) -> u32 {
        self.caps.shared_bytes.saturating_sub(if self.lanes == Some(MmaSupport::Emulated) { 24 * threads } else { 0 })
    }

    /// The workgroup of kernels that have no tiles: a power of two.
    fn threads(&self) -> u32 {
        1 << self.caps.workgroup_threads.min(256).ilog2()
    }

    /// The index of the cheapest of `variants`.
    fn choose<T>(&self, variants: &[T], cost: impl Fn(&T) -> f32) -> Result<usize> {
        let cheapest = (0..variants.len()).min_by(|&a, &b| cost(&variants[a]).total_cmp(&cost(&variants[b])));
        let cheapest =
            cheapest.ok_or_else(|| error!(Unsupported, "no variant of a kernel fits the device's limits"))?;
        Ok(self.caps.variant.map_or(cheapest, |forced| forced % variants.len()))
    }

    /// A tiled kernel's own `constants`, followed by those of `memory.glsl` and `tensor_cores_coopmat.glsl`.
    fn tiled(&self, mut constants: Vec<u32>) -> Vec<u32> {
        const KEEP_LOOPS_ID: usize = 15;
        constants.resize(KEEP_LOOPS_ID, 0);
        constants.push(self.caps.keep_loops.into());
        let fragment = self.fragment.map(|it| [it.rows, it.columns, it.depth, self.caps.subgroup_size]);
        constants.extend(fragment.unwrap_or_default());
        constants
    }
}

pub struct Launch {
    /// Every pipeline that this step might take at some shape.
    pub variants: Vec<PipelineDesc>,
    pub chosen: usize,
    pub arguments: Arguments,
    pub workgroups: usize,
    /// Roughly how much work it is, for cutting submissions.
    pub flops: u64,
}

impl Launch {
    pub fn pipeline(&self) -> &PipelineDesc {
        &self.variants[self.chosen]
    }

    /// A kernel that has one variant, and is bound by the `elements` that it moves.
    fn simple(pipeline: PipelineDesc, arguments: Arguments, workgroups: usize, elements: usize) -> Self {
        const FLOPS_PER_ELEMENT: u64 = 64;
        Self { variants: vec![pipeline], chosen: 0, arguments, workgroups, flops: elements as u64 * FLOPS_PER_ELEMENT }
    }
}

/// Push constants whose addresses are still to be filled in.
pub struct Arguments {
    words: Vec<u32>,
    /// A word's index, and the buffer and the byte in it that it points to.
    pointers: Vec<(usize, usize, usize)>,
}

impl Arguments {
    /// Every kernel's arguments begin with its first workgroup and some flags.
    fn new(flags: impl IntoIterator<Item = bool>) -> Self {
        let flags = flags.into_iter().enumerate().map(|(bit, set)| u32::from(set) << bit).sum();
        Self { words: vec![0, flags], pointers: Vec::new() }
    }

    fn more_flags(&mut self, bits: u32) -> &mut Self {
        self.words[1] |= bits;
        self
    }

    fn words(&mut self, words: impl IntoIterator<Item = u32>) -> &mut Self {
        self.words.extend(words);
        self
    }

    /// Sizes and strides, which fit because the planner bounds every tensor.
    fn sizes(&mut self, sizes: impl IntoIterator<Item = usize>) -> &mut Self {
        self.words(sizes.into_iter().map(|size| size as u32))
    }

    /// The address of each view's first element, or null.
    fn addresses<'a>(&mut self, views: impl IntoIterator<Item = Option<&'a View>>) -> &mut Self {
        for view in views {
            self.pointers
                .extend(view.map(|view| (self.words.len(), view.buffer, view.layout.offset * view.storage.size())));
            self.words([0, 0]);
        }
        self
    }

    /// The finished words, given the address of each of the plan's buffers. The first is left for the first workgroup.
    pub fn resolve(&self, addresses: &[u64]) -> [u32; PUSH_WORDS] {
        let mut words = [0; PUSH_WORDS];
        words[..self.words.len()].copy_from_slice(&self.words);
        for &(at, buffer, offset) in &self.pointers {
            let address = addresses[buffer] + offset as u64;
            words[at] = address as u32;
            words[at + 1] = (address >> 32) as u32;
        }
        words
    }
}

/// A kernel that does nothing.
pub fn empty() -> PipelineDesc {
    PipelineDesc { shader: shader!("empty"), constants: vec![1] }
}

/// A step's input `at`, if it has one.
fn optional(step: &Step, at: usize) -> Option<&View> {
    step.inputs.get(at).and_then(Option::as_ref)
}

fn required(step: &Step, at: usize) -> Result<&View> {
    optional(step, at).ok_or_else(|| error!(Internal, "{} lacks input {at}", step.label))
}

/// The stride of `axis`, and 0 if the view is absent or the axis has one position.
fn stride(view: Option<&View>, axis: usize) -> usize {
    view.filter(|view| view.shape()[axis] > 1).map_or(0, |view| view.layout.strides[axis])
}

/// Whether each run of four along `axis` can be one wide access.
fn is_aligned(view: &View, axis: usize) -> bool {
    let suits = |other: usize| match other == axis {
        true => view.layout.strides[axis] == 1,
        false => stride(Some(view), other).is_multiple_of(4),
    };
    axis < view.layout.rank() && view.layout.offset.is_multiple_of(4) && (0..view.layout.rank()).all(suits)
}

/// Four bits for each operand.
fn storages<'a>(views: impl IntoIterator<Item = Option<&'a View>>) -> u32 {
    views.into_iter().enumerate().map(|(at, view)| view.map_or(0, |view| view.storage as u32) << (4 * at)).sum()
}
