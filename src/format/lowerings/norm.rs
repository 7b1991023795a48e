//! Normalisation: BatchNorm, InstanceNorm, GroupNorm and LRN.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::format::builder::{Builder, END};
use crate::graph::{Binary, Op, Padding, PoolKind, ValueId, Window};

/// The per-channel parameters of a BatchNorm.
pub struct BatchNorm {
    pub scale: ValueId,
    pub bias: ValueId,
    pub mean: ValueId,
    pub variance: ValueId,
    pub epsilon: f32,
}

/// The parameters of a local response normalisation over `size` neighbouring channels.
pub struct Lrn {
    pub size: usize,
    pub alpha: f32,
    pub beta: f32,
    pub bias: f32,
}

impl Builder<'_> {
    /// Folds a BatchNorm to `[factor, offset]`, for `x * factor + offset`.
    pub fn fold_batch_norm(&self, norm: BatchNorm) -> Result<[ValueId; 2]> {
        let deviation = self.sqrt(self.add(norm.variance, norm.epsilon)?)?;
        let factor = self.div(norm.scale, deviation)?;
        let offset = self.sub(norm.bias, self.mul(norm.mean, factor)?)?;
        Ok([factor, offset])
    }

    /// `x * factor + offset`, given one of each for every channel.
    pub fn scale_channels(&self, x: ValueId, [factor, offset]: [ValueId; 2]) -> Result<ValueId> {
        let axis = i64::from(self.rank(x)? > 1);
        let scaled = self.mul(x, self.align_to_axis(factor, x, axis)?)?;
        self.add(scaled, self.align_to_axis(offset, x, axis)?)
    }

    /// `scale` and `bias` have one element for each channel.
    pub fn instance_norm(&self, x: ValueId, scale: ValueId, bias: ValueId, epsilon: f32) -> Result<ValueId> {
        let axes = (2..self.rank(x)? as isize).collect_small();
        let op = Op::Normalize { axes, epsilon, center: true };
        self.apply(op, &[x, self.align_to_axis(scale, x, 1)?, self.align_to_axis(bias, x, 1)?])
    }

    /// `scale` and `bias` have one element for each channel, or one for each group.
    pub fn group_norm(&self, x: ValueId, groups: i64, [scale, bias]: [ValueId; 2], epsilon: f32) -> Result<ValueId> {
        let group_channels = self.div(self.dim(x, 1)?, groups)?;
        let shape = [self.dim(x, 0)?, self.literal([groups]), group_channels, self.count_elements(x, 2, END)?];
        let grouped = self.reshape_to(x, &shape)?;
        let scale = self.reshape(scale, [groups, -1, 1])?;
        let bias = self.reshape(bias, [groups, -1, 1])?;
        let op = Op::Normalize { axes: vec![2, 3], epsilon, center: true };
        let normalized = self.apply(op, &[grouped, scale, bias])?;
        self.reshape_to(normalized, &[self.shape(x)?])
    }

    /// `x / (bias + alpha * mean(x²)) ^ beta`, where the mean is over `size` neighbouring channels.
    pub fn local_response_norm(&self, x: ValueId, Lrn { size, alpha, beta, bias }: Lrn) -> Result<ValueId> {
        let planes = [self.dim(x, 0)?, self.literal([1]), self.dim(x, 1)?, self.count_elements(x, 2, END)?];
        let pads = vec![((size as isize - 1) / 2, size as isize / 2), (0, 0)];
        let window = Window::undilated(vec![1; 2], Padding::Explicit(pads));
        let pool =
            Op::Pool { kind: PoolKind::Average { count_padding: true }, kernel: vec![size, 1], window, ceil: false };
        let squares = self.reshape_to(self.mul(x, x)?, &planes)?;
        let mean = self.apply(pool, &[squares])?;
        let mean = self.reshape_to(mean, &[self.shape(x)?])?;
        let base = self.add(self.mul(mean, alpha)?, bias)?;
        self.mul(x, self.binary(Binary::Pow, base, -beta)?)
    }
}
