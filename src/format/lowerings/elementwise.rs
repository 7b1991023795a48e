//! Elementwise functions that are composed of several operators.

use std::f32::consts::PI;

use crate::error::Result;
use crate::format::builder::Builder;
use crate::graph::{Unary, ValueId};

impl Builder<'_> {
    /// Raises an `I64` to an `I64` power by repeated squaring, because f32 is exact only up to 2²⁴.
    pub fn integer_power(&self, base: ValueId, exponent: ValueId) -> Result<ValueId> {
        // Above 63 only the bases 0, 1 and -1 do not overflow, and for those the parity is enough.
        let magnitude = self.abs(exponent)?;
        let parity = self.and(magnitude, 1)?;
        let bits = self.min(magnitude, self.add(parity, 62)?)?;
        let mut power = self.literal(1);
        let mut square = base;
        for bit in 0..6 {
            let is_clear = self.equal(self.and(bits, 1_i64 << bit)?, 0)?;
            power = self.mul(power, self.select(is_clear, 1, square)?)?;
            // Stop squaring after the highest bit: an unused square could overflow, which a GPU reports.
            let is_last = self.less(bits, 2_i64 << bit)?;
            square = self.mul(square, self.select(is_last, 1, square)?)?;
        }
        let is_negative = self.less(exponent, 0)?;
        let is_large_base = self.less(1, self.abs(base)?)?;
        self.select(self.and(is_negative, is_large_base)?, 0, power)
    }

    /// `x + bias` below `-limit`, `x - bias` above `limit`, and 0 between.
    pub fn shrink(&self, x: ValueId, bias: f32, limit: f32) -> Result<ValueId> {
        let above = self.select(self.less(limit, x)?, self.sub(x, bias)?, 0.0)?;
        self.select(self.less(x, -limit)?, self.add(x, bias)?, above)
    }

    /// `x`, or where that is negative, `alpha * (exp(x / alpha) - 1)`.
    pub fn celu(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        let power = self.exp(self.div(x, alpha)?)?;
        let curve = self.mul(self.sub(power, 1.0)?, alpha)?;
        self.select(self.less(x, 0.0)?, curve, x)
    }

    /// The angle of the point `(x, y)`.
    pub fn atan2(&self, y: ValueId, x: ValueId) -> Result<ValueId> {
        // The select avoids 0 / 0.
        let ratio = self.div(y, self.abs(x)?)?;
        let slope = self.select(self.equal(y, 0.0)?, 0.0, ratio)?;
        let angle = self.unary(Unary::Atan, slope)?;
        let half_turn = self.select(self.less(y, 0.0)?, -PI, PI)?;
        self.select(self.less(x, 0.0)?, self.sub(half_turn, angle)?, angle)
    }

    /// `log(exp(x) + exp(y))`, without overflow.
    pub fn log_add_exp(&self, x: ValueId, y: ValueId) -> Result<ValueId> {
        let larger = self.max(x, y)?;
        let difference = self.sub(self.min(x, y)?, larger)?;
        self.add(larger, self.unary(Unary::Softplus, difference)?)
    }

    /// `x * sigmoid(alpha * x)`.
    pub fn swish(&self, x: ValueId, alpha: f32) -> Result<ValueId> {
        if alpha == 1.0 {
            return self.unary(Unary::Silu, x);
        }
        self.mul(x, self.unary(Unary::Sigmoid, self.mul(x, alpha)?)?)
    }
}
