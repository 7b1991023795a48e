//! One model's way onto a queue: it submits commands and waits for them, never for the queue or the device.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ash::vk;

use super::commands::Pool;
use super::instance::check_validation;
use super::{CommandBuffer, DeviceContext, Recorder};
use crate::backend::{FaultSite, LiveObject, ObjectKind};
use crate::device::AdapterKind;
use crate::error::Result;
use crate::process::give_way;

/// Waking from a blocked wait costs tens of microseconds, so the fence is polled for this long on either side of the
/// expected finish.
const POLLED: Duration = Duration::from_micros(400);
/// Enough notice of a finish to wake other threads for it.
const NOTICE: Duration = Duration::from_micros(200);

pub struct Stream {
    pool: Rc<Pool>,
    queue: usize,
    fence: vk::Fence,
    /// What `submit` submitted, and when.
    flight: Option<(Rc<CommandBuffer>, Instant)>,
    live: Option<LiveObject>,
}

impl Stream {
    /// Takes the queue that has the fewest streams.
    pub fn new(context: &Arc<DeviceContext>) -> Result<Self> {
        let pool = Pool::new(context)?;
        // SAFETY: it has no arguments.
        let fence = context.check("vkCreateFence", unsafe { context.raw.create_fence(&Default::default(), None) })?;
        let load = |&queue: &usize| context.queues[queue].streams.load(Ordering::Relaxed);
        let queue = (0..context.queues.len()).min_by_key(load).unwrap_or(0);
        context.queues[queue].streams.fetch_add(1, Ordering::Relaxed);
        Ok(Self { pool, queue, fence, flight: None, live: Some(context.diagnostics.leaks.track(ObjectKind::Fence)) })
    }

    pub fn context(&self) -> &Arc<DeviceContext> {
        &self.pool.context
    }

    pub fn record(&self, write: impl FnOnce(&mut Recorder)) -> Result<CommandBuffer> {
        self.pool.record(write)
    }

    /// However this ends, also by a panic, the device has finished with the commands or nothing more is freed on it.
    pub fn run(&mut self, commands: &CommandBuffer) -> Result<()> {
        self.run_while(commands, || Ok(()))
    }

    /// The same, with work for the host until the device is waited for.
    pub fn run_while(&mut self, commands: &CommandBuffer, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let start = self.queue_submit(commands)?;
        let flight = InFlight { stream: self, start, is_complete: false };
        meanwhile()?;
        flight.finish(commands, || ())
    }

    /// Returns while the device works. The caller keeps the commands' buffers until it has called [`wait`](Self::wait)
    /// or dropped the stream.
    pub fn submit(&mut self, commands: Rc<CommandBuffer>) -> Result<()> {
        let start = self.queue_submit(&commands)?;
        self.flight = Some((commands, start));
        Ok(())
    }

    pub fn is_busy(&self) -> bool {
        // SAFETY: the fence is ours.
        self.flight.is_some() && unsafe { self.context().raw.get_fence_status(self.fence) } == Ok(false)
    }

    /// Waits for what was launched, if anything was.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_with_notice(|| ())
    }

    /// The same. If this thread is polling shortly before the expected finish, it calls `soon`.
    pub fn wait_with_notice(&mut self, soon: impl FnOnce()) -> Result<()> {
        let Some((commands, start)) = self.flight.take() else { return Ok(()) };
        InFlight { stream: self, start, is_complete: false }.finish(&commands, soon)
    }

    fn queue_submit(&mut self, commands: &CommandBuffer) -> Result<Instant> {
        self.wait()?;
        let context = self.context();
        context.enter(FaultSite::Submit)?;
        // SAFETY: the fence's last submission has finished.
        context.check("vkResetFences", unsafe { context.raw.reset_fences(&[self.fence]) })?;
        let buffers = [commands.raw];
        let queue = context.lock(&context.queues[self.queue].raw)?;
        let start = Instant::now();
        // SAFETY: we hold the queue, and the commands and the fence are not in use.
        let submitted = unsafe {
            context.raw.queue_submit(*queue, &[vk::SubmitInfo::default().command_buffers(&buffers)], self.fence)
        };
        drop(queue);
        context.check("vkQueueSubmit", submitted)?;
        Ok(start)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some((_commands, start)) = self.flight.take() {
            drop(InFlight { stream: self, start, is_complete: false });
        }
        let context = &self.pool.context;
        context.queues[self.queue].streams.fetch_sub(1, Ordering::Relaxed);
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
    start: Instant,
    is_complete: bool,
}

impl InFlight<'_> {
    fn finish(mut self, commands: &CommandBuffer, soon: impl FnOnce()) -> Result<()> {
        self.stream.context().enter(FaultSite::Wait)?;
        self.complete(commands.last_time.get(), soon)?;
        commands.last_time.set(self.start.elapsed());
        check_validation()
    }

    fn complete(&mut self, expected: Duration, soon: impl FnOnce()) -> Result<()> {
        self.is_complete = true;
        let context = self.stream.context();
        let outcome = self.wait_for_fence(expected, soon);
        // A lost device has finished with everything. After any other failure, it may not have.
        if !matches!(outcome, Ok(true) | Err(vk::Result::ERROR_DEVICE_LOST)) {
            context.abandon();
            return Err(context.stalled());
        }
        context.check("vkWaitForFences", outcome).map(drop)
    }

    /// Whether the work finished within the stall limit.
    fn wait_for_fence(&self, expected: Duration, soon: impl FnOnce()) -> Result<bool, vk::Result> {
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
            let left = expected.saturating_sub(self.start.elapsed());
            if left > 2 * POLLED && block((left - POLLED).min(context.stall_limit))? {
                return Ok(true);
            }
            let mut soon = Some(soon);
            while self.start.elapsed() < expected + POLLED {
                // SAFETY: the fence is ours.
                if unsafe { context.raw.get_fence_status(fence) }? {
                    return Ok(true);
                }
                if !give_way() {
                    break;
                }
                if let Some(soon) = soon.take_if(|_| self.start.elapsed() + NOTICE >= expected) {
                    soon();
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
