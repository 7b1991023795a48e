//! One loaded model, as its actor drives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Stack, Stash};
use crate::device::{Precision, Tier};
use crate::error::Result;
use crate::stats::KernelTime;
use crate::tensor::Tensor;

/// The shape of each input, in the graph's order.
pub type Shapes = [Vec<usize>];

/// One of a runner's two sets of inputs and outputs. While the device works on one, the host fills or reads the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lane(bool);

impl Lane {
    pub fn other(self) -> Self {
        Self(!self.0)
    }

    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// How much device memory a runner gives back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// What it needs only while it runs.
    Working,
    /// The weights too: the model is parked. It keeps its plans and pipelines.
    All,
}

/// It is not `Send`: it lives and dies on its actor's thread.
///
/// A run goes through the steps of [`run`](Self::run). Between a `launch` and its `land`, only `select`, `stage` and
/// `collect` on the other lane, `is_busy` and `status` may be called. After any error but `DeviceLost` the runner is as
/// good as before.
pub trait Runner {
    /// Turns `lane` to these shapes. Says whether it can be staged as it is, with no planning and no allocation.
    fn select(&mut self, lane: Lane, shapes: &Shapes) -> bool;

    /// Turns `lane` to these shapes, planning and compiling as needed. It takes no device memory.
    fn prepare(&mut self, lane: Lane, shapes: &Shapes) -> Result<()>;

    /// The device memory that the weights and a run in `lane` take together.
    fn appetite(&self, lane: Lane) -> u64;

    /// Takes what is missing of that memory. After `OutOfMemory` it may be called again.
    fn allocate(&mut self, lane: Lane) -> Result<()>;

    /// Brings the weights to the device, unless they are there.
    fn upload(&mut self) -> Result<()>;

    /// Takes inputs in the graph's order, which have passed their ports' checks.
    fn stage(&mut self, lane: Lane, inputs: Vec<Stack>) -> Result<()>;

    /// Starts the next part of the run. `slices` is the number of parts wished for, and is the same for a whole run.
    fn launch(&mut self, lane: Lane, slices: usize) -> Result<()>;

    /// Whether the device is at work on a part, so that the host has time for something else.
    fn is_busy(&self) -> bool {
        false
    }

    /// Waits for the part, and says whether it was the last.
    fn land(&mut self, lane: Lane) -> Result<bool>;

    /// Whether the run stopped for want of memory. Its `appetite` is then up to date, and it goes on after `allocate`
    /// and `upload`. The runner may be released meanwhile.
    fn needs_memory(&self, _lane: Lane) -> bool {
        false
    }

    /// The outputs, in the graph's order.
    fn collect(&mut self, lane: Lane) -> Result<Vec<Tensor>>;

    /// Frees what a run that has failed still holds of the host's memory.
    fn abandon(&mut self, _lane: Lane) {}

    /// The most rows of these shapes that are worth running together.
    fn batch_limit(&mut self, _row: &Shapes) -> usize {
        usize::MAX
    }

    /// Gives the working memory that it holds on the host back to the system.
    fn trim(&mut self) {}

    fn release(&mut self, what: Release) -> Result<()>;

    /// All that it takes to load the model again.
    fn stash(&self) -> Stash;

    /// Cheap enough to call after every run.
    fn status(&self) -> RunnerStatus;

    /// Runs `inputs` a few times with each kernel on its own, and gives the kernels' median times. Empty on the CPU.
    fn profile(&mut self, _inputs: Vec<Tensor>) -> Result<Vec<KernelTime>> {
        Ok(Vec::new())
    }

    /// All the steps of a run, in the default lane and with no regard for other models.
    fn run(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let lane = Lane::default();
        let shapes = inputs.iter().map(|input| input.shape().to_vec()).collect::<Vec<_>>();
        self.prepare(lane, &shapes)?;
        self.allocate(lane)?;
        self.upload()?;
        self.stage(lane, inputs.into_iter().map(Stack::from).collect())?;
        loop {
            self.launch(lane, 1)?;
            if self.land(lane)? {
                return self.collect(lane);
            }
            if self.needs_memory(lane) {
                self.allocate(lane)?;
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RunnerStatus {
    /// What the model really computes in.
    pub precision: Precision,
    /// `None` on the CPU.
    pub tier: Option<Tier>,
    /// Its weights are not on the device.
    pub parked: bool,
    pub weight_bytes: u64,
    /// Activations and staging, as reserved now.
    pub working_bytes: u64,
    /// The part of `working_bytes` that counts against the CPU's budget.
    pub host_memory: HostMemory,
    /// Input shapes that have a plan at present.
    pub plans: usize,
    /// Kernel launches in the latest plan.
    pub dispatches: usize,
    /// Runs in which a value was too large for the f16 that the user asked for.
    pub saturated_runs: u64,
    /// Every node that some plan left to the CPU, and every option that could not be honoured, each with its reason.
    pub fallbacks: Arc<[String]>,
}

impl RunnerStatus {
    /// All the memory that it holds.
    pub fn bytes(&self) -> u64 {
        self.weight_bytes + self.working_bytes
    }

    /// The working memory that only the runner itself can release.
    pub fn device_working_bytes(&self) -> u64 {
        self.working_bytes - self.host_memory.bytes
    }
}

/// An interpreter's working memory. It grows during a run, and other models take what is spare without asking.
#[derive(Clone, Debug, Default)]
pub struct HostMemory {
    /// When the status was taken.
    pub bytes: u64,
    gauge: Option<Arc<AtomicU64>>,
}

impl HostMemory {
    pub fn read(gauge: &Arc<AtomicU64>) -> Self {
        Self { bytes: gauge.load(Ordering::Relaxed), gauge: Some(gauge.clone()) }
    }

    pub fn bytes_now(&self) -> u64 {
        self.gauge.as_ref().map_or(0, |gauge| gauge.load(Ordering::Relaxed))
    }
}

impl PartialEq for HostMemory {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes && self.gauge.as_ref().map(Arc::as_ptr) == other.gauge.as_ref().map(Arc::as_ptr)
    }
}
