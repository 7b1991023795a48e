//! A model's one copy of its packed constants in device memory: a buffer for each bale of its stash.

use std::collections::HashMap;
use std::sync::Arc;

use super::api::{Buffer, Context, Memory, Stream};
use super::copying::fill;
use super::device::Shared;
use crate::backend::{Bale, Stash};
use crate::error::{Result, error};
use crate::plan::Weight;

#[derive(Default)]
pub struct Weights {
    /// For the first bales. Empty while the model is parked.
    buffers: Vec<Buffer>,
    /// How many of those have their contents.
    uploaded: usize,
    /// The bale and the offset of each weight that has been packed.
    places: HashMap<Arc<Weight>, (usize, usize)>,
}

impl Weights {
    pub fn bytes(&self) -> usize {
        self.buffers.iter().map(Buffer::size).sum()
    }

    pub fn is_packed(&self, weight: &Weight) -> bool {
        self.places.contains_key(weight)
    }

    pub fn are_uploaded(&self, bales: usize) -> bool {
        self.uploaded >= bales
    }

    /// How many of the first bales hold all of `weights`. Later ones, for a shape that may never have fitted, can wait.
    pub fn bales_for<'a>(&self, weights: impl Iterator<Item = &'a Arc<Weight>>) -> usize {
        weights.filter_map(|weight| self.places.get(weight)).map(|place| place.0 + 1).max().unwrap_or(0)
    }

    pub fn address(&self, weight: &Weight) -> Result<u64> {
        let address = |&(bale, offset): &(usize, usize)| Some(self.buffers.get(bale)?.address() + offset as u64);
        self.places.get(weight).and_then(address).ok_or_else(|| error!(Internal, "a weight was not uploaded"))
    }

    /// Takes note of the weights in `stash`.
    pub fn index(&mut self, stash: &Stash) {
        for (index, bale) in stash.bales().iter().enumerate() {
            self.places.extend(bale.weights.iter().map(|(weight, offset)| (weight.clone(), (index, *offset))));
        }
    }

    pub fn allocate(&mut self, context: &Arc<Context>, bales: &[Arc<Bale>]) -> Result<()> {
        for bale in bales.iter().skip(self.buffers.len()) {
            self.buffers.push(Buffer::new(context, Memory::Device, bale.bytes)?);
        }
        Ok(())
    }

    pub fn upload(
        &mut self,
        Shared { staging, cpu_pool, .. }: &Shared,
        stream: &mut Stream,
        bales: &[Arc<Bale>],
    ) -> Result<()> {
        for (buffer, bale) in self.buffers.iter().zip(bales).skip(self.uploaded) {
            staging.upload(stream, buffer, |offset, bytes| {
                fill(bytes, cpu_pool, |at, share| bale.read(offset + at, share))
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
