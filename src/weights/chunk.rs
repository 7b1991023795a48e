//! Packed weights, as one buffer of a device holds them: in host memory or on disk.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;
use half::f16;
use parking_lot::RwLock;

use super::spill_file::{Extent, SpillFile};
use crate::error::{Result, error};
use crate::graph::Graph;
use crate::plan::{Storage, Weight};
use crate::tensor::{Element, Encoding, Tensor};

/// A smaller chunk is packed too soon to be worth starting threads for.
const SHARED_PACKING: usize = 4 << 20;
/// About how much of a chunk is in memory on its way to disk.
const PART_BYTES: usize = 8 << 20;

/// Runs the jobs of packing one chunk, side by side if it can.
pub type Packers<'a> = &'a dyn Fn(Vec<Job>) -> Result<()>;
type Job<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

pub struct WeightChunk {
    /// Each with its offset.
    pub weights: Vec<(Arc<Weight>, usize)>,
    pub bytes: usize,
    /// A weight was too large for f16.
    pub saturated: bool,
    store: RwLock<Store>,
}

enum Store {
    Memory(Vec<u32>),
    Disk(Extent),
}

impl WeightChunk {
    pub fn pack(graph: &Graph, weights: Vec<(Arc<Weight>, usize)>, bytes: usize, packers: Packers) -> Result<Self> {
        let mut words = zeros::<u32>(bytes / 4)?;
        let mut rest = bytemuck::cast_slice_mut::<u32, u8>(&mut words);
        let mut jobs = Vec::<Job>::new();
        let saturated = AtomicBool::new(false);
        for (weight, offset) in weights.iter().rev() {
            let place;
            (rest, place) = rest.split_at_mut(*offset);
            jobs.push(Box::new(|| {
                saturated.fetch_or(weight.pack(constant(graph, weight)?, &mut place[..weight.bytes()])?, Relaxed);
                Ok(())
            }));
        }
        if bytes < SHARED_PACKING { in_turn(jobs) } else { packers(jobs) }?;
        Ok(Self { weights, bytes, saturated: saturated.into_inner(), store: RwLock::new(Store::Memory(words)) })
    }

    pub fn pack_to_disk(
        graph: &Graph,
        weights: Vec<(Arc<Weight>, usize)>,
        bytes: usize,
        spill: &Arc<SpillFile>,
    ) -> Result<Self> {
        let extent = spill.reserve(bytes);
        let mut saturated = false;
        let ends = weights.iter().skip(1).map(|next| next.1).chain([bytes]);
        for ((weight, offset), end) in weights.iter().zip(ends) {
            let mut at = *offset;
            for (part, constant) in weight.parts(constant(graph, weight)?, PART_BYTES)? {
                let mut words = zeros::<u32>(part.bytes().div_ceil(4))?;
                let packed = &mut bytemuck::cast_slice_mut(&mut words)[..part.bytes()];
                saturated |= part.pack(&constant, packed)?;
                extent.write(at, packed)?;
                at += packed.len();
            }
            // The file may hold another model's weights here.
            extent.write(at, &vec![0; end - at])?;
        }
        Ok(Self { weights, bytes, saturated, store: RwLock::new(Store::Disk(extent)) })
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(*self.store.read(), Store::Memory(_))
    }

    pub fn spill(&self, spill: &Arc<SpillFile>) -> Result<()> {
        let extent = match &*self.store.read() {
            Store::Memory(words) if !words.is_empty() => spill.write(bytemuck::cast_slice(words))?,
            _ => return Ok(()),
        };
        *self.store.write() = Store::Disk(extent);
        Ok(())
    }

    /// Fills `into` with the bytes from `offset` on.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        match &*self.store.read() {
            Store::Memory(words) => into.copy_from_slice(&bytemuck::cast_slice(words)[offset..][..into.len()]),
            Store::Disk(extent) => extent.read(offset, into)?,
        }
        Ok(())
    }

    /// The constant behind `weight`, with the shape and the encoding that its `hollow` form has kept.
    pub fn unpack(&self, weight: &Weight, offset: usize, hollow: &Tensor) -> Result<Tensor> {
        let mut words = zeros::<u32>(weight.bytes().div_ceil(4))?;
        self.read(offset, bytemuck::cast_slice_mut(&mut words))?;
        weight.blocks.inspect(|blocks| blocks.unpack(&mut words));
        let bits = bytemuck::cast_slice::<u32, f16>(&words);
        let value = |at: usize| match weight.storage {
            Storage::F16 => Encoding::F16.decode_one(bits[at]),
            Storage::BF16 => Encoding::BF16.decode_one(bits[at]),
            _ => f32::from_bits(words[at]),
        };
        match hollow.encoding() {
            Some(encoding) => rearrange(weight, hollow, |at| encoding.encode_one(value(at)))?.encoded_as(encoding),
            None => rearrange(weight, hollow, value),
        }
    }
}

/// A tensor of the shape of `hollow`, from the `element` at each position of the `weight` that was packed from it.
fn rearrange<T: Element + Zeroable>(weight: &Weight, hollow: &Tensor, element: impl Fn(usize) -> T) -> Result<Tensor> {
    let mut values = zeros(hollow.len())?;
    match weight.pieces.first() {
        Some((from, to)) => from.positions().zip(to.positions()).for_each(|(from, to)| values[from] = element(to)),
        None => values.iter_mut().enumerate().for_each(|(at, value)| *value = element(at)),
    }
    Tensor::new(hollow.shape(), values)
}

pub fn in_turn(jobs: Vec<Job>) -> Result<()> {
    jobs.into_iter().try_for_each(|job| job())
}

fn constant<'a>(graph: &'a Graph, weight: &Weight) -> Result<&'a Tensor> {
    let constant = graph.constant(weight.source).filter(|constant| !constant.is_stripped());
    constant.ok_or_else(|| error!(Internal, "a weight is not a constant"))
}

fn zeros<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| error!(OutOfMemory, "the host has no room for a model's weights"))
}
