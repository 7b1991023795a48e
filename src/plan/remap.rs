//! Translates views of one side of a copy into views of the same elements on the other side.

use super::view::View;
use crate::tensor::Layout;

/// The two sides of a copy, with the axes ordered as they are nested in `from`.
pub struct Remap {
    pub from: View,
    pub to: View,
}

/// A translated view. It has more axes than the original wherever one stride cannot describe an axis.
pub struct Remapped {
    pub view: View,
    /// For each axis of `view`, the original axis that it is part of.
    pub origins: Vec<usize>,
}

impl Remap {
    /// Returns `None` if `from` repeats elements, because those have several places in `to`.
    pub fn new(from: &View, to: &View) -> Option<Self> {
        let order = from.layout.order();
        let is_distinct = from.layout.distinct_len() == from.layout.len();
        is_distinct.then(|| Self { from: from.permute(&order), to: to.permute(&order) })
    }

    /// Returns `None` unless every element of `layout` is copied, and strides can describe where to.
    pub fn apply(&self, layout: &Layout) -> Option<Remapped> {
        let from = &self.from.layout;
        let to = &self.to.layout;
        let mut moved = Layout { shape: Vec::new(), strides: Vec::new(), offset: to.offset };
        // The highest index that `layout` reaches along each axis of the copy. No index may carry into the next axis.
        let mut highest = Vec::new();
        let mut rest = layout.offset.checked_sub(from.offset)?;
        for (&from_stride, &to_stride) in from.strides.iter().zip(&to.strides) {
            highest.push(rest / from_stride);
            moved.offset += rest / from_stride * to_stride;
            rest %= from_stride;
        }

        let mut origins = Vec::new();
        for origin in (0..layout.rank()).rev() {
            let mut size = layout.shape[origin];
            let mut stride = layout.strides[origin];
            loop {
                let mut part = size;
                let mut moved_stride = stride;
                if size > 1 && stride > 0 {
                    let axis = from.strides.iter().position(|&from_stride| from_stride <= stride)?;
                    let step = stride / from.strides[axis];
                    part = size.min(from.shape[axis].div_ceil(step));
                    if part == 1 || !size.is_multiple_of(part) || !stride.is_multiple_of(from.strides[axis]) {
                        return None;
                    }
                    highest[axis] += (part - 1) * step;
                    moved_stride = step * to.strides[axis];
                }
                moved.shape.insert(0, part);
                moved.strides.insert(0, moved_stride);
                origins.insert(0, origin);
                if part == size {
                    break;
                }
                size /= part;
                stride *= part;
            }
        }
        let is_copied = rest == 0 && highest.iter().zip(&from.shape).all(|(index, size)| index < size);
        is_copied.then(|| Remapped { view: self.to.with(moved), origins })
    }
}

impl Remapped {
    /// Splits the axes of `other`, which has the original's shape, as this view's were split.
    pub fn split_alike(&self, other: &View) -> View {
        let shape = self.view.shape().to_vec();
        let mut next_strides = other.layout.strides.clone();
        let mut strides = vec![0; shape.len()];
        for (axis, &origin) in self.origins.iter().enumerate().rev() {
            strides[axis] = next_strides[origin];
            next_strides[origin] *= shape[axis];
        }
        other.with(Layout { shape, strides, offset: other.layout.offset })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::plan::Storage;

    #[test]
    fn a_view_is_translated_only_if_all_of_it_is_copied_and_then_shows_the_same_elements() {
        let view = |layout: Layout| View { buffer: 0, storage: Storage::F32, layout };
        let whole = Layout::dense(&[6, 4, 10]);
        let from = whole.slice(2, 0, 8, 1);
        let to = Layout::dense_in(&[6, 4, 11], &[1, 0, 2]).slice(2, 3, 8, 1);
        let places: HashMap<_, _> = from.positions().zip(to.positions()).collect();
        let remap = Remap::new(&view(from.clone()), &view(to)).unwrap();
        let rows = from.reshape(&[24, 8]).unwrap();
        for (layout, rank) in [
            (from.permute(&[2, 0, 1]), Some(3)),
            (rows.clone(), Some(3)),
            (rows.slice(0, 1, 12, 2).slice(1, 2, 3, 2), Some(3)),
            (rows.slice(0, 5, 1, 1).broadcast(&[7, 8]).unwrap(), Some(2)),
            (rows.slice(0, 2, 4, 1), None),
            (rows.slice(0, 0, 8, 3), None),
            (whole.slice(2, 1, 8, 1), None),
            (whole.slice(2, 9, 1, 1), None),
        ] {
            let moved = remap.apply(&layout).map(|moved| moved.view.layout);
            assert_eq!(moved.as_ref().map(Layout::rank), rank, "{layout:?}");
            let expected = layout.positions().map(|position| places[&position]);
            assert!(moved.is_none_or(|moved| moved.positions().eq(expected)), "{layout:?}");
        }
    }
}
