//! Chooses `layer_norm_warp.comp` or `layer_norm_portable.comp`, the fast paths for a LayerNorm or RMSNorm. They take
//! the arguments of the other row kernels.

use super::launch::Launch;
use super::operands::{is_aligned_to, storages};
use super::shaders::{mma_shader, shader};
use super::target::{KernelTarget, WARP_SIZE};
use crate::plan::{Kernel, Step, Storage, View};
use crate::vulkan::api::PipelineDesc;

/// A thread keeps three floats in registers for each of its elements, which limits the length of a row.
const MAX_THREAD_ELEMENTS: usize = 48;
/// A thread takes up to this many vectors before a row gets more threads. With one, reducing would be most of its work.
const THREAD_VECTORS: usize = 3;
/// Small workgroups spread a few rows over many SMs.
const MIN_THREADS: usize = 64;

/// If `step` is a norm whose rows are whole vectors, adds a kernel that holds each row in registers to the variants of
/// its `launch`. That kernel is chosen if the strides of the `operands` allow. They are the result, the input, the
/// scale and the bias. The row length is a specialisation constant, so a weight must fix it.
pub fn add_fast_path(launch: &mut Launch, target: &KernelTarget, step: &Step, operands: &[Option<&View>; 4]) {
    let Kernel::Normalize { center, scale_is_weight: true, .. } = step.kernel else { return };
    let [_, _, _, length] = step.result.sizes();
    let fits_a_warp = target.mma.is_some()
        && operands[..2].iter().flatten().all(|view| view.storage == Storage::F16)
        && length.is_multiple_of(target.vector_width())
        && length <= WARP_SIZE as usize * MAX_THREAD_ELEMENTS;
    let vector_width = if fits_a_warp { target.vector_width() } else { 4 };
    let max_row_threads = if fits_a_warp { WARP_SIZE } else { target.workgroup_size() } as usize;
    if !length.is_multiple_of(vector_width) || length > max_row_threads * MAX_THREAD_ELEMENTS {
        return;
    }

    let vectors = length / vector_width;
    let row_threads = vectors.div_ceil(THREAD_VECTORS).next_power_of_two().min(max_row_threads);
    let threads = row_threads.max(MIN_THREADS);
    let constants = [threads as u32, storages(operands), center.into(), vectors as u32, row_threads as u32];
    let shader =
        if fits_a_warp { mma_shader!(shader!("layer_norm_warp"), target) } else { shader!("layer_norm_portable") };
    launch.variants.push(PipelineDesc { shader, constants: target.with_device_constants(&constants) });
    if operands.iter().flatten().all(|view| is_aligned_to(view, 3, vector_width)) {
        launch.chosen = launch.variants.len() - 1;
        launch.workgroups = (step.result.layout.len() / length).div_ceil(threads / row_threads);
    }
}
