//! The epilogue of a GEMM or convolution: bias, residual and activation, applied while the sums are still in cache.

use super::matrix::GemmElement;
use super::unary::apply;
use crate::graph::Unary;

#[derive(Clone, Copy)]
pub struct Epilogue<'a, T> {
    /// One bias for each column.
    pub bias: &'a [T],
    /// A tensor to add, laid out like the output.
    pub residual: Option<&'a [T]>,
    /// The lower and upper bound of an activation that only clamps. They are infinite for any other.
    pub bounds: (T, T),
    /// Any other activation. Only floats have one.
    pub function: Option<Unary>,
}

impl<'a, T: GemmElement> Epilogue<'a, T> {
    pub fn new(bias: &'a [T], residual: Option<&'a [T]>, activation: Option<Unary>) -> Self {
        let (bounds, function) = match activation {
            Some(Unary::Relu) => ((T::default(), T::HIGHEST), None),
            Some(Unary::Clip { min, max }) => ((T::from_float(min), T::from_float(max)), None),
            function => ((T::LOWEST, T::HIGHEST), function),
        };
        Self { bias, residual, bounds, function }
    }

    /// Returns the epilogue for the part of the output that starts at `column`, and at `position` of the whole.
    pub fn starting_at(self, column: usize, position: usize) -> Self {
        Self { bias: &self.bias[column..], residual: self.residual.map(|all| &all[position..]), ..self }
    }

    /// Applies all but `function` in place, to a row that starts at `position`.
    #[inline(always)]
    pub fn finish(&self, sums: &mut [T], position: usize) {
        let (low, high) = self.bounds;
        let terms = sums.iter_mut().zip(self.bias);
        if let Some(residual) = self.residual {
            for ((sum, &bias), &residual) in terms.zip(&residual[position..]) {
                *sum = sum.plus(bias).plus(residual).clamped(low, high);
            }
        } else {
            terms.for_each(|(sum, &bias)| *sum = sum.plus(bias).clamped(low, high));
        }
    }

    /// Reinterprets the epilogue, for generic code that has found `T` to be `f32`.
    pub fn floats(self) -> Epilogue<'a, f32> {
        let bias = bytemuck::cast_slice(self.bias);
        let residual = self.residual.map(bytemuck::cast_slice);
        Epilogue { bias, residual, bounds: (self.bounds.0.cast(), self.bounds.1.cast()), function: self.function }
    }

    /// Applies `function`, the last step, to what has been stored.
    pub fn activate(&self, out: &mut [T]) {
        if let Some(function) = self.function {
            apply(function, bytemuck::cast_slice_mut(out));
        }
    }
}
