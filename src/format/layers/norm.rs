//! Normalisations, and factors and terms for each channel.

use crate::error::Result;
use crate::format::builder::{Builder, END};
use crate::graph::{Binary, Op, Padding, Pooling, Unary, ValueId, Window};

impl Builder<'_> {
    /// The `factor` and `offset` for which `x * factor + offset` is batch normalisation.
    pub fn batch_norm_terms(&self, [scale, bias, mean, variance]: [ValueId; 4], epsilon: f32) -> Result<[ValueId; 2]> {
        let factor = self.div(scale, self.unary(Unary::Sqrt, self.add(variance, epsilon)?)?)?;
        Ok([factor, self.sub(bias, self.mul(mean, factor)?)?])
    }

    /// `x * factor + offset`, given one of each for every channel.
    pub fn scale_channels(&self, x: ValueId, [factor, offset]: [ValueId; 2]) -> Result<ValueId> {
        let axis = i64::from(self.rank(x)? > 1);
        self.add(self.mul(x, self.along(factor, x, axis)?)?, self.along(offset, x, axis)?)
    }

    /// `scale` and `bias` have one element for each channel.
    pub fn instance_norm(&self, x: ValueId, scale: ValueId, bias: ValueId, epsilon: f32) -> Result<ValueId> {
        let axes = (2..self.rank(x)? as isize).collect();
        let op = Op::Normalize { axes, epsilon, center: true };
        self.apply(op, &[x, self.along(scale, x, 1)?, self.along(bias, x, 1)?])
    }

    /// `scale` and `bias` have one element for each channel, or one for each group.
    pub fn group_norm(&self, x: ValueId, groups: i64, [scale, bias]: [ValueId; 2], epsilon: f32) -> Result<ValueId> {
        let parts = [self.dim(x, 0)?, self.value([groups]), self.div(self.dim(x, 1)?, groups)?, self.count(x, 2, END)?];
        let [scale, bias] = [scale, bias].map(|vector| self.reshape(vector, [groups, -1, 1]));
        let op = Op::Normalize { axes: vec![2, 3], epsilon, center: true };
        self.reshape_to(self.apply(op, &[self.reshape_to(x, &parts)?, scale?, bias?])?, &[self.shape(x)?])
    }

    /// `x / (bias + alpha * mean(x²)) ^ beta`, where the mean is over `size` neighbouring channels.
    pub fn local_response_norm(&self, x: ValueId, size: usize, [alpha, beta, bias]: [f32; 3]) -> Result<ValueId> {
        let planes = [self.dim(x, 0)?, self.value([1]), self.dim(x, 1)?, self.count(x, 2, END)?];
        let pads = vec![((size as isize - 1) / 2, size as isize / 2), (0, 0)];
        let window = Window::undilated(vec![1; 2], Padding::Explicit(pads));
        let pool =
            Op::Pool { kind: Pooling::Average { count_padding: true }, kernel: vec![size, 1], window, ceil: false };
        let mean = self.apply(pool, &[self.reshape_to(self.mul(x, x)?, &planes)?])?;
        let base = self.add(self.mul(self.reshape_to(mean, &[self.shape(x)?])?, alpha)?, bias)?;
        self.mul(x, self.binary(Binary::Pow, base, -beta)?)
    }
}
