//! Command buffers: recorded once, and run any number of times.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;

use super::buffer::Buffer;
use super::context::DeviceContext;
use super::descriptor::Descriptor;
use super::pipeline::{CompiledCode, Pipeline};
use super::shader::{PTX_PARAMETER_WORDS, PUSH_WORDS};
use crate::backend::{LiveObject, ObjectKind};
use crate::error::Result;

pub(super) struct CommandPool {
    pub context: Arc<DeviceContext>,
    raw: vk::CommandPool,
    live: Option<LiveObject>,
}

impl CommandPool {
    pub fn new(context: &Arc<DeviceContext>) -> Result<Rc<Self>> {
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(context.physical.family);
        // SAFETY: the device has queues of this family.
        let raw = context.check("vkCreateCommandPool", unsafe { context.raw.create_command_pool(&info, None) })?;
        Ok(Rc::new(Self {
            context: context.clone(),
            raw,
            live: Some(context.diagnostics.leaks.track(ObjectKind::CommandPool)),
        }))
    }

    /// Records a command buffer. Its commands see all earlier writes, and the host sees all of theirs.
    pub fn record(self: &Rc<Self>, write: &dyn Fn(&mut Recorder)) -> Result<CommandBuffer> {
        let context = &self.context;
        let info = vk::CommandBufferAllocateInfo::default().command_pool(self.raw).command_buffer_count(1);
        // SAFETY: the pool cannot leave this thread.
        let raw = context.check("vkAllocateCommandBuffers", unsafe { context.raw.allocate_command_buffers(&info) })?[0];
        let commands = CommandBuffer {
            raw,
            pool: self.clone(),
            pipelines: Vec::new(),
            descriptor: None,
            last_time: Cell::default(),
        };
        let mut recorder = Recorder { commands };
        // SAFETY: the buffer is new.
        context.check("vkBeginCommandBuffer", unsafe { context.raw.begin_command_buffer(raw, &Default::default()) })?;
        recorder.transfer_barrier();
        write(&mut recorder);
        recorder.barrier(ANY_WRITER, HOST_READS);
        // SAFETY: the buffer is recording.
        context.check("vkEndCommandBuffer", unsafe { context.raw.end_command_buffer(raw) })?;
        Ok(recorder.commands)
    }
}

impl Drop for CommandPool {
    fn drop(&mut self) {
        self.context.release(self.live.take(), |device| {
            // SAFETY: all its command buffers held it, so none is left.
            unsafe { device.destroy_command_pool(self.raw, None) };
            Ok(())
        });
    }
}

/// A recorded command buffer. It must not be submitted after a buffer that it uses has been dropped.
pub struct CommandBuffer {
    pub(super) raw: vk::CommandBuffer,
    pool: Rc<CommandPool>,
    pipelines: Vec<Arc<Pipeline>>,
    descriptor: Option<Rc<Descriptor>>,
    /// The duration of the last run, from which a stream predicts when the next will finish.
    pub(super) last_time: Cell<Duration>,
}

impl Drop for CommandBuffer {
    fn drop(&mut self) {
        self.pool.context.release(None, |device| {
            // SAFETY: a stream returns only when its work has finished, or else abandons the device.
            unsafe { device.free_command_buffers(self.pool.raw, &[self.raw]) };
            Ok(())
        });
    }
}

/// One side of a memory barrier.
struct BarrierScope {
    stages: vk::PipelineStageFlags,
    access: vk::AccessFlags,
}

const KERNELS: vk::PipelineStageFlags = vk::PipelineStageFlags::COMPUTE_SHADER;
const KERNELS_AND_COPIES: vk::PipelineStageFlags =
    vk::PipelineStageFlags::from_raw(KERNELS.as_raw() | vk::PipelineStageFlags::TRANSFER.as_raw());
const ANY_WRITER: BarrierScope = BarrierScope { stages: KERNELS_AND_COPIES, access: vk::AccessFlags::MEMORY_WRITE };
const HOST_READS: BarrierScope =
    BarrierScope { stages: vk::PipelineStageFlags::HOST, access: vk::AccessFlags::HOST_READ };

pub struct Recorder {
    commands: CommandBuffer,
}

