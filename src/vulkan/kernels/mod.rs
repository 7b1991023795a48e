//! Chooses a pipeline for each step of a plan, and lays out its push constants. Nothing here calls a driver.
//!
//! No specialisation constant depends on a request. A step therefore has a few variants, each valid for any shape, and
//! a new shape never needs a compile. A cost model picks one variant for each plan, until `tuner` has measured
//! them.

mod channel_blocks;
mod codes;
mod depthwise_pool;
mod depthwise_tiles;
mod flash_attention;
mod integer_matmul;
mod launch;
mod layer_norm;
mod matmul;
mod matmul_tiles;
mod matmul_vector;
mod mma_tiles;
mod operands;
#[cfg(feature = "testing")]
mod ptx_samples;
mod quantized;
mod recurrent;
mod resize;
mod rows;
mod shaders;
mod split_k;
mod strided;
mod target;
mod wgmma_attention;
mod wgmma_matmul;

pub use launch::Launch;
pub use split_k::SplitKMemory;
pub use strided::describe_kernel_error;
pub use target::{IntegerKernels, KernelTarget, VariantChoice};
#[cfg(feature = "testing")]
pub use {
    flash_attention::VARIANTS as ATTENTION_VARIANTS,
    matmul_tiles::{SHAPES as INTEGER_VARIANTS, VARIANTS as MAX_VARIANTS},
    mma_tiles::{FUSED_NORM_VARIANTS, VARIANTS as MMA_VARIANTS},
    ptx_samples::ptx_samples,
    wgmma_matmul::VARIANTS as WGMMA_VARIANTS,
};

use super::api::PipelineDesc;
use crate::error::Result;
use crate::plan::{CodeOrder, Gemm, Kernel, PlanConfig, Step, Storage};

/// Tells the planner what the kernels of `target` take. The result has no guard bytes and no limit on precomputation.
pub fn plan_config(target: &KernelTarget) -> PlanConfig {
    PlanConfig {
        storage: target.storage,
        narrowing: target.narrowing,
        vector_width: target.vector_width(),
        is_batch_invariant: target.is_batch_invariant,
        // The MMA kernels split K as the number of rows suggests.
        mma_weights: target.mma.is_some() && !target.is_batch_invariant,
        prefers_wgmma: target.wgmma,
        code_order: target.integers.map(|kernels| match kernels {
            IntegerKernels::Wgmma => CodeOrder::Swizzled,
            IntegerKernels::CoopMat(_) | IntegerKernels::DotProducts => CodeOrder::RowMajor,
        }),
        max_fused_norm_outputs: mma_tiles::max_fused_norm_outputs(target),
        max_head_dim: flash_attention::max_head_dim(target),
        max_f32_head_dim: flash_attention::max_head_dim(&target.in_f32()),
        buffer_bytes: target.caps.max_buffer_bytes(),
        max_precomputed_bytes: u64::MAX,
        guard_bytes: 0,
    }
}

/// Chooses the pipeline, the push constants and the number of workgroups for `step`.
pub fn launch_for(target: &KernelTarget, step: &Step, split_k: &mut SplitKMemory) -> Result<Launch> {
    // An f16 model can have nodes that stay in f32. The storage of this input shows which kind the step belongs to.
    let input = operands::optional(step, if matches!(step.kernel, Kernel::Recurrent(_)) { 1 } else { 0 });
    let storage = match step.kernel {
        Kernel::Gemm(Gemm { integers: Some(integers), .. }) => Some(integers.float_storage),
        _ => input.map(|input| input.storage),
    };
    let node_target = if storage == Some(Storage::F32) { target.in_f32() } else { *target };
    let mut launch = match step.kernel {
        Kernel::Elementwise(..) | Kernel::Gather | Kernel::Resample => strided::launch(target, step),
        Kernel::Normalize { .. }
        | Kernel::Softmax { .. }
        | Kernel::Reduce(..)
        | Kernel::ArgExtreme { .. }
        | Kernel::CumSum { .. } => rows::launch(target, step),
        Kernel::Channels(kernel) => channel_blocks::launch(target, step, kernel),
        Kernel::GatherQuantized(rows) => quantized::gather(target, step, rows),
        Kernel::DynamicRange => quantized::dynamic_range(target, step),
        Kernel::Quantize(fixed) => quantized::quantize(target, step, fixed),
        Kernel::Resize => resize::launch(target, step),
        Kernel::ScatterLastWriter => strided::scatter_last_writer(target, step),
        Kernel::Random => strided::random(target, step),
        Kernel::Recurrent(passes) => recurrent::launch(&node_target, step, passes),
        Kernel::Gemm(gemm) => matmul::launch(&node_target, step, gemm, split_k),
        Kernel::DepthwiseOrPool { kind, window } => depthwise_pool::launch(&node_target, step, kind, window),
        Kernel::Attention { scale, zero_masked_rows } | Kernel::WindowAttention { scale, zero_masked_rows } => {
            attention(&node_target, step, scale, zero_masked_rows)
        }
        Kernel::VarlenAttention { scale } => attention(&node_target, step, scale, true),
    }?;
    for pipeline in &mut launch.variants {
        target.set_saturation(pipeline, step.result.storage);
    }
    Ok(launch)
}

fn attention(target: &KernelTarget, step: &Step, scale: f32, zero_masked_rows: bool) -> Result<Launch> {
    let has_wgmma = target.wgmma && target.storage == Storage::F16;
    let launch = if has_wgmma { wgmma_attention::launch } else { flash_attention::launch };
    launch(target, step, scale, zero_masked_rows)
}

/// The kernels that one input shape may need and another not. A model with dynamic shapes compiles them all at load.
pub fn optional_kernels(target: &KernelTarget) -> Vec<PipelineDesc> {
    let mut pipelines = strided::copies(target);
    if target.is_batch_invariant {
        pipelines.extend([Storage::F32, target.storage].map(|storage| quantized::range_pipeline(target, storage)));
    }
    pipelines
}

/// A kernel that does nothing.
pub fn empty() -> PipelineDesc {
    PipelineDesc { shader: shaders::plain_shader!("empty", needs_full_subgroups: false), constants: vec![1] }
}
