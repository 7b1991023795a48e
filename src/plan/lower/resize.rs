//! Resizes and crops images: in one step if they are channels-last, and otherwise with one step for each axis.

use super::image::TO_CHANNELS_LAST;
use crate::error::Result;
use crate::graph::{Filter, PictureResize, Resampling, ResizeFilter, Taps};
use crate::plan::axes::with_trailing_axes;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, View};
use crate::tensor::{DType, Layout, Tensor};

/// The longest side of an image that is resized in one step. This bounds the table of taps.
const MAX_SIDE: usize = 1 << 20;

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

    pub(super) fn resize(
        &mut self,
        x: &View,
        how: Resampling,
        scales: Option<&Tensor>,
        shape: &[usize],
    ) -> Result<View> {
        let scales = scales.map(Tensor::as_slice::<f32>).transpose()?;
        let mut tables = Vec::new();
        for (axis, &size) in shape.iter().enumerate() {
            tables.push(how.taps(x.shape()[axis], size, scales.and_then(|scales| scales.get(axis).copied()))?);
        }
        // The number of taps is a specialisation constant, and with antialiasing it depends on the sizes.
        let antialiases =
            matches!(how.filter, Filter::Linear { antialias: true } | Filter::Cubic { antialias: true, .. });
        if let [None, None, vertical, horizontal] = &tables[..]
            && let Some(Taps { width, .. }) = vertical.as_ref().or(horizontal.as_ref())
            && !antialiases
            && shape[2].max(shape[3]) <= MAX_SIDE
            && self.is_channels_last(x)
        {
            return self.resize_image(x, [vertical, horizontal], *width, shape);
        }

        // Every filter is separable.
        let mut x = x.clone();
        for (axis, table) in tables.into_iter().enumerate() {
            let Some(Taps { width, sources, weights }) = table else { continue };
            let sources = &mut sources.into_iter().map(i64::from);
            if width == 1 {
                x = self.take(&x, axis, sources)?;
                continue;
            }
            x = self.resample(&x, axis, width, sources, as_f32(&weights))?;
        }
        Ok(x)
    }

    /// Resizes both spatial axes in one step. Each of the `tables` has `width` taps, or is absent if its axis stays.
    fn resize_image(&mut self, x: &View, tables: [&Option<Taps>; 2], width: usize, shape: &[usize]) -> Result<View> {
        let mut words = Vec::new();
        for (table, &size) in tables.into_iter().zip(&shape[2..]) {
            for tap in 0..size * width {
                let (source, weight) = match table {
                    Some(table) => (table.sources[tap] as usize, table.weights[tap] as f32),
                    None => (tap / width, f32::from(tap % width == 0)),
                };
                words.extend([source as i32, weight.to_bits() as i32]);
            }
        }
        let taps = self.literal(Tensor::new([shape[2] + shape[3], width, 2], words)?)?;
        let taps = self.in_device_memory(&taps)?;
        let result = self.output_image(shape)?.nchw;
        self.emit(
            Kernel::Resize,
            result.permute(&TO_CHANNELS_LAST),
            vec![Some(x.permute(&TO_CHANNELS_LAST)), Some(taps)],
        )?;
        Ok(result)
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
