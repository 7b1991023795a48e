//! What a back end implements for one loaded model: planning, memory and execution.
//!
//! Only [`Runner`](super::Runner) calls these methods, and its types keep the calls in order.

use std::sync::Arc;

use super::batched_input::BatchedInput;
use super::run_control::RunControl;
use super::status::RunnerStatus;
use crate::error::Result;
use crate::stats::KernelTime;
use crate::tensor::Tensor;
use crate::weights::PackedModel;

/// The shape of each input, in the graph's order.
pub type Shapes = [Vec<usize>];

/// One of a runner's two sets of input and output buffers. While the device works on one, the host fills or reads the other.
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
    /// The activations and the I/O buffers.
    Working,
    /// The weights too, which parks the model. It keeps its plans and pipelines.
    All,
}

/// Where a run stands after a submission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunProgress {
    /// Another time slice remains.
    SubmitAgain,
    /// A GPU has finished a segment of the plan, and the CPU must run some nodes before the next.
    CpuNodes,
    /// A GPU has finished a stage of the run, and the next must be planned for the shapes that this one has given.
    NextStage,
    /// The run has stopped for want of memory. It goes on after an allocation and an upload.
    OutOfMemory,
    Finished,
}

/// A back end's side of a [`Runner`](super::Runner). It is not `Send`, so it lives and dies on its actor's thread.
pub trait BackendRunner: Planning + ModelMemory + BatchExecution {}

impl<T: Planning + ModelMemory + BatchExecution> BackendRunner for T {}

/// Turning input shapes into a plan. Only tuning takes any device memory.
pub trait Planning {
    /// Binds `io_slot` to `shapes`, planning and compiling as needed.
    fn plan(&mut self, io_slot: IoSlot, shapes: &Shapes) -> Result<()>;

    /// Points `io_slot` at `shapes`, and says whether it can be staged without `plan` or `allocate`. The slot may change
    /// even if the answer is no.
    fn try_bind(&mut self, io_slot: IoSlot, shapes: &Shapes) -> bool;

    /// Plans the next stage of the run in `io_slot`, compiling as needed.
    fn plan_next_stage(&mut self, _io_slot: IoSlot) -> Result<RunProgress> {
        Ok(RunProgress::SubmitAgain)
    }

    /// The most rows of these shapes that are worth running together.
    fn max_useful_rows(&mut self, _row_shapes: &Shapes) -> usize {
        usize::MAX
    }

    /// Spends about one run's time on measuring the kernels of an untuned plan, while no run is in progress. Returns
    /// `false` if there was nothing that it could do now.
    fn tune(&mut self) -> Result<bool> {
        Ok(false)
    }
}

/// The model's weights and working memory.
pub trait ModelMemory {
    /// The device memory that the weights and the run in `io_slot` take together.
    fn required_bytes(&self, io_slot: IoSlot) -> u64;

    /// Allocates what is missing of the required bytes.
    fn allocate(&mut self, io_slot: IoSlot) -> Result<()>;

    /// Brings the weights to the device, unless they are there.
    fn upload(&mut self) -> Result<()>;

    fn release(&mut self, release: Release) -> Result<()>;

    /// Gives the working memory on the host back to the system.
    fn trim_host_memory(&mut self) {}

    /// All that it takes to load the model again.
    fn packed_model(&self) -> PackedModel;

    /// Must be cheap, since it is called after every run.
    fn status(&self) -> RunnerStatus;
}

/// Running a batch in an I/O slot that is bound.
pub trait BatchExecution {
    /// Takes the inputs, which are in the graph's order and have been checked.
    fn stage(&mut self, io_slot: IoSlot, inputs: Vec<BatchedInput>, control: Arc<RunControl>) -> Result<()>;

    /// Starts the next time slice. `slices` is the number asked for, and is the same throughout a run.
    fn submit(&mut self, io_slot: IoSlot, slices: usize) -> Result<()>;

    /// Says whether the device is still at work on a slice, so that the host has time for something else. A run in
    /// the CPU's background unparks the thread that submitted it, once this is no longer true.
    fn is_busy(&self) -> bool;

    /// Says whether more submissions follow the present one, in a run that has more of them than the `slices` asked for.
    fn is_cut_short(&self, _io_slot: IoSlot, _slices: usize) -> bool {
        false
    }

    /// Waits for the submission.
    fn wait(&mut self, io_slot: IoSlot) -> Result<RunProgress>;

    /// Runs the nodes that lie between two segments or stages of a GPU's plan. This calls no driver.
    fn run_cpu_nodes(&mut self, _io_slot: IoSlot) -> Result<RunProgress> {
        Ok(RunProgress::SubmitAgain)
    }

    /// The outputs, in the graph's order. Nodes that follow a GPU's last segment run in this call, which calls no driver.
    fn read_outputs(&mut self, io_slot: IoSlot) -> Result<Vec<Tensor>>;

    /// Frees the host memory that a run still holds when it has failed, or is given up.
    fn abort_run(&mut self, io_slot: IoSlot);

    /// Repeats the latest run of `io_slot` a few times with each kernel on its own, and gives the kernels' median times.
    fn time_kernels(&mut self, _io_slot: IoSlot) -> Result<Vec<KernelTime>> {
        Ok(Vec::new())
    }
}
