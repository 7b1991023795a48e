//! A chunk of packed weights: the contents of one device buffer, kept in host memory or spilled to disk.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::pack::zeros;
use super::spill_file::{SpillExtent, SpillFile};
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::plan::Weight;
use crate::tensor::Tensor;

/// A smaller chunk is packed faster than worker threads would wake.
const MIN_PARALLEL_BYTES: usize = 4 << 20;
/// The approximate number of bytes that are in memory at a time while a chunk is packed straight to disk.
const PART_BYTES: usize = 8 << 20;

/// Runs the jobs that pack one chunk, in parallel if it can.
pub type RunJobs<'a> = &'a dyn Fn(Vec<Job>) -> Result<()>;
type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

#[derive(Clone)]
pub struct PlacedWeight {
    pub weight: Arc<Weight>,
    /// The weight's first byte in its chunk.
    pub offset: usize,
}

pub struct WeightChunk {
    /// The weights, in order of their offsets.
    pub weights: Vec<PlacedWeight>,
    pub bytes: usize,
    /// Set if a value was too large for f16, and was clamped.
    pub saturated: bool,
    /// Cloned out for each use, so that the lock is never held across a transfer.
    data: Mutex<Arc<ChunkData>>,
}

enum ChunkData {
    Memory(Vec<u32>),
    Disk(SpillExtent),
}

impl WeightChunk {
    pub fn pack(graph: &Graph, weights: Vec<PlacedWeight>, bytes: usize, run_jobs: RunJobs) -> Result<Self> {
        let mut words = zeros::<u32>(bytes / 4)?;
        let mut rest = bytemuck::cast_slice_mut::<u32, u8>(&mut words);
        let mut jobs = Vec::<Job>::new();
        let saturated = AtomicBool::new(false);
        for PlacedWeight { weight, offset } in weights.iter().rev() {
            let place;
            (rest, place) = rest.split_at_mut(*offset);
            jobs.push(Box::new(|| {
                saturated.fetch_or(weight.pack(constant(graph, weight)?, &mut place[..weight.bytes()])?, Relaxed);
                Ok(())
            }));
        }
        if bytes < MIN_PARALLEL_BYTES {
            run_sequentially(jobs)?;
        } else {
            run_jobs(jobs)?;
        }
        Ok(Self { weights, bytes, saturated: saturated.into_inner(), data: Arc::new(ChunkData::Memory(words)).into() })
    }

    pub fn pack_to_disk(
        graph: &Graph,
        weights: Vec<PlacedWeight>,
        bytes: usize,
        spill: &Arc<SpillFile>,
    ) -> Result<Self> {
        let extent = spill.reserve(bytes);
        let mut saturated = false;
        let ends = weights.iter().skip(1).map(|next| next.offset).chain([bytes]);
        for (PlacedWeight { weight, offset }, end) in weights.iter().zip(ends) {
            let mut at = *offset;
            for (part, constant) in weight.parts(constant(graph, weight)?, PART_BYTES)? {
                let mut words = zeros::<u32>(part.bytes().div_ceil(4))?;
                let packed = &mut bytemuck::cast_slice_mut(&mut words)[..part.bytes()];
                saturated |= part.pack(&constant, packed)?;
                extent.write(at, packed)?;
                at += packed.len();
            }
            // The padding is cleared, because the file may still hold another model's weights there.
            extent.write(at, &vec![0; end - at])?;
        }
        Ok(Self { weights, bytes, saturated, data: Arc::new(ChunkData::Disk(extent)).into() })
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(*self.data(), ChunkData::Memory(_))
    }

    pub fn spill(&self, spill: &Arc<SpillFile>) -> Result<()> {
        let extent = match &*self.data() {
            ChunkData::Memory(words) if !words.is_empty() => spill.write(bytemuck::cast_slice(words))?,
            _ => return Ok(()),
        };
        let _in_memory = std::mem::replace(&mut *self.data.lock(), Arc::new(ChunkData::Disk(extent)));
        Ok(())
    }

    /// Fills `into` with the bytes from `offset` on.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        match &*self.data() {
            ChunkData::Memory(words) => into.copy_from_slice(&bytemuck::cast_slice(words)[offset..][..into.len()]),
            ChunkData::Disk(extent) => extent.read(offset, into)?,
        }
        Ok(())
    }

    /// Rebuilds the constant behind `placed`, with the shape and encoding that its `stripped` form has kept.
    pub fn unpack(&self, placed: &PlacedWeight, stripped: &Tensor) -> Result<Tensor> {
        let mut words = zeros::<u32>(placed.weight.bytes().div_ceil(4))?;
        self.read(placed.offset, bytemuck::cast_slice_mut(&mut words))?;
        placed.weight.unpack(&mut words, stripped)
    }

    fn data(&self) -> Arc<ChunkData> {
        self.data.lock().clone()
    }
}

pub fn run_sequentially(jobs: Vec<Job>) -> Result<()> {
    jobs.into_iter().try_for_each(|job| job())
}

fn constant<'a>(graph: &'a Graph, weight: &Weight) -> Result<&'a Tensor> {
    let constant = graph.constant(weight.source).filter(|constant| !constant.is_stripped());
    constant.ok_or_else(|| error!(Internal, "a weight is not a constant"))
}
