//! Scatters that replace. Each place learns the last update that goes to it, and then takes that or keeps what it has.

use super::indexing::align;
use crate::error::{Result, ensure};
use crate::graph::Binary;
use crate::plan::builder::Builder;
use crate::plan::{Function, Kernel, Storage, View};
use crate::tensor::{DType, Layout, Tensor};

/// One workgroup goes through them all, and nothing can cut that short.
const MOST_UPDATES: usize = 1 << 22;

impl Builder {
    pub(super) fn scatter_elements(
        &mut self,
        [x, indices, updates]: [&View; 3],
        axis: usize,
        dtype: DType,
    ) -> Result<View> {
        let dense = Layout::dense(x.shape());
        let mut places = self.multiples(indices, x.shape()[axis], dense.strides[axis])?;
        for other in (0..dense.rank()).filter(|&other| other != axis) {
            let starts = self.table((0..indices.shape()[other]).map(|index| (index * dense.strides[other]) as i64))?;
            let starts = starts.with(align(&starts.layout, dense.rank() - other - 1));
            places = self.pointwise(Function::Binary(Binary::Add), DType::I32, &[&places, &starts])?;
        }
        self.replace(x, &places, updates, dtype)
    }

    pub(super) fn scatter_nd(&mut self, [x, indices, updates]: [&View; 3], dtype: DType) -> Result<View> {
        let places = self.flat_indices(x.shape(), 0, indices)?;
        self.replace(x, &places, updates, dtype)
    }

    /// `updates` has one block for each of `places`, which number the row-major blocks of that size in `x`.
    fn replace(&mut self, x: &View, places: &View, updates: &View, dtype: DType) -> Result<View> {
        let count = places.layout.len();
        ensure!(count <= MOST_UPDATES, Unsupported, "it has more than {MOST_UPDATES} updates");
        let block = updates.layout.len() / count;
        let blocks = x.layout.len() / block;
        let places = self.reshape(places, &[count])?;
        let owners = self.ground(Tensor::scalar(-1_i32), Storage::I32, Layout::dense(&[blocks]))?;
        self.emit(Kernel::Claim, owners.clone(), vec![Some(places)])?;

        let updates = self.reshape(updates, &[count, block])?;
        let taken = self.gather(&updates, 0, &owners)?;
        let zero = self.literal(Tensor::scalar(0_i32))?;
        let owners = owners.with(align(&owners.layout, 1));
        let is_kept = self.pointwise(Function::Binary(Binary::Less), DType::Bool, &[&owners, &zero])?;
        // Always a copy: whether it needs one depends on its shape, and the next kernel must not.
        let kept =
            self.arrange(x, Layout::dense(x.shape()), x.storage.writable())?.with(Layout::dense(&[blocks, block]));
        let result = self.pointwise(Function::Select, dtype, &[&is_kept, &kept, &taken])?;
        self.reshape(&result, x.shape())
    }
}
