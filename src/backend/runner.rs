//! One loaded model, as its actor drives it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::BatchedInput;
use crate::device::{Precision, Tier};
use crate::error::Result;
use crate::stats::KernelTime;
use crate::tensor::Tensor;
use crate::weights::PackedModel;

/// The shape of each input, in the graph's order.
pub type Shapes = [Vec<usize>];

/// One of a runner's two sets of inputs and outputs. While the device works on one, the host fills or reads the other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoSlot(bool);

impl IoSlot {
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
/// `collect` on the other I/O slot, `is_busy` and `status` may be called. After any error but `DeviceLost` the runner is as
/// good as before.
pub trait Runner {
    /// Turns `io_slot` to these shapes. Says whether it can be staged as it is, with no planning and no allocation.
    fn select(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool;

    /// Turns `io_slot` to these shapes, planning and compiling as needed. It takes no device memory.
    fn prepare(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()>;

    /// The device memory that the weights and a run in `io_slot` take together.
    fn appetite(&self, io_slot: IoSlot) -> u64;

    /// Takes what is missing of that memory. After `OutOfMemory` it may be called again.
    fn allocate(&mut self, io_slot: IoSlot) -> Result<()>;

    /// Brings the weights to the device, unless they are there.
    fn upload(&mut self) -> Result<()>;

    /// Takes inputs in the graph's order, which have passed their ports' checks.
    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>) -> Result<()>;

    /// Starts the next part of the run. `slices` is the number of parts wished for, and is the same for a whole run.
    fn launch(&mut self, io_slot: IoSlot, slices: usize) -> Result<()>;

    /// Whether the device is at work on a part, so that the host has time for something else.
    fn is_busy(&self) -> bool {
        false
    }

    /// Waits for the part, and says whether it was the last.
    fn land(&mut self, io_slot: IoSlot) -> Result<bool>;

    /// Whether the run stopped for want of memory. Its `appetite` is then up to date, and it goes on after `allocate`
    /// and `upload`. The runner may be released meanwhile.
    fn needs_memory(&self, _lane: IoSlot) -> bool {
        false
    }

    /// The outputs, in the graph's order.
    fn collect(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>>;

    /// Frees what a run that has failed still holds of the host's memory.
    fn abandon(&mut self, _lane: IoSlot) {}

    /// The most rows of these shapes that are worth running together.
    fn batch_limit(&mut self, _row: &Shapes) -> usize {
        usize::MAX
    }

    /// Gives the working memory that it holds on the host back to the system.
    fn trim(&mut self) {}

    fn release(&mut self, what: Release) -> Result<()>;

    /// All that it takes to load the model again.
    fn packed_model(&self) -> PackedModel;

    /// Cheap enough to call after every run.
    fn status(&self) -> RunnerStatus;

    /// Runs `inputs` a few times with each kernel on its own, and gives the kernels' median times. Empty on the CPU.
    fn profile(&mut self, _inputs: Vec<Tensor>) -> Result<Vec<KernelTime>> {
        Ok(Vec::new())
    }

    /// All the steps of a run, in the default I/O slot and with no regard for other models.
    fn run(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let io_slot = IoSlot::default();
        let shapes = inputs.iter().map(|input| input.shape().to_vec()).collect::<Vec<_>>();
        self.prepare(io_slot, &shapes)?;
        self.allocate(io_slot)?;
        self.upload()?;
        self.stage(io_slot, inputs.into_iter().map(BatchedInput::from).collect())?;
        loop {
            self.launch(io_slot, 1)?;
            if self.land(io_slot)? {
                return self.collect(io_slot);
            }
            if self.needs_memory(io_slot) {
                self.allocate(io_slot)?;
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
