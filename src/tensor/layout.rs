//! Strided layouts, which say where a tensor's elements lie in a buffer. Transposes, slices, broadcasts and most
//! reshapes change only the layout.

use super::shape::Dims;
use crate::collections::CollectSmall;
use crate::error::{Result, bail};

/// Maps an index to `offset + Σ index[axis] * strides[axis]`, counted in elements.
///
/// Shapes are always logical: a channels-last image keeps the shape `[N,C,H,W]`, and has stride 1 on axis 1.
/// The stride of an axis of size 1 means nothing.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub offset: usize,
}

impl Layout {
    /// Returns the row-major layout with no gaps.
    pub fn dense(shape: &[usize]) -> Self {
        Self::dense_in(shape, &(0..shape.len()).collect_small::<Vec<_>>())
    }

    /// Returns the layout with no gaps whose axes are nested in `order`, outermost first.
    pub fn dense_in(shape: &[usize], order: &[usize]) -> Self {
        let mut strides = vec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
        }
        Self { shape: shape.to_vec(), strides, offset: 0 }
    }

    /// Returns the axis order that puts axis 1 innermost, such as NHWC.
    pub fn channels_last(rank: usize) -> Vec<usize> {
        (0..rank).filter(|&axis| axis != 1).chain((rank > 1).then_some(1)).collect_small()
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Returns the number of buffer elements from this layout's first to just past its last.
    pub fn span(&self) -> usize {
        if self.is_empty() { 0 } else { 1 + self.axes().map(|(size, stride)| (size - 1) * stride).sum::<usize>() }
    }

    /// Yields the size and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Returns the number of elements, without those that a broadcast repeats.
    pub fn distinct_len(&self) -> usize {
        self.axes().filter(|&(_, stride)| stride > 0).map(|(size, _)| size).product()
    }

    /// Returns true if this is row-major with no gaps, at any offset.
    pub fn is_dense(&self) -> bool {
        let mut next = 1;
        self.is_empty()
            || self.axes().rev().all(|(size, stride)| {
                let expected = next;
                next *= size;
                size == 1 || stride == expected
            })
    }

    /// Returns the axes from outermost to innermost in memory. Broadcast axes and those of size 1 keep their place.
    pub fn order(&self) -> Vec<usize> {
        let is_sorted_axis = |axis: usize| self.shape[axis] > 1 && self.strides[axis] > 0;
        let mut order = Vec::from_iter(0..self.rank());
        // This is an insertion sort that skips the axes which keep their place.
        for next in 1..self.rank() {
            let mut inner = next;
            for outer in (0..next).rev() {
                if is_sorted_axis(inner)
                    && is_sorted_axis(outer)
                    && self.strides[order[outer]] < self.strides[order[inner]]
                {
                    order.swap(outer, inner);
                    inner = outer;
                }
            }
        }
        order
    }

    /// Axis `i` of the result is axis `order[i]` of this.
    pub fn permute(&self, order: &[usize]) -> Self {
        let pick = |values: &[usize]| order.iter().map(|&axis| values[axis]).collect_small();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), offset: self.offset }
    }

    /// Selects `count` positions of `axis`, `step` apart, from `start` on. The positions must exist.
    pub fn slice(&self, axis: usize, start: usize, count: usize, step: usize) -> Self {
        let mut slice = self.clone();
        slice.shape[axis] = count;
        if count > 0 {
            slice.offset += start * self.strides[axis];
        }
        if count > 1 {
            slice.strides[axis] *= step;
        }
        slice
    }

    /// Repeats axes of size 1, and adds leading axes, to fill `shape`. Returns `None` if the shapes do not broadcast.
    pub fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let added = shape.len().checked_sub(self.rank())?;
        let mut strides = vec![0; added];
        for ((size, stride), &wanted) in self.axes().zip(&shape[added..]) {
            strides.push(match size {
                1 => 0,
                _ if size == wanted => stride,
                _ => return None,
            });
        }
        Some(Self { shape: shape.to_vec(), strides, offset: self.offset })
    }

    /// Reshapes to `shape`, which has as many elements. Returns `None` if that would take a copy.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut reshaped = Self { offset: self.offset, ..Self::dense(shape) };
        if self.is_empty() {
            return Some(reshaped);
        }
        // Each run of evenly spaced elements must be cut into whole axes of the new shape.
        let merged = Self::coalesce(&[self]).pop()?;
        let mut runs = merged.axes().rev();
        let mut left = 1;
        let mut stride = 1;
        for (axis, &size) in shape.iter().enumerate().rev() {
            if size > 1 && left == 1 {
                (left, stride) = runs.next()?;
            }
            if size == 0 || !left.is_multiple_of(size) {
                return None;
            }
            reshaped.strides[axis] = stride;
            left /= size;
            stride *= size;
        }
        Some(reshaped)
    }

    /// Given layouts of one shape, drops axes of size 1 and merges neighbours that are evenly spaced in all of them.
    pub fn coalesce(layouts: &[&Self]) -> Vec<Self> {
        let mut merged: Vec<_> =
            layouts.iter().map(|layout| Self { offset: layout.offset, ..Self::dense(&[]) }).collect_small();
        let shape = layouts.first().map_or(&[][..], |layout| &layout.shape);
        for (axis, &size) in shape.iter().enumerate().filter(|&(_, &size)| size != 1) {
            let continues =
                |(merged, layout): (&Self, &&Self)| merged.strides.last() == Some(&(layout.strides[axis] * size));
            let joins = merged.iter().zip(layouts).all(continues);
            for (merged, layout) in merged.iter_mut().zip(layouts) {
                let outer = if joins { merged.strides.pop().and(merged.shape.pop()) } else { None };
                merged.shape.push(size * outer.unwrap_or(1));
                merged.strides.push(layout.strides[axis]);
            }
        }
        merged
    }

    /// Yields the position of every element, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.len()).map(|mut index| {
            self.axes().rev().fold(self.offset, |position, (size, stride)| {
                let along = index % size;
                index /= size;
                position + along * stride
            })
        })
    }
}

