//! The gather operators, and the index tables that other operators build on.

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Binary, resolve_index};
use crate::plan::axes::{merge_axes, too_many_axes, with_trailing_axes};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Kernel, View};
use crate::tensor::{DType, Layout, Tensor};

/// The most entries in a table of indices that the planner makes.
const MAX_TABLE_LENGTH: usize = 1 << 24;
/// A larger constant stays on the device, and may have been stripped of its elements on the host.
const MAX_HOST_INDICES: usize = 1 << 10;

impl NodeBuilder<'_> {
    pub(super) fn gather(&mut self, x: &View, axis: usize, indices: &View) -> Result<View> {
        let count = indices.layout.rank();
        let mut unindexed = x.layout.clone();
        unindexed.shape.splice(axis..=axis, indices.shape().iter().copied());
        unindexed.strides.splice(axis..=axis, vec![0; count]);
        let indices = indices.with(with_trailing_axes(&indices.layout, x.layout.rank() - axis - 1));
        // The axes of the indices take the place of the gathered axis in memory order.
        let renumber = |old: usize| match old {
            _ if old < axis => old..old + 1,
            _ if old == axis => axis..axis + count,
            _ => old + count - 1..old + count,
        };
        let order: Vec<_> = x.layout.order().into_iter().flat_map(renumber).collect_small();
        self.emit_lookup(Kernel::Gather, x, axis, unindexed, &order, &[&indices], None)
    }

    pub(super) fn gather_elements(&mut self, x: &View, axis: usize, indices: &View) -> Result<View> {
        let mut unindexed = Layout { shape: indices.shape().to_vec(), ..x.layout.clone() };
        unindexed.strides[axis] = 0;
        self.emit_lookup(Kernel::Gather, x, axis, unindexed, &indices.layout.order(), &[indices], None)
    }

    /// `known` holds the indices, if the planner has them.
    pub(super) fn gather_nd(
        &mut self,
        x: &View,
        batch_axes: usize,
        indices: &View,
        known: Option<&Tensor>,
    ) -> Result<View> {
        let (indexed, inner) = x.shape().split_at(batch_axes + indices.shape()[indices.layout.rank() - 1]);
        let flat = match known.filter(|known| self.plan.is_uploaded(indices) || known.len() <= MAX_HOST_INDICES) {
            Some(known) => self.literal(known_flat_indices(indexed, batch_axes, known)?)?,
            None => self.flat_indices(x.shape(), batch_axes, indices)?,
        };
        let rows = self.reshape(x, &[&[indexed.iter().product()], inner].concat())?;
        self.gather(&rows, 0, &flat)
    }

    /// Turns each tuple of indices into the row-major number of the sub-tensor of `shape` that it selects.
    pub(super) fn flat_indices(&mut self, shape: &[usize], batch_axes: usize, indices: &View) -> Result<View> {
        let last = indices.layout.rank() - 1;
        let indexed = &shape[..batch_axes + indices.shape()[last]];
        let strides = Layout::dense(indexed).strides;
        let batches: usize = indexed[..batch_axes].iter().product();
        let batch_size: usize = indexed[batch_axes..].iter().product();
        let starts = self.index_table(&mut (0..batches).map(|batch| (batch * batch_size) as i64))?;
        let mut flat = starts.with(with_trailing_axes(&Layout::dense(&indexed[..batch_axes]), last - batch_axes));
        for axis in batch_axes..indexed.len() {
            let index = self.reshape(&indices.slice(last, axis - batch_axes, 1), &indices.shape()[..last])?;
            let term = self.scaled_indices(&index, indexed[axis], strides[axis])?;
            flat = self.elementwise(ElementwiseOp::Binary(Binary::Add), DType::I32, &[&term, &flat])?;
        }
        Ok(flat)
    }

    /// Multiplies indices into an axis of `size` by `stride`. Doing so by a table lookup also checks their range.
    pub(super) fn scaled_indices(&mut self, indices: &View, size: usize, stride: usize) -> Result<View> {
        let table = self.index_table(&mut (0..size).map(|index| (index * stride) as i64))?;
        self.gather(&table, 0, indices)
    }

    /// Gathers `indices`, which are known to be in range, along `axis`.
    pub(super) fn take(&mut self, x: &View, axis: usize, indices: &mut dyn Iterator<Item = i64>) -> Result<View> {
        let indices = self.index_table(indices)?;
        let fallible_steps = self.plan.fallible_steps;
        let result = self.gather(x, axis, &indices)?;
        // This gather cannot fail, so it does not keep an `If` from running both its branches.
        self.plan.fallible_steps = fallible_steps;
        Ok(result)
    }

    /// Makes a literal of `entries`. They are positions in a tensor, and so fit in 32 bits.
    pub(super) fn index_table(&mut self, entries: &mut dyn Iterator<Item = i64>) -> Result<View> {
        ensure!(entries.size_hint().0 <= MAX_TABLE_LENGTH, Unsupported, "an axis is longer than {MAX_TABLE_LENGTH}");
        self.literal(Tensor::vector(entries.map(|entry| entry as i32).collect()))
    }

    /// Emits a kernel that reads `x` at the position given by `unindexed` plus an index along `axis`. The result's axes
    /// are nested in `order`. The `tables` broadcast to the result's shape. With `taps`, each table has that many
    /// contiguous entries for each position.
    #[allow(clippy::too_many_arguments)]
    pub(super) fn emit_lookup(
        &mut self,
        kernel: Kernel,
        x: &View,
        axis: usize,
        unindexed: Layout,
        order: &[usize],
        tables: &[&View],
        taps: Option<usize>,
    ) -> Result<View> {
        let x = self.in_device_memory(x)?;
        let shape = unindexed.shape.clone();
        let result = self.activation(self.storage_for_copies(&[&x]), &shape, order, false)?;
        let mut views = vec![result.clone(), x.with(unindexed)];
        for table in tables {
            views.push(self.broadcast(table, &shape)?);
        }
        let merged = merge_axes(&views.iter().collect_small::<Vec<_>>(), order, kernel.parameter_words());
        let mut merged = merged.ok_or_else(too_many_axes)?;
        let append_axis = |view: &mut View, size: usize, stride: usize| {
            view.layout.shape.push(size);
            view.layout.strides.push(stride);
        };
        append_axis(&mut merged[1], x.shape()[axis], x.layout.strides[axis]);
        if let Some(taps) = taps {
            for table in &mut merged[2..] {
                append_axis(table, taps, 1);
            }
        }
        self.emit_strided(kernel, merged)?;
        Ok(result)
    }
}

/// Does on the host what [`NodeBuilder::flat_indices`] does. `indexed` has the sizes of the batch and indexed axes.
fn known_flat_indices(indexed: &[usize], batch_axes: usize, indices: &Tensor) -> Result<Tensor> {
    let (batches, sizes) = indexed.split_at(batch_axes);
    let shape = &indices.shape()[..indices.shape().len() - 1];
    let tuples_per_batch = shape.iter().product::<usize>() / batches.iter().product::<usize>();
    let mut flat = Vec::new();
    for (number, tuple) in indices.to_i64s()?.chunks(sizes.len()).enumerate() {
        let mut position = number / tuples_per_batch;
        for (&index, &size) in tuple.iter().zip(sizes) {
            position = position * size + resolve_index(index, size)?;
        }
        flat.push(position as i32);
    }
    Tensor::new(shape, flat)
}
