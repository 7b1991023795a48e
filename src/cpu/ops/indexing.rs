//! Gather, scatter and `NonZero`: operators that read or write at positions given by data. Every index is checked
//! before any is used.

use super::call::OpCall;
use super::elementwise::{cast, check_divisor};
use super::movement::take;
use crate::cpu::memory::PooledBuffer;
use crate::cpu::number::{Number, with_number};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, resolve_index};
use crate::tensor::{DType, Layout, QuantizedMatrix};

/// The blocks of a row-major tensor that a gather reads or a scatter writes.
struct BlockIndices {
    blocks: PooledBuffer<i64>,
    /// The elements in a block.
    len: usize,
}

/// Maps each group of `depth` indices in input 1 to a block. `block` gets the group's number and its indices.
fn resolve_blocks(
    call: &OpCall,
    depth: usize,
    mut block: impl FnMut(usize, &[i64]) -> Result<usize>,
) -> Result<PooledBuffer<i64>> {
    let indices = cast(call.cx, call.input(1)?, DType::I64)?.dense(call.cx)?;
    let mut blocks = call.cx.allocate(&[indices.len() / depth])?;
    for (number, group) in indices.span()?.chunks_exact(depth).enumerate() {
        blocks[number] = block(number, group)? as i64;
    }
    Ok(blocks)
}

impl BlockIndices {
    /// For `GatherElements` and `ScatterElements`: an index replaces only the element's own position along `axis`.
    fn of_elements(call: &OpCall, axis: usize) -> Result<Self> {
        let x = Layout::dense(call.input(0)?.shape());
        let mut others = Layout { shape: call.input(1)?.shape().to_vec(), ..x.clone() };
        others.strides[axis] = 0;
        let mut others = others.positions();
        let element = |_, index: &[i64]| {
            Ok(others.next().unwrap_or(0) + resolve_index(index[0], x.shape[axis])? * x.strides[axis])
        };
        Ok(Self { blocks: resolve_blocks(call, 1, element)?, len: 1 })
    }

    /// For `GatherNd` and `ScatterNd`: each row of indices names a position on the axes that follow the batch axes.
    fn of_rows(call: &OpCall, batch_axes: usize) -> Result<Self> {
        let x = call.input(0)?.shape();
        let indices = call.input(1)?.shape();
        let depth = indices[indices.len() - 1];
        let (indexed, trailing) = x[batch_axes..].split_at(depth);
        let per_batch: usize = indices[batch_axes..indices.len() - 1].iter().product();
        let blocks = resolve_blocks(call, depth, |number, row| {
            let mut positions = row.iter().zip(indexed);
            positions
                .try_fold(number / per_batch, |block, (&index, &size)| Ok(block * size + resolve_index(index, size)?))
        })?;
        Ok(Self { blocks, len: trailing.iter().product() })
    }

    fn gather(&self, call: &OpCall) -> Result<CpuValue> {
        let cx = call.cx;
        let x = call.input(0)?;
        let x = x.dense(cx)?.reshape(cx, &[x.len() / self.len, self.len])?;
        let blocks = &self.blocks[..];
        take(cx, &x, 0, blocks.len(), None, &|pick| Some(blocks[pick] as usize))?.reshape(cx, call.shape)
    }

    /// Applies the updates in the order of the indices, so of two updates to one place the later one stays.
    fn scatter(&self, call: &OpCall, combine: Option<Binary>) -> Result<CpuValue> {
        let cx = call.cx;
        let x = call.input(0)?.dense(call.cx)?;
        let updates = call.input(2)?.dense(cx)?;
        check_divisor(cx, combine, &updates)?;
        with_number!(x.dtype, T => {
            let mut out = cx.allocate::<T>(call.shape)?;
            out.copy_from_slice(x.span()?);
            for (&block, updates) in self.blocks.iter().zip(updates.span::<T>()?.chunks_exact(self.len)) {
                for (out, &update) in out[block as usize * self.len..].iter_mut().zip(updates) {
                    *out = combine.map_or(update, |function| out.combine(function, update));
                }
            }
            Ok(CpuValue::new(out, Layout::dense(call.shape)))
        })
    }
}

pub fn gather(call: &OpCall, axis: usize) -> Result<CpuValue> {
    let x = call.input(0)?;
    let picked = match resolve_blocks(call, 1, |_, index| resolve_index(index[0], x.shape()[axis]))?[..] {
        [only] => x.slice(axis, only as usize, 1),
        ref positions => take(call.cx, x, axis, positions.len(), None, &|pick| Some(positions[pick] as usize))?,
    };
    picked.reshape(call.cx, call.shape)
}

/// Looks up rows of a quantised `table`, and decodes only those.
pub fn gather_quantized(call: &OpCall, table: &QuantizedMatrix) -> Result<CpuValue> {
    let format = &table.format;
    let rows = resolve_blocks(call, 1, |_, index| resolve_index(index[0], format.rows))?;
    call.cx.build(Layout::dense(call.shape), format.depth, 2, &|first, out: &mut [f32]| {
        let mut scratch = format.empty_row();
        for (&row, out) in rows[first..].iter().zip(out.chunks_mut(format.depth)) {
            table.decode_row(row as usize, &mut scratch, out);
        }
        Ok(())
    })
}

pub fn gather_elements(call: &OpCall, axis: usize) -> Result<CpuValue> {
    BlockIndices::of_elements(call, axis)?.gather(call)
}

pub fn gather_nd(call: &OpCall, batch_axes: usize) -> Result<CpuValue> {
    BlockIndices::of_rows(call, batch_axes)?.gather(call)
}

pub fn scatter_elements(call: &OpCall, axis: usize, combine: Option<Binary>) -> Result<CpuValue> {
    BlockIndices::of_elements(call, axis)?.scatter(call, combine)
}

pub fn scatter_nd(call: &OpCall, combine: Option<Binary>) -> Result<CpuValue> {
    BlockIndices::of_rows(call, 0)?.scatter(call, combine)
}

pub fn non_zero(call: &OpCall) -> Result<CpuValue> {
    let cx = call.cx;
    let x = call.input(0)?;
    let flags = cast(cx, x, DType::Bool)?.dense(cx)?;
    let set = flags.span::<bool>()?.iter().enumerate().filter(|(_, flag)| **flag).map(|(element, _)| element);
    let shape = [x.rank(), set.clone().count()];
    let mut indices = cx.allocate::<i64>(&shape)?;
    for (row, (size, stride)) in indices.chunks_mut(shape[1].max(1)).zip(Layout::dense(x.shape()).axes()) {
        row.iter_mut().zip(set.clone()).for_each(|(index, element)| *index = (element / stride % size) as i64);
    }
    Ok(CpuValue::new(indices, Layout::dense(&shape)))
}
