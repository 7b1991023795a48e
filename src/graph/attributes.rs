//! The attributes of operators.

use super::quantization::Quantization;

/// A function of one element. `Abs`, `Neg`, `Sign` and `Relu` also take integers, `Not` takes `Bool`, and all others
/// take floats.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unary {
    Abs,
    Neg,
    Sign,
    Not,
    /// Gives `Bool`.
    IsNan,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Sqrt,
    Reciprocal,
    Exp,
    Log,
    Erf,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Tanh,
    Asinh,
    Acosh,
    Atanh,
    Relu,
    Sigmoid,
    Softplus,
    /// `x * (1 + erf(x / √2)) / 2`.
    Gelu,
    /// GELU by its approximation with `tanh`.
    GeluTanh,
    /// `x * sigmoid(x)`.
    Silu,
    /// `x * tanh(softplus(x))`.
    Mish,
    LeakyRelu {
        alpha: f32,
    },
    Elu {
        alpha: f32,
    },
    /// `clamp(alpha * x + beta, 0, 1)`.
    HardSigmoid {
        alpha: f32,
        beta: f32,
    },
    /// `x * clamp(alpha * x + beta, 0, 1)`.
    HardSwish {
        alpha: f32,
        beta: f32,
    },
    /// `min(max(x, min), max)`.
    Clip {
        min: f32,
        max: f32,
    },
    /// Quantises to 8 bits, and dequantises again.
    Quantize(Quantization),
}

impl Unary {
    /// Returns whether this is one of the activations that the optimiser fuses into a matmul or a convolution.
    pub fn is_activation(self) -> bool {
        use Unary::*;
        matches!(self, Relu | Sigmoid | Tanh | Softplus | Gelu | GeluTanh | Silu | Mish)
            || matches!(self, LeakyRelu { .. } | Elu { .. } | HardSigmoid { .. } | HardSwish { .. } | Clip { .. })
    }
}

/// A function of two elements of one type. Integer arithmetic wraps, and an integer division by zero is an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers truncate towards zero.
    Div,
    /// The remainder with the sign of `a`.
    Rem,
    /// The remainder with the sign of `b`.
    Mod,
    /// For floats alone.
    Pow,
    /// NaN if either is NaN, as is `Max`.
    Min,
    Max,
    /// `a` if it is not negative, else `a * b`. For floats alone.
    PRelu,
    /// Gives `Bool`, as do `Less` and `LessOrEqual`.
    Equal,
    Less,
    LessOrEqual,
    /// Logical on `Bool` and bitwise on integers, as are `Or` and `Xor`.
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Mean,
    Product,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PadMode {
    Constant,
    Edge,
    Reflect,
    Wrap,
}

impl PadMode {
    /// Returns the element of an axis that appears at `index`, which may lie outside the axis. Returns `None` where the
    /// constant appears.
    pub fn source(self, index: i64, size: i64) -> Option<i64> {
        match self {
            _ if (0..size).contains(&index) => Some(index),
            Self::Constant => None,
            Self::Edge => Some(index.clamp(0, size - 1)),
            Self::Wrap => Some(index.rem_euclid(size)),
            Self::Reflect => Some(size - 1 - (size - 1 - index.rem_euclid((2 * size - 2).max(1))).abs()),
        }
    }
}

/// How a kernel slides over the spatial axes. Each list has one entry for each of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Window {
    pub strides: Vec<usize>,
    pub dilations: Vec<usize>,
    pub padding: Padding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Padding {
    /// The padding before and after each axis. Only `ConvTranspose` takes negative pads.
    Explicit(Vec<(isize, isize)>),
    /// Enough padding for `ceil(size / stride)` positions. If the total is odd, the end gets the extra one.
    SameUpper,
    /// Like `SameUpper`, but the start gets the extra one.
    SameLower,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PoolKind {
    Max,
    /// With `count_padding` the divisor includes the pads, though never what `ceil` adds beyond them.
    Average {
        count_padding: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resampling {
    pub filter: Filter,
    pub coordinates: Coordinates,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Filter {
    Nearest(Rounding),
    Linear { antialias: bool },
    Cubic { a: f32, exclude_outside: bool, antialias: bool },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Floor,
    Ceil,
    HalfDown,
    HalfUp,
}

/// How an output position maps to the input: ONNX's `coordinate_transformation_mode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coordinates {
    HalfPixel,
    HalfPixelSymmetric,
    PytorchHalfPixel,
    /// Paddle's mode, which ONNX lacks. An output of one pixel lies on the input's outer edge.
    #[cfg_attr(not(feature = "paddle"), allow(dead_code))]
    PaddleHalfPixel,
    TfHalfPixelForNearest,
    AlignCorners,
    Asymmetric,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recurrence {
    pub cell: Cell,
    pub direction: Direction,
    /// The activations of each direction in turn: three for an LSTM, two for a GRU, one for a plain cell.
    pub activations: Vec<Unary>,
    /// Bounds what goes into each activation.
    pub clip: Option<f32>,
}

impl Recurrence {
    /// Creates a recurrence with the usual activations, and no clip.
    pub fn usual(cell: Cell, direction: Direction) -> Self {
        let activations = match cell {
            Cell::Rnn => &[Unary::Tanh][..],
            Cell::Gru { .. } => &[Unary::Sigmoid, Unary::Tanh],
            Cell::Lstm => &[Unary::Sigmoid, Unary::Tanh, Unary::Tanh],
        };
        let activations = activations.repeat(if direction == Direction::Both { 2 } else { 1 });
        Self { cell, direction, activations, clip: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cell {
    Rnn,
    Gru { linear_before_reset: bool },
    Lstm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Reverse,
    Both,
}
