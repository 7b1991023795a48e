//! Snapshots of an engine, its devices and its models. Plain data.

mod histogram;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

pub(crate) use self::histogram::Histogram;
use crate::device::{Adapter, Precision, Tier, display_in_lower_case};

/// Whether an engine, a device or a model can serve.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Health {
    /// It serves.
    Ready,
    /// It has failed and is being brought back. Requests wait for it.
    Recovering,
    /// It kept failing, and has been given up.
    Failed,
    /// It was unloaded or shut down.
    #[default]
    Stopped,
}

/// Where a model's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Residency {
    /// On its device.
    Resident,
    /// On the host, until its next request.
    Parked,
    /// In its file or bytes alone, until its first request.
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
    /// Bytes of weights that were over that budget, and are on disk.
    pub spilled_bytes: u64,
    /// Threads that missed a deadline inside a driver or a load, and have not come back. What they hold is not freed.
    pub stuck_threads: usize,
}

/// An adapter that an engine does not use. Displays as `name: reason`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// Such as `vulkan:1 (llvmpipe)`, or `Vulkan` for all adapters at once.
    pub name: String,
    /// Why it is not used.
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
    /// Whether it can serve.
    pub health: Health,
    /// The kernels in use; `None` on the CPU, and while the device is not open.
    pub tier: Option<Tier>,
    /// Why it does less than it advertises.
    pub notes: Vec<String>,
    /// The queues in use.
    pub queues: usize,
    /// Bytes of device memory in use. For the CPU, that includes the working memory of nodes that GPUs leave to it.
    pub memory_bytes: u64,
    /// Bytes that count against the budget: the above, the unused parts of the allocator's blocks, and staging.
    pub reserved_bytes: u64,
    /// The most that was reserved since the device was last opened.
    pub peak_reserved_bytes: u64,
    /// The most that it may reserve.
    pub budget_bytes: Option<u64>,
    /// Models whose batch waits for its turn.
    pub waiting: usize,
    /// Pipelines compiled, or read from the cache.
    pub pipelines: usize,
    /// How often it was opened anew after a failure.
    pub rebuilds: u64,
    /// The latest failure.
    pub last_failure: Option<String>,
}

/// The state of one model. Counts and times cover all its replicas and its whole life, across restarts and swaps.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelStats {
    /// The name that it was loaded under.
    pub name: String,
    /// The version that takes new requests.
    pub version: u64,
    /// Whether it can serve; with replicas, whether the healthiest can.
    pub health: Health,
    /// Where its weights are.
    pub residency: Residency,
    /// The [`id`](DeviceStats::id) of the device that it runs on, or last ran on. Empty if there has been none.
    pub device: String,
    /// That of each replica.
    pub replicas: Vec<String>,
    /// The [`name`](DeviceStats::name) of that device.
    pub device_name: String,
    /// The kernels that it uses; `None` on the CPU.
    pub tier: Option<Tier>,
    /// What it really computes in.
    pub precision: Precision,
    /// How many nodes of each operator its graph has after optimisation.
    pub operators: BTreeMap<String, usize>,
    /// Bytes that its weights take on the device.
    pub weight_bytes: u64,
    /// Bytes reserved for its activations and staging, on its device and on the CPU.
    pub working_bytes: u64,
    /// Input shapes that have a plan at present.
    pub plans: usize,
    /// Kernel launches in the latest plan.
    pub dispatches: usize,
    /// Each device that it had to pass over or leave, each node left to the CPU, and each option that could not be
    /// honoured, with the reason.
    pub fallbacks: Vec<String>,
    /// The most rows of a batch; 1 if its requests are not merged.
    pub max_batch: usize,
    /// Why its requests are not merged, if they are not.
    pub unbatchable: Option<String>,
    /// Batches that have run.
    pub batches: u64,
    /// The rows of requests in them. One that cannot be merged counts as a row.
    pub rows: u64,
    /// How often it was parked.
    pub evictions: u64,
    /// How often it came back from being parked.
    pub page_ins: u64,
    /// Batches in which a value was too large for the f16 that was asked for, and was stored as ±65,504.
    pub saturated_batches: u64,
    /// Requests that wait for their turn, or for room.
    pub queued: usize,
    /// Finished requests, by outcome.
    pub requests: RequestCounts,
    /// From admission to the start of the run.
    pub queue_time: Timing,
    /// From the start of the run to its end.
    pub run_time: Timing,
    /// How often this version came back after a panic or the loss of its device.
    pub restarts: u64,
    /// The latest such failure.
    pub last_failure: Option<String>,
    /// The fallbacks of all its versions and replicas, for the server's metrics.
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) fallback_count: u64,
    #[cfg_attr(not(feature = "server"), allow(dead_code))]
    pub(crate) histograms: BatchHistograms,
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
    /// Those of a model that has stopped, and of which nothing else is known.
    pub(crate) fn blank(name: &str) -> Self {
        Self {
            name: name.into(),
            version: 0,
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
            requests: RequestCounts::default(),
            queue_time: Timing::default(),
            run_time: Timing::default(),
            restarts: 0,
            last_failure: None,
            fallback_count: 0,
            histograms: BatchHistograms::default(),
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
    /// Its floating-point operations.
    pub flops: u64,
    /// Its time on the device, with its barrier and its timestamp.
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
    /// How many there were.
    pub count: u64,
    /// Their sum.
    pub total: Duration,
    /// The longest.
    pub max: Duration,
}

impl Timing {
    /// The average, or zero if there were none.
    pub fn mean(&self) -> Duration {
        self.total.div_f64(self.count.max(1) as f64)
    }

    pub(crate) fn add(&mut self, time: Duration) {
        *self = Self { count: self.count + 1, total: self.total + time, max: self.max.max(time) };
    }
}

/// What a shutdown freed, and what it could not.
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
    /// Whether nothing of the engine is left.
    pub fn is_clean(&self) -> bool {
        self.stuck_threads == 0 && self.live.is_empty()
    }
}