/// Returns the shape that `a` and `b` broadcast to, by NumPy's rule.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = long.to_vec();
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        match (*size, other) {
            (1, _) => *size = other,
            (_, 1) => {}
            (size, other) if size == other => {}
            _ => bail!(InvalidInput, "shapes {} and {} do not broadcast", Dims(a), Dims(b)),
        }
    }
    Ok(shape)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reshape_is_a_view_only_when_it_keeps_the_order_of_elements() {
        let image = Layout::dense_in(&[2, 6, 4, 5], &Layout::channels_last(4));
        let sliced = Layout::dense(&[4, 12]).slice(1, 2, 4, 2);
        let repeated = Layout::dense(&[1, 3]).broadcast(&[2, 2, 3]).unwrap();
        for (layout, shape, is_view) in [
            (&image, &[2, 6, 20][..], true),
            (&image, &[2, 2, 3, 1, 4, 5], true),
            (&image, &[2, 120], false),
            (&sliced, &[2, 2, 2, 2], true),
            (&sliced, &[16], false),
            (&repeated, &[4, 3], true),
            (&repeated, &[2, 6], false),
        ] {
            let view = layout.reshape(shape);
            assert_eq!(view.is_some(), is_view, "{layout:?} to {shape:?}");
            assert!(view.is_none_or(|view| view.positions().eq(layout.positions())), "{layout:?} to {shape:?}");
        }
    }

    #[test]
    fn axes_merge_only_where_every_layout_allows() {
        let full = Layout::dense(&[2, 1, 3, 4]);
        let bias = Layout::dense(&[4]).broadcast(&full.shape).unwrap();
        let merged = Layout::coalesce(&[&full, &bias]);
        assert_eq!((&merged[0].shape[..], &merged[1].strides[..]), (&[6, 4][..], &[0, 1][..]));
    }

    #[test]
    fn order_recovers_how_axes_are_nested() {
        assert_eq!(Layout::dense_in(&[2, 6, 4, 5], &[0, 2, 3, 1]).order(), [0, 2, 3, 1]);
        assert_eq!(Layout::dense_in(&[2, 1, 4, 5], &[3, 2, 1, 0]).order(), [3, 1, 2, 0]);
    }
}
