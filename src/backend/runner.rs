//! One loaded model, as its actor drives it. Each step of a run takes a token that only the step before can make.
//!
//! ```text
//! try_bind ──────────────────────────────────┐
//! plan ─▶ NeedsMemory ─▶ allocate ─▶ upload ─┴▶ Bound ─▶ stage ─▶ Staged ─▶ submit ─▶ Submitted ─▶ wait
//!                                                                   ▲                               │
//!                                                                   ├─ submit again ◀───────────────┤
//!                                                                   └─ upload ◀─ allocate ◀─ no room┤
//!                                                       outputs ◀─ read_outputs ◀─ Finished ◀───────┘
//! ```

use std::time::Instant;

use super::batched_input::{BatchedInput, shapes_of};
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
}

/// A run whose outputs can be read.
pub struct Finished(IoSlot);

pub enum RunStep {
    /// Another time slice, or another segment of the plan, remains.
    SubmitAgain(Staged),
    /// A run on the CPU learns how much memory it needs only as it goes.
    OutOfMemory(NeedsMemory<Staged>),
    Finished(Finished),
}

impl<Next> NeedsMemory<Next> {
    pub fn io_slot(&self) -> IoSlot {
        self.io_slot
    }
}

impl Staged {
    /// Takes a run to its end. The `driver` says how to take one `step`, and how to `find_memory` if the run stops for it.
    pub fn run_to_end<Driver>(
        mut self,
        driver: &mut Driver,
        step: fn(&mut Driver, Staged) -> Result<RunStep>,
        find_memory: fn(&mut Driver, NeedsMemory<Staged>) -> Result<Staged>,
    ) -> Result<Finished> {
        loop {
            self = match step(driver, self)? {
                RunStep::Finished(finished) => return Ok(finished),
                RunStep::SubmitAgain(staged) => staged,
                RunStep::OutOfMemory(run) => find_memory(driver, run)?,
            };
        }
    }
}

impl Submitted {
    pub fn time(&self) -> Instant {
        self.time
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

    /// The most rows of these shapes that are worth running together.
    pub fn max_useful_rows(&mut self, row_shapes: &Shapes) -> usize {
        self.0.max_useful_rows(row_shapes)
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
    pub fn stage(&mut self, Bound(io_slot): Bound, inputs: Vec<BatchedInput>) -> Result<Staged> {
        self.0.stage(io_slot, inputs)?;
        Ok(Staged(io_slot))
    }

    /// Starts the run's next time slice. `slices` is the number asked for, and is the same throughout a run.
    pub fn submit(&mut self, Staged(io_slot): Staged, slices: usize) -> Result<Submitted> {
        let time = Instant::now();
        self.0.submit(io_slot, slices)?;
        Ok(Submitted { io_slot, time })
    }

    /// Says whether the device is still at work on a slice.
    pub fn is_busy(&self) -> bool {
        self.0.is_busy()
    }

    pub fn wait(&mut self, Submitted { io_slot, .. }: Submitted) -> Result<RunStep> {
        Ok(match self.0.wait(io_slot)? {
            RunProgress::SubmitAgain => RunStep::SubmitAgain(Staged(io_slot)),
            RunProgress::OutOfMemory => RunStep::OutOfMemory(NeedsMemory { io_slot, next: Staged(io_slot) }),
            RunProgress::Finished => RunStep::Finished(Finished(io_slot)),
        })
    }

    /// The next step of a run that is not cut into time slices.
    pub fn submit_and_wait(&mut self, staged: Staged) -> Result<RunStep> {
        let submitted = self.submit(staged, 1)?;
        self.wait(submitted)
    }

    pub fn read_outputs(&mut self, Finished(io_slot): Finished) -> Result<Vec<Tensor>> {
        self.0.read_outputs(io_slot)
    }

    /// Frees the host memory that the failed run in `io_slot` still holds.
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
        let bound = self.allocate_and_upload(planned)?;
        let staged = self.stage(bound, inputs)?;
        let finished = staged.run_to_end(self, Self::submit_and_wait, Self::allocate_and_upload)?;
        self.read_outputs(finished)
    }

    pub fn allocate_and_upload<Next>(&mut self, run: NeedsMemory<Next>) -> Result<Next> {
        let allocated = self.allocate(run.io_slot)?;
        self.upload(run, allocated)
    }
}
