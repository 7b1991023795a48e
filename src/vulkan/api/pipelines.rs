//! A device's compute pipelines. They are immutable, shared by its models, and compiled outside any lock.

use std::collections::{HashMap, HashSet};
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use ash::vk;
use parking_lot::Mutex;

use super::{Buffer, Descriptor, DeviceContext, cache_file};
use crate::backend::{FaultSite, LiveObject, ObjectKind};
use crate::error::{Result, error};
use crate::process::{Renewal, ensure_not_exiting, log};

/// The 128 bytes of push constants that every device has.
pub const PUSH_WORDS: usize = 32;
/// Drivers' compilers recurse deeply.
const COMPILER_STACK: usize = 16 << 20;
const MOST_COMPILERS: usize = 8;
/// The id of the constant `ROUNDS_IN_SOFTWARE` in `memory.glsl`.
const ROUNDS_IN_SOFTWARE_ID: u32 = 31;

/// Compiled SPIR-V, known by its name.
#[derive(Debug)]
pub struct Shader {
    pub name: &'static str,
    pub code: &'static [u8],
    /// It needs whole subgroups of the device's usual size.
    pub uses_matrix_units: bool,
}

impl PartialEq for Shader {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Shader {}

impl Hash for Shader {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PipelineDesc {
    pub shader: &'static Shader,
    /// Specialisation constants by their ids, from 0: the workgroup's size.
    pub constants: Vec<u32>,
}

pub struct Pipeline {
    pub(super) raw: vk::Pipeline,
    pub(super) base: Arc<LayoutAndCache>,
    live: Option<LiveObject>,
}

/// What all of a device's pipelines are made with.
pub(super) struct LayoutAndCache {
    pub context: Arc<DeviceContext>,
    pub set_layout: vk::DescriptorSetLayout,
    pub layout: vk::PipelineLayout,
    cache: vk::PipelineCache,
}

pub struct Pipelines {
    base: Arc<LayoutAndCache>,
    compiled: Mutex<HashMap<PipelineDesc, Arc<Pipeline>>>,
    file: Option<PathBuf>,
    /// The checksum of what the file held when we last read or wrote it.
    stored: AtomicU32,
}

impl Pipelines {
    pub fn new(context: &Arc<DeviceContext>, cache_dir: Option<&Path>) -> Result<Self> {
        let file = cache_dir.map(|folder| folder.join(format!("pipelines-{}.bin", context.physical.cache_identity)));
        let stored = file.as_deref().and_then(cache_file::read).unwrap_or_default();
        let (set_layout, layout, cache) = Default::default();
        let mut base = LayoutAndCache { context: context.clone(), set_layout, layout, cache };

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
        base.cache = context.check("vkCreatePipelineCache", create(&stored).or_else(|_| create(&[])))?;
        Ok(Self { base: Arc::new(base), compiled: Mutex::default(), file, stored: crc32fast::hash(&stored).into() })
    }

    /// A descriptor of `buffer` that suits all the pipelines.
    pub fn describe(&self, buffer: &Buffer) -> Result<Rc<Descriptor>> {
        Descriptor::new(&self.base, buffer)
    }

    pub fn count(&self) -> usize {
        self.compiled.lock().len()
    }

    pub fn get(&self, desc: &PipelineDesc) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = self.compiled.lock().get(desc) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(self.compile(desc)?);
        // If another thread was faster, ours is freed after the lock has been.
        let kept = self.compiled.lock().entry(desc.clone()).or_insert_with(|| pipeline.clone()).clone();
        Ok(kept)
    }

