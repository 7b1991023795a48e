//! One short method for each thing that lowerings often say.

use super::Builder;
use crate::error::Result;
use crate::graph::{Binary, Op, Reduction, Unary, ValueId};
use crate::tensor::{DType, Tensor};

/// As the end of a slice: up to the last element.
pub const END: i64 = i64::MAX;

/// A value, or a literal that becomes a constant: an `F32` or `I64` scalar, or an `I64` vector.
pub trait Operand {
    fn value(self, builder: &Builder) -> ValueId;
}

impl Operand for ValueId {
    fn value(self, _: &Builder) -> ValueId {
        self
    }
}

impl Operand for f32 {
    fn value(self, builder: &Builder) -> ValueId {
        builder.constant(Tensor::scalar(self))
    }
}

impl Operand for i64 {
    fn value(self, builder: &Builder) -> ValueId {
        builder.constant(Tensor::scalar(self))
    }
}

impl Operand for Vec<i64> {
    fn value(self, builder: &Builder) -> ValueId {
        builder.constant(Tensor::vector(self))
    }
}

impl<const N: usize> Operand for [i64; N] {
    fn value(self, builder: &Builder) -> ValueId {
        self.to_vec().value(builder)
    }
}

macro_rules! binary_methods {
    ($($method:ident => $function:ident),+) => {
        $(pub fn $method(&self, a: impl Operand, b: impl Operand) -> Result<ValueId> {
            self.binary(Binary::$function, a, b)
        })+
    };
}

