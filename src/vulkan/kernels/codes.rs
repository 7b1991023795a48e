//! The numbers by which shaders identify functions and types. See `functions.glsl` and `elementwise.comp`.

use crate::graph::{Binary, Quantization, Unary};
use crate::plan::ElementwiseOp;
use crate::tensor::DType;

const IDENTITY: u32 = 0;
const CLIP: u32 = 36;

/// A function's number, and its two parameters.
pub struct FunctionCode {
    pub number: u32,
    pub parameters: [u32; 2],
}

impl FunctionCode {
    pub fn of(function: ElementwiseOp) -> Self {
        match function {
            ElementwiseOp::Unary(function) => unary(function),
            ElementwiseOp::Binary(function) => Self::plain(binary(function)),
            ElementwiseOp::Select => Self::plain(80),
            ElementwiseOp::Cast => Self::plain(81),
            ElementwiseOp::Scalar(bits) => Self { number: 82, parameters: [bits as u32, (bits >> 32) as u32] },
        }
    }

    /// An absent function is the identity.
    pub fn of_optional(function: Option<Unary>) -> Self {
        function.map_or(Self::plain(IDENTITY), unary)
    }

    fn plain(number: u32) -> Self {
        Self::with_parameters(number, 0.0, 0.0)
    }

    fn with_parameters(number: u32, alpha: f32, beta: f32) -> Self {
        Self { number, parameters: [alpha.to_bits(), beta.to_bits()] }
    }

    /// Returns an epilogue's activation, and whether it is a clip. A flag selects a clip at run time, so that layers
    /// with and without ReLU share a pipeline.
    pub fn of_activation(activation: Option<Unary>) -> (Self, bool) {
        let code = Self::of_optional(activation);
        if code.number == CLIP { (Self { number: IDENTITY, ..code }, true) } else { (code, false) }
    }
}

fn unary(function: Unary) -> FunctionCode {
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
        Unary::LeakyRelu { alpha } => return FunctionCode::with_parameters(32, alpha, 0.0),
        Unary::Elu { alpha } => return FunctionCode::with_parameters(33, alpha, 0.0),
        Unary::HardSigmoid { alpha, beta } => return FunctionCode::with_parameters(34, alpha, beta),
        Unary::HardSwish { alpha, beta } => return FunctionCode::with_parameters(35, alpha, beta),
        Unary::Clip { min, max } => return FunctionCode::with_parameters(CLIP, min, max),
        Unary::Quantize(Quantization { scale, min, max }) => {
            return FunctionCode::with_parameters(37, scale, f32::from(max) - 256.0 * f32::from(min));
        }
        Unary::Relu => return FunctionCode::with_parameters(CLIP, 0.0, f32::INFINITY),
    };
    FunctionCode::plain(number)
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

/// The `AS_...` constant of `integers.glsl` for `dtype`.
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
