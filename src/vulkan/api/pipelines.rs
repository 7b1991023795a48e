//! A device's compute pipelines. They are immutable, shared by all its models, and compiled outside any lock.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use parking_lot::Mutex;

use super::buffer::Buffer;
use super::cache_file::PIPELINES;
use super::context::DeviceContext;
use super::descriptor::Descriptor;
use super::layout_and_cache::LayoutAndCache;
use super::pipeline::Pipeline;
use super::shader::PipelineDesc;
use crate::error::Result;
use crate::process::{ExitHookRenewal, log_once};

/// Drivers' compilers recurse deeply.
const COMPILER_STACK: usize = 16 << 20;
const MAX_COMPILER_THREADS: usize = 8;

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
        let stored = file.as_deref().and_then(|file| PIPELINES.read(file)).unwrap_or_default();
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

    pub fn has(&self, desc: &PipelineDesc) -> bool {
        self.missing(&[desc]).is_empty()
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

    /// Returns the pipelines of `wanted` that have not been compiled, each once. Where the device has counters, their
    /// builds for those count too.
    fn missing(&self, wanted: &[&PipelineDesc]) -> Vec<PipelineDesc> {
        let has_counters = self.base.context.physical.caps.has_counters;
        let compiled = self.compiled.lock();
        let mut missing = Vec::new();
        let mut add = |desc: &PipelineDesc| {
            if !compiled.contains_key(desc) && !missing.contains(desc) {
                missing.push(desc.clone());
            }
        };
        for &desc in wanted {
            add(desc);
            if has_counters && let Some(desc) = desc.with_counters() {
                add(&desc);
            }
        }
        missing
    }

    /// Compiles a pipeline without adding it to the shared ones.
    pub fn compile(&self, desc: &PipelineDesc) -> Result<Pipeline> {
        Pipeline::compile(&self.base, desc)
    }

    /// Writes the driver's cache to disk if it has changed. A failure only costs the next process time, so it is just
    /// logged.
    fn save(&self) {
        let Some(file) = &self.file else { return };
        // SAFETY: the cache synchronises itself.
        let Ok(data) = (unsafe { self.base.context.raw.get_pipeline_cache_data(self.base.cache) }) else { return };
        let checksum = crc32fast::hash(&data);
        if self.stored_checksum.swap(checksum, Ordering::Relaxed) != checksum
            && let Err(error) = PIPELINES.write(file, &data)
        {
            log_once!(key: (file, error.kind()), warn, file = %file.display(), %error, "the pipeline cache was not saved");
        }
    }
}
