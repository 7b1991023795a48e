//! The kernels' only descriptor. It points to the start of an upload region, which holds flags and counters.

use std::rc::Rc;
use std::sync::Arc;

use ash::vk;

use super::buffer::Buffer;
use super::layout_and_cache::LayoutAndCache;
use super::thread_bound::ThreadBound;
use crate::error::Result;
use crate::plan::UPLOAD_HEADER;

/// A descriptor set, in a pool of its own. It must not be used once its buffer has been dropped.
pub struct Descriptor {
    pub(super) set: vk::DescriptorSet,
    /// PTX kernels take this address in place of the set.
    pub(super) address: u64,
    pub(super) base: Arc<LayoutAndCache>,
    pool: vk::DescriptorPool,
    _thread: ThreadBound,
}

impl Descriptor {
    pub(super) fn new(base: &Arc<LayoutAndCache>, buffer: &Buffer) -> Result<Rc<Self>> {
        let context = &base.context;
        let kind = vk::DescriptorType::STORAGE_BUFFER;
        let sizes = [vk::DescriptorPoolSize { ty: kind, descriptor_count: 1 }];
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
        // SAFETY: no count is 0.
        let pool =
            context.check("vkCreateDescriptorPool", unsafe { context.raw.create_descriptor_pool(&info, None) })?;
        let mut descriptor = Self {
            set: Default::default(),
            address: buffer.address(),
            base: base.clone(),
            pool,
            _thread: Default::default(),
        };

        let layouts = [base.set_layout];
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
        // SAFETY: the pool is ours, and has room for one such set.
        let sets = unsafe { context.raw.allocate_descriptor_sets(&info) };
        descriptor.set = context.check("vkAllocateDescriptorSets", sets)?[0];
        let range = [vk::DescriptorBufferInfo { buffer: buffer.raw, offset: 0, range: UPLOAD_HEADER as u64 }];
        let write = vk::WriteDescriptorSet::default().dst_set(descriptor.set).descriptor_type(kind).buffer_info(&range);
        // SAFETY: the set is new, and every buffer is a storage buffer of at least this size.
        unsafe { context.raw.update_descriptor_sets(&[write], &[]) };
        Ok(Rc::new(descriptor))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.base.context.release(None, |device| {
            // SAFETY: commands keep the descriptor that they bind alive.
            unsafe { device.destroy_descriptor_pool(self.pool, None) };
            Ok(())
        });
    }
}
