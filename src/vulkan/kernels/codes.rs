//! The numbers by which shaders know functions and types: see `functions.glsl` and `elementwise.comp`.

use crate::graph::{Binary, Unary};
use crate::plan::Function;
use crate::tensor::DType;

const IDENTITY: u32 = 0;
const CLIP: u32 = 36;

/// A function's number, and its two parameters.
pub struct Code {
    pub number: u32,
    pub parameters: [u32; 2],
}

impl Code {
    pub fn of(function: Function) -> Self {
        let (number, alpha, beta) = match function {
            Function::Copy => (IDENTITY, 0.0, 0.0),
            Function::Unary(function) => unary(function),
            Function::Binary(function) => (binary(function), 0.0, 0.0),
            Function::Select => (80, 0.0, 0.0),
            Function::Cast => (81, 0.0, 0.0),
        };
        Self { number, parameters: [alpha, beta].map(f32::to_bits) }
    }

    /// An epilogue's activation, and whether it is a clip. Those go by a flag, so that they share a pipeline with none.
    pub fn of_activation(activation: Option<Unary>) -> (Self, bool) {
        let code = Self::of(activation.map_or(Function::Copy, Function::Unary));
        if code.number == CLIP { (Self { number: IDENTITY, ..code }, true) } else { (code, false) }
    }
}

fn unary(function: Unary) -> (u32, f32, f32) {
    let number = match function {
        Unary::Abs => 1,
        Unary::Neg => 2,
        Unary::Sign => 3,
        Unary::Not => 4,
        Unary::IsNan => 5,
        Unary::Floor => 6,
        Unary::Ceil => 7,
        Unary::Round => 8,
        Unary::Sqrt => 9,
        Unary::Reciprocal => 10,
        Unary::Exp => 11,
        Unary::Log => 12,
        Unary::Erf => 13,
        Unary::Sin => 14,
        Unary::Cos => 15,
        Unary::Tan => 16,
        Unary::Asin => 17,
        Unary::Acos => 18,
        Unary::Atan => 19,
        Unary::Sinh => 20,
        Unary::Cosh => 21,
        Unary::Tanh => 22,
        Unary::Asinh => 23,
        Unary::Acosh => 24,
        Unary::Atanh => 25,
        Unary::Sigmoid => 26,
        Unary::Softplus => 27,
        Unary::Gelu => 28,
        Unary::GeluTanh => 29,
        Unary::Silu => 30,
        Unary::Mish => 31,
        Unary::LeakyRelu { alpha } => return (32, alpha, 0.0),
        Unary::Elu { alpha } => return (33, alpha, 0.0),
        Unary::HardSigmoid { alpha, beta } => return (34, alpha, beta),
        Unary::HardSwish { alpha, beta } => return (35, alpha, beta),
        Unary::Clip { min, max } => return (CLIP, min, max),
        Unary::Relu => return (CLIP, 0.0, f32::INFINITY),
    };
    (number, 0.0, 0.0)
}

fn binary(function: Binary) -> u32 {
    match function {
        Binary::Add => 64,
        Binary::Sub => 65,
        Binary::Mul => 66,
        Binary::Div => 67,
        Binary::Rem => 68,
        Binary::Mod => 69,
        Binary::Pow => 70,
        Binary::Min => 71,
        Binary::Max => 72,
        Binary::PRelu => 73,
        Binary::Equal => 74,
        Binary::Less => 75,
        Binary::LessOrEqual => 76,
        Binary::And => 77,
        Binary::Or => 78,
        Binary::Xor => 79,
    }
}

pub fn result_type(dtype: DType) -> u32 {
    match dtype {
        // No plan has a step in f64.
        DType::F32 | DType::F64 => 0,
        DType::F16 => 1,
        DType::I64 => 2,
        DType::I32 => 3,
        DType::I8 => 4,
        DType::U8 => 5,
        DType::Bool => 6,
    }
}
