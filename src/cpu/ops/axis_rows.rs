//! Views a tensor as rows along some of its axes, for operators such as softmax that work on one row at a time.

use crate::cpu::context::OpContext;
use crate::cpu::number::Scalar;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Layout;

type RowKernel<'a, T, O> = &'a (dyn Fn(&[T], &mut [O]) -> Result<()> + Sync);
type BlockKernel<'a> = &'a (dyn Fn(&[f32], &mut [f32]) + Sync);

/// A value with no gaps, and with the chosen axes innermost.
pub struct AxisRows {
    pub value: CpuValue,
    /// How the axes are nested.
    pub order: Vec<usize>,
    /// The elements in a row.
    pub len: usize,
}

/// Moves the `axes` that pass `goes_first` to the front, and otherwise keeps their order.
pub fn partition_axes(axes: &[usize], goes_first: &dyn Fn(usize) -> bool) -> Vec<usize> {
    let mut order = Vec::with_capacity(axes.len());
    for wanted in [true, false] {
        order.extend(axes.iter().filter(|&&axis| goes_first(axis) == wanted));
    }
    order
}

impl AxisRows {
    /// Copies `x` only if `axes` are not innermost already.
    pub fn new(cx: OpContext, x: &CpuValue, axes: &[usize]) -> Result<Self> {
        let order = partition_axes(&x.layout.order(), &|axis| !axes.contains(&axis));
        Ok(Self { value: x.dense_in(cx, &order)?, order, len: axes.iter().map(|&axis| x.shape()[axis]).product() })
    }

    /// Builds a value of `shape`, in which `f` makes `out_len` elements from each row.
    pub fn map<T: Scalar, O: Scalar>(
        &self,
        cx: OpContext,
        shape: &[usize],
        out_len: usize,
        f: RowKernel<T, O>,
    ) -> Result<CpuValue> {
        let rows = self.value.span::<T>()?;
        cx.build(Layout::dense_in(shape, &self.order), out_len, self.len / out_len, &|first, out: &mut [O]| {
            for (index, out) in out.chunks_exact_mut(out_len).enumerate() {
                f(&rows[(first + index) * self.len..][..self.len], out)?;
            }
            Ok(())
        })
    }

    /// Builds a value of the same shape, in which `f` fills several whole rows at a time.
    pub fn map_blocks(&self, cx: OpContext, f: BlockKernel) -> Result<CpuValue> {
        let rows = self.value.span()?;
        cx.build(Layout::dense_in(self.value.shape(), &self.order), self.len, 1, &|first, out: &mut [f32]| {
            f(&rows[first * self.len..][..out.len()], out);
            Ok(())
        })
    }

    /// Returns a copy in which `f` has rewritten each row.
    pub fn rewrite<T: Scalar>(&self, cx: OpContext, f: &(dyn Fn(&mut [T]) + Sync)) -> Result<CpuValue> {
        self.map(cx, self.value.shape(), self.len, &|row: &[T], out: &mut [T]| {
            out.copy_from_slice(row);
            f(out);
            Ok(())
        })
    }
}
