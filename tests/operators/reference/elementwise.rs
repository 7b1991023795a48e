//! Functions of one, two or three elements.

use std::f64::consts::{FRAC_2_SQRT_PI, PI, SQRT_2};

use vkserve::DType;
use vkserve::testing::graph::{Binary, Quantization, Unary};

use super::array::{Array, Number, broadcast};

pub fn unary(function: Unary, x: &Array) -> Array {
    match function {
        Unary::IsNan => x.map(DType::Bool, |x| x.float().is_nan().into()),
        Unary::Not => x.map(DType::Bool, |x| (x.integer() == 0).into()),
        _ => x.map(x.dtype, |value| match (value, function) {
            (Number::Float(x), _) => Number::Float(of_float(function, x)),
            (Number::Integer(0..), Unary::Abs | Unary::Relu) => value,
            (Number::Integer(_), Unary::Abs | Unary::Neg) => combine(Binary::Sub, 0.into(), value).cast(x.dtype),
            (Number::Integer(_), _) => Number::Integer(of_float(function, value.float()) as i64),
        }),
    }
}

pub fn of_float(function: Unary, x: f64) -> f64 {
    let sigmoid = 1.0 / (1.0 + (-x).exp());
    let softplus = || if x > 40.0 { x } else { x.exp().ln_1p() };
    let ramp = |alpha: f32, beta: f32| (f64::from(alpha) * x + f64::from(beta)).clamp(0.0, 1.0);
    match function {
        // No code stands for NaN.
        Unary::Quantize(Quantization { scale, min, max }) => {
            (x / f64::from(scale)).round_ties_even().max(min.into()).min(max.into()) * f64::from(scale)
        }
        _ if x.is_nan() => x,
        Unary::Abs => x.abs(),
        Unary::Neg => -x,
        Unary::Sign => f64::from(x > 0.0) - f64::from(x < 0.0),
        Unary::Floor => x.floor(),
        Unary::Ceil => x.ceil(),
        Unary::Round => x.round_ties_even(),
        Unary::Sqrt => x.sqrt(),
        Unary::Reciprocal => 1.0 / x,
        Unary::Exp => x.exp(),
        Unary::Log => x.ln(),
        Unary::Erf => erf(x),
        Unary::Sin => x.sin(),
        Unary::Cos => x.cos(),
        Unary::Tan => x.tan(),
        Unary::Asin => x.asin(),
        Unary::Acos => x.acos(),
        Unary::Atan => x.atan(),
        Unary::Sinh => x.sinh(),
        Unary::Cosh => x.cosh(),
        Unary::Tanh => x.tanh(),
        Unary::Asinh => x.asinh(),
        Unary::Acosh => x.acosh(),
        Unary::Atanh => x.atanh(),
        Unary::Relu => x.max(0.0),
        Unary::Sigmoid => sigmoid,
        Unary::Softplus => softplus(),
        Unary::Gelu => x * (1.0 + erf(x / SQRT_2)) / 2.0,
        Unary::GeluTanh => x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
        Unary::Silu => x * sigmoid,
        Unary::Mish => x * softplus().tanh(),
        Unary::LeakyRelu { alpha } if x < 0.0 => f64::from(alpha) * x,
        Unary::Elu { alpha } if x < 0.0 => f64::from(alpha) * x.exp_m1(),
        Unary::LeakyRelu { .. } | Unary::Elu { .. } => x,
        Unary::HardSigmoid { alpha, beta } => ramp(alpha, beta),
        Unary::HardSwish { alpha, beta } => x * ramp(alpha, beta),
        Unary::Clip { min, max } => x.max(min.into()).min(max.into()),
        Unary::Not | Unary::IsNan => panic!("{function:?} gives no float"),
    }
}

/// By the series `2/√π · exp(-x²) · Σ x (2x²)ⁿ / (2n+1)!!`, whose terms never cancel.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let mut term = x;
    let mut sum = 0.0_f64;
    let mut odd = 1.0;
    while term.abs() > 1e-17 * sum.abs() {
        odd += 2.0;
        sum += term;
        term = term * 2.0 * x * x / odd;
    }
    FRAC_2_SQRT_PI * (-x * x).exp() * sum
}

pub fn binary(function: Binary, a: &Array, b: &Array) -> Array {
    let compares = matches!(function, Binary::Equal | Binary::Less | Binary::LessOrEqual);
    let dtype = if compares { DType::Bool } else { a.dtype };
    Array::from_fn(dtype, &broadcast(&a.shape, &b.shape), |at| combine(function, a.at(at), b.at(at)).cast(dtype))
}

pub fn combine(function: Binary, a: Number, b: Number) -> Number {
    match (function, a, b) {
        (Binary::Equal, ..) => (a == b).into(),
        (Binary::Less, ..) => (a < b).into(),
        (Binary::LessOrEqual, ..) => (a <= b).into(),
        (Binary::Min | Binary::Max, ..) if a.partial_cmp(&b).is_none() => Number::Float(f64::NAN),
        (Binary::Min, ..) if b < a => b,
        (Binary::Max, ..) if b > a => b,
        (Binary::Min | Binary::Max, ..) => a,
        (_, Number::Float(a), Number::Float(b)) => Number::Float(match function {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            Binary::Rem => a - b * (a / b).trunc(),
            Binary::Mod => a - b * (a / b).floor(),
            Binary::Pow => a.powf(b),
            Binary::PRelu => a.max(0.0) + a.min(0.0) * b,
            _ => panic!("{function:?} takes no floats"),
        }),
        _ => {
            let a = i128::from(a.integer());
            let b = i128::from(b.integer());
            Number::Integer(match function {
                Binary::Add => a + b,
                Binary::Sub => a - b,
                Binary::Mul => a * b,
                Binary::Div => a / b,
                Binary::Rem => a % b,
                Binary::Mod => (a % b + b) % b,
                Binary::And => a & b,
                Binary::Or => a | b,
                Binary::Xor => a ^ b,
                _ => panic!("{function:?} takes no integers"),
            } as i64)
        }
    }
}

pub fn select(condition: &Array, a: &Array, b: &Array) -> Array {
    let shape = broadcast(&condition.shape, &broadcast(&a.shape, &b.shape));
    Array::from_fn(a.dtype, &shape, |at| if condition.at(at).integer() != 0 { a.at(at) } else { b.at(at) })
}
