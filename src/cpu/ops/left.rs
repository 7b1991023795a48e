//! The left sides of products, which are read a band of rows at a time.

use std::ops::Range;

use super::matrix::{Factor, Matrix, Stack};
use crate::cpu::context::Context;
use crate::cpu::memory::Buffer;
use crate::error::Result;

/// Writes some rows of one matrix out, row-major. It serves one thread, and may keep what it has worked out.
pub type Gatherer<'a, T> = Box<dyn FnMut(usize, Range<usize>, &mut [T]) -> Result<()> + 'a>;

/// A list of matrices of one shape, which need not lie in memory.
pub trait Left<T>: Sync {
    /// Some rows of a matrix, each contiguous, if they lie in memory so.
    fn view(&self, _matrix: usize, _rows: Range<usize>) -> Option<Matrix<'_, T>> {
        None
    }

    fn gatherer<'a>(&'a self, cx: Context<'a>) -> Result<Gatherer<'a, T>>;
}

impl<T: Factor> Left<T> for Matrix<'_, T> {
    fn view(&self, _: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        self.has_contiguous_rows().then(|| self.narrow(0, rows))
    }

    fn gatherer<'a>(&'a self, _: Context<'a>) -> Result<Gatherer<'a, T>> {
        copier(|_, rows, out| self.narrow(0, rows).copy_to(out, self.shape[1]))
    }
}

impl<T: Factor> Left<T> for Stack<'_, T> {
    fn view(&self, matrix: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        Some(self.get(matrix).narrow(0, rows)).filter(Matrix::has_contiguous_rows)
    }

    fn gatherer<'a>(&'a self, _: Context<'a>) -> Result<Gatherer<'a, T>> {
        copier(|matrix, rows, out| {
            let band = self.get(matrix).narrow(0, rows);
            band.copy_to(out, band.shape[1]);
        })
    }
}

/// A gatherer that cannot fail.
pub fn copier<'a, T>(mut copy: impl FnMut(usize, Range<usize>, &mut [T]) + 'a) -> Result<Gatherer<'a, T>> {
    Ok(Box::new(move |matrix, rows, out| {
        copy(matrix, rows, out);
        Ok(())
    }))
}

/// One thread's way to the bands of a left side. It gathers a band once, however many jobs in a row need it.
pub struct Bands<'a, T: Factor> {
    cx: Context<'a>,
    left: &'a dyn Left<T>,
    /// That of the tallest band.
    shape: [usize; 2],
    /// Made when a band is first gathered.
    means: Option<(Gatherer<'a, T>, Buffer<T>)>,
    /// The matrix and the rows in that buffer.
    gathered: Option<(usize, Range<usize>)>,
}

impl<'a, T: Factor> Bands<'a, T> {
    pub fn new(cx: Context<'a>, left: &'a dyn Left<T>, shape: [usize; 2]) -> Self {
        Self { cx, left, shape, means: None, gathered: None }
    }

    pub fn get(&mut self, matrix: usize, rows: Range<usize>) -> Result<Matrix<'_, T>> {
        if let Some(view) = self.left.view(matrix, rows.clone()) {
            return Ok(view);
        }
        let (gather, scratch) = match &mut self.means {
            Some(means) => means,
            none => none.insert((self.left.gatherer(self.cx)?, self.cx.allocate(&self.shape)?)),
        };
        let band = &mut scratch[..rows.len() * self.shape[1]];
        let wanted = Some((matrix, rows.clone()));
        if self.gathered != wanted && !band.is_empty() {
            gather(matrix, rows.clone(), band)?;
            self.gathered = wanted;
        }
        Ok(Matrix::dense(band, [rows.len(), self.shape[1]]))
    }
}
