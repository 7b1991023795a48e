//! The unary functions on one f64.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::cpu::number::Number;
use crate::graph::Unary;

/// A function that gives `Bool` gives 0 or 1.
pub fn unary(function: Unary, x: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let softplus = || x.clamped(0.0, f64::INFINITY) + (-x.abs()).exp().ln_1p();
    let hard_sigmoid = |alpha: f32, beta: f32| (f64::from(alpha) * x + f64::from(beta)).clamped(0.0, 1.0);
    match function {
        Unary::Abs => x.abs(),
        Unary::Neg => -x,
        Unary::Sign if x == 0.0 => x,
        Unary::Sign => x.signum(),
        Unary::Not => f64::from(x == 0.0),
        Unary::IsNan => f64::from(x.is_nan()),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Reciprocal => x.recip(),
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Erf => libm::erf(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => x.tanh(),
        Unary::Asinh => libm::asinh(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Relu => x.clamped(0.0, f64::INFINITY),
        Unary::Sigmoid => sigmoid(x),
        Unary::Softplus => softplus(),
        Unary::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * x * (1.0 + 0.044715 * x * x)),
        Unary::Silu => x * sigmoid(x),
        Unary::Mish => x * softplus().tanh(),
        Unary::LeakyRelu { alpha } if x < 0.0 => f64::from(alpha) * x,
        Unary::Elu { alpha } if x < 0.0 => f64::from(alpha) * x.exp_m1(),
        Unary::LeakyRelu { .. } | Unary::Elu { .. } => x,
        Unary::HardSigmoid { alpha, beta } => hard_sigmoid(alpha, beta),
        Unary::HardSwish { alpha, beta } => x * hard_sigmoid(alpha, beta),
        Unary::Clip { min, max } => x.clamped(min.into(), max.into()),
        Unary::Quantize(quantization) => quantization.apply(x as f32).into(),
    }
}
