//! The working memory that all of a model's plans share: one arena for activations, and an upload and a download region
//! for each I/O slot.

use std::rc::Rc;
use std::sync::Arc;

use super::api::{Buffer, Descriptor, DeviceContext, MemoryKind, Pipelines};
use super::header::Header;
use crate::backend::IoSlot;
use crate::error::{ErrorKind, Result, error};
use crate::plan::{Plan, Region, View};

#[derive(Default)]
pub struct Workspace {
    buffers: [Option<Buffer>; 5],
    /// The descriptor of each I/O slot's upload region.
    descriptors: [Option<Rc<Descriptor>>; 2],
    /// Increases whenever a buffer is replaced, which invalidates the command buffers recorded before.
    generation: u64,
}

fn index(io_slot: IoSlot, region: Region) -> usize {
    match region {
        Region::Arena => 0,
        Region::Upload => 1 + io_slot.index(),
        Region::Download => 3 + io_slot.index(),
    }
}

impl Workspace {
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn bytes(&self) -> usize {
        self.buffers.iter().flatten().map(Buffer::size).sum()
    }

    pub fn holds(&self, io_slot: IoSlot, plan: &Plan) -> bool {
        Region::ALL.into_iter().all(|region| self.size(io_slot, region) >= Some(plan.region_bytes[region as usize]))
    }

    /// Grows the regions to hold `plan`. A region grows by at least a quarter if there is room, so that a series of
    /// ever larger requests does not allocate every time.
    pub fn fit(&mut self, context: &Arc<DeviceContext>, io_slot: IoSlot, plan: &Plan) -> Result<()> {
        for region in Region::ALL {
            let size = self.size(io_slot, region);
            let needed = plan.region_bytes[region as usize];
            if size >= Some(needed) {
                continue;
            }
            let limit = context.physical.caps.max_buffer_bytes();
            let grown = size.map_or(0, |size| (size + size / 4).min(limit) / 4 * 4).max(needed);
            let memory = match region {
                Region::Arena => MemoryKind::Device,
                Region::Upload => MemoryKind::Upload,
                Region::Download => MemoryKind::Host,
            };
            if region == Region::Upload {
                self.descriptors[io_slot.index()] = None;
            }
            // The old buffer is freed first, so that the two never need memory at the same time.
            let buffer = &mut self.buffers[index(io_slot, region)];
            *buffer = None;
            self.generation += 1;
            *buffer = Some(match Buffer::new(context, memory, grown) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && grown > needed => {
                    Buffer::new(context, memory, needed)?
                }
                made => made?,
            });
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.generation += 1;
        self.descriptors = Default::default();
        self.buffers.iter_mut().filter_map(Option::take).for_each(Buffer::recycle);
    }

    pub fn buffer(&mut self, io_slot: IoSlot, region: Region) -> Result<&mut Buffer> {
        let buffer = self.buffers[index(io_slot, region)].as_mut();
        buffer.ok_or_else(|| error!(Internal, "the {region:?} region has no memory"))
    }

    /// The descriptor through which kernels reach the header of the I/O slot's upload region.
    pub fn descriptor(&mut self, io_slot: IoSlot, pipelines: &Pipelines) -> Result<Rc<Descriptor>> {
        if let Some(descriptor) = &self.descriptors[io_slot.index()] {
            return Ok(descriptor.clone());
        }
        let descriptor = pipelines.descriptor(self.buffer(io_slot, Region::Upload)?)?;
        Ok(self.descriptors[io_slot.index()].insert(descriptor).clone())
    }

    pub fn header(&mut self, io_slot: IoSlot) -> Result<Header<'_>> {
        Ok(Header::of(self.buffer(io_slot, Region::Upload)?.mapped()))
    }

    /// The bytes of a dense view in the upload or the download region.
    pub fn mapped(&mut self, io_slot: IoSlot, plan: &Plan, view: &View) -> Result<&mut [u8]> {
        let (region, offset) = plan.place(view).ok_or_else(|| error!(Internal, "a transfer has no place"))?;
        Ok(&mut self.buffer(io_slot, region)?.mapped()[offset..][..view.layout.len() * view.storage.size()])
    }

    fn size(&self, io_slot: IoSlot, region: Region) -> Option<usize> {
        self.buffers[index(io_slot, region)].as_ref().map(Buffer::size)
    }
}
