//! The left sides of products, which are read a band of rows at a time.

use std::ops::Range;

use super::matrix::{Factor, Matrix, Stack};
use crate::cpu::context::Context;
use crate::cpu::memory::Buffer;
use crate::error::Result;

/// A list of matrices of one shape.
pub trait Left<T>: Sync {
    /// Some rows of a matrix, each contiguous, if they lie in memory so.
    fn view(&self, matrix: usize, rows: Range<usize>) -> Option<Matrix<'_, T>>;

    /// Copies them row-major.
    fn gather(&self, matrix: usize, rows: Range<usize>, out: &mut [T]);
}

impl<T: Factor> Left<T> for Matrix<'_, T> {
    fn view(&self, _: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        self.has_contiguous_rows().then(|| self.narrow(0, rows))
    }

    fn gather(&self, _: usize, rows: Range<usize>, out: &mut [T]) {
        self.narrow(0, rows).copy_to(out, self.shape[1]);
    }
}

impl<T: Factor> Left<T> for Stack<'_, T> {
    fn view(&self, matrix: usize, rows: Range<usize>) -> Option<Matrix<'_, T>> {
        Some(self.get(matrix).narrow(0, rows)).filter(Matrix::has_contiguous_rows)
    }

    fn gather(&self, matrix: usize, rows: Range<usize>, out: &mut [T]) {
        self.get(matrix).gather(0, rows, out);
    }
}

/// One thread's way to the bands of a left side. It gathers a band once, however many jobs in a row need it.
pub struct Bands<'a, T: Factor> {
    left: &'a dyn Left<T>,
    /// That of the tallest band.
    shape: [usize; 2],
    scratch: Option<Buffer<T>>,
    /// The matrix and the rows in `scratch`.
    gathered: Option<(usize, Range<usize>)>,
}

impl<'a, T: Factor> Bands<'a, T> {
    pub fn new(left: &'a dyn Left<T>, shape: [usize; 2]) -> Self {
        Self { left, shape, scratch: None, gathered: None }
    }

    pub fn get(&mut self, cx: Context, matrix: usize, rows: Range<usize>) -> Result<Matrix<'_, T>> {
        if let Some(view) = self.left.view(matrix, rows.clone()) {
            return Ok(view);
        }
        let scratch = self.scratch.take().map_or_else(|| cx.allocate(&self.shape), Ok)?;
        let (scratch, wanted) = (self.scratch.insert(scratch), Some((matrix, rows.clone())));
        if self.gathered != wanted && !scratch.is_empty() {
            self.left.gather(matrix, rows.clone(), scratch);
            self.gathered = wanted;
        }
        Ok(Matrix::dense(scratch, [rows.len(), self.shape[1]]))
    }
}
