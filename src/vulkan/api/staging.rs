//! The buffers through which weights reach a device. Host-visible memory is slow to allocate, so a device keeps a few.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::{Buffer, DeviceContext, MemoryKind, Stream};
use crate::error::Result;
use crate::plan::ALIGNMENT;

/// How many models can upload at once. A small budget has fewer pairs before it has smaller ones, as each copy costs a
/// round trip.
const PAIRS: RangeInclusive<u64> = 2..=8;
const MOST_BYTES: u64 = 2 << 20;

/// One is filled while the other is copied.
struct Pair([Buffer; 2]);

// SAFETY: a buffer is bound to its thread only so that no model's buffer can leave it. These belong to the device, and
// a thread has a pair to itself from before it fills it until its last copy has finished. After a stall a copy
// may still read a pair that has gone back. That harms nothing: the device only reads it, and from then on frees
// nothing and takes no more work, so no kernel sees what was copied.
unsafe impl Send for Pair {}

pub struct Staging {
    free: (flume::Sender<Pair>, flume::Receiver<Pair>),
}

/// A pair, which goes back when this is dropped.
struct Loan<'a>(Option<Pair>, &'a Staging);

impl Staging {
    /// Takes about a sixty-fourth of the budget at most.
    pub fn new(context: &Arc<DeviceContext>) -> Result<Self> {
        let share = context.budget.bytes / 64;
        let size = (share / (2 * PAIRS.start())).min(context.physical.caps.buffer_bytes).min(MOST_BYTES);
        let size = (size as usize / ALIGNMENT).max(1) * ALIGNMENT;
        let pairs = (share / (2 * size as u64)).clamp(*PAIRS.start(), *PAIRS.end());
        let free = flume::unbounded();
        for _ in 0..pairs {
            let buffer = || Buffer::new(context, MemoryKind::Lasting, size);
            let _ = free.0.try_send(Pair([buffer()?, buffer()?]));
        }
        Ok(Self { free })
    }

    /// Fills all of `to` with the bytes that `read` gives for each offset.
    pub fn upload(
        &self,
        stream: &mut Stream,
        to: &Buffer,
        read: impl Fn(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let context = stream.context();
        let mut loan = Loan(Some(self.free.1.recv_timeout(context.stall_limit).map_err(|_| context.stalled())?), self);
        let Some(Pair([now, next])) = &mut loan.0 else { return Ok(()) };
        let step = now.size();
        let fill = |buffer: &mut Buffer, offset: usize| match to.size().saturating_sub(offset).min(step) {
            0 => Ok(()),
            len => read(offset, &mut buffer.mapped()[..len]),
        };
        fill(now, 0)?;
        for offset in (0..to.size()).step_by(step) {
            let copy = stream.record(|recorder| recorder.copy(now, to, offset, step))?;
            stream.run_while(&copy, || fill(next, offset + step))?;
            std::mem::swap(now, next);
        }
        Ok(())
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if let Some(pair) = self.0.take() {
            let _ = self.1.free.0.try_send(pair);
        }
    }
}
