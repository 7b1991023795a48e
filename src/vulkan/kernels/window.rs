//! Launches `window`: depthwise convolutions and pools.

use super::codes::Code;
use super::product::extents;
use super::{Arguments, KernelTarget, Launch, optional, required, shader, stride};
use crate::error::Result;
use crate::graph::{Pooling, WindowAxis};
use crate::plan::{Step, WindowKind};
use crate::vulkan::api::PipelineDesc;

/// The kernel reads four channels at once in either tier.
const CHUNK: usize = 4;
/// Adjacent pixels that one thread computes, where that still leaves enough threads.
const SHARED_PIXELS: usize = 4;

pub fn launch(target: &KernelTarget, step: &Step, kind: WindowKind, window: [WindowAxis; 2]) -> Result<Launch> {
    let [down, across] = window;
    let result = &step.result;
    let image = required(step, 0)?;
    let weights = optional(step, 1);
    let bias = optional(step, 2);
    let residual = optional(step, 3);
    let images = image.shape()[0];
    let channels = image.shape()[3];
    let (kind, activation, counts_padding) = match kind {
        WindowKind::Depthwise { activation } => (0, activation, false),
        WindowKind::Pool(Pooling::Max) => (1, None, false),
        WindowKind::Pool(Pooling::Average { count_padding }) => (2 + u32::from(count_padding), None, count_padding),
    };

    let overlaps = across.dilation == 1 && across.stride < across.kernel;
    let variants = if overlaps { &[1, SHARED_PIXELS][..] } else { &[1] };
    let covered = |pixels: usize| (pixels - 1) * across.stride + across.kernel;
    let threads = |pixels: usize| images * down.output * across.output.div_ceil(pixels) * channels.div_ceil(CHUNK);
    let filling = target.caps.cores as usize * 512;
    let chosen =
        target.choose(variants, |&pixels| (threads(pixels).max(filling) * (covered(pixels) + pixels)) as f32)?;

    let (code, clips) = Code::of_activation(activation);
    let mut arguments = Arguments::new([bias.is_some(), residual.is_some(), clips, true]);
    arguments
        .addresses([Some(result), Some(image), weights, bias, residual])
        .words(code.parameters)
        .sizes([images, channels])
        .sizes([2, 1, 0].map(|axis| stride(Some(image), axis) / CHUNK))
        .sizes([stride(weights, 0) / CHUNK, stride(Some(result), 0), stride(residual, 0)])
        .sizes(extents(window))
        .words(window.map(|slide| slide.before as u32))
        .sizes(window.map(|slide| slide.input + if counts_padding { slide.after as usize } else { 0 }));

    let pipeline = |&pixels: &usize| {
        let mut constants = vec![target.threads(), target.storage as u32, code.number, kind];
        let sizes = [pixels, covered(pixels), down.kernel, across.kernel, down.stride, across.stride];
        constants.extend(sizes.into_iter().chain([down.dilation, across.dilation]).map(|size| size as u32));
        PipelineDesc { shader: shader!("depthwise_pool"), constants }
    };
    Ok(Launch {
        variants: variants.iter().map(pipeline).collect(),
        chosen,
        arguments,
        workgroups: threads(variants[chosen]).div_ceil(target.threads() as usize),
        flops: 8 * result.layout.len() as u64 * (down.kernel * across.kernel) as u64,
    })
}
