//! The program of an elementwise kernel: a few instructions, each of which reads inputs or earlier results.

use crate::graph::{Binary, Unary};
use crate::tensor::DType;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ElementwiseOp {
    /// The bits of an `f32` or an `i64`. They are push constants, so a pipeline serves any number.
    Scalar(u64),
    Cast,
    Unary(Unary),
    Binary(Binary),
    Select,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instruction {
    pub function: ElementwiseOp,
    /// The result's type in the graph.
    pub dtype: DType,
    /// The registers that the function reads. Those that it does not need are 0.
    pub operands: [usize; 3],
}

/// Input `i` is in register `i`, and the result of instruction `i` is in register `MAX_INPUTS + i`. The last
/// instruction gives the kernel's result. With no instructions, the kernel copies its one input.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Expression {
    pub instructions: Vec<Instruction>,
}

impl Expression {
    /// These two must equal their namesakes in `elementwise.comp`.
    pub const MAX_INPUTS: usize = 4;
    pub const MAX_INSTRUCTIONS: usize = 12;
    /// More would leave too few push constants for the axes.
    pub const MAX_PARAMETER_WORDS: usize = 8;

    /// Applies `function` to the kernel's first `inputs` inputs.
    pub fn single(function: ElementwiseOp, dtype: DType, inputs: usize) -> Self {
        let operands = std::array::from_fn(|input| if input < inputs { input } else { 0 });
        Self { instructions: vec![Instruction { function, dtype, operands }] }
    }

    pub fn is_copy(&self) -> bool {
        self.instructions.is_empty()
    }

    pub fn can_fail(&self) -> bool {
        self.instructions.iter().any(Instruction::can_fail)
    }

    pub fn parameter_words(&self) -> usize {
        self.instructions.iter().map(Instruction::parameter_words).sum()
    }
}

impl Instruction {
    /// An integer division fails if its divisor is 0.
    pub fn can_fail(&self) -> bool {
        use Binary::{Div, Mod, Rem};
        matches!(self.function, ElementwiseOp::Binary(Div | Rem | Mod)) && !self.dtype.is_float()
    }

    /// The number of push constants that hold this instruction's own numbers.
    pub fn parameter_words(&self) -> usize {
        use Unary::{Clip, Elu, HardSigmoid, HardSwish, LeakyRelu, Quantize, Relu};
        match self.function {
            ElementwiseOp::Scalar(_) if self.dtype == DType::I64 => 2,
            ElementwiseOp::Scalar(_) | ElementwiseOp::Unary(LeakyRelu { .. } | Elu { .. }) => 1,
            ElementwiseOp::Unary(HardSigmoid { .. } | HardSwish { .. } | Clip { .. } | Relu | Quantize(_)) => 2,
            _ => 0,
        }
    }

    pub fn operand_count(&self) -> usize {
        match self.function {
            ElementwiseOp::Scalar(_) => 0,
            ElementwiseOp::Cast | ElementwiseOp::Unary(_) => 1,
            ElementwiseOp::Binary(_) => 2,
            ElementwiseOp::Select => 3,
        }
    }
}
