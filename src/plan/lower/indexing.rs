//! Operators that look elements up: the gathers, and resizing by tables made here.

use crate::error::{Result, ensure};
use crate::graph::{Binary, Resampling, Taps};
use crate::plan::builder::{Builder, merge_axes, too_many_axes};
use crate::plan::{Function, Kernel, View};
use crate::tensor::{DType, Layout, Tensor};

/// The most positions that a table of indices made while planning may have.
const LONGEST_TABLE: usize = 1 << 24;

impl Builder {
    pub(super) fn gather(&mut self, x: &View, axis: usize, indices: &View) -> Result<View> {
        let count = indices.layout.rank();
        let mut others = x.layout.clone();
        others.shape.splice(axis..=axis, indices.shape().iter().copied());
        others.strides.splice(axis..=axis, vec![0; count]);
        let indices = indices.with(align(&indices.layout, x.layout.rank() - axis - 1));
        // The new axes nest where the old one did.
        let renumber = |old: usize| match old {
            _ if old < axis => old..old + 1,
            _ if old == axis => axis..axis + count,
            _ => old + count - 1..old + count,
        };
        let order: Vec<_> = x.layout.order().into_iter().flat_map(renumber).collect();
        self.look_up(Kernel::Gather, x, axis, others, &order, &[(&indices, None)])
    }

    pub(super) fn gather_elements(&mut self, x: &View, axis: usize, indices: &View) -> Result<View> {
        let mut others = Layout { shape: indices.shape().to_vec(), ..x.layout.clone() };
        others.strides[axis] = 0;
        self.look_up(Kernel::Gather, x, axis, others, &indices.layout.order(), &[(indices, None)])
    }

    pub(super) fn gather_nd(&mut self, x: &View, batch_axes: usize, indices: &View) -> Result<View> {
        let (indexed, inner) = x.shape().split_at(batch_axes + indices.shape()[indices.layout.rank() - 1]);
        let flat = self.flat_indices(x.shape(), batch_axes, indices)?;
        let rows = self.reshape(x, &[&[indexed.iter().product()], inner].concat())?;
        self.gather(&rows, 0, &flat)
    }

    /// Turns each tuple of indices into the row-major number of the block of `shape` that it names.
    pub(super) fn flat_indices(&mut self, shape: &[usize], batch_axes: usize, indices: &View) -> Result<View> {
        let last = indices.layout.rank() - 1;
        let indexed = &shape[..batch_axes + indices.shape()[last]];
        let strides = Layout::dense(indexed).strides;
        let [batches, batch_size] =
            [&indexed[..batch_axes], &indexed[batch_axes..]].map(|it| it.iter().product::<usize>());
        let starts = self.table((0..batches).map(|batch| (batch * batch_size) as i64))?;
        let mut flat = starts.with(align(&Layout::dense(&indexed[..batch_axes]), last - batch_axes));
        for axis in batch_axes..indexed.len() {
            let index = self.reshape(&indices.slice(last, axis - batch_axes, 1), &indices.shape()[..last])?;
            let term = self.multiples(&index, indexed[axis], strides[axis])?;
            flat = self.pointwise(Function::Binary(Binary::Add), DType::I32, &[&term, &flat])?;
        }
        Ok(flat)
    }

    /// `stride` times each index into an axis of `size`. Looking that up in a table also checks its range.
    pub(super) fn multiples(&mut self, indices: &View, size: usize, stride: usize) -> Result<View> {
        let multiples = self.table((0..size).map(|index| (index * stride) as i64))?;
        self.gather(&multiples, 0, indices)
    }

    /// Gathers `indices`, which are known to be in range, along `axis`.
    pub(super) fn take(&mut self, x: &View, axis: usize, indices: impl Iterator<Item = i64>) -> Result<View> {
        let indices = self.table(indices)?;
        let checks = self.checks;
        self.gather(x, axis, &indices).inspect(|_| self.checks = checks)
    }

