//! [`EngineBuilder`]: the options of an engine, and its start.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::core::EngineCore;
use super::handle::Engine;
use super::route_table::RouteTable;
use crate::actors::ControlHandle;
use crate::backend::Diagnostics;
use crate::device::Tier;
use crate::error::{Result, ensure};
use crate::options::{DeviceChoice, EngineOptions};
use crate::process::OwnerProcess;
use crate::registry::GpuSource;
use crate::scheduler::Promise;

/// Options for a new [`Engine`].
///
/// ```
/// use vkserve::{DeviceChoice, Engine};
///
/// let engine = Engine::builder().device(DeviceChoice::Cpu).cpu_threads(2).memory_budget(1 << 30).start()?;
/// assert_eq!(engine.stats().devices[0].budget_bytes, Some(1 << 30));
/// assert!(engine.shutdown().wait()?.is_clean());
/// # Ok::<(), vkserve::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    options: EngineOptions,
    diagnostics: Option<Arc<Diagnostics>>,
    gpus: GpuSource,
}

impl Engine {
    /// Options for a new engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }
}

impl EngineBuilder {
    /// Adds devices to open; without any, [`DeviceChoice::Auto`] applies. A named adapter that is missing or unusable
    /// fails the start, and naming one twice opens two logical devices on it.
    pub fn device(mut self, device: DeviceChoice) -> Self {
        self.options.devices.push(device);
        self
    }

    /// Forgets the devices that were added, so that a command line's devices can replace a file's.
    #[cfg(any(feature = "bench", feature = "capi", feature = "server"))]
    pub(crate) fn clear_devices(mut self) -> Self {
        self.options.devices.clear();
        self
    }

    /// Uses only the kernels of this tier, so a GPU that lacks them cannot be used. By default each GPU uses its best tier.
    pub fn tier(mut self, tier: Tier) -> Self {
        self.options.tier = Some(tier);
        self
    }

    /// The folder for compiled pipelines and for the record of GPUs that hang. The default is `vkserve` in the user's cache
    /// folder; on Android there is none.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.options.cache_dir = Some(folder.into());
        self
    }

    /// Keeps no cache. Weights that must go to disk then use the temporary folder.
    pub fn no_cache(mut self) -> Self {
        self.options.cache_dir = None;
        self
    }

    /// How many threads compute on the CPU for all models together. The default is one for each core. Each priority
    /// starts this many on its first use, and those of a lower priority pause while those of a higher one compute.
    pub fn cpu_threads(mut self, threads: usize) -> Self {
        self.options.cpu_threads = Some(threads);
        self
    }

    /// The most memory that each device reserves for weights and working memory. Beyond it, the least recently used
    /// idle model is evicted and parked in host memory until its next request. A request that cannot fit gets `OutOfMemory`.
    ///
    /// By default a GPU takes nine tenths of what its driver reports free at the start. The CPU takes three quarters of
    /// the host's memory or of its cgroup's limit, and an integrated GPU or a software driver half of it at most.
    pub fn memory_budget(mut self, bytes: u64) -> Self {
        self.options.memory_budget = Some(bytes);
        self
    }

    /// The most host memory that the weights of all parked models take. Beyond it, the models parked longest ago
    /// spill to an unnamed file in the cache folder, or else in the temporary folder. By default there is no limit.
    pub fn host_budget(mut self, bytes: u64) -> Self {
        self.options.host_budget = Some(bytes);
        self
    }

    /// How long the GPUs may take to open, one minute by default. A GPU that takes longer cannot be used.
    pub fn start_timeout(mut self, timeout: Duration) -> Self {
        self.options.start_timeout = timeout;
        self
    }

    /// How long one call to a GPU's driver, or freeing a model, may take before the GPU counts as lost and is rebuilt.
    /// This also bounds an unload. The default is one minute, and ten for software drivers and the CPU.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.options.stall_timeout = Some(timeout);
        self
    }

    /// How long a shutdown, the drop of the last handle or the exit of the process waits for the engine's threads, ten
    /// seconds by default.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.options.shutdown_timeout = timeout;
        self
    }

    /// How many times in a row a model is restarted or a device rebuilt before it is given up, and the first backoff,
    /// which then doubles up to six times. The defaults are 5 and 50 ms.
    pub fn restarts(mut self, limit: u32, first_delay: Duration) -> Self {
        self.options.restart_limit = limit;
        self.options.restart_delay = first_delay;
        self
    }

    /// Records a GPU that times out while it opens or loads a model, and avoids the recorded GPUs, so that the next start
    /// does not wait for them again. A new driver version clears the record, and so does [`Engine::forget_hangs`]. This
    /// is off by default.
    pub fn remember_hangs(mut self, remember: bool) -> Self {
        self.options.remember_hangs = remember;
        self
    }

    /// Trades power for latency. A lightly used GPU lowers its clocks, and requests then take several times as long. With
    /// this option the GPU gets empty work between requests, and its latest model spin-waits on one CPU core, until no
    /// request has come for `quiet`. This is off by default.
    pub fn keep_clocks_up(mut self, quiet: Duration) -> Self {
        self.options.keep_clocks_up = Some(quiet).filter(|quiet| !quiet.is_zero());
        self
    }

    /// Lets each GPU measure its kernels' tiles while it is idle, and use the fastest. The results are kept in the cache
    /// folder. Another tile can change the last bits of an answer. This is on by default.
    pub fn tune_kernels(mut self, tune: bool) -> Self {
        self.options.tune_kernels = tune;
        self
    }

    /// Injects faults, lowers limits and counts live objects.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn diagnostics(mut self, diagnostics: Arc<Diagnostics>) -> Self {
        self.diagnostics = Some(diagnostics);
        self
    }

    /// Puts scripted adapters in the place of Vulkan's.
    #[cfg(feature = "testing")]
    #[doc(hidden)]
    pub fn scripted(mut self, script: Arc<crate::backend::scripted::Script>) -> Self {
        self.gpus = GpuSource::Scripted(script);
        self
    }

    /// Starts the engine, and blocks until its devices are open. Any thread may call this, even in an async task.
    ///
    /// Fails with `DeviceUnavailable` if a device that was demanded cannot be used.
    pub fn start(self) -> Result<Engine> {
        let Self { options, diagnostics, gpus } = self;
        ensure!(options.cpu_threads != Some(0), InvalidInput, "an engine needs at least 1 CPU thread");
        ensure!(options.stall_timeout != Some(Duration::ZERO), InvalidInput, "the stall timeout must not be zero");
        let routes = Arc::new(RouteTable::default());
        let (started, reply) = Promise::with_reply();
        let control = ControlHandle::start(options, diagnostics.unwrap_or_default(), gpus, routes.clone(), started)?;
        let core = Arc::new(EngineCore { owner: OwnerProcess::current(), control: Arc::new(control), routes });
        core.call(|_| Ok(async move { reply.receive().await })).wait()?;
        Ok(Engine { core })
    }
}
