//! Launches `depthwise_pool.comp` and `depthwise_tiled.comp`, for depthwise convolutions and pools.

use super::codes::FunctionCode;
use super::depthwise_tiles::{self, span};
use super::launch::{Launch, PushConstants};
use super::operands::{optional, optional_stride, required, stride, window_sizes};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{PoolKind, Unary, WindowAxis};
use crate::plan::{Step, WindowKind};
use crate::vulkan::api::PipelineDesc;

/// The kernel loads four channels at once in either tier.
const VECTOR_WIDTH: usize = 4;
/// The adjacent output pixels that one thread computes, if their windows overlap and enough threads remain.
const PIXELS_PER_THREAD: usize = 4;
/// Fewer threads than this leave an SM partly idle, and so finish no sooner.
const THREADS_PER_SM: usize = 512;

pub fn launch(target: &KernelTarget, step: &Step, kind: WindowKind, window: [WindowAxis; 2]) -> Result<Launch> {
    let [vertical, horizontal] = window;
    let [images, _, _, channels] = required(step, 0)?.sizes();
    let (activation, tiles) = match kind {
        WindowKind::Depthwise { activation } => {
            (activation, depthwise_tiles::candidates(target, window, images, channels))
        }
        WindowKind::Pool(_) => (None, Vec::new()),
    };
    let mut arguments = arguments(step, kind, window, activation)?;
    // Each shader has its own meaning for constant 3, and for those after the strides.
    let constants = |threads: usize, third: usize, pixels: usize, last: &[usize]| {
        let first =
            [threads, target.storage as usize, FunctionCode::of_activation(activation).0.number as usize, third];
        let sizes = [pixels, span(horizontal, pixels), vertical.kernel, horizontal.kernel];
        let all = [&first[..], &sizes, &[vertical.stride, horizontal.stride], last].concat();
        all.iter().map(|&constant| constant as u32).collect_small()
    };
    let flops = 8 * step.result.layout.len() as u64 * (vertical.kernel * horizontal.kernel) as u64;
    let mut variants = Vec::new();

    if !tiles.is_empty() {
        // A convolution's groups fix its channels.
        let whole_quads = channels.is_multiple_of(VECTOR_WIDTH);
        let last = [depthwise_tiles::fetch_quads(target), 0, 0, whole_quads.into()];
        for tile in &tiles {
            let constants = constants(depthwise_tiles::THREADS, tile.capacity, tile.group_pixels, &last);
            variants.push(PipelineDesc { shader: shader!("depthwise_tiled"), constants });
        }
        let chosen = target.choose(tiles.len(), &|index| tiles[index].cycles as f32)?;
        arguments.sizes(&[tiles[chosen].rows, tiles[chosen].groups]);
        return Ok(Launch { variants, chosen, arguments, workgroups: tiles[chosen].workgroups, flops });
    }

    let windows_overlap = horizontal.dilation == 1 && horizontal.stride < horizontal.kernel;
    let pixel_counts = if windows_overlap { &[1, PIXELS_PER_THREAD][..] } else { &[1] };
    let workgroup_size = target.workgroup_size() as usize;
    for &pixels in pixel_counts {
        let constants = constants(workgroup_size, kind_code(kind), pixels, &[vertical.dilation, horizontal.dilation]);
        variants.push(PipelineDesc { shader: shader!("depthwise_pool"), constants });
    }
    let threads =
        |pixels: usize| images * vertical.output * horizontal.output.div_ceil(pixels) * channels.div_ceil(VECTOR_WIDTH);
    let device_threads = target.caps.sm_count as usize * THREADS_PER_SM;
    let cost = |pixels: usize| threads(pixels).max(device_threads) * (span(horizontal, pixels) + pixels);
    let chosen = target.choose(pixel_counts.len(), &|index| cost(pixel_counts[index]) as f32)?;
    Ok(Launch {
        variants,
        chosen,
        arguments,
        workgroups: threads(pixel_counts[chosen]).div_ceil(workgroup_size),
        flops,
    })
}

/// The arguments of `sliding_window.glsl`, up to those that describe a tile.
fn arguments(
    step: &Step,
    kind: WindowKind,
    window: [WindowAxis; 2],
    activation: Option<Unary>,
) -> Result<PushConstants> {
    let [vertical, horizontal] = window;
    let result = &step.result;
    let image = required(step, 0)?;
    let weights = optional(step, 1);
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let [images, _, _, channels] = image.sizes();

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
    Ok(arguments)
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
