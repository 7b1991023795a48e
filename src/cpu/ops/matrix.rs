//! Strided views of matrices, which are the operands of a GEMM.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;

use crate::cpu::number::Number;
use crate::cpu::transpose::transpose;
use crate::cpu::value::{CpuValue, matrix_start};
use crate::error::Result;
use crate::tensor::{Encoding, Layout};

/// An element type that GEMMs take.
pub trait GemmElement: Number + Pod {}

impl<T: Number + Pod> GemmElement for T {}

/// Evaluates `$body`, a `Result`, with `$T` naming the [`GemmElement`] type of `$dtype`.
macro_rules! with_gemm_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::number::with_number!($dtype, $T in F32: f32, F64: f64, I32: i32 => $body)
    };
}

pub(super) use with_gemm_element;

#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    /// The buffer, from the matrix's first element on.
    pub data: &'a [T],
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    pub fn dense(data: &'a [T], shape: [usize; 2]) -> Self {
        Self { data, shape, strides: [shape[1], 1] }
    }

    /// Returns a range of the rows (axis 0) or of the columns (axis 1).
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Self {
        self.data = self.data.get(range.start * self.strides[axis]..).unwrap_or_default();
        self.shape[axis] = range.len();
        self
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data, shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]] }
    }
}

impl<'a, T: GemmElement> Matrix<'a, T> {
    /// Reinterprets the matrix, for generic code that has found `T` to be `f32`.
    pub fn floats(self) -> Matrix<'a, f32> {
        Matrix { data: bytemuck::cast_slice(self.data), shape: self.shape, strides: self.strides }
    }
}

impl<'a, T: Copy> Matrix<'a, T> {
    pub fn has_contiguous_rows(&self) -> bool {
        self.shape[1] <= 1 || self.strides[1] == 1
    }

    /// The rows must be contiguous.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.data[row * self.strides[0]..][..self.shape[1]]
    }

    /// Copies the matrix row-major, with `width` elements from one row of `out` to the next.
    pub fn copy_to(self, out: &mut [T], width: usize) {
        let [rows, columns] = self.shape;
        if self.has_contiguous_rows() {
            for (row, out) in out.chunks_mut(width).take(rows).enumerate() {
                out[..columns].copy_from_slice(self.row(row));
            }
            return;
        }
        if self.strides[0] == 1 {
            return transpose(self.data, self.strides[1], self.shape, out, width);
        }
        for column in 0..columns {
            let source = &self.data[column * self.strides[1]..];
            for (row, out) in out[column..].iter_mut().step_by(width).take(rows).enumerate() {
                *out = source[row * self.strides[0]];
            }
        }
    }
}

/// A view of a value `[..., rows, columns]` as a list of matrices.
pub struct MatrixBatch<'a, T> {
    buffer: &'a [T],
    layout: &'a Layout,
}

impl<'a, T: GemmElement> MatrixBatch<'a, T> {
    pub fn new(value: &'a CpuValue) -> Result<Self> {
        Ok(Self { buffer: value.buffer()?, layout: &value.layout })
    }
}

impl<'a> MatrixBatch<'a, f16> {
    /// Returns a view of the bits of `value`, if it is an encoded constant.
    pub fn of_bits(value: &'a CpuValue) -> Option<(Self, Encoding)> {
        let (bits, encoding) = value.encoded_bits()?;
        Some((Self { buffer: bytemuck::cast_slice(bits.as_bytes()), layout: &value.layout }, encoding))
    }
}

impl<'a, T> MatrixBatch<'a, T> {
    pub fn get(&self, number: usize) -> Matrix<'a, T> {
        let Layout { shape, strides, .. } = self.layout;
        let row = self.layout.rank() - 2;
        let data = self.buffer.get(matrix_start(self.layout, number)..).unwrap_or_default();
        Matrix { data, shape: [shape[row], shape[row + 1]], strides: [strides[row], strides[row + 1]] }
    }
}
