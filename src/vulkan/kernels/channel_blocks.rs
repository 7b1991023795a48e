//! Launches the kernels that reduce or scale each channel of a channels-last image: `channel_sums`, `channel_moments`,
//! `group_moments`, `instance_norm`, `squeeze` and `excite`. They share the arguments of `channel_blocks.glsl`.

use super::codes::FunctionCode;
use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, optional, optional_stride, required};
use super::shaders::shader;
use super::target::KernelTarget;
use crate::error::Result;
use crate::graph::Reduction;
use crate::plan::{ChannelKernel, Kernel, Step, View};
use crate::vulkan::api::{PipelineDesc, Shader};

/// A scaling kernel cuts images into chunks until each SM has this many workgroups.
const WORKGROUPS_PER_SM: usize = 16;
const LARGE_WORKGROUPS_AT_ONCE: usize = 4;
const SMALL_WORKGROUP: u32 = 128;
/// With fewer pixels or channels than these, most threads of `channel_sums` would be idle.
const MIN_SUMMED_PIXELS: usize = 32;
const MIN_SUMMED_CHANNELS: usize = 16;

/// A launch whose `result` and `image` are `[images, rows, columns]`.
struct BlockLaunch<'a> {
    result: &'a View,
    image: &'a View,
    operands: [Option<&'a View>; 4],
    /// Set for the kernels that mostly see small images, where a workgroup spends much of its time waiting.
    has_small_variant: bool,
    chunks: usize,
    /// The hidden units of a squeeze-and-excite block, or the channels in each group of a GroupNorm.
    width: usize,
    parameters: [[u32; 2]; 2],
}

pub fn launch(target: &KernelTarget, step: &Step, kernel: ChannelKernel) -> Result<Launch> {
    let result = &step.result;
    let image = required(step, 0)?;
    let operands = [1, 2, 3, 4].map(|index| optional(step, index));
    let [images, pixels, channels] = image.sizes();
    let blocks = channels.div_ceil(ChannelKernel::BLOCK);
    let wanted_chunks = (WORKGROUPS_PER_SM * target.caps.sm_count as usize).div_ceil(images * blocks);
    let chunks = wanted_chunks.min(pixels.div_ceil(ChannelKernel::MIN_CHUNK));
    let has_small_variant = matches!(kernel, ChannelKernel::Squeeze | ChannelKernel::Excite { .. });
    let mut launch =
        BlockLaunch { result, image, operands, has_small_variant, chunks, width: 0, parameters: [[0; 2]; 2] };

    match kernel {
        ChannelKernel::Moments => {
            launch.chunks = result.shape()[1] / 2;
            launch.finish(target, shader!("channel_moments"), &[])
        }
        ChannelKernel::GroupMoments { group_size } => {
            launch.width = group_size;
            let by_blocks = launch.finish(target, shader!("group_moments"), &[])?;
            Ok(Launch { workgroups: images * channels / group_size, ..by_blocks })
        }
        ChannelKernel::InstanceNorm { epsilon, activation } => {
            let activation = FunctionCode::of_optional(activation);
            launch.parameters = [activation.parameters, [epsilon.to_bits(), 0]];
            launch.finish(target, shader!("instance_norm"), &[activation.number])
        }
        ChannelKernel::Squeeze => {
            launch.chunks = result.shape()[1] / blocks;
            launch.width = result.shape()[2];
            launch.finish(target, shader!("squeeze"), &[])
        }
        ChannelKernel::Excite { activations } => {
            let [hidden, gate] = activations.map(FunctionCode::of_optional);
            launch.width = required(step, 1)?.shape()[2];
            launch.parameters = [hidden.parameters, gate.parameters];
            // The weights fix the number of channels.
            launch.finish(target, shader!("excite"), &[hidden.number, gate.number, channels.is_multiple_of(4).into()])
        }
    }
}

/// If `step` sums or averages floats, adds `channel_sums` to the variants of its `launch`. That kernel is chosen if
/// neighbouring rows are contiguous, as the channels of a global average pool are.
pub fn add_sums(launch: &mut Launch, target: &KernelTarget, step: &Step) -> Result<()> {
    let Kernel::Reduce(kind @ (Reduction::Sum | Reduction::Mean), _) = step.kernel else { return Ok(()) };
    let Some(x) = optional(step, 0).filter(|x| x.storage.is_float()) else { return Ok(()) };
    let [image, result] = [x, &step.result].map(|view| view.permute(&[1, 3, 2]));
    let sums = BlockLaunch {
        result: &result,
        image: &image,
        operands: [None; 4],
        has_small_variant: true,
        chunks: 1,
        width: 0,
        parameters: [[0; 2]; 2],
    };
    let constants = [result.storage as u32, (kind == Reduction::Mean).into()];
    let mut sums = sums.finish(target, shader!("channel_sums"), &constants)?;

    let [outer, _, channels, pixels] = x.sizes();
    let is_suitable = outer == 1
        && pixels >= MIN_SUMMED_PIXELS
        && channels >= MIN_SUMMED_CHANNELS
        && is_aligned(&image, 2)
        && is_aligned(&result, 2);
    if is_suitable {
        std::mem::swap(launch, &mut sums);
    }
    launch.variants.append(&mut sums.variants);
    Ok(())
}

impl BlockLaunch<'_> {
    /// `own_constants` follow those of `channel_blocks.glsl`.
    fn finish(&self, target: &KernelTarget, shader: &'static Shader, own_constants: &[u32]) -> Result<Launch> {
        let [images, pixels, channels] = self.image.sizes();
        let partials = self.operands[0].filter(|operand| operand.layout.rank() == 3);
        let weights = self.operands.into_iter().flatten().find(|operand| operand.layout.rank() == 2);
        let mut arguments = PushConstants::new(&self.operands.map(|operand| operand.is_some()));
        arguments.addresses(&[Some(self.result), Some(self.image)]).addresses(&self.operands);
        arguments.sizes(&[pixels, channels, self.chunks, pixels.div_ceil(self.chunks)]);
        for view in [Some(self.result), Some(self.image), partials] {
            arguments.sizes(&[0, 1].map(|axis| optional_stride(view, axis) / 4));
        }
        arguments
            .sizes(&[partials.map_or(0, |partials| partials.shape()[1])])
            .sizes(&[self.width, optional_stride(weights, 0) / 4])
            .words(self.parameters.as_flattened());

        let workgroups = images * self.chunks * channels.div_ceil(ChannelKernel::BLOCK);
        let pipeline = |threads: u32| {
            let constants = [&[threads, self.image.storage as u32], own_constants].concat();
            PipelineDesc { shader, constants: target.with_device_constants(&constants) }
        };
        let elements = self.image.layout.len();
        let mut launch = Launch::memory_bound(pipeline(target.workgroup_size()), arguments, workgroups, elements);
        if self.has_small_variant && target.workgroup_size() > SMALL_WORKGROUP {
            launch.variants.push(pipeline(SMALL_WORKGROUP));
            // More small workgroups run at once, which pays as soon as the large ones would take several waves.
            let costed_workgroups = target.batch_for_choices(workgroups);
            let waves = costed_workgroups.div_ceil(LARGE_WORKGROUPS_AT_ONCE * target.caps.sm_count as usize);
            launch.chosen = target.choose(2, &|index| [waves as f32, 1.5][index])?;
        }
        Ok(launch)
    }
}
