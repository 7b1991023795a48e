//! The right operand B of a GEMM, which is usually a layer's weights: as a strided view, or packed for the microkernel.

use std::ops::Range;
use std::sync::Arc;

use super::packing::{PackedLayout, panel_width, pieces};
use super::panel::RhsPanel;
use crate::cpu::context::OpContext;
use crate::cpu::memory::{CACHE_LINE, try_filled};
use crate::cpu::ops::matrix::{GemmElement, MatrixBatch};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::{DType, QuantizedMatrix};

/// Packing pads a matrix to whole vectors, which would multiply the size of a narrower one.
pub const MIN_PACKED_COLUMNS: usize = 4;

/// A list of matrices of one shape.
#[derive(Clone)]
pub enum Rhs {
    /// A view of shape `[..., K, N]`.
    Plain(CpuValue),
    /// Matrices of `len` elements each in the [`PackedLayout`]. The first begins at `start`, on a cache line.
    Packed { values: Arc<Vec<f32>>, start: usize, k: usize, len: usize },
    /// One matrix, with a row for each column of B. Those begin at `first_row`, which starts a panel.
    Quantized { matrix: QuantizedMatrix, first_row: usize },
}

impl Rhs {
    /// Packs `matrices`, of shape `[..., K, N]`, if that is worth doing.
    pub fn pack(cx: OpContext, matrices: CpuValue) -> Result<Self> {
        let k = matrices.shape()[matrices.rank() - 2];
        let columns = matrices.shape()[matrices.rank() - 1];
        if matrices.dtype != DType::F32 || matrices.len() == 0 || columns < MIN_PACKED_COLUMNS {
            return Ok(Self::Plain(matrices));
        }
        let packing = PackedLayout::of_this_processor();
        let count = matrices.len() / (k * columns);
        let len = packing.len([k, columns]);
        let slack = CACHE_LINE / size_of::<f32>();
        let mut values = try_filled(count.saturating_mul(len).saturating_add(slack), 0.0)?;
        let start = values.as_ptr().align_offset(CACHE_LINE).min(slack);
        let width = panel_width(k, columns);
        let panels = values[start..].chunks_exact_mut(len).take(count).enumerate().flat_map(|(matrix, out)| {
            out.chunks_mut(packing.len([k, width])).zip(pieces(columns, width)).map(move |panel| (matrix, panel))
        });
        cx.parallel_for(panels, &|panels| {
            for (matrix, (out, columns)) in panels {
                match MatrixBatch::of_bits(&matrices) {
                    Some((bits, encoding)) => packing.pack_encoded(bits.get(matrix).slice(1, columns), encoding, out),
                    None => packing.pack(MatrixBatch::<f32>::new(&matrices)?.get(matrix).slice(1, columns), out),
                }
            }
            Ok(())
        })?;
        Ok(Self::Packed { values: values.into(), start, k, len })
    }

    /// Returns the panel that the given `columns` of one matrix make up.
    pub fn panel<T: GemmElement>(&self, matrix: usize, columns: Range<usize>) -> Result<RhsPanel<'_, T>> {
        Ok(match self {
            Self::Plain(matrices) => match MatrixBatch::of_bits(matrices).filter(|_| matrices.len() > 0) {
                Some((bits, encoding)) => RhsPanel::Encoded(bits.get(matrix).slice(1, columns), encoding),
                None => RhsPanel::Plain(MatrixBatch::new(matrices)?.get(matrix).slice(1, columns)),
            },
            Self::Packed { values, start, k, len } => {
                RhsPanel::Packed(&values[start + matrix * len + columns.start * k..])
            }
            Self::Quantized { matrix, first_row } => RhsPanel::Quantized(matrix, first_row + columns.start),
        })
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(matrices) => matrices.own_bytes(),
            Self::Packed { values, .. } => size_of_val(&values[..]),
            Self::Quantized { .. } => 0,
        }
    }
}
