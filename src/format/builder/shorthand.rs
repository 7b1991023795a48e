//! One short builder method for each common operator, and for shape arithmetic.

use super::graph_builder::Builder;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Binary, Op, Reduction, Unary, ValueId, Window};
use crate::tensor::{DType, Tensor};

/// The end of a slice that runs to the last element.
pub const END: i64 = i64::MAX;

/// A value, or a literal that becomes a constant: an `F32` or `I64` scalar, or an `I64` vector.
pub trait Operand {
    fn into_value(self, builder: &Builder) -> ValueId;
}

impl Operand for ValueId {
    fn into_value(self, _: &Builder) -> ValueId {
        self
    }
}

impl Operand for f32 {
    fn into_value(self, builder: &Builder) -> ValueId {
        builder.constant(Tensor::scalar(self))
    }
}

impl Operand for i64 {
    fn into_value(self, builder: &Builder) -> ValueId {
        builder.constant(Tensor::scalar(self))
    }
}

impl Operand for Vec<i64> {
    fn into_value(self, builder: &Builder) -> ValueId {
        builder.constant(Tensor::vector(self))
    }
}

impl<const N: usize> Operand for [i64; N] {
    fn into_value(self, builder: &Builder) -> ValueId {
        self.to_vec().into_value(builder)
    }
}

macro_rules! unary_methods {
    ($($method:ident => $function:ident),+) => {
        $(pub fn $method(&self, x: ValueId) -> Result<ValueId> {
            self.apply(Op::Unary(Unary::$function), &[x])
        })+
    };
}

macro_rules! binary_methods {
    ($($method:ident => $function:ident),+) => {
        $(pub fn $method(&self, a: impl Operand, b: impl Operand) -> Result<ValueId> {
            self.binary(Binary::$function, a, b)
        })+
    };
}

