//! Slices, concatenation and padding: by strides where possible, and otherwise by copies into parts of one result.

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{PadMode, SliceRange, resolve_index};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Storage, View};
use crate::tensor::Tensor;

impl NodeBuilder<'_> {
    pub(super) fn slice(&mut self, x: &View, ranges: &[SliceRange]) -> Result<View> {
        let mut x = x.clone();
        for (axis, &SliceRange { start, count, step }) in ranges.iter().enumerate() {
            x = if step > 0 || count == 1 {
                x.with(x.layout.slice(axis, start, count, step.unsigned_abs() as usize))
            } else {
                self.take(&x, axis, &mut (0..count as i64).map(|index| start as i64 + index * step))?
            };
        }
        Ok(x)
    }

    /// Selects position `index` of `axis`, and reshapes the result to `shape`.
    pub(super) fn pick(&mut self, x: &View, axis: usize, index: i64, shape: &[usize]) -> Result<View> {
        self.reshape(&x.slice(axis, resolve_index(index, x.shape()[axis])?, 1), shape)
    }

    /// There must be at least one part, and none may be empty.
    pub(super) fn concat(&mut self, parts: &[&View], axis: usize, shape: &[usize]) -> Result<View> {
        let storage = self.storage_for_copies(parts);
        let parts = join_neighbours(parts, axis);
        let largest = parts.iter().rev().max_by_key(|part| part.layout.len()).unwrap_or(&parts[0]);
        if parts.len() == 1 && largest.storage == storage {
            return Ok(largest.clone());
        }
        let result = self.activation_like(storage, shape, largest)?;
        let mut start = 0;
        for part in &parts {
            self.copy(part, &result.slice(axis, start, part.shape()[axis]))?;
            start += part.shape()[axis];
        }
        Ok(result)
    }

    pub(super) fn pad(&mut self, x: &View, mode: PadMode, pads: &[(i64, i64)], value: Option<&View>) -> Result<View> {
        let mut x = x.clone();
        for (axis, &(before, after)) in pads.iter().enumerate() {
            let count = x.shape()[axis] as i64 + before.min(0) + after.min(0);
            ensure!(count > 0, Unsupported, "it crops its whole input away");
            x = x.slice(axis, before.min(0).unsigned_abs() as usize, count as usize);
        }
        let pads: Vec<_> = pads.iter().map(|&(before, after)| (before.max(0), after.max(0))).collect_small();
        if mode == PadMode::Constant {
            return self.pad_constant(&x, &pads, value);
        }
        for (axis, &(before, after)) in pads.iter().enumerate().filter(|(_, pads)| **pads != (0, 0)) {
            let size = x.shape()[axis] as i64;
            let sources = &mut (-before..size + after).map(|index| mode.source(index, size).unwrap_or_default());
            x = self.take(&x, axis, sources)?;
        }
        Ok(x)
    }

    /// Pads with a constant. Each element is written once, so all the copies can run between the same two barriers.
    fn pad_constant(&mut self, x: &View, pads: &[(i64, i64)], value: Option<&View>) -> Result<View> {
        let value = match value {
            Some(value) => self.reshape(value, &[])?,
            None if x.storage.is_float() => self.literal(Tensor::scalar(0.0_f32))?,
            None => self.literal(Tensor::scalar(0_i32))?,
        };
        let shape: Vec<_> =
            x.shape().iter().zip(pads).map(|(size, pads)| size + (pads.0 + pads.1) as usize).collect_small();
        let storage =
            if x.storage.is_float() { self.float_storage([x]) } else { self.storage_for_copies(&[x, &value]) };
        let result = self.activation_like(storage, &shape, x)?;
        let mut inner = result.clone();
        for (axis, &(before, after)) in pads.iter().enumerate() {
            let before = before as usize;
            let size = x.shape()[axis];
            for (start, count) in [(0, before), (before + size, after as usize)] {
                if count > 0 {
                    self.copy(&value, &inner.slice(axis, start, count))?;
                }
            }
            inner = inner.slice(axis, before, size);
        }
        self.copy(x, &inner)?;
        Ok(result)
    }

    pub(super) fn zeros(&mut self, shape: &[usize]) -> Result<View> {
        let zero = self.literal(Tensor::scalar(0.0_f32))?;
        self.broadcast(&zero, shape)
    }

    /// The storage of a result whose elements are copied from `parts`.
    pub(super) fn storage_for_copies(&self, parts: &[&View]) -> Storage {
        match parts[0].storage.is_float() {
            true => self.float_storage(parts.iter().copied()),
            false if parts.iter().any(|part| part.storage == Storage::I64) => Storage::I64,
            false => Storage::I32,
        }
    }
}

/// Joins the `parts` of a concatenation that already follow each other in memory, such as the halves of a split.
fn join_neighbours(parts: &[&View], axis: usize) -> Vec<View> {
    let mut joined: Vec<View> = Vec::new();
    for &part in parts {
        let is_followed = |last: &&mut View| {
            let end = last.layout.offset + last.shape()[axis] * last.layout.strides[axis];
            last.buffer == part.buffer && last.layout.strides == part.layout.strides && end == part.layout.offset
        };
        match joined.last_mut().filter(is_followed) {
            Some(last) => last.layout.shape[axis] += part.shape()[axis],
            None => joined.push(part.clone()),
        }
    }
    joined
}
