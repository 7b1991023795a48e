//! Launches `depthwise_pool.comp` and `depthwise_tiled.comp`, for depthwise convolutions and pools.

use super::codes::FunctionCode;
use super::depthwise_tiles::{self, span};
use super::launch::{Launch, PushConstants};
use super::operands::{optional, optional_stride, required, stride, window_sizes};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::error::Result;
use crate::graph::{PoolKind, WindowAxis};
use crate::plan::{Step, WindowKind};
use crate::vulkan::api::PipelineDesc;

/// The kernel loads four channels at once in either tier.
const VECTOR_WIDTH: usize = 4;
/// The adjacent output pixels that one thread computes, if their windows overlap and enough threads remain.
const PIXELS_PER_THREAD: usize = 4;
/// With more taps than this, tiles in shared memory are faster at any size of image.
const MAX_UNTILED_TAPS: usize = 25;

pub fn launch(target: &KernelTarget, step: &Step, kind: WindowKind, window: [WindowAxis; 2]) -> Result<Launch> {
    let [vertical, horizontal] = window;
    let result = &step.result;
    let image = required(step, 0)?;
    let weights = optional(step, 1);
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let [images, _, _, channels] = image.sizes();

    let is_depthwise = matches!(kind, WindowKind::Depthwise { .. });
    let tiles = if is_depthwise { depthwise_tiles::candidates(target, window, images, channels) } else { Vec::new() };
    let windows_overlap = horizontal.dilation == 1 && horizontal.stride < horizontal.kernel;
    let pixel_counts: &[usize] = match windows_overlap {
        _ if !tiles.is_empty() && vertical.kernel * horizontal.kernel > MAX_UNTILED_TAPS => &[],
        true => &[1, PIXELS_PER_THREAD],
        false => &[1],
    };
    let threads =
        |pixels: usize| images * vertical.output * horizontal.output.div_ceil(pixels) * channels.div_ceil(VECTOR_WIDTH);
    // The variants of the untiled kernel come first.
    let tile_of = |index: usize| index.checked_sub(pixel_counts.len()).map(|index| &tiles[index]);
    let cycles = |index: usize| match tile_of(index) {
        Some(tile) => tile.cycles as f32,
        None => untiled_cycles(target, window, pixel_counts[index], threads(pixel_counts[index])),
    };
    let chosen = target.cheapest(pixel_counts.len() + tiles.len(), &cycles)?;

    let activation = match kind {
        WindowKind::Depthwise { activation } => activation,
        WindowKind::Pool(_) => None,
    };
    let (activation, clips) = FunctionCode::of_activation(activation);
    let counts_padding = kind == WindowKind::Pool(PoolKind::Average { count_padding: true });
    let bound = |axis: WindowAxis| axis.input + if counts_padding { axis.after as usize } else { 0 };
    let is_result_aligned = true;
    let mut arguments = PushConstants::new(&[bias.is_some(), residual.is_some(), clips, is_result_aligned]);
    arguments
        .addresses(&[Some(result), Some(image), weights, bias, residual])
        .words(&activation.parameters)
        .sizes(&[images, channels])
        .sizes(&[2, 1, 0].map(|axis| stride(image, axis) / VECTOR_WIDTH))
        .sizes(&[optional_stride(weights, 0) / VECTOR_WIDTH, stride(result, 0), optional_stride(residual, 0)])
        .sizes(&window_sizes(window))
        .words(&[vertical.before as u32, horizontal.before as u32])
        .sizes(&[bound(vertical), bound(horizontal)]);

    let workgroups = match tile_of(chosen) {
        Some(tile) => {
            arguments.sizes(&[tile.rows, tile.groups]);
            tile.workgroups
        }
        None => threads(pixel_counts[chosen]).div_ceil(target.workgroup_size() as usize),
    };

    // Each shader has its own meaning for constant 3, and for those after the strides.
    let constants = |threads: usize, third: usize, pixels: usize, last: &[usize]| {
        let mut constants = vec![threads as u32, target.storage as u32, activation.number];
        let sizes = [vertical.kernel, horizontal.kernel, vertical.stride, horizontal.stride];
        for &constant in [&[third, pixels, span(horizontal, pixels)][..], &sizes, last].concat().iter() {
            constants.push(constant as u32);
        }
        constants
    };
    let mut variants = Vec::new();
    for &pixels in pixel_counts {
        let dilations = [vertical.dilation, horizontal.dilation];
        let constants = constants(target.workgroup_size() as usize, kind_code(kind), pixels, &dilations);
        variants.push(PipelineDesc { shader: shader!("depthwise_pool"), constants });
    }
    for tile in &tiles {
        // A convolution's groups fix its channels.
        let whole_quads = channels.is_multiple_of(VECTOR_WIDTH);
        let last = [depthwise_tiles::fetch_quads(target), 0, 0, whole_quads.into()];
        let constants = constants(depthwise_tiles::THREADS, tile.capacity, tile.group_pixels, &last);
        variants.push(PipelineDesc { shader: shader!("depthwise_tiled"), constants });
    }
    let flops = 8 * result.layout.len() as u64 * (vertical.kernel * horizontal.kernel) as u64;
    Ok(Launch { variants, chosen, arguments, workgroups, flops })
}

/// Estimates the time of `depthwise_pool.comp` from its instructions, in the unit of [`DepthwiseTile::cycles`].
///
/// [`DepthwiseTile::cycles`]: depthwise_tiles::DepthwiseTile::cycles
fn untiled_cycles(target: &KernelTarget, window: [WindowAxis; 2], pixels: usize, threads: usize) -> f32 {
    /// The threads whose instructions an SM issues in one cycle.
    const SM_THREADS: usize = 128;
    let [vertical, horizontal] = window;
    let row = 14 * span(horizontal, pixels) + (7 + 4 * pixels) * horizontal.kernel;
    let instructions = 120 + vertical.kernel * row + 50 * pixels;
    instructions as f32 * (2 + threads.div_ceil(target.caps.sm_count as usize * SM_THREADS)) as f32
}

/// The constant `KIND` of `depthwise_pool.comp`.
fn kind_code(kind: WindowKind) -> usize {
    match kind {
        WindowKind::Depthwise { .. } => 0,
        WindowKind::Pool(PoolKind::Max) => 1,
        WindowKind::Pool(PoolKind::Average { count_padding: false }) => 2,
        WindowKind::Pool(PoolKind::Average { count_padding: true }) => 3,
    }
}
