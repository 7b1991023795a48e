//! Global pooling, adaptive pooling, and `ceil_mode` by extra padding.

use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::builder::Builder;
use crate::graph::{Reduction, ValueId};

/// Extends the padding at the end of each axis so that the output size rounds up. Unlike the pool operator's `ceil`,
/// this keeps a last window that starts in the padding, and counts that whole window in an average.
pub fn pad_for_ceil_mode(pads: &mut [(isize, isize)], strides: &[usize]) {
    for ((_, after), &stride) in pads.iter_mut().zip(strides) {
        *after += stride as isize - 1;
    }
}

impl Builder<'_> {
    /// The axes of an image that follow its channels.
    pub fn spatial_axes(&self, x: ValueId) -> Result<Vec<i64>> {
        Ok((2..self.rank(x)? as i64).collect_small())
    }

    pub fn global_pool(&self, kind: Reduction, x: ValueId) -> Result<ValueId> {
        self.reduce(kind, x, self.spatial_axes(x)?, true)
    }

    /// Pools one axis to `count` windows, whose lengths may differ. A short window is padded with its last element.
    pub fn adaptive_pool(&self, x: ValueId, axis: i64, count: i64, kind: Reduction) -> Result<ValueId> {
        ensure!(count > 0, InvalidModel, "it cannot pool to a size of {count}");
        if count == 1 {
            return self.reduce(kind, x, [axis], true);
        }
        let size = self.dim(x, axis)?;
        let windows = self.unsqueeze(self.iota(count)?, [1])?;
        let starts = self.div(self.mul(windows, size)?, count)?;
        let next_windows = self.add(windows, 1)?;
        let ends = self.add(self.mul(next_windows, size)?, count - 1)?;
        let ends = self.div(ends, count)?;
        let lengths = self.sub(ends, starts)?;
        let longest = self.reduce(Reduction::Max, lengths, [0, 1], false)?;
        let indices = self.add(starts, self.iota(longest)?)?;
        let clamped = self.min(indices, self.sub(ends, 1)?)?;
        let gathered = self.gather(x, axis, clamped)?;
        if kind == Reduction::Max {
            return self.reduce(kind, gathered, [axis + 1], false);
        }
        // The padding is removed by a select, because multiplying an infinity by 0 would give NaN.
        let trailing = Vec::from_iter(2..self.rank(x)? as i64 + 1 - axis);
        let is_inside = self.unsqueeze(self.less(indices, ends)?, trailing.clone())?;
        let inside = self.select(is_inside, gathered, 0.0)?;
        let divisors = self.unsqueeze(self.cast(lengths, self.dtype(x))?, trailing)?;
        self.reduce(Reduction::Sum, self.div(inside, divisors)?, [axis + 1], false)
    }
}
