//! Reads a step's operands in the forms that shaders take: strides, alignment and storage codes.

use crate::error::{Result, error};
use crate::graph::WindowAxis;
use crate::plan::{Step, View};

/// Input number `index` of `step`, if it is present.
pub fn optional(step: &Step, index: usize) -> Option<&View> {
    step.inputs.get(index).and_then(Option::as_ref)
}

pub fn required(step: &Step, index: usize) -> Result<&View> {
    optional(step, index).ok_or_else(|| error!(Internal, "{} lacks input {index}", step.label))
}

/// The stride of `axis`, or 0 if that axis has size 1.
pub fn stride(view: &View, axis: usize) -> usize {
    if view.shape()[axis] > 1 { view.layout.strides[axis] } else { 0 }
}

/// Like [`stride`], and 0 for an absent view.
pub fn optional_stride(view: Option<&View>, axis: usize) -> usize {
    view.map_or(0, |view| stride(view, axis))
}

/// Returns whether every four elements along `axis` can be loaded or stored in one wide access.
pub fn is_aligned(view: &View, axis: usize) -> bool {
    is_aligned_to(view, axis, 4)
}

/// Like [`is_aligned`], for accesses of `width` elements.
pub fn is_aligned_to(view: &View, axis: usize, width: usize) -> bool {
    let rank = view.layout.rank();
    axis < rank
        && view.layout.strides[axis] == 1
        && view.layout.offset.is_multiple_of(width)
        && (0..rank).all(|other| other == axis || stride(view, other).is_multiple_of(width))
}

/// Packs the storage of each view into four bits, as the shaders' `STORAGES` constant has them.
pub fn storages(views: &[Option<&View>]) -> u32 {
    views.iter().enumerate().map(|(index, view)| view.map_or(0, |view| view.storage as u32) << (4 * index)).sum()
}

/// The arguments `input_height`, `input_width`, `output_height` and `output_width`.
pub fn window_sizes([vertical, horizontal]: [WindowAxis; 2]) -> [usize; 4] {
    [vertical.input, horizontal.input, vertical.output, horizontal.output]
}
