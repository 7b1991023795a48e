//! Pools that are not just one operator's window.

use crate::error::{Result, ensure};
use crate::format::builder::Builder;
use crate::graph::{Reduction, ValueId};

/// Pads the end of each axis so far that the count of windows rounds up. Unlike a pool's own `ceil`, this keeps a last
/// window that starts in the padding, and all of that window counts towards an average.
pub fn round_up(pads: &mut [(isize, isize)], strides: &[usize]) {
    pads.iter_mut().zip(strides).for_each(|((_, after), &stride)| *after += stride as isize - 1);
}

impl Builder<'_> {
    /// The axes of an image that follow its channels.
    pub fn spatial_axes(&self, x: ValueId) -> Result<Vec<i64>> {
        Ok((2..self.rank(x)? as i64).collect())
    }

    pub fn global_pool(&self, kind: Reduction, x: ValueId) -> Result<ValueId> {
        self.reduce(kind, x, self.spatial_axes(x)?, true)
    }

    /// Pools one axis to `count` windows, whose lengths may differ. A short one is filled up with its last element.
    pub fn adaptive_pool(&self, x: ValueId, axis: i64, count: i64, kind: Reduction) -> Result<ValueId> {
        ensure!(count > 0, InvalidModel, "it cannot pool to a size of {count}");
        if count == 1 {
            return self.reduce(kind, x, [axis], true);
        }
        let size = self.dim(x, axis)?;
        let windows = self.unsqueeze(self.iota(count)?, [1])?;
        let starts = self.div(self.mul(windows, size)?, count)?;
        let ends = self.div(self.add(self.mul(self.add(windows, 1)?, size)?, count - 1)?, count)?;
        let lengths = self.sub(ends, starts)?;
        let places = self.add(starts, self.iota(self.reduce(Reduction::Max, lengths, [0, 1], false)?)?)?;
        let gathered = self.gather(x, axis, self.min(places, self.sub(ends, 1)?)?)?;
        if kind == Reduction::Max {
            return self.reduce(kind, gathered, [axis + 1], false);
        }
        // The filling is chosen away, since multiplying an infinity by 0 would give NaN.
        let trailing = Vec::from_iter(2..self.rank(x)? as i64 + 1 - axis);
        let inside = self.select(self.unsqueeze(self.less(places, ends)?, trailing.clone())?, gathered, 0.0)?;
        let shares = self.div(inside, self.unsqueeze(self.cast(lengths, self.dtype(x))?, trailing)?)?;
        self.reduce(Reduction::Sum, shares, [axis + 1], false)
    }
}
