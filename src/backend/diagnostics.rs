//! The checks that an engine carries into its back ends: leak counting, and for tests, faults and lowered limits.
//!
//! Each engine has its own set, so tests do not disturb one another. Only the `testing` feature can change one.
#![cfg_attr(not(feature = "testing"), allow(dead_code))]

use std::sync::Arc;
use std::time::Duration;

use super::faults::FaultInjector;
use super::leaks::LeakCounter;

#[derive(Debug, Default)]
pub struct Diagnostics {
    pub leaks: Arc<LeakCounter>,
    pub faults: FaultInjector,
    pub overrides: TestOverrides,
    /// Fill arenas with NaN before each run, put guard bytes around every tensor, and fail a run that changed one.
    pub guard_memory: bool,
}

impl Diagnostics {
    pub fn new(overrides: TestOverrides, guard_memory: bool) -> Arc<Self> {
        Arc::new(Self { overrides, guard_memory, ..Self::default() })
    }
}

/// What a test sets in place of a device's own limits, or of the engine's own choices.
#[derive(Clone, Copy, Debug, Default)]
pub struct TestOverrides {
    pub workgroup_threads: Option<u32>,
    pub shared_bytes: Option<u32>,
    /// Workgroups along one axis of a dispatch.
    pub workgroups: Option<u32>,
    pub sm_count: Option<u32>,
    pub buffer_bytes: Option<u64>,
    pub queues: Option<u32>,
    pub subgroup_size: Option<u32>,
    /// Floating-point operations in one submission.
    pub submission_flops: Option<u64>,
    /// Forces this variant of each kernel, modulo the number of variants, whatever the shape.
    pub variant: Option<usize>,
    /// Turns the MMA kernels on or off. A device without NVIDIA's fragment layout emulates it.
    pub mma: Option<bool>,
    /// Turns the counters that replace barriers on or off, from the matrix tier up.
    pub counters: Option<bool>,
    /// The counter of this level never reaches 0, so the wait for it runs out.
    pub starved_level: Option<usize>,
    /// The driver is handed PTX that it cannot compile.
    pub refuses_ptx: bool,
    /// Shaders round to f16 themselves, as on a device that has no control over rounding.
    pub rounds_in_software: bool,
    /// A software driver's kernels are tuned too.
    pub tunes_software: bool,
    /// Weights go through staging buffers, as on a device whose memory the host cannot map.
    pub stages_weights: bool,
    /// The driver keeps each pipeline's assembly, for a test to read.
    pub captures_listings: bool,
    /// Threads that compile pipelines, in place of a number that follows the host's cores.
    pub compilers: Option<usize>,
    /// The longest wait at the device gate, in place of its default of a few milliseconds.
    pub max_wait: Option<Duration>,
    /// How long an idle model keeps its working memory on the host, in place of a few seconds.
    pub idle_time: Option<Duration>,
}
