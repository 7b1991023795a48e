//! Command buffers: recorded once, and run any number of times.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;

use super::{Buffer, Descriptor, DeviceContext, PUSH_WORDS, Pipeline};
use crate::backend::{LiveObject, ObjectKind};
use crate::error::Result;

pub(super) struct Pool {
    pub context: Arc<DeviceContext>,
    raw: vk::CommandPool,
    live: Option<LiveObject>,
}

impl Pool {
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

    /// The commands see all that earlier ones wrote, and the host sees all that they write.
    pub fn record(self: &Rc<Self>, write: impl FnOnce(&mut Recorder)) -> Result<CommandBuffer> {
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
        recorder.barrier(ANY_WRITER, (vk::PipelineStageFlags::HOST, vk::AccessFlags::HOST_READ));
        // SAFETY: the buffer is recording.
        context.check("vkEndCommandBuffer", unsafe { context.raw.end_command_buffer(raw) })?;
        Ok(recorder.commands)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.context.release(self.live.take(), |device| {
            // SAFETY: all its command buffers held it, so none is left.
            unsafe { device.destroy_command_pool(self.raw, None) };
            Ok(())
        });
    }
}

/// It must not be run once a buffer that it uses has been dropped.
pub struct CommandBuffer {
    pub(super) raw: vk::CommandBuffer,
    pool: Rc<Pool>,
    pipelines: Vec<Arc<Pipeline>>,
    descriptor: Option<Rc<Descriptor>>,
    /// How long its last run took.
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

type Scope = (vk::PipelineStageFlags, vk::AccessFlags);

const KERNELS: vk::PipelineStageFlags = vk::PipelineStageFlags::COMPUTE_SHADER;
const KERNELS_AND_COPIES: vk::PipelineStageFlags =
    vk::PipelineStageFlags::from_raw(KERNELS.as_raw() | vk::PipelineStageFlags::TRANSFER.as_raw());
const ANY_WRITER: Scope = (KERNELS_AND_COPIES, vk::AccessFlags::MEMORY_WRITE);

pub struct Recorder {
    commands: CommandBuffer,
}

impl Recorder {
    /// Must come, once, before the first kernel that stores floats.
    pub fn bind(&mut self, descriptor: &Rc<Descriptor>) {
        let (device, raw) = self.raw();
        let layout = descriptor.base.layout;
        // SAFETY: the buffer is recording, and the set is the layout's one set.
        unsafe {
            device.cmd_bind_descriptor_sets(raw, vk::PipelineBindPoint::COMPUTE, layout, 0, &[descriptor.set], &[])
        };
        self.commands.descriptor = Some(descriptor.clone());
    }

    pub fn dispatch(&mut self, pipeline: &Arc<Pipeline>, arguments: &[u32; PUSH_WORDS], workgroups: u32) {
        let is_bound = self.commands.pipelines.last().is_some_and(|last| Arc::ptr_eq(last, pipeline));
        let (device, raw) = self.raw();
        // SAFETY: the buffer is recording, and the arguments fill the layout's one range.
        unsafe {
            if !is_bound {
                device.cmd_bind_pipeline(raw, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            }
            device.cmd_push_constants(
                raw,
                pipeline.base.layout,
                vk::ShaderStageFlags::COMPUTE,
                0,
                bytemuck::bytes_of(arguments),
            );
            device.cmd_dispatch(raw, workgroups, 1, 1);
        }
        if !is_bound {
            self.commands.pipelines.push(pipeline.clone());
        }
    }

    /// Later kernels start when earlier ones have finished.
    pub fn kernel_barrier(&mut self) {
        use vk::AccessFlags as Access;
        self.barrier((KERNELS, Access::SHADER_WRITE), (KERNELS, Access::SHADER_READ | Access::SHADER_WRITE));
    }

    /// The same for copies and fills too.
    pub fn transfer_barrier(&mut self) {
        self.barrier(ANY_WRITER, (KERNELS_AND_COPIES, vk::AccessFlags::MEMORY_READ | vk::AccessFlags::MEMORY_WRITE));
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

    fn barrier(&mut self, from: Scope, to: Scope) {
        let barrier = [vk::MemoryBarrier::default().src_access_mask(from.1).dst_access_mask(to.1)];
        let (device, raw) = self.raw();
        // SAFETY: the buffer is recording, and a compute queue has these stages.
        unsafe { device.cmd_pipeline_barrier(raw, from.0, to.0, Default::default(), &barrier, &[], &[]) };
    }
}
