//! Fuses a LayerNorm or RMSNorm into the small matmul that follows it, which saves a launch and a barrier.

use crate::plan::node_builder::NodeBuilder;
use crate::plan::{FusedNorm, Kernel, Storage, View};
use crate::tensor::Layout;

/// The matmul's extra work grows with the length of a row, but the saving does not.
const MAX_ROW_LENGTH: usize = 1536;

impl NodeBuilder<'_> {
    /// If the rows of `a [1, m, k]` are whole rows of an f16 norm without scale or bias, returns that norm and the same
    /// rows of its input. The scheduler then drops the norm's own step, unless another step reads its result.
    pub(super) fn fusable_norm(&self, a: &View) -> Option<(FusedNorm, View)> {
        let step = self.plan.only_writer(a)?;
        let Kernel::Normalize { epsilon, center, is_non_affine: true, .. } = step.kernel else { return None };
        let x = step.inputs[0].as_ref()?;
        let k = a.shape()[2];
        let is_dense_matrix =
            |view: &View| matches!(*view.shape(), [1, 1, _, row] if row == k) && view.layout.is_dense();
        let selects_whole_rows = |view: &View| {
            let mut outer_axes = view.layout.axes().rev().skip(1).filter(|&(size, _)| size > 1);
            view.layout.offset.is_multiple_of(k) && outer_axes.all(|(_, stride)| stride.is_multiple_of(k))
        };
        let can_fuse = k <= MAX_ROW_LENGTH
            && k.is_multiple_of(self.config.vector_width)
            && x.storage == Storage::F16
            && is_dense_matrix(x)
            && is_dense_matrix(&step.result)
            && selects_whole_rows(x)
            && selects_whole_rows(a);
        let rows = Layout { offset: x.layout.offset + a.layout.offset, ..a.layout.clone() };
        can_fuse.then(|| (FusedNorm { epsilon, center }, x.with(rows)))
    }
}
