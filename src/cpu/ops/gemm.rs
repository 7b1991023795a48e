//! One matrix product on one thread: by rten-gemm for floats on a worker, else by a plain loop, exact for integers.

use std::ops::Range;

use bytemuck::Pod;
use rten_gemm::{GemmExecutor, GemmInputA, GemmInputB, GemmOptions, PackedBMatrix};

use crate::cpu::context::Context;
use crate::cpu::memory::reserved;
use crate::cpu::number::Number;
use crate::cpu::simd::vectorized;
use crate::cpu::value::{Value, matrix_start};
use crate::error::{Result, bail, error};
use crate::tensor::{DType, Layout};

/// An element type that products take.
pub trait Factor: Number + Pod {}

impl<T: Number + Pod> Factor for T {}

/// Evaluates `$body`, a `Result`, with `$T` naming the [`Factor`] type of `$dtype`.
macro_rules! with_factor {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::number::with_number!($dtype, $T in F32: f32, I32: i32 => $body)
    };
}

pub(super) use with_factor;

#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    /// From the first element on.
    pub data: &'a [T],
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl<'a, T> Matrix<'a, T> {
    pub fn dense(data: &'a [T], shape: [usize; 2]) -> Self {
        Self { data, shape, strides: [shape[1], 1] }
    }

    /// A range of the rows (axis 0) or of the columns (axis 1).
    pub fn narrow(mut self, axis: usize, range: Range<usize>) -> Self {
        self.data = self.data.get(range.start * self.strides[axis]..).unwrap_or_default();
        self.shape[axis] = range.len();
        self
    }

    pub fn transposed(self) -> Self {
        Self { data: self.data, shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]] }
    }
}

impl<'a, T: Factor> Matrix<'a, T> {
    fn floats(self) -> Result<rten_tensor::Matrix<'a, f32>> {
        rten_tensor::Matrix::from_slice_with_strides(self.shape, bytemuck::cast_slice(self.data), self.strides)
            .map_err(|cause| error!(Internal, "a matrix does not fit its buffer: {cause}"))
    }
}

/// A value `[..., rows, columns]` as a list of matrices.
pub struct Stack<'a, T> {
    buffer: &'a [T],
    layout: &'a Layout,
}

impl<'a, T: Factor> Stack<'a, T> {
    pub fn new(value: &'a Value) -> Result<Self> {
        Ok(Self { buffer: value.buffer()?, layout: &value.layout })
    }

    pub fn get(&self, number: usize) -> Matrix<'a, T> {
        let (Layout { shape, strides, .. }, row) = (self.layout, self.layout.rank() - 2);
        let data = self.buffer.get(matrix_start(self.layout, number)..).unwrap_or_default();
        Matrix { data, shape: [shape[row], shape[row + 1]], strides: [strides[row], strides[row + 1]] }
    }
}

/// The right side of a product.
#[derive(Clone, Copy)]
pub enum Right<'a, T> {
    Plain(Matrix<'a, T>),
    Packed(&'a PackedBMatrix<f32>),
}

pub struct Gemm {
    /// Absent where rten-gemm may not run, which is off the workers: it asks rayon about the current pool.
    executor: Option<GemmExecutor>,
}

impl Gemm {
    pub fn new<T: Factor>(cx: Context) -> Self {
        Self { executor: Self::takes_packed(cx, T::DTYPE).then(GemmExecutor::new) }
    }

    pub fn takes_packed(cx: Context, dtype: DType) -> bool {
        cx.is_on_worker() && dtype == DType::F32
    }

    /// `b` in the order that the kernel reads it. It must not be empty.
    pub fn pack(b: Matrix<f32>) -> Result<PackedBMatrix<f32>> {
        // rten-gemm aborts if it cannot allocate, so first see that the memory is there.
        drop(std::hint::black_box(reserved::<f32>(b.shape[0].saturating_mul(b.shape[1].next_multiple_of(32)))?));
        Ok(GemmExecutor::<f32>::new().prepack_b(b.floats()?))
    }

    /// `out = a @ b`, where `out` is row-major with no gaps.
    pub fn multiply<T: Factor>(&self, out: &mut [T], a: Matrix<T>, b: Right<T>) -> Result<()> {
        if out.is_empty() || a.shape[1] == 0 {
            out.fill(T::default());
            return Ok(());
        }
        let (executor, b) = match (&self.executor, b) {
            (Some(executor), Right::Plain(b)) => (executor, GemmInputB::Unpacked(b.floats()?)),
            (Some(executor), Right::Packed(b)) => (executor, GemmInputB::Packed(b)),
            (None, Right::Plain(b)) => {
                multiply_plainly(out, a, b);
                return Ok(());
            }
            (None, Right::Packed(_)) => bail!(Internal, "packed weights were used off the workers"),
        };
        let a = GemmInputA::Unpacked(a.floats()?);
        let done = executor.gemm(bytemuck::cast_slice_mut(out), a, b, GemmOptions::default());
        done.map_err(|cause| error!(Internal, "a matrix product failed: {cause}"))
    }
}

/// Adds up rows of `b` if they are contiguous, and otherwise takes a dot product with each column.
fn multiply_plainly<T: Factor>(out: &mut [T], a: Matrix<T>, b: Matrix<T>) {
    let [depth, columns] = b.shape;
    vectorized(
        #[inline(always)]
        || {
            for (row, out) in out.chunks_mut(columns).enumerate() {
                let a = (0..depth).map(|k| a.data[row * a.strides[0] + k * a.strides[1]]).enumerate();
                if b.strides[1] == 1 {
                    out.fill(T::default());
                    for (k, a) in a {
                        for (out, &b) in out.iter_mut().zip(&b.data[k * b.strides[0]..]) {
                            *out = out.plus(a.times(b));
                        }
                    }
                } else {
                    for (column, out) in out.iter_mut().enumerate() {
                        let term = |(k, a): (usize, T)| a.times(b.data[k * b.strides[0] + column * b.strides[1]]);
                        *out = a.clone().map(term).fold(T::default(), T::plus);
                    }
                }
            }
        },
    );
}
