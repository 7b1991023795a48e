//! Asks the driver for a physical device's properties and features. `selection` draws the conclusions.

use std::ffi::CStr;

use ash::{amd, ext, khr, nv, nvx, vk};

use super::caps::CoopMatShape;
use super::instance::VulkanInstance;
use crate::collections::CollectSmall;

/// The driver's report on one device. A structure that the device's version or extensions lack stays zeroed.
#[derive(Default)]
pub struct DeviceQuery {
    pub raw: vk::PhysicalDevice,
    pub basic: vk::PhysicalDeviceProperties,
    pub identity: vk::PhysicalDeviceIDProperties<'static>,
    pub v11: vk::PhysicalDeviceVulkan11Properties<'static>,
    pub v12: vk::PhysicalDeviceVulkan12Properties<'static>,
    pub v13: vk::PhysicalDeviceVulkan13Properties<'static>,
    pub nvidia: vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>,
    pub amd: vk::PhysicalDeviceShaderCorePropertiesAMD<'static>,
    pub v11_features: vk::PhysicalDeviceVulkan11Features<'static>,
    pub v12_features: vk::PhysicalDeviceVulkan12Features<'static>,
    pub v13_features: vk::PhysicalDeviceVulkan13Features<'static>,
    pub coopmat_features: vk::PhysicalDeviceCooperativeMatrixFeaturesKHR<'static>,
    /// The tensor cores' fragment shapes that the kernels can use.
    pub coopmat_shapes: Vec<CoopMatShape>,
    pub memory: vk::PhysicalDeviceMemoryProperties,
    pub budgets: vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'static>,
    pub families: Vec<vk::QueueFamilyProperties>,
    pub is_portability_subset: bool,
    pub has_binary_import: bool,
}

impl DeviceQuery {
    pub fn new(instance: &'static VulkanInstance, raw: vk::PhysicalDevice) -> Self {
        let api = &instance.raw;
        // SAFETY: `raw` came from this instance, and these queries exist in every version.
        let (basic, memory, families, extensions) = unsafe {
            (
                api.get_physical_device_properties(raw),
                api.get_physical_device_memory_properties(raw),
                api.get_physical_device_queue_family_properties(raw),
                api.enumerate_device_extension_properties(raw).unwrap_or_default(),
            )
        };
        let offers = |name: &CStr| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));
        let is_portability_subset = offers(khr::portability_subset::NAME);
        let has_binary_import = offers(nvx::binary_import::NAME);
        let mut query =
            Self { raw, basic, memory, families, is_portability_subset, has_binary_import, ..Self::default() };
        if basic.api_version < vk::API_VERSION_1_2 {
            return query;
        }

        let mut properties = vk::PhysicalDeviceProperties2::default()
            .push_next(&mut query.identity)
            .push_next(&mut query.v11)
            .push_next(&mut query.v12);
        let mut features = vk::PhysicalDeviceFeatures2::default()
            .push_next(&mut query.v11_features)
            .push_next(&mut query.v12_features);
        if basic.api_version >= vk::API_VERSION_1_3 {
            properties = properties.push_next(&mut query.v13);
            features = features.push_next(&mut query.v13_features);
        }
        if offers(nv::shader_sm_builtins::NAME) {
            properties = properties.push_next(&mut query.nvidia);
        }
        if offers(amd::shader_core_properties::NAME) {
            properties = properties.push_next(&mut query.amd);
        }
        if offers(khr::cooperative_matrix::NAME) {
            features = features.push_next(&mut query.coopmat_features);
            let matrix = khr::cooperative_matrix::Instance::new(instance.entry, api);
            // SAFETY: the device offers the extension.
            let shapes = unsafe { matrix.get_physical_device_cooperative_matrix_properties(raw) };
            query.coopmat_shapes = shapes.unwrap_or_default().iter().filter_map(CoopMatShape::of).collect_small();
        }
        if offers(ext::memory_budget::NAME) {
            let mut memory = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut query.budgets);
            // SAFETY: the device offers the extension.
            unsafe { api.get_physical_device_memory_properties2(raw, &mut memory) };
        }
        // SAFETY: each chained structure belongs to a version or an extension that the device has. The pointers that
        // link them are never followed again.
        unsafe {
            api.get_physical_device_properties2(raw, &mut properties);
            api.get_physical_device_features2(raw, &mut features);
        }
        query
    }
}
