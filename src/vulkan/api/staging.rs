//! The staging buffers through which weights reach device memory that the host cannot map. Host-visible memory is slow
//! to allocate, so such a device keeps a few.

use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};

use super::buffer::Buffer;
use super::context::DeviceContext;
use super::heap::MemoryKind;
use super::stream::Stream;
use crate::error::Result;
use crate::plan::ALIGNMENT;

/// The number of buffer pairs, which is how many models can upload at once. Under a small budget there are fewer pairs
/// before there are smaller ones, because each copy costs a round trip to the device.
const PAIRS: RangeInclusive<u64> = 2..=8;
const MAX_BUFFER_BYTES: u64 = 2 << 20;

/// Double buffering: the host fills one buffer while the device copies from the other.
struct StagingPair([Buffer; 2]);

// SAFETY: a buffer is bound to its thread only so that no model's buffer can leave it. These belong to the device, and
// a thread has a pair to itself from before it fills it until its last copy has finished. After a stall a copy
// may still read a pair that has gone back. That harms nothing: the device only reads it, and from then on frees
// nothing and takes no more work, so no kernel sees what was copied.
unsafe impl Send for StagingPair {}

pub struct Staging {
    free_pairs: Mutex<Vec<StagingPair>>,
    pair_returned: Condvar,
}

/// A pair in use, which returns to the free list when this is dropped.
struct BorrowedPair<'a> {
    pair: Option<StagingPair>,
    staging: &'a Staging,
}

impl Staging {
    /// Allocates at most about a sixty-fourth of the device's budget.
    pub fn new(context: &Arc<DeviceContext>) -> Result<Self> {
        let share = context.budget.bytes / 64;
        let size = (share / (2 * PAIRS.start())).min(context.physical.caps.buffer_bytes).min(MAX_BUFFER_BYTES);
        let size = (size as usize / ALIGNMENT).max(1) * ALIGNMENT;
        let pairs = (share / (2 * size as u64)).clamp(*PAIRS.start(), *PAIRS.end());
        let mut free_pairs = Vec::new();
        for _ in 0..pairs {
            let buffer = || Buffer::new(context, MemoryKind::DedicatedHost, size);
            free_pairs.push(StagingPair([buffer()?, buffer()?]));
        }
        Ok(Self { free_pairs: Mutex::new(free_pairs), pair_returned: Condvar::new() })
    }

    /// Fills all of `to` with the bytes that `read` gives for each offset.
    pub fn upload(
        &self,
        stream: &mut Stream,
        to: &Buffer,
        read: &dyn Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut borrowed = self.borrow_pair(stream.context())?;
        let Some(StagingPair([current, next])) = &mut borrowed.pair else { return Ok(()) };
        let buffer_bytes = current.size();
        let fill = |buffer: &mut Buffer, offset: usize| match to.size().saturating_sub(offset).min(buffer_bytes) {
            0 => Ok(()),
            len => read(offset, &mut buffer.mapped()[..len]),
        };
        fill(current, 0)?;
        for offset in (0..to.size()).step_by(buffer_bytes) {
            let copy = stream.record(&|recorder| recorder.copy(current, to, offset, buffer_bytes))?;
            stream.run_while(&copy, &mut || fill(next, offset + buffer_bytes))?;
            std::mem::swap(current, next);
        }
        Ok(())
    }

    /// Waits for a free pair, for at most the device's stall limit.
    fn borrow_pair(&self, context: &DeviceContext) -> Result<BorrowedPair<'_>> {
        let mut free_pairs = self.free_pairs.lock();
        self.pair_returned.wait_while_for(&mut free_pairs, |pairs| pairs.is_empty(), context.stall_limit);
        let pair = free_pairs.pop().ok_or_else(|| context.stalled())?;
        Ok(BorrowedPair { pair: Some(pair), staging: self })
    }
}

impl Drop for BorrowedPair<'_> {
    fn drop(&mut self) {
        if let Some(pair) = self.pair.take() {
            self.staging.free_pairs.lock().push(pair);
            self.staging.pair_returned.notify_one();
        }
    }
}
