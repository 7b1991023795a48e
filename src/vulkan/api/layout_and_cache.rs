//! The pipeline layout and the driver's pipeline cache, with which all of a device's pipelines are created.

use std::sync::Arc;

use ash::vk;

use super::context::DeviceContext;
use super::shader::PUSH_WORDS;
use crate::error::Result;

pub(super) struct LayoutAndCache {
    pub context: Arc<DeviceContext>,
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    pub cache: vk::PipelineCache,
}

impl LayoutAndCache {
    /// `stored` is the driver's cache data from an earlier process, or empty.
    pub fn new(context: &Arc<DeviceContext>, stored: &[u8]) -> Result<Self> {
        // The handles start out null, so that an early return frees those that have been created.
        let mut base = Self {
            context: context.clone(),
            set_layout: vk::DescriptorSetLayout::null(),
            layout: vk::PipelineLayout::null(),
            cache: vk::PipelineCache::null(),
        };

        let bindings = [vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::STORAGE_BUFFER)
            .descriptor_count(1)
            .stage_flags(vk::ShaderStageFlags::COMPUTE)];
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: every device allows one storage buffer.
        let set_layout = unsafe { context.raw.create_descriptor_set_layout(&info, None) };
        base.set_layout = context.check("vkCreateDescriptorSetLayout", set_layout)?;
        let set_layouts = [base.set_layout];

        let ranges =
            [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(4 * PUSH_WORDS as u32)];
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&set_layouts).push_constant_ranges(&ranges);
        // SAFETY: every device allows this range.
        base.layout =
            context.check("vkCreatePipelineLayout", unsafe { context.raw.create_pipeline_layout(&info, None) })?;
        // SAFETY: the data is empty or, by its checksum, what a driver wrote; one ignores another's.
        let create = |data| unsafe {
            context.raw.create_pipeline_cache(&vk::PipelineCacheCreateInfo::default().initial_data(data), None)
        };
        base.cache = context.check("vkCreatePipelineCache", create(stored).or_else(|_| create(&[])))?;
        Ok(base)
    }
}

impl Drop for LayoutAndCache {
    fn drop(&mut self) {
        self.context.release(None, |device| {
            // SAFETY: every pipeline and descriptor held this, so none is left. Null handles are allowed.
            unsafe {
                device.destroy_pipeline_cache(self.cache, None);
                device.destroy_pipeline_layout(self.layout, None);
                device.destroy_descriptor_set_layout(self.set_layout, None);
            }
            Ok(())
        });
    }
}
