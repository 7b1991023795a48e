//! Merges the axes of strided operands, so that they fit in a kernel's push constants.

use super::step::Kernel;
use super::view::View;
use crate::collections::CollectSmall;
use crate::error::{Error, error};
use crate::tensor::Layout;

/// Gives `views`, which have one shape, as few axes as possible when walked in `order`. Returns `None` if that is still
/// more than a strided kernel takes.
pub fn merge_axes(views: &[&View], order: &[usize]) -> Option<Vec<View>> {
    let merged = coalesce(views, order);
    (merged[0].layout.rank() <= Kernel::strided_rank(views.len())).then_some(merged)
}

/// Keeps the given `axes` of `views`, in that order, and merges the neighbours that are contiguous in every view.
pub fn coalesce(views: &[&View], axes: &[usize]) -> Vec<View> {
    let picked: Vec<_> = views.iter().map(|view| view.layout.permute(axes)).collect_small();
    let merged = Layout::coalesce(&picked.iter().collect_small::<Vec<_>>());
    views.iter().zip(merged).map(|(view, layout)| view.with(layout)).collect_small()
}

/// Appends `count` axes of size 1 to `layout`, so that it broadcasts along earlier axes.
pub fn with_trailing_axes(layout: &Layout, count: usize) -> Layout {
    let mut extended = layout.clone();
    extended.shape.resize(layout.rank() + count, 1);
    extended.strides.resize(layout.rank() + count, 0);
    extended
}

pub fn too_many_axes() -> Error {
    error!(Unsupported, "its tensors have more axes than the GPU's kernel takes")
}
