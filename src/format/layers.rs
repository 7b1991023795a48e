//! Layers that several formats have, in terms of the operator set. Images are `[N,C,...]`.

use std::f32::consts::PI;

use super::builder::{Builder, END};
use crate::error::{Result, ensure};
use crate::graph::{Binary, Op, PadMode, Padding, Pooling, Reduction, Unary, ValueId, Window};

impl Builder<'_> {
    /// The axes of an image that follow its channels.
    pub fn spatial_axes(&self, x: ValueId) -> Result<Vec<i64>> {
        Ok((2..self.rank(x)? as i64).collect())
    }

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
        let window = Window { strides: vec![1; 2], dilations: vec![1; 2], padding: Padding::Explicit(pads) };
        let pool =
            Op::Pool { kind: Pooling::Average { count_padding: true }, kernel: vec![size, 1], window, ceil: false };
        let mean = self.apply(pool, &[self.reshape_to(self.mul(x, x)?, &planes)?])?;
        let base = self.add(self.mul(self.reshape_to(mean, &[self.shape(x)?])?, alpha)?, bias)?;
        self.mul(x, self.binary(Binary::Pow, base, -beta)?)
    }

    pub fn global_pool(&self, kind: Reduction, x: ValueId) -> Result<ValueId> {
        self.reduce(kind, x, self.spatial_axes(x)?, true)
    }

    /// A matrix whose rows are made of the axes from `axis` on.
    pub fn flatten(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        if let Ok(rank) = self.rank(x) {
            let fits = (-(rank as i64)..=rank as i64).contains(&axis);
            ensure!(fits, InvalidModel, "axis {axis} is out of range for rank {rank}");
        }
        let columns = self.count(x, axis, END)?;
        match (axis, self.known_int(columns)) {
            (1, None) => self.reshape(x, [0, -1]),
            (1, Some(columns @ 1..)) => self.reshape(x, [0, columns]),
            _ => self.reshape_to(x, &[self.count(x, 0, axis)?, columns]),
        }
    }

    /// Repeats `x` along each axis, as often as the vector `repeats` says.
    pub fn tile(&self, x: ValueId, repeats: ValueId) -> Result<ValueId> {
        let rank = self.rank(x)? as i64;
        let fits = self.size(repeats, 0).is_none_or(|count| count as i64 == rank);
        ensure!(fits, InvalidModel, "there must be one count of repeats for each of the {rank} axes");
        let (mut new_axes, mut spread, mut merged) = (Vec::new(), Vec::new(), Vec::new());
        for axis in 0..rank {
            let (size, times) = (self.dim(x, axis)?, self.gather(repeats, 0, [axis])?);
            let repeated = self.known_int(times) != Some(1);
            if repeated {
                new_axes.push(spread.len() as i64);
                spread.push(times);
            }
            spread.push(self.value([1]));
            merged.push(if repeated { self.mul(size, times)? } else { size });
        }
        if new_axes.is_empty() {
            return Ok(x);
        }
        self.reshape_to(self.expand(self.unsqueeze(x, new_axes)?, self.concat(0, &spread)?)?, &merged)
    }

    /// Pads one axis with `fill`. `before` and `after` are vectors of one element, and crop if negative.
    pub fn pad_axis(&self, x: ValueId, axis: i64, [before, after]: [ValueId; 2], fill: f32) -> Result<ValueId> {
        let inputs = [x, self.concat(0, &[before, after])?, self.like(x, fill)?, self.value([axis])];
        self.apply(Op::Pad(PadMode::Constant), &inputs)
    }

    /// Moves channels into squares of `block` pixels. With `channel_major` a square's pixels come from neighbouring
    /// channels, as in PyTorch's pixel shuffle.
    pub fn depth_to_space(&self, x: ValueId, block: i64, channel_major: bool) -> Result<ValueId> {
        let [batch, channels, height, width] = self.image_dims(x)?;
        let (square, depth) = (self.value([block, block]), self.div(channels, block * block)?);
        let (split, order) =
            if channel_major { ([depth, square], [0, 1, 4, 2, 5, 3]) } else { ([square, depth], [0, 3, 4, 1, 5, 2]) };
        let moved = self.transpose(self.reshape_to(x, &[batch, split[0], split[1], height, width])?, order)?;
        self.reshape_to(moved, &[batch, depth, self.mul(height, block)?, self.mul(width, block)?])
    }

    /// The inverse of [`Self::depth_to_space`].
    pub fn space_to_depth(&self, x: ValueId, block: i64, channel_major: bool) -> Result<ValueId> {
        let [batch, channels, height, width] = self.image_dims(x)?;
        let (rows, columns, side) = (self.div(height, block)?, self.div(width, block)?, self.value([block]));
        let order = if channel_major { [0, 1, 3, 5, 2, 4] } else { [0, 3, 5, 1, 2, 4] };
        let moved = self.transpose(self.reshape_to(x, &[batch, channels, rows, side, columns, side])?, order)?;
        self.reshape_to(moved, &[batch, self.mul(channels, block * block)?, rows, columns])
    }

    /// `[N,L,heads*D]` to `[N,heads,L,D]`.
    pub fn split_heads(&self, x: ValueId, heads: i64) -> Result<ValueId> {
        self.transpose(self.reshape(x, [0, 0, heads, -1])?, [0, 2, 1, 3])
    }

    /// The inverse of [`Self::split_heads`].
    pub fn merge_heads(&self, x: ValueId) -> Result<ValueId> {
        self.reshape(self.transpose(x, [0, 2, 1, 3])?, [0, 0, -1])
    }

    /// By repeated squaring, as f32 is exact only up to 2²⁴. Both operands are `I64`.
    pub fn integer_power(&self, base: ValueId, exponent: ValueId) -> Result<ValueId> {
        // Above 63 only the bases 0, 1 and -1 do not overflow, and for those the parity is enough.
        let size = self.unary(Unary::Abs, exponent)?;
        let bits = self.min(size, self.add(self.and(size, 1)?, 62)?)?;
        let (mut power, mut square) = (self.value(1), base);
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

    fn image_dims(&self, x: ValueId) -> Result<[ValueId; 4]> {
        let rank = self.rank(x).unwrap_or(4);
        ensure!(rank == 4, InvalidModel, "the input has rank {rank}, not 4");
        Ok([self.dim(x, 0)?, self.dim(x, 1)?, self.dim(x, 2)?, self.dim(x, 3)?])
    }
}
