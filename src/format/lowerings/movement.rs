//! Data movement: flatten, flip, tile, pad, pixel shuffle, and splitting attention heads.

use crate::error::{Result, ensure};
use crate::format::builder::{Builder, END};
use crate::graph::{Op, PadMode, ValueId};

impl Builder<'_> {
    /// Flattens `x` to a matrix. The axes before `axis` become the rows, and the others the columns.
    pub fn flatten(&self, x: ValueId, axis: i64) -> Result<ValueId> {
        if let Ok(rank) = self.rank(x) {
            let fits = (-(rank as i64)..=rank as i64).contains(&axis);
            ensure!(fits, InvalidModel, "axis {axis} is out of range for rank {rank}");
        }
        let columns = self.count_elements(x, axis, END)?;
        match (axis, self.known_int(columns)) {
            (1, None) => self.reshape(x, [0, -1]),
            (1, Some(columns @ 1..)) => self.reshape(x, [0, columns]),
            _ => self.reshape_to(x, &[self.count_elements(x, 0, axis)?, columns]),
        }
    }

    /// Merges the axes `start..end` into one.
    #[cfg(any(feature = "mnn", feature = "paddle"))]
    pub fn merge_axes(&self, x: ValueId, start: i64, end: i64) -> Result<ValueId> {
        let shape =
            [self.shape_slice(x, 0, start)?, self.count_elements(x, start, end)?, self.shape_slice(x, end, END)?];
        self.reshape_to(x, &shape)
    }

    /// Swaps the last two axes if `transposed` is set. A vector stays as it is.
    pub fn transpose_matrices(&self, x: ValueId, transposed: bool) -> Result<ValueId> {
        if transposed && self.rank(x)? > 1 { self.move_axis(x, -1, -2) } else { Ok(x) }
    }

    /// Reverses the order of the elements along each of `axes`.
    pub fn flip(&self, x: ValueId, axes: Vec<i64>) -> Result<ValueId> {
        let minus_ones = self.literal(vec![-1; axes.len()]);
        let ends = self.literal(vec![i64::MIN; axes.len()]);
        self.apply(Op::Slice, &[x, minus_ones, ends, self.literal(axes), minus_ones])
    }

    /// Reverses the first elements along `axis`: as many as `lengths` has for each position of `batch_axis`.
    pub fn reverse_sequence(&self, x: ValueId, lengths: ValueId, axis: i64, batch_axis: i64) -> Result<ValueId> {
        let indices = self.iota_along(x, axis)?;
        let lengths = self.align_to_axis(lengths, x, batch_axis)?;
        let reversed = self.sub(self.sub(lengths, 1)?, indices)?;
        let sources = self.select(self.less(indices, lengths)?, reversed, indices)?;
        let sources = self.expand(sources, self.shape(x)?)?;
        self.apply(Op::GatherElements { axis: axis as isize }, &[x, sources])
    }

    /// Keeps the upper or the lower triangle of each matrix, from `diagonal` on, and zeroes the rest.
    pub fn trilu(&self, x: ValueId, diagonal: ValueId, upper: bool) -> Result<ValueId> {
        let offsets = self.sub(self.iota_along(x, -1)?, self.iota_along(x, -2)?)?;
        let is_kept =
            if upper { self.less_or_equal(diagonal, offsets)? } else { self.less_or_equal(offsets, diagonal)? };
        self.select(is_kept, x, self.scalar_like(x, 0.0)?)
    }

    /// Channel shuffle: splits the channel axis in two and swaps those. The vectors `split` together hold the two
    /// sizes.
    pub fn shuffle_channels(&self, x: ValueId, split: &[ValueId]) -> Result<ValueId> {
        let parts = [&[self.dim(x, 0)?], split, &[self.shape_slice(x, 2, END)?]].concat();
        let shuffled = self.move_axis(self.reshape_to(x, &parts)?, 1, 2)?;
        self.reshape_to(shuffled, &[self.shape(x)?])
    }

    /// Repeats `x` along each axis, as often as the vector `repeats` says.
    pub fn tile(&self, x: ValueId, repeats: ValueId) -> Result<ValueId> {
        let rank = self.rank(x)? as i64;
        let fits = self.known_size(repeats, 0).is_none_or(|count| count as i64 == rank);
        ensure!(fits, InvalidModel, "there must be one count of repeats for each of the {rank} axes");
        let mut new_axes = Vec::new();
        let mut broadcast_shape = Vec::new();
        let mut merged = Vec::new();
        for axis in 0..rank {
            let size = self.dim(x, axis)?;
            let times = self.gather(repeats, 0, [axis])?;
            let repeated = self.known_int(times) != Some(1);
            if repeated {
                new_axes.push(broadcast_shape.len() as i64);
                broadcast_shape.push(times);
            }
            broadcast_shape.push(self.literal([1]));
            merged.push(if repeated { self.mul(size, times)? } else { size });
        }
        if new_axes.is_empty() {
            return Ok(x);
        }
        let expanded = self.expand(self.unsqueeze(x, new_axes)?, self.concat(0, &broadcast_shape)?)?;
        self.reshape_to(expanded, &merged)
    }

    /// Pads one axis with `fill`. `before` and `after` are vectors of one element, and crop if negative.
    pub fn pad_axis(&self, x: ValueId, axis: i64, [before, after]: [ValueId; 2], fill: f32) -> Result<ValueId> {
        let inputs = [x, self.concat(0, &[before, after])?, self.scalar_like(x, fill)?, self.literal([axis])];
        self.apply(Op::Pad(PadMode::Constant), &inputs)
    }

    /// Moves channels into squares of `block` by `block` pixels. `channel_major` selects the order of PyTorch's pixel
    /// shuffle (ONNX's CRD) over that of TensorFlow (DCR).
    pub fn depth_to_space(&self, x: ValueId, block: i64, channel_major: bool) -> Result<ValueId> {
        let [batch, channels, height, width] = self.image_dims(x)?;
        let square = self.literal([block, block]);
        let depth = self.div(channels, block * block)?;
        let moved = if channel_major {
            self.transpose(self.reshape_to(x, &[batch, depth, square, height, width])?, [0, 1, 4, 2, 5, 3])?
        } else {
            self.transpose(self.reshape_to(x, &[batch, square, depth, height, width])?, [0, 3, 4, 1, 5, 2])?
        };
        self.reshape_to(moved, &[batch, depth, self.mul(height, block)?, self.mul(width, block)?])
    }

    /// The inverse of [`Self::depth_to_space`].
    pub fn space_to_depth(&self, x: ValueId, block: i64, channel_major: bool) -> Result<ValueId> {
        let [batch, channels, height, width] = self.image_dims(x)?;
        let rows = self.div(height, block)?;
        let columns = self.div(width, block)?;
        let side = self.literal([block]);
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
