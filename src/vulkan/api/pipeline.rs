//! One compiled kernel: a shader's compute pipeline, or a PTX kernel.

use std::sync::Arc;

use ash::vk;

use super::layout_and_cache::LayoutAndCache;
use super::ptx_kernel::PtxKernel;
use super::shader::{KernelCode, PipelineDesc};
use crate::backend::{FaultSite, LiveObject, ObjectKind};
use crate::error::{Result, error};
use crate::process::ensure_not_exiting;

/// The id of the constant `ROUNDS_IN_SOFTWARE` in `memory.glsl`.
const ROUNDS_IN_SOFTWARE_ID: u32 = 31;

pub struct Pipeline {
    pub(super) compiled: CompiledCode,
    pub(super) base: Arc<LayoutAndCache>,
    live: Option<LiveObject>,
}

pub(super) enum CompiledCode {
    Shader(vk::Pipeline),
    Ptx(PtxKernel),
}

impl Pipeline {
    pub(super) fn compile(base: &Arc<LayoutAndCache>, desc: &PipelineDesc) -> Result<Self> {
        let context = &base.context;
        // The exit hook waits for this thread, and compiling a whole model could outlast the hook's deadline.
        ensure_not_exiting()?;
        context.before_call(FaultSite::Compile)?;
        let compiled = match desc.shader.code {
            KernelCode::SpirV { bytes, needs_full_subgroups } => {
                CompiledCode::Shader(compile_shader(base, desc, bytes, needs_full_subgroups)?)
            }
            KernelCode::Ptx(write) => {
                CompiledCode::Ptx(PtxKernel::compile(context, desc.shader.name, write(&desc.constants)?)?)
            }
        };
        Ok(Self { compiled, base: base.clone(), live: Some(context.diagnostics.leaks.track(ObjectKind::Pipeline)) })
    }
}

fn compile_shader(
    base: &LayoutAndCache,
    desc: &PipelineDesc,
    bytes: &[u8],
    needs_full_subgroups: bool,
) -> Result<vk::Pipeline> {
    let LayoutAndCache { context, layout, cache, .. } = base;
    let controls = &context.physical.float_controls;
    let mut code: Vec<u32> = bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    controls.declare(&mut code);
    // SAFETY: the code passed spirv-val, and uses only what the device was opened with.
    let module = unsafe { context.raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
    let module = context.check("vkCreateShaderModule", module)?;

    let mut values = Vec::new();
    let mut entries = Vec::new();
    let own_constants = (0..).zip(desc.constants.iter().copied());
    for (constant_id, value) in own_constants.chain([(ROUNDS_IN_SOFTWARE_ID, (!controls.rounds_f16()).into())]) {
        entries.push(vk::SpecializationMapEntry { constant_id, offset: 4 * values.len() as u32, size: 4 });
        values.push(value);
    }
    let constants = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));
    let mut subgroups = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
        .required_subgroup_size(context.physical.caps.subgroup_size);
    let mut stage = vk::PipelineShaderStageCreateInfo::default()
        .stage(vk::ShaderStageFlags::COMPUTE)
        .module(module)
        .name(c"main")
        .specialization_info(&constants);
    if needs_full_subgroups {
        stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
        if context.physical.sets_subgroup_size {
            stage = stage.push_next(&mut subgroups);
        }
    }
    let mut info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(*layout);
    if context.physical.caps.has_counters {
        info.flags |= vk::PipelineCreateFlags::DISPATCH_BASE;
    }
    if context.diagnostics.overrides.captures_listings {
        info.flags |= vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
    }
    // SAFETY: all that `info` points to outlives the call, the cache synchronises itself, and a pipeline does not
    // need its module afterwards.
    let created = unsafe {
        let created = context.raw.create_compute_pipelines(*cache, &[info], None);
        context.raw.destroy_shader_module(module, None);
        created
    };
    let raw = context.check(&format!("compiling {}", desc.shader.name), created.map_err(|(_, result)| result))?;
    raw.first().copied().ok_or_else(|| error!(Internal, "the driver gave no pipeline"))
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.base.context.release(self.live.take(), |device| {
            if let CompiledCode::Shader(raw) = self.compiled {
                // SAFETY: commands keep the pipelines that they use alive.
                unsafe { device.destroy_pipeline(raw, None) };
            }
            Ok(())
        });
    }
}
