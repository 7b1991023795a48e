//! Statistics: snapshots of an engine, its devices and its models, as plain data.

mod fallbacks;
mod histogram;
mod responses;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

pub use self::fallbacks::{node_fallback, summarize_fallbacks};
pub(crate) use self::histogram::Histogram;
pub(crate) use self::responses::ResponseTotals;
use crate::device::{Adapter, Precision, Tier, display_in_lower_case};

/// The health of an engine, a device or a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Health {
    /// Serving.
    Ready,
    /// Being restarted after a failure. Requests wait meanwhile.
    Recovering,
    /// Given up after repeated failures.
    Failed,
    /// Unloaded or shut down.
    #[default]
    Stopped,
}

/// Where a model's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Residency {
    /// On its device.
    Resident,
    /// Evicted to host memory or to disk, until its next request.
    Parked,
    /// Only in its file or bytes, because a lazy model has had no request yet.
    Registered,
}

display_in_lower_case!(Health, Residency);

/// The state of a whole engine.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct EngineStats {
    /// `Failed` if a model has failed, else `Recovering` if a model or a device is.
    pub health: Health,
    /// The Vulkan devices that were opened, then the CPU.
    pub devices: Vec<DeviceStats>,
    /// The adapters that are not in use. If Vulkan itself could not be used, one entry says why.
    pub passed_over: Vec<PassedOver>,
    /// The loaded models, by name.
    pub models: Vec<ModelStats>,
    /// Bytes of parked models' weights in host memory, which the host budget bounds.
    pub parked_bytes: u64,
    /// Bytes of parked weights that exceeded the host budget, and are on disk.
    pub spilled_bytes: u64,
    /// Threads that missed a deadline inside a driver or a load, and have not come back. Their memory is not freed.
    pub stuck_threads: usize,
}

/// An adapter that an engine does not use. Displays as `name: reason`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// Such as `vulkan:1 (llvmpipe)`, or `Vulkan` for all adapters at once.
    pub name: String,
    /// Why the adapter is not used.
    pub reason: String,
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name, self.reason)
    }
}

/// The state of one device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceStats {
    /// `cpu` or `vulkan:N`. A second device on the same adapter is `vulkan:N#2`.
    pub id: String,
    /// The product's name, or `CPU`.
    pub name: String,
    /// `None` for the CPU.
    pub adapter: Option<Adapter>,
    /// The device's health.
    pub health: Health,
    /// The kernels in use; `None` on the CPU, and while the device is not open.
    pub tier: Option<Tier>,
    /// Why the device does less than it advertises, such as a feature that failed its self-check.
    pub notes: Vec<String>,
    /// The queues in use.
    pub queues: usize,
    /// Bytes of device memory in use. For the CPU, that includes the working memory of nodes that GPUs leave to it.
    pub memory_bytes: u64,
    /// Bytes that count against the budget: the above, the unused parts of the allocator's blocks, and staging.
    pub reserved_bytes: u64,
    /// The most bytes that were reserved since the device was last opened.
    pub peak_reserved_bytes: u64,
    /// The most bytes that the device may reserve.
    pub budget_bytes: Option<u64>,
    /// Models whose batch waits for its turn.
    pub waiting: usize,
    /// Pipelines compiled, or read from the cache.
    pub pipelines: usize,
    /// How often the device was reopened after a failure.
    pub rebuilds: u64,
    /// The latest failure.
    pub last_failure: Option<String>,
}

/// The state of one model. Counts and times cover all its replicas and its whole life, across restarts and swaps.
///
/// With several versions loaded, the counts, the bytes, the queue and the fallbacks are those of all together, and the rest
/// describes the default version. A handle [for one version](crate::Model::at_version) gives that version's alone.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelStats {
    /// The name that the model was loaded under.
    pub name: String,
    /// The version that takes the requests which name none.
    pub version: u64,
    /// The loaded versions that these statistics cover, from the lowest up.
    pub versions: Vec<u64>,
    /// The model's health, or with replicas that of the healthiest one.
    pub health: Health,
    /// Where the model's weights are.
    pub residency: Residency,
    /// The [`id`](DeviceStats::id) of the device that it runs on, or last ran on. Empty if there has been none.
    pub device: String,
    /// The device id of each replica.
    pub replicas: Vec<String>,
    /// The [`name`](DeviceStats::name) of `device`.
    pub device_name: String,
    /// The kernels that it uses; `None` on the CPU.
    pub tier: Option<Tier>,
    /// The precision that the model actually computes in.
    pub precision: Precision,
    /// How many nodes of each operator its graph has after optimisation.
    pub operators: BTreeMap<String, usize>,
    /// Bytes that its weights take on the device.
    pub weight_bytes: u64,
    /// Bytes reserved for its activations and staging, on its device and on the CPU.
    pub working_bytes: u64,
    /// Input shapes that have a plan at present.
    pub plans: usize,
    /// Those of them whose kernels are waiting to be measured: see [`tune_kernels`](crate::EngineBuilder::tune_kernels).
    pub untuned_plans: usize,
    /// Kernel launches in the latest plan.
    pub dispatches: usize,
    /// Each device that it had to pass over or leave, each node left to the CPU, and each option that could not be
    /// honoured, with the reason.
    pub fallbacks: Vec<String>,
    /// The most rows of a batch; 1 if its requests are not batched.
    pub max_batch: usize,
    /// Why the model's requests are not batched, if they are not.
    pub unbatchable: Option<String>,
    /// Batches that have run.
    pub batches: u64,
    /// The rows in those batches. A request that cannot be batched counts as one row.
    pub rows: u64,
    /// How often the model was evicted from its device and parked.
    pub evictions: u64,
    /// How often the parked model was moved back to its device.
    pub page_ins: u64,
    /// Batches in which a value was too large for the f16 that was asked for, and was stored as ±65,504.
    pub saturated_batches: u64,
    /// Requests that wait in the queue, or wait for room in it.
    pub queued: usize,
    /// The sequences that are open.
    pub sequences: usize,
    /// Bytes that their states take on the host.
    pub state_bytes: u64,
    /// Finished requests, by outcome.
    pub requests: RequestCounts,
    /// The time from admission to the start of the run.
    pub queue_time: Timing,
    /// The time from the start of the run to its end.
    pub run_time: Timing,
    /// How often the loaded versions came back after a panic or the loss of its device.
    pub restarts: u64,
    /// The latest such failure.
    pub last_failure: Option<String>,
    /// The fallbacks of all its versions and replicas, for the server's metrics.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) fallback_count: u64,
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) histograms: BatchHistograms,
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) responses: ResponseTotals,
}

