//! A model's stream: it submits one command buffer at a time, and waits on its own fence, never for a queue or the
//! device. A submission has finished before the next is made, so each may go to another queue.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk;

use super::commands::CommandPool;
use super::commands::{CommandBuffer, Recorder};
use super::context::DeviceContext;
use super::instance::check_validation;
use super::queues::QueueLease;
use crate::backend::{FaultSite, LiveObject, ObjectKind};
use crate::device::AdapterKind;
use crate::error::Result;
use crate::options::Priority;
use crate::process::{Awaiting, Spin};

/// `on_notice` is called this long before the expected finish, which is enough to wake other threads.
const NOTICE: Duration = Duration::from_micros(200);

pub struct Stream {
    pool: Rc<CommandPool>,
    fence: vk::Fence,
    /// The work of the last [`Self::submit`], until it has been waited for.
    pending: Option<PendingSubmission>,
    live: Option<LiveObject>,
}

struct PendingSubmission {
    commands: Rc<CommandBuffer>,
    submission: Submission,
}

struct Submission {
    start: Instant,
    _queue: QueueLease,
}

impl Stream {
    pub fn new(context: &Arc<DeviceContext>) -> Result<Self> {
        let pool = CommandPool::new(context)?;
        // SAFETY: it has no arguments.
        let fence = context.check("vkCreateFence", unsafe { context.raw.create_fence(&Default::default(), None) })?;
        Ok(Self { pool, fence, pending: None, live: Some(context.diagnostics.leaks.track(ObjectKind::Fence)) })
    }

    pub fn context(&self) -> &Arc<DeviceContext> {
        &self.pool.context
    }

    pub fn record(&self, write: &dyn Fn(&mut Recorder)) -> Result<CommandBuffer> {
        self.pool.record(write)
    }

    /// Submits `commands` and waits for them. However this call ends, even by a panic, either the device has finished
    /// with the commands or it is abandoned and nothing more on it is freed.
    pub fn run(&mut self, commands: &CommandBuffer) -> Result<()> {
        self.run_while(commands, &mut || Ok(()))
    }

    /// Like [`Self::run`], but the host runs `meanwhile` before it starts to wait.
    pub fn run_while(&mut self, commands: &CommandBuffer, meanwhile: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        let submission = self.queue_submit(commands, Priority::Normal)?;
        let in_flight = InFlight { stream: self, submission, is_complete: false };
        meanwhile()?;
        in_flight.finish(commands, || ())
    }

    /// Submits `commands` and returns while the device works. The caller must keep their buffers alive until it has
    /// called [`Self::wait`] or dropped the stream.
    pub fn submit(&mut self, commands: Rc<CommandBuffer>, priority: Priority) -> Result<()> {
        let submission = self.queue_submit(&commands, priority)?;
        self.pending = Some(PendingSubmission { commands, submission });
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        // SAFETY: the fence is ours.
        self.pending.is_some() && unsafe { self.context().raw.get_fence_status(self.fence) } == Ok(false)
    }

    /// Waits for the pending submission, if there is one.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_with_notice(|| ())
    }

    /// Like [`Self::wait`]. If this thread is spin-waiting shortly before the expected finish, it calls `on_notice`
    /// once.
    pub fn wait_with_notice(&mut self, on_notice: impl FnOnce()) -> Result<()> {
        let Some(PendingSubmission { commands, submission }) = self.pending.take() else { return Ok(()) };
        InFlight { stream: self, submission, is_complete: false }.finish(&commands, on_notice)
    }

    fn queue_submit(&mut self, commands: &CommandBuffer, priority: Priority) -> Result<Submission> {
        self.wait()?;
        let context = self.context();
        context.before_call(FaultSite::Submit)?;
        // SAFETY: the fence's last submission has finished.
        context.check("vkResetFences", unsafe { context.raw.reset_fences(&[self.fence]) })?;
        let buffers = [commands.raw];
        let lease = context.queues.lease(priority);
        let queue = context.lock(lease.queue())?;
        let start = Instant::now();
        // SAFETY: we hold the queue, and the commands and the fence are not in use.
        let submitted = unsafe {
            context.raw.queue_submit(*queue, &[vk::SubmitInfo::default().command_buffers(&buffers)], self.fence)
        };
        drop(queue);
        context.check("vkQueueSubmit", submitted)?;
        Ok(Submission { start, _queue: lease })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(PendingSubmission { commands: _commands, submission }) = self.pending.take() {
            drop(InFlight { stream: self, submission, is_complete: false });
        }
        let context = &self.pool.context;
        context.release(self.live.take(), |device| {
            // SAFETY: its last submission has finished.
            unsafe { device.destroy_fence(self.fence, None) };
            Ok(())
        });
    }
}

/// Submitted work, which is waited for even if this is dropped.
struct InFlight<'a> {
    stream: &'a Stream,
    submission: Submission,
    is_complete: bool,
}

impl InFlight<'_> {
    fn finish(mut self, commands: &CommandBuffer, on_notice: impl FnOnce()) -> Result<()> {
        self.stream.context().before_call(FaultSite::Wait)?;
        self.complete(commands.last_time.get(), on_notice)?;
        commands.last_time.set(self.submission.start.elapsed());
        check_validation()
    }

    fn complete(&mut self, expected: Duration, on_notice: impl FnOnce()) -> Result<()> {
        self.is_complete = true;
        let context = self.stream.context();
        let outcome = self.wait_for_fence(expected, on_notice);
        // A lost device has finished with everything. After any other failure, it may not have.
        if !matches!(outcome, Ok(true) | Err(vk::Result::ERROR_DEVICE_LOST)) {
            context.abandon();
            return Err(context.stalled());
        }
        context.check("vkWaitForFences", outcome).map(drop)
    }

    /// Returns whether the work finished within the stall limit.
    fn wait_for_fence(&self, expected: Duration, on_notice: impl FnOnce()) -> Result<bool, vk::Result> {
        let context = self.stream.context();
        let fence = self.stream.fence;
        let block = |time: Duration| {
            // SAFETY: the fence is ours.
            match unsafe { context.raw.wait_for_fences(&[fence], true, time.as_nanos().try_into().unwrap_or(u64::MAX)) }
            {
                Err(vk::Result::TIMEOUT) => Ok(false),
                other => other.map(|()| true),
            }
        };
        // A software device needs the core that polling would take.
        if context.physical.adapter.kind != AdapterKind::Software {
            let expected_end = self.submission.start + expected;
            if let Some(sleep) = Awaiting::Fence.sleep_before(expected_end)
                && block(sleep.min(context.stall_limit))?
            {
                return Ok(true);
            }
            let spin = Spin::after(expected_end, Awaiting::Fence);
            let mut on_notice = Some(on_notice);
            loop {
                // SAFETY: the fence is ours.
                if unsafe { context.raw.get_fence_status(fence) }? {
                    return Ok(true);
                }
                if !spin.again() {
                    break;
                }
                if let Some(on_notice) = on_notice.take_if(|_| Instant::now() + NOTICE >= expected_end) {
                    on_notice();
                }
            }
        }
        block(context.stall_limit)
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        if !self.is_complete {
            _ = self.complete(Duration::ZERO, || ());
        }
    }
}