    /// Compiles those of `wanted` that are missing, on several threads, while this one does `meanwhile`.
    pub fn prepare<'a>(
        &self,
        wanted: impl IntoIterator<Item = &'a PipelineDesc>,
        meanwhile: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let missing: HashSet<_> = {
            let compiled = self.compiled.lock();
            wanted.into_iter().filter(|desc| !compiled.contains_key(desc)).collect()
        };
        if missing.is_empty() {
            return meanwhile();
        }
        let _renewal = Renewal::begin();
        let missing = Vec::from_iter(missing);
        let next = AtomicUsize::new(0);
        let work = || {
            let outcome = std::iter::from_fn(|| missing.get(next.fetch_add(1, Ordering::Relaxed)))
                .try_for_each(|desc| self.get(desc).map(drop));
            outcome.inspect_err(|_| next.store(missing.len(), Ordering::Relaxed))
        };
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let helpers = self.base.context.diagnostics.overrides.compilers.unwrap_or_else(cores);
        let helpers = helpers.min(MOST_COMPILERS).min(missing.len());
        std::thread::scope(|scope| {
            let thread = || std::thread::Builder::new().name("vkserve-compile".into()).stack_size(COMPILER_STACK);
            let threads: Vec<_> = (0..helpers).filter_map(|_| thread().spawn_scoped(scope, work).ok()).collect();
            let mut outcome = meanwhile().inspect_err(|_| next.store(missing.len(), Ordering::Relaxed));
            for thread in threads {
                outcome = outcome.and(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            // Anything is left only if no thread could be started.
            outcome.and_then(|()| work())
        })?;
        self.save();
        Ok(())
    }

    /// Compiles a pipeline that is not kept for others.
    pub fn compile(&self, desc: &PipelineDesc) -> Result<Pipeline> {
        let LayoutAndCache { context, layout, cache, .. } = &*self.base;
        // The exit hook waits for this thread, and a whole model's compiles could outlast its patience.
        ensure_not_exiting()?;
        context.enter(FaultSite::Compile)?;
        let controls = &context.physical.float_controls;
        let mut code: Vec<u32> = desc.shader.code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        controls.declare(&mut code);
        // SAFETY: the code passed spirv-val, and uses only what the device was opened with.
        let module =
            unsafe { context.raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
        let module = context.check("vkCreateShaderModule", module)?;

        let ids = (0..desc.constants.len() as u32).chain([ROUNDS_IN_SOFTWARE_ID]);
        let values = [&desc.constants[..], &[(!controls.rounds_halves()).into()]].concat();
        let entry = |(id, at)| vk::SpecializationMapEntry::default().constant_id(id).offset(4 * at).size(4);
        let entries: Vec<_> = ids.zip(0_u32..).map(entry).collect();
        let constants = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));
        let mut subgroups = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(context.physical.caps.subgroup_size);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        if desc.shader.uses_matrix_units {
            stage = stage.flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS);
            if context.physical.sets_subgroup_size {
                stage = stage.push_next(&mut subgroups);
            }
        }
        let mut info = vk::ComputePipelineCreateInfo::default().stage(stage).layout(*layout);
        if context.diagnostics.overrides.captures_listings {
            info = info.flags(vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR);
        }
        // SAFETY: all that `info` points to outlives the call, the cache synchronises itself, and a pipeline does not
        // need its module afterwards.
        let created = unsafe {
            let created = context.raw.create_compute_pipelines(*cache, &[info], None);
            context.raw.destroy_shader_module(module, None);
            created
        };
        let raw = context.check(&format!("compiling {}", desc.shader.name), created.map_err(|failure| failure.1))?;
        let raw = raw.first().copied().ok_or_else(|| error!(Internal, "the driver gave no pipeline"))?;
        Ok(Pipeline { raw, base: self.base.clone(), live: Some(context.diagnostics.leaks.track(ObjectKind::Pipeline)) })
    }

    /// A cache that cannot be written costs the next process time, and nothing else.
    fn save(&self) {
        let Some(file) = &self.file else { return };
        // SAFETY: the cache synchronises itself.
        let Ok(data) = (unsafe { self.base.context.raw.get_pipeline_cache_data(self.base.cache) }) else { return };
        let checksum = crc32fast::hash(&data);
        if self.stored.swap(checksum, Ordering::Relaxed) != checksum
            && let Err(error) = cache_file::write(file, &data)
        {
            log!(warn, file = %file.display(), %error, "the pipeline cache was not saved");
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        self.base.context.release(self.live.take(), |device| {
            // SAFETY: commands keep the pipelines that they use alive.
            unsafe { device.destroy_pipeline(self.raw, None) };
            Ok(())
        });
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
