//! Launches the matmul (GEMM) kernels, which also run dense convolutions as implicit GEMM.
//!
//! `ptx/matmul.rs`, `matmul_mma.comp` and `matmul_coopmat.comp` use the tensor cores, and `matmul_portable.comp` runs
//! on any device. All but `matmul_mma.comp` can also multiply in integers.

use super::codes::FunctionCode;
use super::launch::{Launch, PushConstants};
use super::matmul_tiles::{self, GemmSize};
use super::operands::{is_aligned_to, optional, optional_stride, required, stride, window_sizes};
use super::shaders::{mma_shader, plain_shader, shader};
use super::split_k::SplitKMemory;
use super::target::KernelTarget;
use super::{integer_matmul, matmul_vector, mma_tiles, quantized, wgmma_matmul};
use crate::error::Result;
use crate::graph::WindowAxis;
use crate::plan::{CODE_VECTOR_WIDTH, CodeOrder, FusedNorm, Gemm, PanelOrder, Step, View};
use crate::vulkan::api::PipelineDesc;

/// The flag of that name in `fused_layer_norm.glsl`.
const CENTERS: u32 = 1 << 5;

pub fn launch(target: &KernelTarget, step: &Step, gemm: Gemm, split_k: &mut SplitKMemory) -> Result<Launch> {
    let b = required(step, 1)?;
    let vector_width = vector_width(target, gemm);
    let size = gemm_size(step, b, gemm, vector_width);
    let ragged_k = gemm.k_varies || !size.channels.is_multiple_of(vector_width);

    let is_swizzled = gemm.quantized.is_some_and(|rows| rows.order == CodeOrder::Swizzled);
    if is_swizzled || matches!(gemm.weights, Some(PanelOrder::Swizzled(_))) {
        let is_result_aligned = is_aligned_to(&step.result, 2, 16 / step.result.storage.size());
        let arguments = arguments(step, gemm, &size, is_result_aligned)?;
        return wgmma_matmul::launch(target, step, gemm, &size, arguments, split_k);
    }

    let has_integers = gemm.integers.is_some();
    let target = &if has_integers { integer_matmul::tile_target(target) } else { *target };
    let has_fragments = gemm.weights == Some(PanelOrder::Fragments);
    let candidates = if has_fragments {
        mma_tiles::candidates(target, &size, gemm.norm.is_some())
    } else {
        let mut candidates = matmul_tiles::candidates(target, &size);
        // The matrix-vector kernel splits K.
        let suits_vectors = gemm.window.is_none() && !has_integers && !target.is_batch_invariant;
        candidates.extend(suits_vectors.then(|| matmul_vector::candidate(target, &size)));
        candidates
    };
    let chosen = target.choose(candidates.len(), &|index| candidates[index].microseconds)?;
    let shader = match target.coopmat {
        Some(_) if has_integers => plain_shader!("matmul_coopmat_integers", needs_full_subgroups: true),
        None if has_integers => plain_shader!("matmul_portable_integers", needs_full_subgroups: false),
        Some(_) if has_fragments => mma_shader!(plain_shader!("matmul_mma"), target),
        Some(_) => plain_shader!("matmul_coopmat", needs_full_subgroups: true),
        None => plain_shader!("matmul_portable", needs_full_subgroups: false),
    };
    let is_result_aligned = is_aligned_to(&step.result, 2, 4);
    // This is a specialisation constant, so it may be set only where a weight fixes N.
    let whole_quads = has_fragments && size.n.is_multiple_of(4) && is_result_aligned;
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
    let mut arguments = arguments(step, gemm, &size, is_result_aligned)?;
    if let Some(window) = gemm.window {
        add_window(&mut arguments, window, gemm.reversed);
    }
    if let Some(FusedNorm { epsilon, center }) = gemm.norm {
        // Epsilon takes the place of the argument `kernel`, after the four sizes of the absent window.
        arguments.add_flag_bits(if center { CENTERS } else { 0 }).sizes(&[0; 4]).words(&[epsilon.to_bits()]);
    }
    Ok(Launch { variants, chosen, arguments, workgroups: candidates[chosen].tile.count(&size), flops: size.flops() })
}

fn vector_width(target: &KernelTarget, gemm: Gemm) -> usize {
    if gemm.integers.is_some() { CODE_VECTOR_WIDTH } else { target.vector_width() }
}

fn gemm_size(step: &Step, b: &View, gemm: Gemm, vector_width: usize) -> GemmSize {
    let [batches, m] = step.result.sizes();
    let [_, n, taps, channels] = match gemm.quantized {
        Some(rows) => [1, rows.format.rows, rows.format.taps, rows.format.channels()],
        None => b.sizes(),
    };
    GemmSize { batches, m, n, k: taps * channels.next_multiple_of(vector_width), taps, channels, vector_width }
}

/// The arguments that all kernels begin with. `is_result_aligned` says whether the kernel may use its widest stores.
fn arguments(step: &Step, gemm: Gemm, size: &GemmSize, is_result_aligned: bool) -> Result<PushConstants> {
    let result = &step.result;
    let a = required(step, 0)?;
    let b = required(step, 1)?;
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let vectors = |view: &View, axis: usize| stride(view, axis) / size.vector_width;
    let b_row_stride = match gemm.quantized {
        Some(rows) if rows.order == CodeOrder::WithScales => rows.row_words(),
        Some(_) => size.k / size.vector_width,
        None => vectors(b, 1),
    };
    let row_strides = [vectors(a, 1), b_row_stride, stride(result, 1), optional_stride(residual, 1)];
    let batch_strides = match gemm.integers {
        Some(integers) => integer_matmul::scale_words(step, integers),
        None => [vectors(a, 0), vectors(b, 0), stride(result, 0), optional_stride(residual, 0)].map(|it| it as u32),
    };
    let (activation, clips) = FunctionCode::of_activation(gemm.activation);
    let has_bias_by_batch = optional_stride(bias, 0) > 0;
    let mut arguments =
        PushConstants::new(&[bias.is_some(), residual.is_some(), clips, is_result_aligned, has_bias_by_batch]);
    arguments
        .addresses(&[Some(result), Some(a), Some(b), bias, residual])
        .words(&gemm.integers.and_then(integer_matmul::rounding_parameters).unwrap_or(activation.parameters))
        .sizes(&[size.m, size.n, size.channels]);
    for (row_stride, batch_stride) in row_strides.into_iter().zip(batch_strides) {
        arguments.words(&[row_stride as u32, batch_stride]);
    }
    if let Some(integers) = gemm.integers {
        integer_matmul::add_flags(&mut arguments, step, integers);
    }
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
