//! A model's weights in device memory: one buffer for each chunk of its packed model.

use std::collections::HashMap;
use std::sync::Arc;

use super::api::{Buffer, Stream};
use super::resources::DeviceResources;
use crate::error::{Result, error};
use crate::plan::Weight;
use crate::weights::{PackedModel, WeightChunk};

struct WeightLocation {
    chunk: usize,
    offset: usize,
}

#[derive(Default)]
pub struct DeviceWeights {
    /// The buffers of the first chunks. There are none while the model is parked.
    buffers: Vec<Buffer>,
    /// The number of buffers whose contents have been uploaded.
    uploaded: usize,
    /// The location of each weight that has been packed.
    locations: HashMap<Arc<Weight>, WeightLocation>,
}

impl DeviceWeights {
    pub fn bytes(&self) -> usize {
        self.buffers.iter().map(Buffer::size).sum()
    }

    pub fn is_packed(&self, weight: &Weight) -> bool {
        self.locations.contains_key(weight)
    }

    pub fn are_uploaded(&self, chunks: usize) -> bool {
        self.uploaded >= chunks
    }

    /// The number of leading chunks that hold all of `weights`. Later chunks belong to other input shapes, which may
    /// never have fitted the device, so they need not be uploaded.
    pub fn chunks_for<'a>(&self, weights: impl Iterator<Item = &'a Arc<Weight>>) -> usize {
        weights.filter_map(|weight| self.locations.get(weight)).map(|location| location.chunk + 1).max().unwrap_or(0)
    }

    pub fn address(&self, weight: &Weight) -> Result<u64> {
        let address = |&WeightLocation { chunk, offset }| Some(self.buffers.get(chunk)?.address() + offset as u64);
        self.locations.get(weight).and_then(address).ok_or_else(|| error!(Internal, "a weight was not uploaded"))
    }

    /// Records where the weights of `packed_model` are.
    pub fn index(&mut self, packed_model: &PackedModel) {
        for (index, chunk) in packed_model.chunks().iter().enumerate() {
            for placed in &chunk.weights {
                self.locations.insert(placed.weight.clone(), WeightLocation { chunk: index, offset: placed.offset });
            }
        }
    }

    pub fn allocate(&mut self, resources: &DeviceResources, chunks: &[Arc<WeightChunk>]) -> Result<()> {
        for chunk in chunks.iter().skip(self.buffers.len()) {
            self.buffers.push(Buffer::new(&resources.context, resources.uploader.memory_kind(), chunk.bytes)?);
        }
        Ok(())
    }

    pub fn upload(
        &mut self,
        DeviceResources { uploader, cpu_pool, .. }: &DeviceResources,
        stream: &mut Stream,
        chunks: &[Arc<WeightChunk>],
    ) -> Result<()> {
        for (buffer, chunk) in self.buffers.iter_mut().zip(chunks).skip(self.uploaded) {
            uploader.upload(chunk, buffer, stream, cpu_pool)?;
            self.uploaded += 1;
        }
        Ok(())
    }

    pub fn release(&mut self) {
        self.uploaded = 0;
        self.buffers.drain(..).for_each(Buffer::recycle);
    }
}
