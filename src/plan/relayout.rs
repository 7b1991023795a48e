//! Brings tensors into the layouts that kernels need: by strides where possible, and otherwise by a copy.
//!
//! A copy of a whole constant costs no step. It becomes part of the weight's description, and is made once, when the
//! weights are packed.

use super::axes::{merge_axes, too_many_axes};
use super::builder::BufferSource;
use super::execution_plan::Region;
use super::expression::Expression;
use super::node_builder::NodeBuilder;
use super::step::Kernel;
use super::view::{Storage, View};
use super::weight::{Piece, Weight};
use crate::error::{Result, error};
use crate::tensor::{Dims, Layout, Tensor};

impl NodeBuilder<'_> {
    /// Copies `from` to `to`, broadcasting it and changing its storage.
    pub fn copy(&mut self, from: &View, to: &View) -> Result<()> {
        let from = self.broadcast(from, to.shape())?;
        // Threads follow the memory order of the side that may be across the PCIe bus.
        let order = if self.plan.is_uploaded(&from) { from.layout.order() } else { to.layout.order() };
        let merged = merge_axes(&[to, &from], &order, 0).ok_or_else(too_many_axes)?;
        self.emit_strided(Kernel::Elementwise(Expression::default()), merged)
    }

    /// Broadcasts `view` to `shape`. If that repeats an element of an upload, the upload is first copied to the device.
    pub fn broadcast(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        let layout = view.layout.broadcast(shape);
        let layout = layout.ok_or_else(|| error!(Internal, "{} does not fill {}", Dims(view.shape()), Dims(shape)))?;
        let repeats = layout.axes().any(|(size, stride)| size > 1 && stride == 0);
        if repeats { self.in_device_memory(&view.with(layout)) } else { Ok(view.with(layout)) }
    }

    /// Returns `view`, or the same view of a copy in the arena if it lies in the upload region.
    pub fn in_device_memory(&mut self, view: &View) -> Result<View> {
        let BufferSource::Region { region: Region::Upload, bytes } = self.plan.buffers[view.buffer].source else {
            return Ok(view.clone());
        };
        let whole = Layout::dense(&[bytes / view.storage.size()]);
        let copy = self.relayout(&view.with(whole.clone()), whole, view.storage.writable())?;
        Ok(copy.with(view.layout.clone()))
    }

    /// Returns a copy of `view` in `layout` and `storage`. An identical earlier copy is reused.
    pub fn relayout(&mut self, view: &View, layout: Layout, storage: Storage) -> Result<View> {
        let key = (view.clone(), layout.clone(), storage);
        if let Some(copy) = self.plan.copies.get(&key) {
            return Ok(copy.clone());
        }
        let copy = match self.plan.whole_constant(view) {
            Some(source) => {
                let pieces = vec![Piece { from: view.layout.clone(), to: layout.clone() }];
                self.weight(Weight::new(source, storage, layout.span(), pieces), layout)?
            }
            None => {
                let copy = self.reserve(Region::Arena, storage, layout)?;
                self.copy(view, &copy)?;
                copy
            }
        };
        self.plan.copies.insert(key, copy.clone());
        Ok(copy)
    }

    /// Returns a matmul's `b` in `layout`, which holds `pieces` of `view` and zeros everywhere else.
    pub fn zero_padded(&mut self, view: &View, layout: Layout, pieces: Vec<Piece>) -> Result<View> {
        let storage = self.gemm_b_storage(view);
        if let Some(source) = self.plan.whole_constant(view) {
            return self.weight(Weight::new(source, storage, layout.span(), pieces), layout);
        }
        let result = self.fill(Tensor::scalar(0.0_f32), storage, layout)?;
        for Piece { from, to } in pieces {
            self.copy(&view.with(from), &result.with(to))?;
        }
        Ok(result)
    }

    /// Declares an activation filled with `scalar`, which later steps may overwrite.
    pub fn fill(&mut self, scalar: Tensor, storage: Storage, layout: Layout) -> Result<View> {
        let result = self.reserve(Region::Arena, storage, layout)?;
        let scalar = self.literal(scalar)?;
        self.copy(&scalar, &result)?;
        self.plan.buffers[result.buffer].starts_with_fill = true;
        Ok(result)
    }

    /// Reshapes `view`, with a copy only if strides cannot express the new shape.
    pub fn reshape(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        if let Some(layout) = view.layout.reshape(shape) {
            return Ok(view.with(layout));
        }
        let dense = self.relayout(view, Layout::dense(view.shape()), view.storage.writable())?;
        Ok(dense.with(Layout::dense(shape)))
    }

    /// Returns `view` as aligned rows (see [`Kernel`]) of `shape`, which has the same last axis. Copies only if needed.
    pub fn aligned_rows(&mut self, view: &View, shape: &[usize]) -> Result<View> {
        self.aligned_rows_in(self.config.storage, view, shape)
    }

    /// Like [`Self::aligned_rows`], in `storage` instead of the node's own.
    pub fn aligned_rows_in(&mut self, storage: Storage, view: &View, shape: &[usize]) -> Result<View> {
        let is_usable = view.storage == storage && !self.plan.is_uploaded(view);
        match view.layout.reshape(shape).map(|layout| view.with(layout)) {
            Some(reshaped) if is_usable && self.has_aligned_rows(&reshaped) => Ok(reshaped),
            _ => self.contiguous_rows(storage, view, shape),
        }
    }

    /// Like [`Self::aligned_rows_in`], but always a copy, whose only gaps are the padding of each row to whole vectors.
    pub fn contiguous_rows(&mut self, storage: Storage, view: &View, shape: &[usize]) -> Result<View> {
        let copy = self.relayout(view, self.padded_rows(view.shape()), storage)?;
        Ok(copy.with(self.padded_rows(shape)))
    }

    /// The storage in which a matmul reads `view` as its `b`. In an f32 node, a 16-bit weight keeps its storage.
    pub fn gemm_b_storage(&self, view: &View) -> Storage {
        let keeps_storage = self.config.storage == Storage::F32 && self.plan.whole_constant(view).is_some();
        if keeps_storage { view.storage } else { self.config.storage }
    }
}
