//! The left operand A of a GEMM, which is read a band of rows at a time and need not exist in memory.

use std::ops::Range;

use crate::cpu::context::OpContext;
use crate::cpu::memory::PooledBuffer;
use crate::cpu::ops::matrix::{GemmElement, Matrix, MatrixBatch};
use crate::error::Result;

/// Writes some rows of the matrix with the given index, row-major. A reader serves one thread, and may cache its work.
pub type RowReader<'a, T> = Box<dyn FnMut(usize, Range<usize>, &mut [T]) -> Result<()> + 'a>;

/// A list of matrices of one shape, which need not lie in memory.
pub trait Lhs<T>: Sync {
    /// Returns a view of some rows of a matrix, if each of them is contiguous in memory.
    fn view(&self, _matrix: usize, _rows: Range<usize>) -> Option<Matrix<'_, T>> {
        None
    }

    fn row_reader<'a>(&'a self, cx: OpContext<'a>) -> Result<RowReader<'a, T>>;
}

impl<T: GemmElement> Lhs<T> for Matrix<'_, T> {
    fn view(&self, _: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        self.has_contiguous_rows().then(|| self.slice(0, rows))
    }

    fn row_reader<'a>(&'a self, _: OpContext<'a>) -> Result<RowReader<'a, T>> {
        infallible_reader(|_, rows, out| self.slice(0, rows).copy_to(out, self.shape[1]))
    }
}

impl<T: GemmElement> Lhs<T> for MatrixBatch<'_, T> {
    fn view(&self, matrix: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        Some(self.get(matrix).slice(0, rows)).filter(Matrix::has_contiguous_rows)
    }

    fn row_reader<'a>(&'a self, _: OpContext<'a>) -> Result<RowReader<'a, T>> {
        infallible_reader(|matrix, rows, out| {
            let band = self.get(matrix).slice(0, rows);
            band.copy_to(out, band.shape[1]);
        })
    }
}

/// Wraps a function that cannot fail as a [`RowReader`].
pub fn infallible_reader<'a, T>(mut copy: impl FnMut(usize, Range<usize>, &mut [T]) + 'a) -> Result<RowReader<'a, T>> {
    Ok(Box::new(move |matrix, rows, out| {
        copy(matrix, rows, out);
        Ok(())
    }))
}

/// One thread's access to the bands of A. A band that must be copied is copied once for consecutive jobs that need it.
pub struct BandReader<'a, T: GemmElement> {
    cx: OpContext<'a>,
    lhs: &'a dyn Lhs<T>,
    /// The shape of the tallest band.
    shape: [usize; 2],
    /// The reader and its buffer, created when the first band must be copied.
    reader: Option<(RowReader<'a, T>, PooledBuffer<T>)>,
    /// The matrix and the rows that the buffer holds.
    buffered: Option<(usize, Range<usize>)>,
}

impl<'a, T: GemmElement> BandReader<'a, T> {
    pub fn new(cx: OpContext<'a>, lhs: &'a dyn Lhs<T>, shape: [usize; 2]) -> Self {
        Self { cx, lhs, shape, reader: None, buffered: None }
    }

    pub fn get(&mut self, matrix: usize, rows: Range<usize>) -> Result<Matrix<'_, T>> {
        if let Some(view) = self.lhs.view(matrix, rows.clone()) {
            return Ok(view);
        }
        let (read, scratch) = match &mut self.reader {
            Some(reader) => reader,
            none => none.insert((self.lhs.row_reader(self.cx)?, self.cx.allocate(&self.shape)?)),
        };
        let band = &mut scratch[..rows.len() * self.shape[1]];
        let wanted = Some((matrix, rows.clone()));
        if self.buffered != wanted && !band.is_empty() {
            read(matrix, rows.clone(), band)?;
            self.buffered = wanted;
        }
        Ok(Matrix::dense(band, [rows.len(), self.shape[1]]))
    }
}
