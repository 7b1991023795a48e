//! Resizes and crops pictures, with one `Resample` for each axis.

use super::indexing::as_f32;
use crate::error::Result;
use crate::graph::{PictureResize, ResizeFilter};
use crate::plan::View;
use crate::plan::builder::Builder;
use crate::tensor::{DType, Tensor};

impl Builder {
    /// Bytes take both passes even if a side keeps its size. The next kernel then reads one storage, and needs one
    /// pipeline, for every size of picture.
    pub(super) fn resize_picture(
        &mut self,
        x: &View,
        filter: ResizeFilter,
        sizes: Option<&Tensor>,
        starts: Option<&Tensor>,
        shape: &[usize],
    ) -> Result<View> {
        let PictureResize { rows, passes } = PictureResize::new(filter, x.shape(), shape, sizes, starts)?;
        passes.iter().try_fold(x.slice(1, rows.start, rows.len()), |x, pass| {
            let weights = match filter.dtype() {
                DType::U8 => Tensor::vector(pass.fixed_point_weights()),
                _ if pass.is_crop => return Ok(x.slice(pass.axis, pass.firsts[0], pass.firsts.len())),
                _ => as_f32(&pass.taps().weights),
            };
            self.resample(&x, pass.axis, pass.width, pass.sources().map(|source| source as i64), weights)
        })
    }
}
