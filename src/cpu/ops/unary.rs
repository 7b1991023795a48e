//! Functions of one element. Those that models use as activations are vectorised.

use std::ops::{Add, Mul, Sub};

use rten_simd::ops::NumOps;
use rten_simd::{Isa, SimdUnaryOp};
use rten_vecmath as vecmath;

use super::activation::Activation;
use super::elementwise::each;
use super::matrix::GemmElement;
use super::unary_f64;
use crate::cpu::context::OpContext;
use crate::cpu::loops::StridedRun;
use crate::cpu::number::{Number, Scalar, with_float, with_number};
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::Unary;
use crate::tensor::DType;

pub fn unary(cx: OpContext, function: Unary, x: &CpuValue) -> Result<CpuValue> {
    match (function, x.dtype) {
        (Unary::IsNan, dtype) => with_float!(dtype, T => each(cx, x, T::is_nan)),
        (Unary::Not, _) => each(cx, x, |x: bool| !x),
        (_, DType::F32) => {
            let source = x.buffer::<f32>()?;
            cx.map([&x.layout], &|out: &mut [f32], [run]: [StridedRun; 1]| {
                run.copy(source, out);
                apply(function, out);
            })
        }
        (_, DType::F64) => each(cx, x, |x| unary_f64::unary(function, x)),
        (_, dtype) => with_number!(dtype, T in I64: i64, I32: i32, I8: i8, U8: u8 => {
            each(cx, x, |x: T| T::from_integer(of_integer(function, x.cast())))
        }),
    }
}

/// A float type, for kernels that are written once for both.
pub trait Float: GemmElement + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// Applies `function` in place.
    fn apply(function: Unary, values: &mut [Self]);
}

impl Float for f32 {
    fn apply(function: Unary, values: &mut [Self]) {
        apply(function, values);
    }
}

impl Float for f64 {
    fn apply(function: Unary, values: &mut [Self]) {
        values.iter_mut().for_each(|x| *x = unary_f64::unary(function, *x));
    }
}

fn of_integer(function: Unary, x: i64) -> i64 {
    match function {
        Unary::Abs => x.wrapping_abs(),
        Unary::Neg => x.wrapping_neg(),
        Unary::Sign => x.signum(),
        Unary::Relu => x.max(0),
        _ => x,
    }
}

/// Applies `function` in place. A function that gives `Bool` leaves 0 or 1.
pub fn apply(function: Unary, values: &mut [f32]) {
    match function {
        Unary::Abs => map_vectorized(values, f32::abs),
        Unary::Neg => map_vectorized(values, |x| -x),
        Unary::Sign => map_vectorized(values, |x| if x == 0.0 { x } else { x.signum() }),
        Unary::Not => map_scalar(values, |x| f32::from(x == 0.0)),
        Unary::IsNan => map_scalar(values, |x| f32::from(x.is_nan())),
        Unary::Floor => map_vectorized(values, f32::floor),
        Unary::Ceil => map_vectorized(values, f32::ceil),
        Unary::Round => map_vectorized(values, f32::round_ties_even),
        Unary::Sqrt => map_vectorized(values, f32::sqrt),
        Unary::Reciprocal => map_vectorized(values, f32::recip),
        Unary::Exp => vecmath::Exp {}.map_mut(values),
        Unary::Log => map_scalar(values, f32::ln),
        Unary::Erf => vecmath::Erf {}.map_mut(values),
        Unary::Sin => map_scalar(values, f32::sin),
        Unary::Cos => map_scalar(values, f32::cos),
        Unary::Tan => map_scalar(values, f32::tan),
        Unary::Asin => map_scalar(values, f32::asin),
        Unary::Acos => map_scalar(values, f32::acos),
        Unary::Atan => map_scalar(values, f32::atan),
        Unary::Sinh => map_scalar(values, f32::sinh),
        Unary::Cosh => map_scalar(values, f32::cosh),
        Unary::Tanh => vecmath::Tanh {}.map_mut(values),
        // The standard library computes these three by formulas that overflow or cancel in f32.
        Unary::Asinh => map_scalar(values, |x| f64::from(x).asinh() as f32),
        Unary::Acosh => map_scalar(values, |x| f64::from(x).acosh() as f32),
        Unary::Atanh => map_scalar(values, |x| f64::from(x).atanh() as f32),
        Unary::Relu => map_vectorized(values, |x| x.clamped(0.0, f32::INFINITY)),
        Unary::Sigmoid => Activation::Sigmoid.apply(values),
        Unary::Softplus => vecmath::Softplus {}.map_mut(values),
        Unary::Gelu => Activation::Gelu.apply(values),
        Unary::GeluTanh => Activation::GeluTanh.apply(values),
        Unary::Silu => Activation::Silu.apply(values),
        Unary::Mish => Mish.map_mut(values),
        Unary::LeakyRelu { alpha } => map_vectorized(values, |x| if x < 0.0 { alpha * x } else { x }),
        Unary::Elu { alpha } => vecmath::Elu { alpha }.map_mut(values),
        Unary::HardSigmoid { alpha, beta } => map_vectorized(values, |x| (alpha * x + beta).clamped(0.0, 1.0)),
        Unary::HardSwish { alpha, beta } => map_vectorized(values, |x| x * (alpha * x + beta).clamped(0.0, 1.0)),
        Unary::Clip { min, max } => map_vectorized(values, |x| x.clamped(min, max)),
        Unary::Quantize(quantization) => map_vectorized(values, |x| quantization.apply(x)),
    }
}

fn map_scalar(values: &mut [f32], f: fn(f32) -> f32) {
    values.iter_mut().for_each(|x| *x = f(*x));
}

fn map_vectorized(values: &mut [f32], f: impl Fn(f32) -> f32) {
    vectorized(
        #[inline(always)]
        move || {
            for x in values {
                *x = f(*x);
            }
        },
    );
}

struct Mish;

impl SimdUnaryOp<f32> for Mish {
    #[inline(always)]
    fn eval<I: Isa>(&self, isa: I, x: I::F32) -> I::F32 {
        isa.f32().mul(x, vecmath::Tanh {}.eval(isa, vecmath::Softplus {}.eval(isa, x)))
    }
}
