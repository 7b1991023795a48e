//! Launches `depthwise_pool.comp`, for depthwise convolutions and pools.

use super::codes::FunctionCode;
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
/// Fewer threads than this leave an SM partly idle, and so finish no sooner.
const THREADS_PER_SM: usize = 512;

pub fn launch(target: &KernelTarget, step: &Step, kind: WindowKind, window: [WindowAxis; 2]) -> Result<Launch> {
    let [vertical, horizontal] = window;
    let result = &step.result;
    let image = required(step, 0)?;
    let weights = optional(step, 1);
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let [images, _, _, channels] = image.sizes();

    let windows_overlap = horizontal.dilation == 1 && horizontal.stride < horizontal.kernel;
    let pixel_counts = if windows_overlap { &[1, PIXELS_PER_THREAD][..] } else { &[1] };
    let input_columns = |pixels: usize| (pixels - 1) * horizontal.stride + horizontal.kernel;
    let threads =
        |pixels: usize| images * vertical.output * horizontal.output.div_ceil(pixels) * channels.div_ceil(VECTOR_WIDTH);
    let device_threads = target.caps.sm_count as usize * THREADS_PER_SM;
    let cost = |pixels: usize| threads(pixels).max(device_threads) * (input_columns(pixels) + pixels);
    let chosen = target.cheapest(pixel_counts.len(), &|index| cost(pixel_counts[index]) as f32)?;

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

    let mut variants = Vec::new();
    for &pixels in pixel_counts {
        let constants = vec![
            target.workgroup_size(),
            target.storage as u32,
            activation.number,
            kind_code(kind),
            pixels as u32,
            input_columns(pixels) as u32,
            vertical.kernel as u32,
            horizontal.kernel as u32,
            vertical.stride as u32,
            horizontal.stride as u32,
            vertical.dilation as u32,
            horizontal.dilation as u32,
        ];
        variants.push(PipelineDesc { shader: shader!("depthwise_pool"), constants });
    }
    Ok(Launch {
        variants,
        chosen,
        arguments,
        workgroups: threads(pixel_counts[chosen]).div_ceil(target.workgroup_size() as usize),
        flops: 8 * result.layout.len() as u64 * (vertical.kernel * horizontal.kernel) as u64,
    })
}

/// The shader's constant `KIND`.
fn kind_code(kind: WindowKind) -> u32 {
    match kind {
        WindowKind::Depthwise { .. } => 0,
        WindowKind::Pool(PoolKind::Max) => 1,
        WindowKind::Pool(PoolKind::Average { count_padding: false }) => 2,
        WindowKind::Pool(PoolKind::Average { count_padding: true }) => 3,
    }
}
