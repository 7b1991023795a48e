//! One loaded model, as its actor drives it. Each step of a run takes a token that only the step before can make.
//!
//! ```text
//! try_bind ──────────────────────────────────┐
//! plan ─▶ NeedsMemory ─▶ allocate ─▶ upload ─┴▶ Bound ─▶ stage ─▶ Staged ─▶ submit ─▶ Submitted ─▶ wait
//!                                                                   ▲                               │
//!                                                                   ├─ submit again ◀───────────────┤
//!                                                                   ├─ run_cpu_nodes ◀──────────────┤
//!                                                                   ├─ plan_next_stage ◀────────────┤
//!                                                                   └─ upload ◀─ allocate ◀─ no room┤
//!                                                       outputs ◀─ read_outputs ◀─ Finished ◀───────┘
//! ```

use std::sync::Arc;
use std::time::Instant;

use super::batched_input::{BatchedInput, shapes_of};
use super::run_control::RunControl;
use super::runner_traits::{BackendRunner, IoSlot, Release, RunProgress, Shapes};
use super::status::RunnerStatus;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::stats::KernelTime;
use crate::tensor::Tensor;
use crate::weights::PackedModel;

/// A runner is not `Send`. After any error but `DeviceLost` it is as good as before.
///
/// A run cannot skip a step:
///
/// ```compile_fail,E0308
/// use vkserve::testing::backend::{Runner, Staged};
/// fn wait_without_submitting(runner: &mut Runner, staged: Staged) {
///     runner.wait(staged);
/// }
/// ```
///
/// nor take one twice:
///
/// ```compile_fail,E0382
/// use vkserve::testing::backend::{Runner, Staged};
/// fn submit_twice(runner: &mut Runner, staged: Staged) {
///     runner.submit(staged, 1);
///     runner.submit(staged, 1);
/// }
/// ```
pub struct Runner(Box<dyn BackendRunner>);

/// A run that goes on as `Next` once it has its memory. The runner may release memory meanwhile.
pub struct NeedsMemory<Next> {
    io_slot: IoSlot,
    next: Next,
}

/// Shows that an allocation has succeeded.
pub struct Allocated(());

/// An I/O slot that has a plan and its memory, and can take inputs.
pub struct Bound(IoSlot);

/// A run whose next time slice can be submitted.
pub struct Staged(IoSlot);

/// A run with a time slice on the device.
pub struct Submitted {
    io_slot: IoSlot,
    time: Instant,
    is_cut_short: bool,
}

/// A run on a GPU whose next nodes are left to the CPU.
pub struct NeedsCpu(IoSlot);

/// A run on a GPU whose next stage is to be planned.
pub struct NeedsPlan(IoSlot);

/// A run whose outputs can be read.
pub struct Finished(IoSlot);

pub enum RunStep {
    /// Another time slice remains.
    SubmitAgain(Staged),
    CpuNodes(NeedsCpu),
    NextStage(NeedsPlan),
    /// A run on the CPU, or in several stages, learns how much memory it needs only as it goes.
    OutOfMemory(NeedsMemory<Staged>),
    Finished(Finished),
}

impl RunStep {
    fn new(io_slot: IoSlot, progress: RunProgress) -> Self {
        match progress {
            RunProgress::SubmitAgain => Self::SubmitAgain(Staged(io_slot)),
            RunProgress::CpuNodes => Self::CpuNodes(NeedsCpu(io_slot)),
            RunProgress::NextStage => Self::NextStage(NeedsPlan(io_slot)),
            RunProgress::OutOfMemory => Self::OutOfMemory(NeedsMemory { io_slot, next: Staged(io_slot) }),
            RunProgress::Finished => Self::Finished(Finished(io_slot)),
        }
    }
}

impl<Next> NeedsMemory<Next> {
    pub fn io_slot(&self) -> IoSlot {
        self.io_slot
    }
}

/// The owner of a runner, which can take a run to its end without time slices.
pub trait RunDriver {
    fn call<T>(&mut self, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T>;

    /// Gets the memory that `run` needs, and uploads the weights if they are parked.
    fn ensure_resident<Next>(&mut self, run: NeedsMemory<Next>) -> Result<Next>;

    fn plan_next_stage(&mut self, run: NeedsPlan) -> Result<RunStep> {
        self.call(|runner| runner.plan_next_stage(run))
    }

    fn run_to_end(&mut self, staged: Staged) -> Result<Vec<Tensor>> {
        let mut step = RunStep::SubmitAgain(staged);
        loop {
            step = match step {
                RunStep::Finished(finished) => return self.call(|runner| runner.read_outputs(finished)),
                RunStep::SubmitAgain(staged) => self.call(|runner| runner.submit_and_wait(staged))?,
                RunStep::CpuNodes(run) => self.call(|runner| runner.run_cpu_nodes(run))?,
                RunStep::NextStage(run) => self.plan_next_stage(run)?,
                RunStep::OutOfMemory(run) => RunStep::SubmitAgain(self.ensure_resident(run)?),
            };
        }
    }
}

/// A runner on its own has no regard for other models.
impl RunDriver for Runner {
    fn call<T>(&mut self, work: impl FnOnce(&mut Runner) -> Result<T>) -> Result<T> {
        work(self)
    }

    fn ensure_resident<Next>(&mut self, run: NeedsMemory<Next>) -> Result<Next> {
        let allocated = self.allocate(run.io_slot)?;
        self.upload(run, allocated)
    }
}

impl Submitted {
    pub fn time(&self) -> Instant {
        self.time
    }

