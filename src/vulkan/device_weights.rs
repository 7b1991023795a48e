//! A model's one copy of its packed constants in device memory: a buffer for each chunk of its packed model.

use std::collections::HashMap;
use std::sync::Arc;

use super::api::{Buffer, DeviceContext, MemoryKind, Stream};
use super::host_copy::fill;
use super::resources::DeviceResources;
use crate::error::{Result, error};
use crate::plan::Weight;
use crate::weights::{PackedModel, WeightChunk};

#[derive(Default)]
pub struct DeviceWeights {
    /// For the first chunks. Empty while the model is parked.
    buffers: Vec<Buffer>,
    /// How many of those have their contents.
    uploaded: usize,
    /// The chunk and the offset of each weight that has been packed.
    places: HashMap<Arc<Weight>, (usize, usize)>,
}

impl DeviceWeights {
    pub fn bytes(&self) -> usize {
        self.buffers.iter().map(Buffer::size).sum()
    }

    pub fn is_packed(&self, weight: &Weight) -> bool {
        self.places.contains_key(weight)
    }

    pub fn are_uploaded(&self, chunks: usize) -> bool {
        self.uploaded >= chunks
    }

    /// How many of the first chunks hold all of `weights`. Later ones, for a shape that may never have fitted, can wait.
    pub fn chunks_for<'a>(&self, weights: impl Iterator<Item = &'a Arc<Weight>>) -> usize {
        weights.filter_map(|weight| self.places.get(weight)).map(|place| place.0 + 1).max().unwrap_or(0)
    }

    pub fn address(&self, weight: &Weight) -> Result<u64> {
        let address = |&(chunk, offset): &(usize, usize)| Some(self.buffers.get(chunk)?.address() + offset as u64);
        self.places.get(weight).and_then(address).ok_or_else(|| error!(Internal, "a weight was not uploaded"))
    }

    /// Takes note of the weights in `packed_model`.
    pub fn index(&mut self, packed_model: &PackedModel) {
        for (index, chunk) in packed_model.chunks().iter().enumerate() {
            self.places.extend(chunk.weights.iter().map(|(weight, offset)| (weight.clone(), (index, *offset))));
        }
    }

    pub fn allocate(&mut self, context: &Arc<DeviceContext>, chunks: &[Arc<WeightChunk>]) -> Result<()> {
        for chunk in chunks.iter().skip(self.buffers.len()) {
            self.buffers.push(Buffer::new(context, MemoryKind::Device, chunk.bytes)?);
        }
        Ok(())
    }

    pub fn upload(
        &mut self,
        DeviceResources { staging, cpu_pool, .. }: &DeviceResources,
        stream: &mut Stream,
        chunks: &[Arc<WeightChunk>],
    ) -> Result<()> {
        for (buffer, chunk) in self.buffers.iter().zip(chunks).skip(self.uploaded) {
            staging.upload(stream, buffer, |offset, bytes| {
                fill(bytes, cpu_pool, |at, share| chunk.read(offset + at, share))
            })?;
            self.uploaded += 1;
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.uploaded = 0;
        self.buffers.drain(..).for_each(Buffer::set_aside);
    }
}
