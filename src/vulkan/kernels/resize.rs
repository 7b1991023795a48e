//! Launches `resize.comp`, which resizes channels-last images.

use super::launch::{Launch, PushConstants};
use super::operands::{required, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::error::Result;
use crate::plan::Step;
use crate::vulkan::api::PipelineDesc;

/// The quads of channels that a thread takes. With fewer, finding its pixel would be most of its work.
const THREAD_QUADS: usize = 4;

pub fn launch(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let result = &step.result;
    let image = required(step, 0)?;
    let taps = required(step, 1)?;
    let [images, height, width, channels] = result.sizes();
    let mut arguments = PushConstants::new(&[]);
    arguments.addresses(&[Some(result), Some(image), Some(taps)]).sizes(result.shape());
    for view in [result, image] {
        arguments.sizes(&[0, 1, 2].map(|axis| stride(view, axis) / 4));
    }

    let constants = [target.workgroup_size(), image.storage as u32, taps.shape()[1] as u32, THREAD_QUADS as u32];
    let pipeline = PipelineDesc { shader: shader!("resize"), constants: target.with_device_constants(&constants) };
    let threads = images * height * width * channels.div_ceil(4 * THREAD_QUADS);
    let workgroups = threads.div_ceil(target.workgroup_size() as usize);
    Ok(Launch::memory_bound(pipeline, arguments, workgroups, result.layout.len()))
}