    /// Says whether the device ends this submission before its time slice is over, and then waits for the next. That
    /// happens at its limit on the work of one submission, and before nodes on the CPU.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }
}

/// Planning.
impl Runner {
    pub fn new(backend: Box<dyn BackendRunner>) -> Self {
        Self(backend)
    }

    /// Binds `io_slot` to `shapes` if that needs no new plan and no more memory. The other slot may be running meanwhile.
    pub fn try_bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Option<Bound> {
        self.0.try_bind(io_slot, shapes).then_some(Bound(io_slot))
    }

    /// Plans and compiles for `shapes`, unless that has been done.
    pub fn plan(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<NeedsMemory<Bound>> {
        self.0.plan(io_slot, shapes)?;
        Ok(NeedsMemory { io_slot, next: Bound(io_slot) })
    }

    /// Plans and compiles for the shapes that a run's last stage has given, unless that has been done.
    pub fn plan_next_stage(&mut self, NeedsPlan(io_slot): NeedsPlan) -> Result<RunStep> {
        Ok(RunStep::new(io_slot, self.0.plan_next_stage(io_slot)?))
    }

    /// The most rows of these shapes that are worth running together.
    pub fn max_useful_rows(&mut self, row_shapes: &Shapes) -> usize {
        self.0.max_useful_rows(row_shapes)
    }

    /// Takes a short step in measuring the plans' kernels, and says whether there was one to take. No run may be in
    /// progress, and each I/O slot must be bound anew afterwards.
    pub fn tune(&mut self) -> Result<bool> {
        self.0.tune()
    }
}

/// Memory.
impl Runner {
    /// A new runner is parked. This asks for its weights, and for the memory of any plan that it made as it loaded.
    pub fn first_upload(&self) -> NeedsMemory<()> {
        NeedsMemory { io_slot: IoSlot::default(), next: () }
    }

    /// The device memory that the weights and the run in `io_slot` take together.
    pub fn required_bytes(&self, io_slot: IoSlot) -> u64 {
        self.0.required_bytes(io_slot)
    }

    /// Allocates what is missing of the required bytes. After `OutOfMemory` this may be called again.
    pub fn allocate(&mut self, io_slot: IoSlot) -> Result<Allocated> {
        self.0.allocate(io_slot).map(Allocated)
    }

    /// Brings the weights to the device, unless they are there, and lets `run` go on.
    pub fn upload<Next>(&mut self, run: NeedsMemory<Next>, _: Allocated) -> Result<Next> {
        self.0.upload()?;
        Ok(run.next)
    }

    pub fn release(&mut self, release: Release) -> Result<()> {
        self.0.release(release)
    }

    pub fn trim_host_memory(&mut self) {
        self.0.trim_host_memory();
    }

    /// All that it takes to load the model again.
    pub fn packed_model(&self) -> PackedModel {
        self.0.packed_model()
    }

    pub fn status(&self) -> RunnerStatus {
        self.0.status()
    }
}

/// Execution.
impl Runner {
    /// Copies the inputs to where the device reads them. They are in the graph's order, and have been checked.
    pub fn stage(
        &mut self,
        Bound(io_slot): Bound,
        inputs: Vec<BatchedInput>,
        control: Arc<RunControl>,
    ) -> Result<Staged> {
        self.0.stage(io_slot, inputs, control)?;
        Ok(Staged(io_slot))
    }

    /// Starts the run's next time slice. `slices` is the number asked for, and is the same throughout a run.
    pub fn submit(&mut self, Staged(io_slot): Staged, slices: usize) -> Result<Submitted> {
        let time = Instant::now();
        self.0.submit(io_slot, slices)?;
        Ok(Submitted { io_slot, time, is_cut_short: self.0.is_cut_short(io_slot, slices) })
    }

    /// Says whether the device is still at work on a slice.
    pub fn is_busy(&self) -> bool {
        self.0.is_busy()
    }

    pub fn wait(&mut self, Submitted { io_slot, .. }: Submitted) -> Result<RunStep> {
        Ok(RunStep::new(io_slot, self.0.wait(io_slot)?))
    }

    /// The next step of a run that is not cut into time slices.
    pub fn submit_and_wait(&mut self, staged: Staged) -> Result<RunStep> {
        let submitted = self.submit(staged, 1)?;
        self.wait(submitted)
    }

    /// Runs the nodes that lie between two segments or stages of a GPU's plan. This calls no driver.
    pub fn run_cpu_nodes(&mut self, NeedsCpu(io_slot): NeedsCpu) -> Result<RunStep> {
        Ok(RunStep::new(io_slot, self.0.run_cpu_nodes(io_slot)?))
    }

    /// Nodes that follow a GPU's last segment run in this call, which calls no driver.
    pub fn read_outputs(&mut self, Finished(io_slot): Finished) -> Result<Vec<Tensor>> {
        self.0.read_outputs(io_slot)
    }

    /// Frees the host memory that the run in `io_slot` still holds when it has failed, or is given up.
    pub fn abort_run(&mut self, io_slot: IoSlot) {
        self.0.abort_run(io_slot);
    }

    /// Repeats the latest run of `io_slot` with each kernel on its own, and gives their median times. The CPU gives none.
    pub fn time_kernels(&mut self, io_slot: IoSlot) -> Result<Vec<KernelTime>> {
        self.0.time_kernels(io_slot)
    }

    /// All the steps of a run, in the default I/O slot and with no regard for other models.
    pub fn run(&mut self, inputs: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let inputs: Vec<_> = inputs.into_iter().map(BatchedInput::from).collect_small();
        let planned = self.plan(IoSlot::default(), &shapes_of(&inputs))?;
        let bound = self.ensure_resident(planned)?;
        let staged = self.stage(bound, inputs, Arc::default())?;
        self.run_to_end(staged)
    }
}
