//! The right operand B of a GEMM, which is usually a layer's weights: as a strided view, or packed for the microkernel.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use half::f16;

use super::packing::{PackedLayout, panel_width, pieces};
use super::panel::RhsPanel;
use crate::cpu::context::OpContext;
use crate::cpu::memory::{CACHE_LINE, try_filled};
use crate::cpu::ops::matrix::{GemmElement, MatrixBatch};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::{DType, Encoding, QuantizedMatrix, Tensor};
use crate::weights::Restore;

/// Packing pads a matrix to whole vectors, which would multiply the size of a narrower one.
pub const MIN_PACKED_COLUMNS: usize = 4;

/// Weights of 16 bits stay so if they have this many elements. Smaller ones are decoded once, as they are packed.
const MIN_PACKED_BITS: usize = 1 << 17;

/// A list of matrices of one shape.
#[derive(Clone)]
pub enum Rhs {
    /// A view of shape `[..., K, N]`.
    Plain(CpuValue),
    Packed(PackedMatrices<f32>),
    PackedBits(PackedMatrices<f16>, Encoding),
    /// One matrix, with a row for each column of B. Those begin at `first_row`, which starts a panel.
    Quantized {
        matrix: QuantizedMatrix,
        first_row: usize,
    },
}

/// Matrices of `len` elements each in the [`PackedLayout`]. The first begins at `start`, on a cache line.
#[derive(Clone)]
pub struct PackedMatrices<T> {
    values: Arc<Vec<T>>,
    start: usize,
    shape: [usize; 2],
    len: usize,
}

impl<T: Pod + Send + Sync> PackedMatrices<T> {
    /// `pack` writes the given columns of one matrix.
    fn new(
        cx: OpContext,
        count: usize,
        shape @ [k, columns]: [usize; 2],
        pack: impl Fn(usize, Range<usize>, &mut [T]) -> Result<()> + Sync,
    ) -> Result<Self> {
        let packing = PackedLayout::of_this_processor();
        let len = packing.len(shape);
        let slack = CACHE_LINE / size_of::<T>();
        let mut values = try_filled(count.saturating_mul(len).saturating_add(slack), T::zeroed())?;
        let start = values.as_ptr().align_offset(CACHE_LINE).min(slack);
        let width = panel_width(k, columns);
        let panels = values[start..].chunks_exact_mut(len).take(count).enumerate().flat_map(|(matrix, out)| {
            out.chunks_mut(packing.len([k, width])).zip(pieces(columns, width)).map(move |panel| (matrix, panel))
        });
        cx.parallel_for(panels, &|panels| {
            for (matrix, (out, columns)) in panels {
                pack(matrix, columns, out)?;
            }
            Ok(())
        })?;
        Ok(Self { values: values.into(), start, shape, len })
    }

    /// The panel that starts at `column`, and all that follows it.
    fn panels_from(&self, matrix: usize, column: usize) -> &[T] {
        &self.values[self.start + matrix * self.len + column * self.shape[0]..]
    }

    /// The first matrix, row-major.
    fn unpack(&self) -> Result<Vec<T>> {
        let mut elements = try_filled(self.shape[0] * self.shape[1], T::zeroed())?;
        PackedLayout::of_this_processor().unpack(self.panels_from(0, 0), self.shape, &mut elements);
        Ok(elements)
    }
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
        let encoded = MatrixBatch::of_bits(&matrices);
        if let Some((bits, encoding)) = encoded.as_ref().filter(|_| matrices.len() >= MIN_PACKED_BITS) {
            let pack = |matrix: usize, columns, out: &mut [f16]| {
                packing.pack(bits.get(matrix).slice(1, columns), out);
                Ok(())
            };
            return Ok(Self::PackedBits(PackedMatrices::new(cx, count, [k, columns], pack)?, *encoding));
        }
        let pack = |matrix: usize, columns, out: &mut [f32]| {
            match &encoded {
                Some((bits, encoding)) => packing.pack_encoded(bits.get(matrix).slice(1, columns), *encoding, out),
                None => packing.pack(MatrixBatch::<f32>::new(&matrices)?.get(matrix).slice(1, columns), out),
            }
            Ok(())
        };
        Ok(Self::Packed(PackedMatrices::new(cx, count, [k, columns], pack)?))
    }

    /// If this is all of `source`, packed and in the same encoding, returns the function that makes `source` again.
    pub fn restorer(&self, source: &Tensor) -> Option<Restore> {
        match self.clone() {
            Self::Packed(packed) if source.shape() == packed.shape && !source.is_encoded() => {
                Some(Arc::new(move || Tensor::new(packed.shape, packed.unpack()?)))
            }
            Self::PackedBits(packed, encoding)
                if source.shape() == packed.shape && source.encoding() == Some(encoding) =>
            {
                Some(Arc::new(move || Tensor::new(packed.shape, packed.unpack()?)?.encoded_as(encoding)))
            }
            _ => None,
        }
    }

    /// Returns the panel that the given `columns` of one matrix make up.
    pub fn panel<T: GemmElement>(&self, matrix: usize, columns: Range<usize>) -> Result<RhsPanel<'_, T>> {
        Ok(match self {
            Self::Plain(matrices) => match MatrixBatch::of_bits(matrices).filter(|_| matrices.len() > 0) {
                Some((bits, encoding)) => RhsPanel::Encoded(bits.get(matrix).slice(1, columns), encoding),
                None => RhsPanel::Plain(MatrixBatch::new(matrices)?.get(matrix).slice(1, columns)),
            },
            Self::Packed(packed) => RhsPanel::Packed(packed.panels_from(matrix, columns.start)),
            Self::PackedBits(packed, encoding) => {
                RhsPanel::PackedBits(packed.panels_from(matrix, columns.start), *encoding)
            }
            Self::Quantized { matrix, first_row } => RhsPanel::Quantized(matrix, first_row + columns.start),
        })
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(matrices) => matrices.own_bytes(),
            Self::Packed(packed) => size_of_val(&packed.values[..]),
            Self::PackedBits(packed, _) => size_of_val(&packed.values[..]),
            Self::Quantized { .. } => 0,
        }
    }
}
