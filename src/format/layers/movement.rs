//! Layers that give elements another shape or order, repeat them, or pad them.

use crate::error::{Result, ensure};
use crate::format::builder::{Builder, END};
use crate::graph::{Op, PadMode, ValueId};

impl Builder<'_> {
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

    /// Makes one axis of the axes `start..end`.
    #[cfg(any(feature = "mnn", feature = "paddle"))]
    pub fn merge_axes(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        self.reshape_to(x, &[self.shape_part(x, 0, start)?, self.count(x, start, end)?, self.shape_part(x, end, END)?])
    }

    /// Swaps the last two axes if `swaps`. A vector stays as it is.
    #[cfg(any(feature = "mnn", feature = "paddle"))]
    pub fn transpose_matrices(&self, x: ValueId, swaps: bool) -> Result<ValueId> {
        if swaps && self.rank(x)? > 1 { self.move_axis(x, -1, -2) } else { Ok(x) }
    }

    /// Reverses the order of the elements along each of `axes`.
    pub fn flip(&self, x: ValueId, axes: Vec<i64>) -> Result<ValueId> {
        let [back, before_the_first] = [-1, i64::MIN].map(|number| self.value(vec![number; axes.len()]));
        self.apply(Op::Slice, &[x, back, before_the_first, self.value(axes), back])
    }

    /// Reverses the first elements along `axis`: as many as `lengths` has for each position of `batch_axis`.
    pub fn reverse_sequence(&self, x: ValueId, lengths: ValueId, axis: i64, batch_axis: i64) -> Result<ValueId> {
        let places = self.positions(x, axis)?;
        let lengths = self.along(lengths, x, batch_axis)?;
        let sources = self.select(self.less(places, lengths)?, self.sub(self.sub(lengths, 1)?, places)?, places)?;
        self.apply(Op::GatherElements { axis: axis as isize }, &[x, self.expand(sources, self.shape(x)?)?])
    }

    /// Keeps a diagonal of each matrix and what lies above it, or unless `upper`, below it. The rest becomes 0.
    pub fn triangle(&self, x: ValueId, diagonal: ValueId, upper: bool) -> Result<ValueId> {
        let offsets = self.sub(self.positions(x, -1)?, self.positions(x, -2)?)?;
        let (low, high) = if upper { (diagonal, offsets) } else { (offsets, diagonal) };
        self.select(self.less_or_equal(low, high)?, x, self.like(x, 0.0)?)
    }

    /// Transposes the channels as a matrix, whose two sizes are the vectors `split`, joined.
    pub fn shuffle_channels(&self, x: ValueId, split: &[ValueId]) -> Result<ValueId> {
        let parts = [&[self.dim(x, 0)?], split, &[self.shape_part(x, 2, END)?]].concat();
        self.reshape_to(self.move_axis(self.reshape_to(x, &parts)?, 1, 2)?, &[self.shape(x)?])
    }

    /// Repeats `x` along each axis, as often as the vector `repeats` says.
    pub fn tile(&self, x: ValueId, repeats: ValueId) -> Result<ValueId> {
        let rank = self.rank(x)? as i64;
        let fits = self.size(repeats, 0).is_none_or(|count| count as i64 == rank);
        ensure!(fits, InvalidModel, "there must be one count of repeats for each of the {rank} axes");
        let mut new_axes = Vec::new();
        let mut spread = Vec::new();
        let mut merged = Vec::new();
        for axis in 0..rank {
            let size = self.dim(x, axis)?;
            let times = self.gather(repeats, 0, [axis])?;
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
        let square = self.value([block, block]);
        let depth = self.div(channels, block * block)?;
        let (split, order) =
            if channel_major { ([depth, square], [0, 1, 4, 2, 5, 3]) } else { ([square, depth], [0, 3, 4, 1, 5, 2]) };
        let moved = self.transpose(self.reshape_to(x, &[batch, split[0], split[1], height, width])?, order)?;
        self.reshape_to(moved, &[batch, depth, self.mul(height, block)?, self.mul(width, block)?])
    }

    /// The inverse of [`Self::depth_to_space`].
    pub fn space_to_depth(&self, x: ValueId, block: i64, channel_major: bool) -> Result<ValueId> {
        let [batch, channels, height, width] = self.image_dims(x)?;
        let rows = self.div(height, block)?;
        let columns = self.div(width, block)?;
        let side = self.value([block]);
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

    fn image_dims(&self, x: ValueId) -> Result<[ValueId; 4]> {
        let rank = self.rank(x).unwrap_or(4);
        ensure!(rank == 4, InvalidModel, "the input has rank {rank}, not 4");
        Ok([self.dim(x, 0)?, self.dim(x, 1)?, self.dim(x, 2)?, self.dim(x, 3)?])
    }
}
