//! Lets a small product take the norm of its rows itself, which saves a launch and a barrier.

use crate::plan::builder::Builder;
use crate::plan::{Kernel, Norm, Storage, View};
use crate::tensor::Layout;

/// A product's work on the norm grows with the rows' length, and what it saves does not.
const LONGEST: usize = 1536;

impl Builder {
    /// If the rows of `a [1, m, k]` are whole rows of a bare norm of halves: that norm, and the same rows before it.
    /// Unless something else reads its result, the norm's own step is then dropped.
    pub(super) fn rows_before_norm(&self, a: &View) -> Option<(Norm, View)> {
        let step = self.only_writer(a)?;
        let length = a.shape()[2];
        let Kernel::Normalize { epsilon, center, is_bare: true, .. } = step.kernel else { return None };
        let x = step.inputs[0].as_ref()?;
        let is_table = |view: &View| matches!(*view.shape(), [1, 1, _, it] if it == length) && view.layout.is_dense();
        let takes_rows = |view: &View| {
            let mut across = view.layout.axes().rev().skip(1).filter(|&(size, _)| size > 1);
            view.layout.offset.is_multiple_of(length) && across.all(|(_, stride)| stride.is_multiple_of(length))
        };
        let suits = length <= LONGEST
            && length.is_multiple_of(self.capabilities.vector_width)
            && x.storage == Storage::F16
            && [x, &step.result].into_iter().all(is_table)
            && [x, a].into_iter().all(takes_rows);
        let rows = Layout { offset: x.layout.offset + a.layout.offset, ..a.layout.clone() };
        suits.then(|| (Norm { epsilon, center }, x.with(rows)))
    }
}