impl Recorder {
    /// Call this once, before the first kernel that stores floats.
    pub fn bind(&mut self, descriptor: &Rc<Descriptor>) {
        let (device, raw) = self.raw();
        let layout = descriptor.base.layout;
        // SAFETY: the buffer is recording, and the set is the layout's one set.
        unsafe {
            device.cmd_bind_descriptor_sets(raw, vk::PipelineBindPoint::COMPUTE, layout, 0, &[descriptor.set], &[])
        };
        self.commands.descriptor = Some(descriptor.clone());
    }

    /// Arguments beyond the given ones are 0. A `counter_code` other than 0 needs a device with counters.
    pub fn dispatch(&mut self, pipeline: &Arc<Pipeline>, arguments: &[u32], workgroups: u32, counter_code: u32) {
        let is_bound = self.commands.pipelines.last().is_some_and(|last| Arc::ptr_eq(last, pipeline));
        let (device, raw) = self.raw();
        match &pipeline.compiled {
            CompiledCode::Shader(shader) => {
                let words = zero_padded::<PUSH_WORDS>(arguments);
                let stage = vk::ShaderStageFlags::COMPUTE;
                // SAFETY: the buffer is recording, and the words fill the layout's one range. Where there are counters,
                // every pipeline allows a base.
                unsafe {
                    if !is_bound {
                        device.cmd_bind_pipeline(raw, vk::PipelineBindPoint::COMPUTE, *shader);
                    }
                    device.cmd_push_constants(raw, pipeline.base.layout, stage, 0, bytemuck::bytes_of(&words));
                    device.cmd_dispatch_base(raw, 0, 0, counter_code, workgroups, 1, 1);
                }
            }
            CompiledCode::Ptx(kernel) => {
                let header = self.commands.descriptor.as_ref().map_or(0, |descriptor| descriptor.address);
                let words = [&[header as u32, (header >> 32) as u32, counter_code, 0], arguments].concat();
                // SAFETY: the buffer is recording, and keeps the pipeline.
                unsafe { kernel.launch(raw, &zero_padded::<PTX_PARAMETER_WORDS>(&words), workgroups) };
            }
        }
        if !is_bound {
            self.commands.pipelines.push(pipeline.clone());
        }
    }

    /// Makes later kernels wait for earlier ones.
    pub fn kernel_barrier(&mut self) {
        use vk::AccessFlags as Access;
        let earlier = BarrierScope { stages: KERNELS, access: Access::SHADER_WRITE };
        let later = BarrierScope { stages: KERNELS, access: Access::SHADER_READ | Access::SHADER_WRITE };
        self.barrier(earlier, later);
    }

    /// Like [`Self::kernel_barrier`], but also orders copies and fills.
    pub fn transfer_barrier(&mut self) {
        let access = vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE;
        self.barrier(ANY_WRITER, BarrierScope { stages: KERNELS_AND_COPIES, access });
    }

    /// Copies the first `len` bytes of `from`, or as many as fit, to `offset` in `to`.
    pub fn copy(&mut self, from: &Buffer, to: &Buffer, offset: usize, len: usize) {
        let size = len.min(from.size()).min(to.size().saturating_sub(offset)) as u64;
        let (device, raw) = self.raw();
        if size > 0 {
            // SAFETY: the buffer is recording, and the range lies in both buffers.
            unsafe {
                device.cmd_copy_buffer(
                    raw,
                    from.raw,
                    to.raw,
                    &[vk::BufferCopy { src_offset: 0, dst_offset: offset as u64, size }],
                )
            };
        }
    }

    pub fn fill(&mut self, buffer: &Buffer, word: u32) {
        let (device, raw) = self.raw();
        // SAFETY: the buffer is recording.
        unsafe { device.cmd_fill_buffer(raw, buffer.raw, 0, vk::WHOLE_SIZE, word) };
    }

    pub(super) fn raw(&self) -> (&ash::Device, vk::CommandBuffer) {
        (&self.commands.pool.context.raw, self.commands.raw)
    }

    fn barrier(&mut self, from: BarrierScope, to: BarrierScope) {
        let barrier = [vk::MemoryBarrier::default().src_access_mask(from.access).dst_access_mask(to.access)];
        let (device, raw) = self.raw();
        // SAFETY: the buffer is recording, and a compute queue has these stages.
        unsafe { device.cmd_pipeline_barrier(raw, from.stages, to.stages, Default::default(), &barrier, &[], &[]) };
    }
}

fn zero_padded<const N: usize>(words: &[u32]) -> [u32; N] {
    let mut padded = [0; N];
    padded[..words.len()].copy_from_slice(words);
    padded
}
