//! Bias, residual and activation, applied to sums while they are still in cache.

use rten_simd::Isa;
use rten_simd::ops::{BitOps, NumOps};

use super::Call;
use super::elementwise::binary;
use super::matrix::Factor;
use super::unary::{apply, unary};
use crate::cpu::memory::filled;
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{Binary, Unary};

#[derive(Clone, Copy)]
pub struct Epilogue<'a, T> {
    /// One for each column.
    pub bias: &'a [T],
    /// Laid out like the output.
    pub residual: Option<&'a [T]>,
    /// The activation, if it only clamps. Otherwise no bounds at all.
    pub bounds: (T, T),
    /// Any other activation. Only floats have one.
    pub function: Option<Unary>,
}

impl<'a, T: Factor> Epilogue<'a, T> {
    pub fn new(bias: &'a [T], residual: Option<&'a [T]>, activation: Option<Unary>) -> Self {
        let (bounds, function) = match activation {
            Some(Unary::Relu) => ((T::default(), T::HIGHEST), None),
            Some(Unary::Clip { min, max }) => ((T::from_float(min), T::from_float(max)), None),
            function => ((T::LOWEST, T::HIGHEST), function),
        };
        Self { bias, residual, bounds, function }
    }

    /// For the part of the output that starts at `column`, and at `position` of the whole.
    pub fn from(self, column: usize, position: usize) -> Self {
        Self { bias: &self.bias[column..], residual: self.residual.map(|all| &all[position..]), ..self }
    }

    /// All but `function`, in place, for a row that starts at `position`.
    #[inline(always)]
    pub fn finish(&self, sums: &mut [T], position: usize) {
        let (low, high) = self.bounds;
        let terms = sums.iter_mut().zip(self.bias);
        if let Some(residual) = self.residual {
            for ((sum, &bias), &residual) in terms.zip(&residual[position..]) {
                *sum = sum.plus(bias).plus(residual).bounded(low, high);
            }
        } else {
            terms.for_each(|(sum, &bias)| *sum = sum.plus(bias).bounded(low, high));
        }
    }

    /// For generic code that has found `T` to be `f32`.
    pub fn floats(self) -> Epilogue<'a, f32> {
        let bias = bytemuck::cast_slice(self.bias);
        let residual = self.residual.map(bytemuck::cast_slice);
        Epilogue { bias, residual, bounds: (self.bounds.0.cast(), self.bounds.1.cast()), function: self.function }
    }

    /// The rest, on what has been stored.
    pub fn activate(&self, out: &mut [T]) {
        if let Some(function) = self.function {
            apply(function, bytemuck::cast_slice_mut(out));
        }
    }
}

/// [`Number::bounded`](crate::cpu::number::Number::bounded) for a vector.
#[inline(always)]
pub fn bounded<I: Isa>(isa: I, x: I::F32, (low, high): (f32, f32)) -> I::F32 {
    let ops = isa.f32();
    let low = ops.splat(low);
    let high = ops.splat(high);
    if ops.len() > 4 {
        // AVX passes NaN through if it is the second operand. The portable `min` and `max` drop it.
        return ops.min(high, ops.max(low, x));
    }
    let raised = ops.select(low, x, ops.lt(x, low));
    ops.select(high, raised, ops.lt(high, raised))
}

/// The shape of a product, and how its kernel lays it out.
pub struct Output<'a> {
    pub shape: &'a [usize],
    pub order: &'a [usize],
    pub columns: usize,
    pub takes_residual: bool,
}

/// Runs `kernel` with as much of the call's epilogue (inputs 2 and 3) as it can take, and does the rest afterwards.
pub fn with_epilogue<T: Factor>(
    call: &Call,
    output: &Output,
    activation: Option<Unary>,
    kernel: impl FnOnce(&Epilogue<T>) -> Result<Value>,
) -> Result<Value> {
    let cx = call.cx;
    let bias = call.optional(2).map(|bias| bias.broadcast(&[output.columns])?.dense(cx)).transpose()?;
    let zeros = filled(if bias.is_some() { 0 } else { output.columns }, T::default())?;
    let bias = bias.as_ref().map_or(Ok(&zeros[..]), Value::span)?;

    let fits = output.shape == call.shape && (output.takes_residual || call.optional(3).is_none());
    if fits {
        let residual = call.optional(3).map(|r| r.broadcast(output.shape)?.dense_in(cx, output.order)).transpose()?;
        return kernel(&Epilogue::new(bias, residual.as_ref().map(Value::span).transpose()?, activation));
    }
    let mut out = kernel(&Epilogue::new(bias, None, None))?;
    if let Some(residual) = call.optional(3) {
        out = binary(cx, Binary::Add, &out, residual, call.shape)?;
    }
    activation.map_or(Ok(out.clone()), |function| unary(cx, function, &out))
}
