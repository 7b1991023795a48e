//! Parallel loops that build a new tensor: in chunks of its memory, or elementwise from strided inputs.

use super::codes::{decode, value_of};
use super::context::OpContext;
use super::number::Scalar;
use super::simd::prefetch;
use super::value::CpuValue;
use crate::error::Result;
use crate::graph::Quantization;
use crate::tensor::Layout;

/// The grain size: how many elements of a simple loop make one job. They take a few microseconds, and fit in L1.
pub const GRAIN: usize = 8192;

/// Evenly spaced elements of a buffer.
#[derive(Clone, Copy, Default)]
pub struct StridedRun {
    pub start: usize,
    pub stride: usize,
}

impl StridedRun {
    /// A whole buffer, in order.
    pub const DENSE: Self = Self { start: 0, stride: 1 };

    #[inline(always)]
    pub fn at(self, index: usize) -> usize {
        self.start + index * self.stride
    }

    /// Returns `buffer` from this run's first element on.
    #[inline]
    pub fn tail<T>(self, buffer: &[T]) -> &[T] {
        &buffer[self.start..]
    }

    #[inline]
    pub fn copy<T: Copy>(self, source: &[T], out: &mut [T]) {
        let source = self.tail(source);
        match self.stride {
            0 => out.fill(source[0]),
            1 => out.copy_from_slice(&source[..out.len()]),
            stride => {
                for (index, out) in out.iter_mut().enumerate() {
                    *out = source[index * stride];
                }
            }
        }
    }
}

/// The inner loop of an elementwise operator. This is a trait of its own because there are over a hundred such loops,
/// and a `dyn Fn` would compile two more entry points for each.
pub trait MapKernel<T, const N: usize>: Sync {
    /// Fills a run of output elements, given where the matching elements of each input lie.
    fn fill(&self, out: &mut [T], inputs: [StridedRun; N]);
}

impl<T, const N: usize, F: Fn(&mut [T], [StridedRun; N]) + Sync> MapKernel<T, N> for F {
    fn fill(&self, out: &mut [T], inputs: [StridedRun; N]) {
        self(out, inputs);
    }
}

/// Fills consecutive units of an output, given the index of the first unit.
pub type FillKernel<'a, T> = &'a (dyn Fn(usize, &mut [T]) -> Result<()> + Sync);

impl OpContext<'_> {
    /// Builds a value in `layout`, which has no gaps. `fill` gets units of `unit` elements in memory order, of which
    /// only the last may be short. `cost` is roughly the number of operations for each element.
    pub fn build<T: Scalar>(self, layout: Layout, unit: usize, cost: usize, fill: FillKernel<T>) -> Result<CpuValue> {
        let mut out = self.allocate::<T>(&layout.shape)?;
        if !out.is_empty() {
            let units_per_job = (GRAIN / unit.saturating_mul(cost.max(1))).max(1);
            self.parallel_for(out.chunks_mut(units_per_job * unit).enumerate(), &|jobs| {
                for (index, chunk) in jobs {
                    fill(index * units_per_job, chunk)?;
                }
                Ok(())
            })?;
        }
        Ok(CpuValue::new(out, layout))
    }

    /// Maps `inputs`, which have one shape, elementwise. The result is laid out like the input that is least broadcast.
    pub fn map<T: Scalar, const N: usize>(
        self,
        inputs: [&Layout; N],
        kernel: &dyn MapKernel<T, N>,
    ) -> Result<CpuValue> {
        self.map_in(&order_of_least_broadcast(&inputs), inputs, kernel)
    }

    /// Maps `inputs`, which have one shape, elementwise. The result has its axes nested in `order`.
    pub fn map_in<T: Scalar, const N: usize>(
        self,
        order: &[usize],
        inputs: [&Layout; N],
        kernel: &dyn MapKernel<T, N>,
    ) -> Result<CpuValue> {
        let coalesced = coalesce_in(order, inputs);
        self.build(Layout::dense_in(&inputs[0].shape, order), 1, 1, &|first, mut out: &mut [T]| {
            let mut cursor = Cursor::<N>::new(&coalesced, first);
            while !out.is_empty() {
                let (row, rest) = out.split_at_mut(cursor.left_in_row().min(out.len()));
                kernel.fill(row, cursor.runs);
                cursor.next_row();
                out = rest;
            }
            Ok(())
        })
    }
}

pub fn order_of_least_broadcast(inputs: &[&Layout]) -> Vec<usize> {
    let least_broadcast = inputs.iter().rev().max_by_key(|layout| layout.distinct_len());
    least_broadcast.map(|layout| layout.order()).unwrap_or_default()
}

