//! Timestamp queries, for profiling kernels on the device.

use std::sync::Arc;
use std::time::Duration;

use ash::vk;

use super::commands::Recorder;
use super::context::DeviceContext;
use super::thread_bound::ThreadBound;
use crate::collections::CollectSmall;
use crate::error::{Result, error};

pub struct Timestamps {
    context: Arc<DeviceContext>,
    raw: vk::QueryPool,
    count: u32,
    tick_nanoseconds: f64,
    _thread: ThreadBound,
}

impl Timestamps {
    /// Creates a query pool for `intervals` consecutive intervals.
    pub fn new(context: &Arc<DeviceContext>, intervals: usize) -> Result<Self> {
        let tick =
            context.physical.tick_nanoseconds.ok_or_else(|| error!(Unsupported, "this device keeps no timestamps"))?;
        let count = intervals as u32 + 1;
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(count);
        // SAFETY: the count is not 0.
        let raw = context.check("vkCreateQueryPool", unsafe { context.raw.create_query_pool(&info, None) })?;
        Ok(Self { context: context.clone(), raw, count, tick_nanoseconds: tick.into(), _thread: Default::default() })
    }

    /// Records timestamp number `index` once all earlier commands have finished. Timestamp 0 must be recorded first.
    pub fn mark(&self, recorder: &mut Recorder, index: usize) {
        let (device, commands) = recorder.raw();
        // SAFETY: the buffer is recording, the index is in the pool, and the pool is reset before its first use.
        unsafe {
            if index == 0 {
                device.cmd_reset_query_pool(commands, self.raw, 0, self.count);
            }
            let index = (index as u32).min(self.count - 1);
            device.cmd_write_timestamp(commands, vk::PipelineStageFlags::BOTTOM_OF_PIPE, self.raw, index);
        }
    }

    /// The time from each mark to the next, once the commands have run.
    pub fn intervals(&self) -> Result<Vec<Duration>> {
        let mut ticks = vec![0_u64; self.count as usize];
        // SAFETY: there is room for every query.
        let read =
            unsafe { self.context.raw.get_query_pool_results(self.raw, 0, &mut ticks, vk::QueryResultFlags::TYPE_64) };
        self.context.check("vkGetQueryPoolResults", read)?;
        let time = |ticks: u64| Duration::from_nanos((ticks as f64 * self.tick_nanoseconds) as u64);
        Ok(ticks.windows(2).map(|pair| time(pair[1].saturating_sub(pair[0]))).collect_small())
    }
}

impl Drop for Timestamps {
    fn drop(&mut self) {
        self.context.release(None, |device| {
            // SAFETY: a stream returns only when its work has finished, or else abandons the device.
            unsafe { device.destroy_query_pool(self.raw, None) };
            Ok(())
        });
    }
}