    /// One axis at a time, since every filter is separable.
    pub(super) fn resize(
        &mut self,
        x: &View,
        how: Resampling,
        scales: Option<&Tensor>,
        shape: &[usize],
    ) -> Result<View> {
        let scales = scales.map(Tensor::as_slice::<f32>).transpose()?;
        let mut x = x.clone();
        for (axis, &size) in shape.iter().enumerate() {
            let scale = scales.and_then(|scales| scales.get(axis).copied());
            let Some(Taps { width, sources, weights }) = how.taps(x.shape()[axis], size, scale)? else { continue };
            let sources = sources.into_iter().map(i64::from);
            if width == 1 {
                x = self.take(&x, axis, sources)?;
                continue;
            }
            x = self.resample(&x, axis, width, sources, as_f32(&weights))?;
        }
        Ok(x)
    }

    /// A weighted sum along `axis`. Each position of the result has `width` of the `sources` and of the `weights`.
    pub(super) fn resample(
        &mut self,
        x: &View,
        axis: usize,
        width: usize,
        sources: impl Iterator<Item = i64>,
        weights: Tensor,
    ) -> Result<View> {
        let size = weights.len() / width;
        let firsts = align(&Layout { shape: vec![size], strides: vec![width], offset: 0 }, x.layout.rank() - axis - 1);
        let sources = self.table(sources)?;
        let weights = self.literal(weights)?;
        let sources = self.resident(&sources)?.with(firsts.clone());
        let weights = self.resident(&weights)?.with(firsts);
        let mut others = x.layout.clone();
        others.shape[axis] = size;
        others.strides[axis] = 0;
        let tables = [(&sources, Some(width)), (&weights, Some(width))];
        self.look_up(Kernel::Resample, x, axis, others, &x.layout.order(), &tables)
    }

    /// The `entries` are positions in a tensor, and so fit 32 bits.
    pub(super) fn table(&mut self, entries: impl Iterator<Item = i64>) -> Result<View> {
        ensure!(entries.size_hint().0 <= LONGEST_TABLE, Unsupported, "an axis is longer than {LONGEST_TABLE}");
        self.literal(Tensor::vector(entries.map(|entry| entry as i32).collect()))
    }

    /// Emits a kernel that reads `x` at `others` plus an index along `axis`, into a result with its axes in `order`.
    /// The `tables` broadcast to the result; one with a count has that many contiguous entries at each position.
    fn look_up(
        &mut self,
        kernel: Kernel,
        x: &View,
        axis: usize,
        others: Layout,
        order: &[usize],
        tables: &[(&View, Option<usize>)],
    ) -> Result<View> {
        let x = self.resident(x)?;
        let shape = others.shape.clone();
        let result = self.activation(self.storage_for_copies(&[&x]), &shape, order, false)?;
        let mut views = vec![result.clone(), x.with(others)];
        for (table, _) in tables {
            views.push(self.spread(table, &shape)?);
        }
        let mut merged = merge_axes(&views.iter().collect::<Vec<_>>(), order).ok_or_else(too_many_axes)?;
        let hidden = tables.iter().map(|(_, count)| count.map(|count| (count, 1)));
        let hidden = [Some((x.shape()[axis], x.layout.strides[axis]))].into_iter().chain(hidden);
        for (view, hidden) in merged[1..].iter_mut().zip(hidden) {
            view.layout.shape.extend(hidden.map(|axis| axis.0));
            view.layout.strides.extend(hidden.map(|axis| axis.1));
        }
        self.emit_strided(kernel, merged)?;
        Ok(result)
    }
}

/// `layout` followed by `trailing` axes of size 1, so that it broadcasts along earlier axes.
pub fn align(layout: &Layout, trailing: usize) -> Layout {
    let mut aligned = layout.clone();
    aligned.shape.resize(layout.rank() + trailing, 1);
    aligned.strides.resize(layout.rank() + trailing, 0);
    aligned
}

pub fn as_f32(weights: &[f64]) -> Tensor {
    Tensor::vector(weights.iter().map(|&weight| weight as f32).collect())
}