fn coalesce_in<const N: usize>(order: &[usize], inputs: [&Layout; N]) -> Vec<Layout> {
    let permuted = inputs.map(|layout| layout.permute(order));
    Layout::coalesce(&permuted.each_ref())
}

/// Reads a strided `F32` value in row-major order, in blocks of any length.
pub struct BlockReader<'a> {
    source: BlockSource<'a>,
    cursor: Cursor<1>,
}

#[derive(Clone, Copy)]
enum BlockSource<'a> {
    Floats(&'a [f32]),
    Codes(&'a [u8], Quantization),
}

impl<'a> BlockReader<'a> {
    /// Starts at the row-major index `element`.
    pub fn new(value: &'a CpuValue, element: usize) -> Result<Self> {
        let source = match value.code_buffer() {
            Some((codes, &[quantization])) => BlockSource::Codes(codes.buffer()?, quantization),
            _ => BlockSource::Floats(value.buffer()?),
        };
        Ok(Self { source, cursor: Cursor::new(std::slice::from_ref(&value.layout), element) })
    }

    /// Returns the next `scratch.len()` elements: in place if they are floats in one row, and otherwise in `scratch`.
    pub fn read<'s>(&mut self, scratch: &'s mut [f32]) -> (&'s [f32], StridedRun)
    where
        'a: 's,
    {
        if let BlockSource::Floats(buffer) = self.source
            && scratch.len() <= self.cursor.left_in_row()
        {
            let [run] = self.cursor.runs;
            self.cursor.advance(scratch.len());
            if run.stride == 1 {
                // The processor's own prefetching does not keep up with blocks of several inputs in turn.
                let next = self.cursor.runs[0].tail(buffer);
                prefetch(&next[..scratch.len().min(next.len())]);
            }
            return (buffer, run);
        }
        let mut rest = &mut *scratch;
        while !rest.is_empty() {
            let row;
            (row, rest) = rest.split_at_mut(self.cursor.left_in_row().min(rest.len()));
            self.source.copy(self.cursor.runs[0], row);
            self.cursor.advance(row.len());
        }
        (scratch, StridedRun::DENSE)
    }
}

impl BlockSource<'_> {
    fn copy(self, run: StridedRun, out: &mut [f32]) {
        match self {
            Self::Floats(buffer) => run.copy(buffer, out),
            Self::Codes(codes, quantization) if run.stride == 1 => decode(quantization, run.tail(codes), out),
            Self::Codes(codes, quantization) => {
                for (index, out) in out.iter_mut().enumerate() {
                    *out = value_of(quantization, codes[run.at(index)]);
                }
            }
        }
    }
}

/// Walks `N` layouts of one shape in step, a row of the last axis at a time.
struct Cursor<const N: usize> {
    /// The innermost axis comes first.
    axes: Vec<CursorAxis<N>>,
    runs: [StridedRun; N],
}

struct CursorAxis<const N: usize> {
    index: usize,
    size: usize,
    strides: [usize; N],
}

impl<const N: usize> Cursor<N> {
    /// Starts at the row-major index `element`.
    fn new(layouts: &[Layout], mut element: usize) -> Self {
        let mut runs = [StridedRun::default(); N];
        for (run, layout) in runs.iter_mut().zip(layouts) {
            *run = StridedRun { start: layout.offset, stride: *layout.strides.last().unwrap_or(&1) };
        }
        let mut axes = Vec::with_capacity(layouts[0].rank());
        for (axis, &size) in layouts[0].shape.iter().enumerate().rev() {
            let index = element % size;
            element /= size;
            let mut strides = [0; N];
            for input in 0..N {
                strides[input] = layouts[input].strides[axis];
                runs[input].start += index * strides[input];
            }
            axes.push(CursorAxis { index, size, strides });
        }
        Self { axes, runs }
    }

    fn left_in_row(&self) -> usize {
        self.axes.first().map_or(1, |axis| axis.size - axis.index)
    }

    /// Moves on by `count` elements, at most to the end of the row.
    fn advance(&mut self, count: usize) {
        if count == self.left_in_row() {
            return self.next_row();
        }
        self.axes[0].index += count;
        self.runs.iter_mut().for_each(|run| run.start += count * run.stride);
    }

    fn next_row(&mut self) {
        for (depth, axis) in self.axes.iter_mut().enumerate() {
            if depth > 0 && axis.index + 1 < axis.size {
                axis.index += 1;
                self.runs.iter_mut().zip(axis.strides).for_each(|(run, stride)| run.start += stride);
                return;
            }
            self.runs.iter_mut().zip(axis.strides).for_each(|(run, stride)| run.start -= axis.index * stride);
            axis.index = 0;
        }
    }
}
