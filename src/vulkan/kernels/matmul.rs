//! Launches the matmul (GEMM) kernels, which also run dense convolutions as implicit GEMM.
//!
//! `ptx/matmul.rs`, `matmul_mma.comp` and `matmul_coopmat.comp` use the tensor cores, and `matmul_portable.comp` runs
//! on any device.

use super::codes::FunctionCode;
use super::launch::{Launch, PushConstants};
use super::matmul_tiles::{self, GemmSize};
use super::operands::{is_aligned_to, optional, optional_stride, required, stride, window_sizes};
use super::shaders::{mma_shader, plain_shader, shader};
use super::split_k::SplitKMemory;
use super::target::KernelTarget;
use super::{matmul_vector, mma_tiles, quantized, wgmma_matmul};
use crate::error::Result;
use crate::graph::WindowAxis;
use crate::plan::{FusedNorm, Gemm, PanelOrder, Step, View};
use crate::vulkan::api::PipelineDesc;

/// The flag of that name in `fused_layer_norm.glsl`.
const CENTERS: u32 = 1 << 5;

pub fn launch(target: &KernelTarget, step: &Step, gemm: Gemm, split_k: &mut SplitKMemory) -> Result<Launch> {
    let b = required(step, 1)?;
    let [batches, m, n] = step.result.sizes();
    let [taps, channels] = taps_and_channels(b, gemm);
    let vector_width = target.vector_width();
    let size = GemmSize { batches, m, n, k: taps * channels.next_multiple_of(vector_width) };
    let flops = 2 * step.result.layout.len() as u64 * (taps * channels) as u64;
    let ragged_k = gemm.k_varies || !channels.is_multiple_of(vector_width);

    if let Some(PanelOrder::Swizzled(_)) = gemm.weights {
        let is_result_aligned = is_aligned_to(&step.result, 2, vector_width);
        let arguments = arguments(target, step, gemm, is_result_aligned)?;
        return wgmma_matmul::launch(target, step, gemm, &size, arguments, split_k);
    }

    let has_fragments = gemm.weights == Some(PanelOrder::Fragments);
    let candidates = if has_fragments {
        mma_tiles::candidates(target, &size, gemm.norm.is_some())
    } else {
        let mut candidates = matmul_tiles::candidates(target, &size);
        candidates.extend(gemm.window.is_none().then(|| matmul_vector::candidate(target, &size)));
        // Without split-K, every tile adds its products in the same order.
        candidates.retain(|candidate| candidate.tile.split_k == 1 || !target.is_batch_invariant);
        candidates
    };
    let chosen = target.cheapest(candidates.len(), &|index| candidates[index].microseconds)?;
    let shader = match target.coopmat {
        Some(_) if has_fragments => mma_shader!(plain_shader!("matmul_mma"), target),
        Some(_) => plain_shader!("matmul_coopmat", needs_full_subgroups: true),
        None => plain_shader!("matmul_portable", needs_full_subgroups: false),
    };
    let is_result_aligned = is_aligned_to(&step.result, 2, 4);
    // This is a specialisation constant, so it may be set only where a weight fixes N.
    let whole_quads = has_fragments && n.is_multiple_of(4) && is_result_aligned;
    let (activation, _) = FunctionCode::of_activation(gemm.activation);
    let mut variants = Vec::new();
    for candidate in &candidates {
        let tile = &candidate.tile;
        let mut constants = target.with_device_constants(&[
            tile.threads,
            target.storage as u32,
            activation.number,
            tile.m,
            tile.n,
            tile.k,
            tile.split_k,
            ragged_k.into(),
            gemm.window.is_some().into(),
            tile.fragments_m,
            tile.fragments_n,
            tile.stages,
            tile.pass_fragments,
            whole_quads.into(),
            gemm.norm.is_some().into(),
        ]);
        let [skipped_first, skipped_last] = gemm.skipped_channels;
        constants.extend_from_slice(&[skipped_first as u32, skipped_last as u32, b.storage as u32]);
        if let Some(rows) = gemm.quantized {
            quantized::add_format(&mut constants, rows);
        }
        let shader = if matmul_vector::has_tile(tile) { shader!("matmul_vector") } else { shader };
        variants.push(PipelineDesc { shader, constants });
    }
    let mut arguments = arguments(target, step, gemm, is_result_aligned)?;
    if let Some(window) = gemm.window {
        add_window(&mut arguments, window, gemm.reversed);
    }
    if let Some(FusedNorm { epsilon, center }) = gemm.norm {
        // Epsilon takes the place of the argument `kernel`, after the four sizes of the absent window.
        arguments.add_flag_bits(if center { CENTERS } else { 0 }).sizes(&[0; 4]).words(&[epsilon.to_bits()]);
    }
    Ok(Launch { variants, chosen, arguments, workgroups: candidates[chosen].tile.count(&size), flops })
}

fn taps_and_channels(b: &View, gemm: Gemm) -> [usize; 2] {
    gemm.quantized.map_or([b.shape()[2], b.shape()[3]], |rows| [rows.format.taps, rows.format.channels()])
}

/// The arguments that all kernels begin with. `is_result_aligned` says whether the kernel may use its widest stores.
fn arguments(target: &KernelTarget, step: &Step, gemm: Gemm, is_result_aligned: bool) -> Result<PushConstants> {
    let result = &step.result;
    let a = required(step, 0)?;
    let b = required(step, 1)?;
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let [_, m, n] = result.sizes();
    let vector_width = target.vector_width();
    let (activation, clips) = FunctionCode::of_activation(gemm.activation);
    let b_strides = match gemm.quantized {
        Some(rows) => [rows.row_words(), 0],
        None => [stride(b, 1) / vector_width, stride(b, 0) / vector_width],
    };
    let has_bias_by_batch = optional_stride(bias, 0) > 0;
    let mut arguments =
        PushConstants::new(&[bias.is_some(), residual.is_some(), clips, is_result_aligned, has_bias_by_batch]);
    arguments
        .addresses(&[Some(result), Some(a), Some(b), bias, residual])
        .words(&activation.parameters)
        .sizes(&[m, n, taps_and_channels(b, gemm)[1]])
        .sizes(&[stride(a, 1) / vector_width, stride(a, 0) / vector_width])
        .sizes(&b_strides)
        .sizes(&[stride(result, 1), stride(result, 0), optional_stride(residual, 1), optional_stride(residual, 0)]);
    Ok(arguments)
}

/// Appends the arguments that `implicit_gemm.glsl` reads.
fn add_window(arguments: &mut PushConstants, window: [WindowAxis; 2], reversed: bool) {
    let [vertical, horizontal] = window;
    let pack_xy = |x: isize, y: isize| (x as u32 & 0xffff) | (y as u32) << 16;
    let direction = if reversed { -1 } else { 1 };
    let kernel = pack_xy(horizontal.kernel as isize, vertical.kernel as isize);
    let dilation = pack_xy(horizontal.dilation as isize * direction, vertical.dilation as isize * direction);
    let padding = pack_xy(horizontal.before, vertical.before);
    arguments
        .add_flag_bits((horizontal.stride << 8 | vertical.stride << 20) as u32)
        .sizes(&window_sizes(window))
        .words(&[kernel, dilation, padding]);
}