impl Builder<'_> {
    pub fn value(&self, operand: impl Operand) -> ValueId {
        operand.value(self)
    }

    /// A scalar of the type of `x`.
    pub fn like(&self, x: ValueId, number: impl Into<f64>) -> Result<ValueId> {
        self.cast(self.constant(Tensor::scalar(number.into())), self.dtype(x))
    }

    /// `x` in a float type that operators compute in: f64 if it is that, and else f32.
    pub fn float_of(&self, x: ValueId) -> Result<ValueId> {
        if matches!(self.dtype(x), DType::F32 | DType::F64) { Ok(x) } else { self.cast(x, DType::F32) }
    }

    pub fn unary(&self, function: Unary, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Unary(function), &[x])
    }

    pub fn binary(&self, function: Binary, a: impl Operand, b: impl Operand) -> Result<ValueId> {
        self.apply(Op::Binary(function), &[a.value(self), b.value(self)])
    }

    binary_methods!(add => Add, sub => Sub, mul => Mul, div => Div, min => Min, max => Max, and => And, or => Or);
    binary_methods!(equal => Equal, less => Less, less_or_equal => LessOrEqual);

    /// `x + term`, if there is a term.
    pub fn plus(&self, x: ValueId, term: Option<ValueId>) -> Result<ValueId> {
        term.map_or(Ok(x), |term| self.add(x, term))
    }

    /// `x * factor`, with no node for a factor of 1.
    pub fn scaled(&self, x: ValueId, factor: f32) -> Result<ValueId> {
        if factor == 1.0 { Ok(x) } else { self.mul(x, factor) }
    }

    pub fn select(&self, condition: ValueId, a: impl Operand, b: impl Operand) -> Result<ValueId> {
        self.apply(Op::Select, &[condition, a.value(self), b.value(self)])
    }

    pub fn cast(&self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.apply(Op::Cast(dtype), &[x]) }
    }

    pub fn matmul(&self, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.apply(Op::MatMul { activation: None }, &[a, b])
    }

    pub fn reduce(&self, kind: Reduction, x: ValueId, axes: impl Operand, keep_axes: bool) -> Result<ValueId> {
        self.apply(Op::Reduce { kind, keep_axes }, &[x, axes.value(self)])
    }

    pub fn shape(&self, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Shape, &[x])
    }

    /// The sizes of axes `start..end`, as a vector.
    pub fn shape_part(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        self.slice(self.shape(x)?, 0, [start], [end])
    }

    /// The size of one axis, as a vector of one element.
    pub fn dim(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        match self.size(x, axis) {
            Some(size) => Ok(self.value([size as i64])),
            None => self.gather(self.shape(x)?, 0, [axis]),
        }
    }

    /// The product of the sizes of axes `start..end`, as a vector of one element.
    pub fn count(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        let sizes = self.shape_part(x, start, end)?;
        if self.size(sizes, 0) == Some(1) { Ok(sizes) } else { self.reduce(Reduction::Product, sizes, [0], true) }
    }

    /// A size of 0 copies the input's, and one size may be -1.
    pub fn reshape(&self, x: ValueId, shape: impl Operand) -> Result<ValueId> {
        self.apply(Op::Reshape { allow_zero: false }, &[x, shape.value(self)])
    }

    /// Reshapes to the vectors `parts`, joined. A size of 0 means 0.
    pub fn reshape_to(&self, x: ValueId, parts: &[ValueId]) -> Result<ValueId> {
        self.apply(Op::Reshape { allow_zero: true }, &[x, self.concat(0, parts)?])
    }

    /// The one element of `x`, at rank 0.
    pub fn scalar(&self, x: ValueId) -> Result<ValueId> {
        if self.rank(x) == Ok(0) { Ok(x) } else { self.reshape(x, []) }
    }

    /// The elements of `x`, at rank 1.
    pub fn vector(&self, x: ValueId) -> Result<ValueId> {
        if self.rank(x) == Ok(1) { Ok(x) } else { self.reshape(x, [-1]) }
    }

    pub fn squeeze(&self, x: ValueId, axes: impl Operand) -> Result<ValueId> {
        self.apply(Op::Squeeze, &[x, axes.value(self)])
    }

    pub fn unsqueeze(&self, x: ValueId, axes: impl Operand) -> Result<ValueId> {
        self.apply(Op::Unsqueeze, &[x, axes.value(self)])
    }

    pub fn transpose(&self, x: ValueId, order: impl Into<Vec<usize>>) -> Result<ValueId> {
        self.apply(Op::Transpose { order: order.into() }, &[x])
    }

    /// Moves one axis, and keeps the others in their order.
    pub fn move_axis(&self, x: ValueId, from: i64, to: i64) -> Result<ValueId> {
        let from = self.axis(x, from)?;
        let to = self.axis(x, to)?;
        let mut order: Vec<_> = (0..self.rank(x)?).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        if from == to { Ok(x) } else { self.transpose(x, order) }
    }

    pub fn expand(&self, x: impl Operand, shape: impl Operand) -> Result<ValueId> {
        self.apply(Op::Expand, &[x.value(self), shape.value(self)])
    }

    /// `start` and `end` are vectors of one element.
    pub fn slice(&self, x: ValueId, axis: i64, start: impl Operand, end: impl Operand) -> Result<ValueId> {
        self.apply(Op::Slice, &[x, start.value(self), end.value(self), self.value([axis])])
    }

    pub fn concat(&self, axis: i64, parts: &[ValueId]) -> Result<ValueId> {
        if let [only] = parts { Ok(*only) } else { self.apply(Op::Concat { axis: axis as isize }, parts) }
    }

    /// Joins `parts` along a new axis.
    pub fn stack(&self, axis: i64, parts: &[ValueId]) -> Result<ValueId> {
        self.concat(axis, &parts.iter().map(|&part| self.unsqueeze(part, [axis])).collect::<Result<Vec<_>>>()?)
    }

    pub fn gather(&self, x: ValueId, axis: i64, indices: impl Operand) -> Result<ValueId> {
        self.apply(Op::Gather { axis: axis as isize }, &[x, indices.value(self)])
    }

    /// The `I64` vector `0..count`, where `count` has one element.
    pub fn iota(&self, count: impl Operand) -> Result<ValueId> {
        self.apply(Op::Range, &[self.value(0), self.scalar(count.value(self))?, self.value(1)])
    }

    /// Shapes `vector` so that it broadcasts along `axis` of `x`.
    pub fn along(&self, vector: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
        let mut shape = vec![1; self.rank(x)? - self.axis(x, axis)?];
        shape[0] = -1;
        self.reshape(vector, shape)
    }

    /// The index of each position of `axis`, shaped to broadcast against `x`.
    pub fn positions(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        self.along(self.iota(self.dim(x, axis)?)?, x, axis)
    }
}
