//! Functions of single elements.

use std::f32::consts::PI;

use crate::error::Result;
use crate::format::builder::Builder;
use crate::graph::{Unary, ValueId};

impl Builder<'_> {
    /// By repeated squaring, as f32 is exact only up to 2²⁴. Both operands are `I64`.
    pub fn integer_power(&self, base: ValueId, exponent: ValueId) -> Result<ValueId> {
        // Above 63 only the bases 0, 1 and -1 do not overflow, and for those the parity is enough.
        let size = self.unary(Unary::Abs, exponent)?;
        let bits = self.min(size, self.add(self.and(size, 1)?, 62)?)?;
        let mut power = self.value(1);
        let mut square = base;
        for bit in 0..6 {
            power = self.mul(power, self.select(self.equal(self.and(bits, 1_i64 << bit)?, 0)?, 1, square)?)?;
            // A square that no higher bit needs could overflow, which a GPU reports.
            square = self.mul(square, self.select(self.less(bits, 2_i64 << bit)?, 1, square)?)?;
        }
        self.select(self.and(self.less(exponent, 0)?, self.less(1, self.unary(Unary::Abs, base)?)?)?, 0, power)
    }

    /// `x + bias` below `-limit`, `x - bias` above `limit`, and 0 between.
    pub fn shrink(&self, x: ValueId, bias: f32, limit: f32) -> Result<ValueId> {
        let above = self.select(self.less(limit, x)?, self.sub(x, bias)?, 0.0)?;
        self.select(self.less(x, -limit)?, self.add(x, bias)?, above)
    }

    /// `x`, or where that is negative, `alpha * (exp(x / alpha) - 1)`.
    pub fn celu(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        let curve = self.mul(self.sub(self.unary(Unary::Exp, self.div(x, alpha)?)?, 1.0)?, alpha)?;
        self.select(self.less(x, 0.0)?, curve, x)
    }

    /// The angle of the point `(x, y)`.
    pub fn atan2(&self, y: ValueId, x: ValueId) -> Result<ValueId> {
        // A zero `y` is kept from meeting a zero `x`.
        let slope = self.select(self.equal(y, 0.0)?, 0.0, self.div(y, self.unary(Unary::Abs, x)?)?)?;
        let angle = self.unary(Unary::Atan, slope)?;
        self.select(self.less(x, 0.0)?, self.sub(self.select(self.less(y, 0.0)?, -PI, PI)?, angle)?, angle)
    }

    /// `x * sigmoid(alpha * x)`.
    pub fn swish(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        if alpha == 1.0 {
            return self.unary(Unary::Silu, x);
        }
        self.mul(x, self.unary(Unary::Sigmoid, self.mul(x, alpha)?)?)
    }
}
