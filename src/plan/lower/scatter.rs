//! Scatters that overwrite. One kernel finds the last update to each target. A gather and a select then take that
//! update, or keep the original element.

use crate::error::{Result, ensure};
use crate::graph::Binary;
use crate::plan::axes::with_trailing_axes;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Kernel, Storage, View};
use crate::tensor::{DType, Layout, Tensor};

/// One workgroup handles all the updates, so more could not be cut into short submissions.
const MAX_UPDATES: usize = 1 << 22;

impl NodeBuilder<'_> {
    pub(super) fn scatter_elements(
        &mut self,
        [x, indices, updates]: [&View; 3],
        axis: usize,
        dtype: DType,
    ) -> Result<View> {
        let dense = Layout::dense(x.shape());
        let mut targets = self.scaled_indices(indices, x.shape()[axis], dense.strides[axis])?;
        for other in (0..dense.rank()).filter(|&other| other != axis) {
            let starts =
                self.index_table(&mut (0..indices.shape()[other]).map(|index| (index * dense.strides[other]) as i64))?;
            let starts = starts.with(with_trailing_axes(&starts.layout, dense.rank() - other - 1));
            targets = self.elementwise(ElementwiseOp::Binary(Binary::Add), DType::I32, &[&targets, &starts])?;
        }
        self.overwrite(x, &targets, updates, dtype)
    }

    pub(super) fn scatter_nd(&mut self, [x, indices, updates]: [&View; 3], dtype: DType) -> Result<View> {
        let targets = self.flat_indices(x.shape(), 0, indices)?;
        self.overwrite(x, &targets, updates, dtype)
    }

    /// Seen in row-major order, `x` is a list of equal blocks. `updates` holds one block for each of `targets`, which
    /// are indices into that list.
    fn overwrite(&mut self, x: &View, targets: &View, updates: &View, dtype: DType) -> Result<View> {
        let count = targets.layout.len();
        ensure!(count <= MAX_UPDATES, Unsupported, "it has more than {MAX_UPDATES} updates");
        let block = updates.layout.len() / count;
        let blocks = x.layout.len() / block;
        let targets = self.reshape(targets, &[count])?;
        let last_writers = self.fill(Tensor::scalar(-1_i32), Storage::I32, Layout::dense(&[blocks]))?;
        self.emit(Kernel::ScatterLastWriter, last_writers.clone(), vec![Some(targets)])?;

        let updates = self.reshape(updates, &[count, block])?;
        let taken = self.gather(&updates, 0, &last_writers)?;
        let zero = self.literal(Tensor::scalar(0_i32))?;
        let last_writers = last_writers.with(with_trailing_axes(&last_writers.layout, 1));
        let is_kept = self.elementwise(ElementwiseOp::Binary(Binary::Less), DType::Bool, &[&last_writers, &zero])?;
        // This always copies. Copying only when needed would make the next kernel's pipeline depend on the shape.
        let kept =
            self.relayout(x, Layout::dense(x.shape()), x.storage.writable())?.with(Layout::dense(&[blocks, block]));
        let result = self.elementwise(ElementwiseOp::Select, dtype, &[&is_kept, &kept, &taken])?;
        self.reshape(&result, x.shape())
    }
}
