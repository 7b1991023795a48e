//! The options of an engine, and their defaults.

use std::path::PathBuf;
use std::time::Duration;

use super::choice::DeviceChoice;
use crate::device::{Adapter, AdapterKind, Tier};

/// The methods of [`EngineBuilder`](crate::EngineBuilder) document these fields.
#[derive(Clone, Debug)]
pub(crate) struct EngineOptions {
    pub devices: Vec<DeviceChoice>,
    pub tier: Option<Tier>,
    pub cache_dir: Option<PathBuf>,
    pub cpu_threads: Option<usize>,
    pub memory_budget: Option<u64>,
    pub host_budget: Option<u64>,
    pub start_timeout: Duration,
    pub stall_timeout: Option<Duration>,
    pub shutdown_timeout: Duration,
    pub restart_limit: u32,
    pub restart_delay: Duration,
    pub remember_hangs: bool,
    pub keep_clocks_up: Option<Duration>,
    pub tune_kernels: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            tier: None,
            cache_dir: user_cache_dir().map(|folder| folder.join("vkserve")),
            cpu_threads: None,
            memory_budget: None,
            host_budget: None,
            start_timeout: Duration::from_secs(60),
            stall_timeout: None,
            shutdown_timeout: Duration::from_secs(10),
            restart_limit: 5,
            restart_delay: Duration::from_millis(50),
            remember_hangs: false,
            keep_clocks_up: None,
            tune_kernels: true,
        }
    }
}

impl EngineOptions {
    /// The devices to open, which are `auto` if none was named.
    pub fn choices(&self) -> &[DeviceChoice] {
        if self.devices.is_empty() { &[DeviceChoice::Auto] } else { &self.devices }
    }

    /// How long one call into a back end may take before the watchdog treats it as stuck. The CPU has no `adapter`.
    pub fn stall_limit(&self, adapter: Option<&Adapter>) -> Duration {
        let hardware = adapter.is_some_and(|adapter| adapter.kind != AdapterKind::Software);
        self.stall_timeout.unwrap_or(Duration::from_secs(if hardware { 60 } else { 600 }))
    }
}

/// The platform's folder for a user's caches. Android has none, so an app there must name its own.
fn user_cache_dir() -> Option<PathBuf> {
    let folder = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    if cfg!(target_os = "android") {
        None
    } else if cfg!(windows) {
        folder("LOCALAPPDATA")
    } else if cfg!(target_vendor = "apple") {
        Some(folder("HOME")?.join("Library/Caches"))
    } else {
        folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache")))
    }
}
