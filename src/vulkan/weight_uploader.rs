//! Brings packed weights from the host into device memory: directly if the host can map that memory, and otherwise
//! through staging buffers.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::FairMutex;

use super::api::{Buffer, DeviceContext, MemoryKind, Staging, Stream};
use super::host_copy::fill_in_parallel;
use crate::cpu::CpuPool;
use crate::error::Result;
use crate::weights::WeightChunk;

/// This many threads fill a PCIe 5 bus. More of them only delay the inputs and the submissions of other models.
const DIRECT_WRITERS: usize = 8;
/// Turns only shorten the waits, so a chunk that has waited this long for its turn is written without one.
const MAX_WAIT_FOR_TURN: Duration = Duration::from_millis(100);

pub enum WeightUploader {
    /// Chunks take turns on the bus. If they shared it, each would take as long as all of them together.
    Direct {
        turn: FairMutex<()>,
    },
    Staged(Staging),
}

impl WeightUploader {
    pub fn new(context: &Arc<DeviceContext>) -> Result<Self> {
        if context.maps_device_memory() {
            return Ok(Self::Direct { turn: FairMutex::new(()) });
        }
        Staging::new(context).map(Self::Staged)
    }

    /// The kind of memory that [`Self::upload`] can fill.
    pub fn memory_kind(&self) -> MemoryKind {
        match self {
            Self::Direct { .. } => MemoryKind::MappedDevice,
            Self::Staged(_) => MemoryKind::Device,
        }
    }

    pub fn upload(&self, chunk: &WeightChunk, to: &mut Buffer, stream: &mut Stream, cpu_pool: &CpuPool) -> Result<()> {
        match self {
            Self::Direct { turn } => {
                // A chunk that comes from disk leaves the bus free for most of its time.
                let _turn = chunk.is_in_memory().then(|| turn.try_lock_for(MAX_WAIT_FOR_TURN));
                fill_in_parallel(to.mapped(), cpu_pool, DIRECT_WRITERS, &|offset, part| chunk.read(offset, part))
            }
            Self::Staged(staging) => staging.upload(stream, to, &|offset, bytes| {
                fill_in_parallel(bytes, cpu_pool, usize::MAX, &|start, part| chunk.read(offset + start, part))
            }),
        }
    }
}
