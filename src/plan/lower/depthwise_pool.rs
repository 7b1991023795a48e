//! Pools and depthwise convolutions, which share one sliding-window kernel.

use super::image::{TO_CHANNELS_LAST, check_window, window_axes};
use super::matmul::GemmEpilogue;
use crate::error::Result;
use crate::graph::{PoolKind, Window, WindowAxis};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, View, WindowKind};

/// One thread walks a whole window, so a larger one could not be cut into short submissions.
const MAX_TAPS: usize = 1 << 16;

impl NodeBuilder<'_> {
    pub(super) fn pool(
        &mut self,
        x: &View,
        kind: PoolKind,
        kernel: &[usize],
        window: &Window,
        ceil: bool,
        shape: &[usize],
    ) -> Result<View> {
        let window = window_axes(x, &|axis, size| window.slide(axis, size, kernel[axis], ceil))?;
        let x = self.with_two_spatial_axes(x)?;
        let image = [shape[0], shape[1], window[0].output, window[1].output];
        let result = self.depthwise_or_pool(&x, WindowKind::Pool(kind), window, None, &GemmEpilogue::none(&image))?;
        self.reshape(&result, shape)
    }

    /// Returns an image of `epilogue.shape`. Only a convolution has a `weight`.
    pub(super) fn depthwise_or_pool(
        &mut self,
        x: &View,
        kind: WindowKind,
        window: [WindowAxis; 2],
        weight: Option<&View>,
        epilogue: &GemmEpilogue,
    ) -> Result<View> {
        let channels = x.shape()[1];
        let output = self.output_image(epilogue.shape)?;
        let taps = window[0].kernel * window[1].kernel;
        check_window(taps <= MAX_TAPS && window.iter().all(|axis| axis.kernel * axis.dilation < 1 << 30))?;

        let x = x.permute(&TO_CHANNELS_LAST);
        let x = self.aligned_rows(&x, x.shape())?;
        let weight = weight.map(|weight| weight.permute(&[1, 2, 3, 0]));
        let weight = weight.map(|weight| self.aligned_rows(&weight, &[taps, channels])).transpose()?;
        let bias = epilogue.bias.map(|bias| self.bias(bias, &[channels])).transpose()?;
        let residual = epilogue.residual.map(|residual| residual.permute(&TO_CHANNELS_LAST));
        let residual = residual.map(|residual| self.aligned_rows(&residual, output.pixels.shape())).transpose()?;
        self.emit(Kernel::DepthwiseOrPool { kind, window }, output.pixels, vec![Some(x), weight, bias, residual])?;
        Ok(output.nchw)
    }
}