/// The distributions behind a model's `queue_time`, `run_time` and `rows`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchHistograms {
    pub queue_seconds: Histogram,
    pub run_seconds: Histogram,
    pub batch_rows: Histogram,
}

impl Default for BatchHistograms {
    fn default() -> Self {
        Self { queue_seconds: Histogram::LATENCY, run_seconds: Histogram::LATENCY, batch_rows: Histogram::BATCH_SIZE }
    }
}

impl ModelStats {
    /// The statistics of a model that has stopped, and of which nothing else is known.
    pub(crate) fn blank(name: &str) -> Self {
        Self {
            name: name.into(),
            version: 0,
            versions: Vec::new(),
            health: Health::Stopped,
            residency: Residency::Registered,
            device: String::new(),
            replicas: Vec::new(),
            device_name: String::new(),
            tier: None,
            precision: Precision::F32,
            operators: BTreeMap::new(),
            weight_bytes: 0,
            working_bytes: 0,
            plans: 0,
            untuned_plans: 0,
            dispatches: 0,
            fallbacks: Vec::new(),
            max_batch: 1,
            unbatchable: None,
            batches: 0,
            rows: 0,
            evictions: 0,
            page_ins: 0,
            saturated_batches: 0,
            queued: 0,
            sequences: 0,
            state_bytes: 0,
            requests: RequestCounts::default(),
            queue_time: Timing::default(),
            run_time: Timing::default(),
            restarts: 0,
            last_failure: None,
            fallback_count: 0,
            histograms: BatchHistograms::default(),
            responses: ResponseTotals::default(),
        }
    }
}

/// One kernel of a run, from [`Model::profile`](crate::Model::profile).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelTime {
    /// The node that the kernel is part of.
    pub label: String,
    /// The kernel, its variant and its sizes, for people to read.
    pub kernel: String,
    /// The kernel's floating-point operations.
    pub flops: u64,
    /// The kernel's time on the device, including its barrier and its timestamp.
    pub time: Duration,
}

/// Requests by outcome. Each is counted once, before its caller has the answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RequestCounts {
    /// Answered with outputs.
    pub succeeded: u64,
    /// Refused for the name, type, shape or values of an input.
    pub invalid: u64,
    /// Refused because the queue was full.
    pub overloaded: u64,
    /// Not answered by their deadline, or dropped because they could not have been.
    pub expired: u64,
    /// Dropped by their caller before the answer.
    pub cancelled: u64,
    /// Answered with any other error.
    pub failed: u64,
}

impl RequestCounts {
    /// Each count with its name in metrics and in JSON.
    pub(crate) fn by_outcome(&self) -> [(&'static str, u64); 6] {
        [
            ("succeeded", self.succeeded),
            ("invalid", self.invalid),
            ("overloaded", self.overloaded),
            ("expired", self.expired),
            ("cancelled", self.cancelled),
            ("failed", self.failed),
        ]
    }

    #[cfg(feature = "server")]
    pub(crate) fn unsuccessful(&self) -> u64 {
        self.invalid + self.overloaded + self.expired + self.cancelled + self.failed
    }
}

/// A summary of durations. The `metrics` histograms have their distribution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// The number of durations.
    pub count: u64,
    /// The sum of the durations.
    pub total: Duration,
    /// The longest duration.
    pub max: Duration,
}

impl Timing {
    /// The average, or zero if there were none.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.count.max(1) as f64)
    }

    pub(crate) fn add(&mut self, time: Duration) {
        self.count += 1;
        self.total += time;
        self.max = self.max.max(time);
    }
}

/// A summary of what a shutdown freed and what it could not free.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ShutdownReport {
    /// Models that were still loaded.
    pub models: usize,
    /// Devices that were destroyed, the CPU among them.
    pub devices: usize,
    /// Bytes of weights and working memory that were freed.
    pub freed_bytes: u64,
    /// Waiting requests that were answered with `Stopped`.
    pub refused_requests: usize,
    /// Threads that did not come back in time. Each frees what it holds if it ever does.
    pub stuck_threads: usize,
    /// How many objects of each kind (`Thread`, `Device`, `Buffer` and so on) are still live.
    pub live: BTreeMap<String, usize>,
}

impl ShutdownReport {
    /// Returns true if nothing of the engine is left.
    pub fn is_clean(&self) -> bool {
        self.stuck_threads == 0 && self.live.is_empty()
    }
}