impl Builder<'_> {
    /// Adds a constant: an `F32` or `I64` scalar, or an `I64` vector.
    pub fn literal(&self, literal: impl Operand) -> ValueId {
        literal.into_value(self)
    }

    /// A scalar constant of the same type as `x`.
    pub fn scalar_like(&self, x: ValueId, number: impl Into<f64>) -> Result<ValueId> {
        self.cast(self.constant(Tensor::scalar(number.into())), self.dtype(x))
    }

    /// Casts `x` to f32, unless it is f32 or f64 already.
    pub fn as_float(&self, x: ValueId) -> Result<ValueId> {
        if matches!(self.dtype(x), DType::F32 | DType::F64) { Ok(x) } else { self.cast(x, DType::F32) }
    }

    pub fn unary(&self, function: Unary, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Unary(function), &[x])
    }

    pub fn binary(&self, function: Binary, a: impl Operand, b: impl Operand) -> Result<ValueId> {
        self.apply(Op::Binary(function), &[a.into_value(self), b.into_value(self)])
    }

    unary_methods!(abs => Abs, sqrt => Sqrt, exp => Exp, log => Log);
    binary_methods!(add => Add, sub => Sub, mul => Mul, div => Div, min => Min, max => Max, and => And, or => Or);
    binary_methods!(equal => Equal, less => Less, less_or_equal => LessOrEqual);

    /// `x + term`, if there is a term.
    pub fn add_optional(&self, x: ValueId, term: Option<ValueId>) -> Result<ValueId> {
        term.map_or(Ok(x), |term| self.add(x, term))
    }

    /// `x * factor`, with no node for a factor of 1.
    pub fn scaled(&self, x: ValueId, factor: f32) -> Result<ValueId> {
        if factor == 1.0 { Ok(x) } else { self.mul(x, factor) }
    }

    pub fn select(&self, condition: ValueId, a: impl Operand, b: impl Operand) -> Result<ValueId> {
        self.apply(Op::Select, &[condition, a.into_value(self), b.into_value(self)])
    }

    pub fn cast(&self, x: ValueId, dtype: DType) -> Result<ValueId> {
        if self.dtype(x) == dtype { Ok(x) } else { self.apply(Op::Cast(dtype), &[x]) }
    }

    pub fn matmul(&self, a: ValueId, b: ValueId) -> Result<ValueId> {
        self.apply(Op::MatMul { activation: None }, &[a, b])
    }

    pub fn conv(
        &self,
        x: ValueId,
        weight: ValueId,
        bias: Option<ValueId>,
        window: Window,
        groups: usize,
    ) -> Result<ValueId> {
        self.apply_optional(Op::Conv { window, groups, activation: None }, &[Some(x), Some(weight), bias])
    }

    pub fn softmax(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        self.apply(Op::Softmax { axis: axis as isize, log: false }, &[x])
    }

    pub fn reduce(&self, kind: Reduction, x: ValueId, axes: impl Operand, keep_axes: bool) -> Result<ValueId> {
        self.apply(Op::Reduce { kind, keep_axes }, &[x, axes.into_value(self)])
    }

    pub fn shape(&self, x: ValueId) -> Result<ValueId> {
        self.apply(Op::Shape, &[x])
    }

    /// The sizes of axes `start..end`, as a vector.
    pub fn shape_slice(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        self.slice(self.shape(x)?, 0, [start], [end])
    }

    /// The size of one axis, as a vector of one element.
    pub fn dim(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        match self.known_size(x, axis) {
            Some(size) => Ok(self.literal([size as i64])),
            None => self.gather(self.shape(x)?, 0, [axis]),
        }
    }

    /// The product of the sizes of axes `start..end`, as a vector of one element.
    pub fn count_elements(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        let sizes = self.shape_slice(x, start, end)?;
        if self.known_size(sizes, 0) == Some(1) { Ok(sizes) } else { self.reduce(Reduction::Product, sizes, [0], true) }
    }

    /// Reshapes as ONNX does: a size of 0 copies the input's size, and one size may be -1.
    pub fn reshape(&self, x: ValueId, shape: impl Operand) -> Result<ValueId> {
        self.apply(Op::Reshape { allow_zero: false }, &[x, shape.into_value(self)])
    }

    /// Reshapes to the concatenation of the vectors `parts`. A size of 0 means an empty axis.
    pub fn reshape_to(&self, x: ValueId, parts: &[ValueId]) -> Result<ValueId> {
        self.apply(Op::Reshape { allow_zero: true }, &[x, self.concat(0, parts)?])
    }

    /// The one element of `x`, at rank 0.
    pub fn as_scalar(&self, x: ValueId) -> Result<ValueId> {
        if self.rank(x) == Ok(0) { Ok(x) } else { self.reshape(x, []) }
    }

    /// The elements of `x`, at rank 1.
    pub fn as_vector(&self, x: ValueId) -> Result<ValueId> {
        if self.rank(x) == Ok(1) { Ok(x) } else { self.reshape(x, [-1]) }
    }

    pub fn squeeze(&self, x: ValueId, axes: impl Operand) -> Result<ValueId> {
        self.apply(Op::Squeeze, &[x, axes.into_value(self)])
    }

    pub fn unsqueeze(&self, x: ValueId, axes: impl Operand) -> Result<ValueId> {
        self.apply(Op::Unsqueeze, &[x, axes.into_value(self)])
    }

    pub fn transpose(&self, x: ValueId, order: impl Into<Vec<usize>>) -> Result<ValueId> {
        self.apply(Op::Transpose { order: order.into() }, &[x])
    }

    /// Moves one axis, and keeps the others in their order.
    pub fn move_axis(&self, x: ValueId, from: i64, to: i64) -> Result<ValueId> {
        let from = self.axis(x, from)?;
        let to = self.axis(x, to)?;
        let mut order: Vec<_> = (0..self.rank(x)?).filter(|&axis| axis != from).collect_small();
        order.insert(to, from);
        if from == to { Ok(x) } else { self.transpose(x, order) }
    }

    pub fn expand(&self, x: impl Operand, shape: impl Operand) -> Result<ValueId> {
        self.apply(Op::Expand, &[x.into_value(self), shape.into_value(self)])
    }

    /// Slices one axis. `start` and `end` are vectors of one element.
    pub fn slice(&self, x: ValueId, axis: i64, start: impl Operand, end: impl Operand) -> Result<ValueId> {
        self.apply(Op::Slice, &[x, start.into_value(self), end.into_value(self), self.literal([axis])])
    }

    pub fn concat(&self, axis: i64, parts: &[ValueId]) -> Result<ValueId> {
        if let [only] = parts { Ok(*only) } else { self.apply(Op::Concat { axis: axis as isize }, parts) }
    }

    /// Joins `parts` along a new axis.
    pub fn stack(&self, axis: i64, parts: &[ValueId]) -> Result<ValueId> {
        self.concat(axis, &parts.iter().map(|&part| self.unsqueeze(part, [axis])).collect_small::<Result<Vec<_>>>()?)
    }

    pub fn gather(&self, x: ValueId, axis: i64, indices: impl Operand) -> Result<ValueId> {
        self.apply(Op::Gather { axis: axis as isize }, &[x, indices.into_value(self)])
    }

    /// The `I64` vector `0..count`, where `count` has one element.
    pub fn iota(&self, count: impl Operand) -> Result<ValueId> {
        self.apply(Op::Range, &[self.literal(0), self.as_scalar(count.into_value(self))?, self.literal(1)])
    }

    /// Reshapes `vector` so that it broadcasts along `axis` of `x`. For axis 1 of `[N,C,H,W]`, `[C]` becomes `[C,1,1]`.
    pub fn align_to_axis(&self, vector: ValueId, x: ValueId, axis: i64) -> Result<ValueId> {
        let mut shape = vec![1; self.rank(x)? - self.axis(x, axis)?];
        shape[0] = -1;
        self.reshape(vector, shape)
    }

    /// The indices `0..size` of `axis`, shaped to broadcast against `x`.
    pub fn iota_along(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        self.align_to_axis(self.iota(self.dim(x, axis)?)?, x, axis)
    }
}
