//! Merges the axes of strided operands, so that they fit in a kernel's push constants.

use super::view::View;
use crate::collections::CollectSmall;
use crate::error::{Error, error};
use crate::tensor::Layout;

/// The push constants in which `strided.glsl` finds addresses, axes and a kernel's own parameters.
pub const STRIDED_WORDS: usize = 28;

/// The sizes and strides of a strided kernel's operands. Operands with equal strides share a column, and a dense
/// operand needs none.
pub struct AxisTable<'a> {
    /// The result's shape. The further axes of an input, such as the one that a gather indexes, are not in the table.
    pub shape: &'a [usize],
    /// The strides in each column.
    pub columns: Vec<&'a [usize]>,
    /// For each operand, its column counted from 1, or 0 if it is dense.
    pub column_numbers: Vec<usize>,
}

impl<'a> AxisTable<'a> {
    /// The first of `operands` is the result.
    pub fn new(operands: &[&'a View]) -> Self {
        let shape = operands[0].shape();
        let dense = Layout::dense(shape).strides;
        let mut table = Self { shape, columns: Vec::new(), column_numbers: Vec::new() };
        for operand in operands {
            let strides = &operand.layout.strides[..shape.len()];
            if strides != dense && !table.columns.contains(&strides) {
                table.columns.push(strides);
            }
            let index = table.columns.iter().position(|&column| column == strides);
            table.column_numbers.push(index.map_or(0, |index| index + 1));
        }
        table
    }

    /// Returns whether the table and the operands' addresses leave room for `parameter_words`.
    pub fn fits(&self, parameter_words: usize) -> bool {
        let address_words = 2 * self.column_numbers.len();
        let axis_words = self.shape.len().max(1) * (1 + self.columns.len());
        address_words + axis_words + parameter_words <= STRIDED_WORDS
    }
}

/// Gives `views`, which have one shape, as few axes as possible when walked in `order`. Returns `None` if that is still
/// more than a strided kernel with `parameter_words` takes.
pub fn merge_axes(views: &[&View], order: &[usize], parameter_words: usize) -> Option<Vec<View>> {
    let merged = coalesce(views, order);
    AxisTable::new(&merged.iter().collect_small::<Vec<_>>()).fits(parameter_words).then_some(merged)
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
