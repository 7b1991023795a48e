//! A device's compute pipelines. They are immutable, shared by all its models, and compiled outside any lock.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use ash::vk;
use parking_lot::Mutex;

use super::buffer::Buffer;
use super::cache_file;
use super::context::DeviceContext;
use super::descriptor::Descriptor;
use super::layout_and_cache::LayoutAndCache;
use super::shader::PipelineDesc;
use crate::backend::{FaultSite, LiveObject, ObjectKind};
use crate::error::{Result, error};
use crate::process::{ExitHookRenewal, ensure_not_exiting, log};

/// Drivers' compilers recurse deeply.
const COMPILER_STACK: usize = 16 << 20;
const MAX_COMPILER_THREADS: usize = 8;
/// The id of the constant `ROUNDS_IN_SOFTWARE` in `memory.glsl`.
const ROUNDS_IN_SOFTWARE_ID: u32 = 31;

pub struct Pipeline {
    pub(super) raw: vk::Pipeline,
    pub(super) base: Arc<LayoutAndCache>,
    live: Option<LiveObject>,
}

pub struct Pipelines {
    base: Arc<LayoutAndCache>,
    compiled: Mutex<HashMap<PipelineDesc, Arc<Pipeline>>>,
    file: Option<PathBuf>,
    /// The checksum of the cache file's payload when it was last read or written.
    stored_checksum: AtomicU32,
}

impl Pipelines {
    pub fn new(context: &Arc<DeviceContext>, cache_dir: Option<&Path>) -> Result<Self> {
        let file = cache_dir.map(|folder| folder.join(format!("pipelines-{}.bin", context.physical.cache_identity)));
        let stored = file.as_deref().and_then(cache_file::read).unwrap_or_default();
        let base = LayoutAndCache::new(context, &stored)?;
        Ok(Self {
            base: Arc::new(base),
            compiled: Mutex::default(),
            file,
            stored_checksum: crc32fast::hash(&stored).into(),
        })
    }

    /// Creates a descriptor of `buffer` that every pipeline accepts.
    pub fn descriptor(&self, buffer: &Buffer) -> Result<Rc<Descriptor>> {
        Descriptor::new(&self.base, buffer)
    }

    pub fn count(&self) -> usize {
        self.compiled.lock().len()
    }

    /// Returns the pipeline for `desc`, and compiles it if no model has needed it before.
    pub fn get(&self, desc: &PipelineDesc) -> Result<Arc<Pipeline>> {
        if let Some(pipeline) = self.compiled.lock().get(desc) {
            return Ok(pipeline.clone());
        }
        let pipeline = Arc::new(self.compile(desc)?);
        // If another thread finished first, this thread's pipeline is freed, after the lock has been released.
        let kept = self.compiled.lock().entry(desc.clone()).or_insert_with(|| pipeline.clone()).clone();
        Ok(kept)
    }

    /// Compiles those of `wanted` that are missing, on several threads, while the calling thread runs `meanwhile`.
    pub fn compile_missing(&self, wanted: &[&PipelineDesc], meanwhile: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let missing = self.missing(wanted);
        if missing.is_empty() {
            return meanwhile();
        }
        let _renewal = ExitHookRenewal::begin();
        let next = AtomicUsize::new(0);
        let cancel_rest = || next.store(missing.len(), Ordering::Relaxed);
        let compile_rest = || {
            while let Some(desc) = missing.get(next.fetch_add(1, Ordering::Relaxed)) {
                self.get(desc).inspect_err(|_| cancel_rest())?;
            }
            Ok(())
        };
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let thread_count = self.base.context.diagnostics.overrides.compilers.unwrap_or_else(cores);
        let thread_count = thread_count.min(MAX_COMPILER_THREADS).min(missing.len());
        std::thread::scope(|scope| {
            let mut threads = Vec::new();
            for _ in 0..thread_count {
                let builder = std::thread::Builder::new().name("vkserve-compile".into()).stack_size(COMPILER_STACK);
                if let Ok(thread) = builder.spawn_scoped(scope, compile_rest) {
                    threads.push(thread);
                }
            }
            let mut outcome = meanwhile().inspect_err(|_| cancel_rest());
            for thread in threads {
                outcome = outcome.and(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            // Pipelines are left over only if no thread could be started.
            outcome.and_then(|()| compile_rest())
        })?;
        self.save();
        Ok(())
    }

    /// Returns the pipelines of `wanted` that have not been compiled, each once.
    fn missing<'a>(&self, wanted: &[&'a PipelineDesc]) -> Vec<&'a PipelineDesc> {
        let compiled = self.compiled.lock();
        let mut missing = Vec::new();
        for &desc in wanted {
            if !compiled.contains_key(desc) && !missing.contains(&desc) {
                missing.push(desc);
            }
        }
        missing
    }

    /// Compiles a pipeline without adding it to the shared ones.
    pub fn compile(&self, desc: &PipelineDesc) -> Result<Pipeline> {
        let LayoutAndCache { context, layout, cache, .. } = &*self.base;
        // The exit hook waits for this thread, and compiling a whole model could outlast the hook's deadline.
        ensure_not_exiting()?;
        context.before_call(FaultSite::Compile)?;
        let controls = &context.physical.float_controls;
        let mut code: Vec<u32> = desc.shader.code.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
        controls.declare(&mut code);
        // SAFETY: the code passed spirv-val, and uses only what the device was opened with.
        let module =
            unsafe { context.raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None) };
        let module = context.check("vkCreateShaderModule", module)?;

        let mut values = desc.constants.clone();
        values.push((!controls.rounds_f16()).into());
        let mut entries = Vec::new();
        for index in 0..values.len() as u32 {
            let constant_id = if index < desc.constants.len() as u32 { index } else { ROUNDS_IN_SOFTWARE_ID };
            entries.push(vk::SpecializationMapEntry { constant_id, offset: 4 * index, size: 4 });
        }
        let constants = vk::SpecializationInfo::default().map_entries(&entries).data(bytemuck::cast_slice(&values));
        let mut subgroups = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(context.physical.caps.subgroup_size);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main")
            .specialization_info(&constants);
        if desc.shader.needs_full_subgroups {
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
        let raw = context.check(&format!("compiling {}", desc.shader.name), created.map_err(|(_, result)| result))?;
        let raw = raw.first().copied().ok_or_else(|| error!(Internal, "the driver gave no pipeline"))?;
        Ok(Pipeline { raw, base: self.base.clone(), live: Some(context.diagnostics.leaks.track(ObjectKind::Pipeline)) })
    }

    /// Writes the driver's cache to disk if it has changed. A failure only costs the next process time, so it is just
    /// logged.
    fn save(&self) {
        let Some(file) = &self.file else { return };
        // SAFETY: the cache synchronises itself.
        let Ok(data) = (unsafe { self.base.context.raw.get_pipeline_cache_data(self.base.cache) }) else { return };
        let checksum = crc32fast::hash(&data);
        if self.stored_checksum.swap(checksum, Ordering::Relaxed) != checksum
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
