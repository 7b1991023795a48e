//! Resizes and crops images, with one `Resample` step for each axis.

use crate::error::Result;
use crate::graph::{PictureResize, Resampling, ResizeFilter, Taps};
use crate::plan::axes::with_trailing_axes;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, View};
use crate::tensor::{DType, Layout, Tensor};

impl NodeBuilder<'_> {
    /// An image of bytes takes both passes even if one side keeps its size. The next kernel then reads the same
    /// storage, and so needs only one pipeline, for every size of image.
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
            self.resample(&x, pass.axis, pass.width, &mut pass.sources().map(|source| source as i64), weights)
        })
    }

    /// Resizes one axis at a time, which is possible because every filter is separable.
    pub(super) fn resize(
        &mut self,
        x: &View,
        how: Resampling,
        scales: Option<&Tensor>,
        shape: &[usize],
    ) -> Result<View> {
        let scales = scales.map(Tensor::as_slice::<f32>).transpose()?;
        let mut x = x.clone();
        for (axis, &size) in shape.iter().enumerate() {
            let scale = scales.and_then(|scales| scales.get(axis).copied());
            let Some(Taps { width, sources, weights }) = how.taps(x.shape()[axis], size, scale)? else { continue };
            let sources = &mut sources.into_iter().map(i64::from);
            if width == 1 {
                x = self.take(&x, axis, sources)?;
                continue;
            }
            x = self.resample(&x, axis, width, sources, as_f32(&weights))?;
        }
        Ok(x)
    }

    /// Emits a weighted sum along `axis`. Each position of the result has `width` of the `sources` and of the
    /// `weights`.
    fn resample(
        &mut self,
        x: &View,
        axis: usize,
        width: usize,
        sources: &mut dyn Iterator<Item = i64>,
        weights: Tensor,
    ) -> Result<View> {
        let size = weights.len() / width;
        let firsts = with_trailing_axes(
            &Layout { shape: vec![size], strides: vec![width], offset: 0 },
            x.layout.rank() - axis - 1,
        );
        let sources = self.index_table(sources)?;
        let weights = self.literal(weights)?;
        let sources = self.in_device_memory(&sources)?.with(firsts.clone());
        let weights = self.in_device_memory(&weights)?.with(firsts);
        let mut unindexed = x.layout.clone();
        unindexed.shape[axis] = size;
        unindexed.strides[axis] = 0;
        self.emit_lookup(Kernel::Resample, x, axis, unindexed, &x.layout.order(), &[&sources, &weights], Some(width))
    }
}

fn as_f32(weights: &[f64]) -> Tensor {
    Tensor::vector(weights.iter().map(|&weight| weight as f32).collect())
}
