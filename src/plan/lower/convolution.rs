//! Dense and grouped convolutions, as implicit GEMM: one matmul per group, whose kernel gathers the im2col rows itself.

use super::image::{TO_CHANNELS_LAST, check_filter_padding, check_window, window_axes};
use super::matmul::GemmEpilogue;
use super::quantized::LayerWeights;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Window, WindowAxis};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Gemm, Kernel, Piece, QuantizedRows, View, WindowKind};
use crate::tensor::Layout;

/// The operands of a convolution, laid out for the matmul kernels.
pub struct ImplicitGemm {
    /// Aligned rows `[groups, pixels, channels]`.
    pub image: View,
    /// Aligned rows `[groups, filters, taps, channels]`, or the words of the `quantized` rows.
    pub filters: View,
    pub quantized: Option<QuantizedRows>,
    pub window: [WindowAxis; 2],
    /// See [`Gemm::reversed`].
    pub reversed: bool,
    /// See [`Gemm::skipped_channels`].
    pub skipped_channels: [usize; 2],
}

impl NodeBuilder<'_> {
    /// Quantised weights have one group.
    pub(super) fn convolution(
        &mut self,
        x: &View,
        weight: LayerWeights,
        window: &Window,
        groups: usize,
        epilogue: &GemmEpilogue,
    ) -> Result<View> {
        let axes = window_axes(x, &|axis, size| window.slide(axis, size, weight.shape()[2 + axis], false))?;
        let [vertical, horizontal] = axes;
        let channels = x.shape()[1];
        let filters = weight.shape()[0];
        let image = [x.shape()[0], filters, vertical.output, horizontal.output];
        let mut shape = image.to_vec();
        if x.layout.rank() == 3 {
            shape.remove(2);
        }
        if shape != epilogue.shape {
            // The residual broadcasts the result to a larger shape, so only the bias can be fused.
            let bias_only = GemmEpilogue { bias: epilogue.bias, ..GemmEpilogue::none(&shape) };
            let sums = self.convolution(x, weight, window, groups, &bias_only)?;
            return self.unfused_epilogue(sums, &GemmEpilogue { bias: None, ..*epilogue });
        }

        let x = self.with_two_spatial_axes(x)?;
        let residual = epilogue.residual.map(|residual| self.broadcast(residual, &shape)).transpose()?;
        let residual = residual.map(|residual| self.with_two_spatial_axes(&residual)).transpose()?;
        let epilogue = GemmEpilogue { residual: residual.as_ref(), shape: &image, ..*epilogue };
        let weight = match weight {
            LayerWeights::Floats(view) => self.with_two_spatial_axes(view)?,
            LayerWeights::Quantized(weights) => {
                let operands = ImplicitGemm {
                    image: self.grouped_rows(&x, 1)?,
                    filters: weights.words.clone(),
                    quantized: Some(weights.rows),
                    window: axes,
                    reversed: false,
                    skipped_channels: [0; 2],
                };
                let result = self.implicit_gemm(operands, &epilogue)?;
                return self.reshape(&result, &shape);
            }
        };

        let is_depthwise = groups > 1 && groups == channels && groups == filters;
        let suits_space_to_depth = groups == 1
            && channels < self.config.vector_width
            && horizontal.stride > 1
            && horizontal.dilation == 1
            && horizontal.input.is_multiple_of(horizontal.stride);
        let result = if is_depthwise {
            let kind = WindowKind::Depthwise { activation: epilogue.activation };
            self.depthwise_or_pool(&x, kind, axes, Some(&weight), &epilogue)?
        } else if suits_space_to_depth {
            let operands = self.space_to_depth_operands(&x, &weight, axes)?;
            self.implicit_gemm(operands, &epilogue)?
        } else {
            let operands = self.plain_operands(&x, &weight, groups, axes)?;
            self.implicit_gemm(operands, &epilogue)?
        };
        self.reshape(&result, &shape)
    }

    fn plain_operands(
        &mut self,
        x: &View,
        weight: &View,
        groups: usize,
        window: [WindowAxis; 2],
    ) -> Result<ImplicitGemm> {
        let taps = window[0].kernel * window[1].kernel;
        let shape = [groups, weight.shape()[0] / groups, taps, weight.shape()[1]];
        let weight = weight.permute(&TO_CHANNELS_LAST);
        let storage = self.gemm_b_storage(&weight);
        let filters = if taps == 1 {
            self.aligned_rows_in(storage, &weight, &shape)?
        } else {
            self.contiguous_rows(storage, &weight, &shape)?
        };
        let image = self.grouped_rows(x, groups)?;
        Ok(ImplicitGemm { image, filters, quantized: None, window, reversed: false, skipped_channels: [0; 2] })
    }

    /// Lays out a first layer, whose three channels would leave most of each vector empty. The pixels of one horizontal
    /// stride become the channels of one wide pixel. For example, a 7×7 kernel with stride 2 over 3 channels becomes a
    /// 7×4 kernel with horizontal stride 1 over 6 channels.
    fn space_to_depth_operands(&mut self, x: &View, weight: &View, window: [WindowAxis; 2]) -> Result<ImplicitGemm> {
        let [vertical, horizontal] = window;
        let merged = horizontal.stride;
        let channels = x.shape()[1];
        let wide_channels = merged * channels;
        let wide_width = horizontal.input / merged;
        // Splits the channels of a wide pixel into `[merged, channels]`.
        let split_channels = |layout: &Layout| {
            let mut split = layout.clone();
            split.shape.pop();
            split.shape.extend_from_slice(&[merged, channels]);
            split.strides.pop();
            split.strides.extend_from_slice(&[channels, 1]);
            split
        };
        let wide = self.padded_rows(&[x.shape()[0], vertical.input, wide_width, wide_channels]);
        let pixels = wide.len() / wide_channels;
        let split = split_channels(&wide);
        let x = self.reshape(&x.permute(&TO_CHANNELS_LAST), &split.shape)?;
        let image = self.relayout(&x, split, self.config.storage)?.with(wide);
        let image = self.reshape(&image, &[1, pixels, wide_channels])?;

        // The padding is rounded up to whole wide pixels, and the taps are shifted by the difference.
        let wide_padding = (horizontal.before as usize).div_ceil(merged);
        let shift = wide_padding * merged - horizontal.before as usize;
        let wide_kernel = (horizontal.kernel + shift).div_ceil(merged);
        let weight = weight.permute(&TO_CHANNELS_LAST);
        let filter_count = weight.shape()[0];
        let packed = self.checked_padded_rows(&[filter_count, vertical.kernel, wide_kernel, wide_channels])?;
        check_filter_padding(&weight, &packed, horizontal.kernel)?;
        let piece = |tap: usize| {
            let wide_tap = select(&split_channels(&packed), 2, (tap + shift) / merged);
            Piece { from: select(&weight.layout, 2, tap), to: select(&wide_tap, 2, (tap + shift) % merged) }
        };
        let pieces = (0..horizontal.kernel).map(piece).collect_small();
        let filters = self.zero_padded(&weight, packed, pieces)?;
        let filters = self.reshape(&filters, &[1, filter_count, vertical.kernel * wide_kernel, wide_channels])?;

        let unused_at_end = wide_kernel * merged - shift - horizontal.kernel;
        let skipped_channels = [shift * channels, unused_at_end * channels];
        let horizontal = WindowAxis {
            input: wide_width,
            output: horizontal.output,
            kernel: wide_kernel,
            before: wide_padding as isize,
            ..WindowAxis::UNIT
        };
        Ok(ImplicitGemm {
            image,
            filters,
            quantized: None,
            window: [vertical, horizontal],
            reversed: false,
            skipped_channels,
        })
    }

    /// Emits the convolution, and returns an image of `epilogue.shape`. The residual must have that shape too.
    pub(super) fn implicit_gemm(&mut self, operands: ImplicitGemm, epilogue: &GemmEpilogue) -> Result<View> {
        let ImplicitGemm { image, filters, quantized, window, reversed, skipped_channels } = operands;
        let [groups, filters_per_group, _, channels] = filters.sizes();
        let channels = quantized.map_or(channels, |rows| rows.format.channels());
        check_implicit_gemm(window, channels.div_ceil(self.config.vector_width))?;

        let bias = epilogue.bias.map(|bias| self.bias(bias, &[groups, filters_per_group])).transpose()?;
        let residual = epilogue.residual.map(|residual| self.grouped_rows(residual, groups)).transpose()?;
        let output = self.output_image(epilogue.shape)?;
        let by_group = self.reshape(&output.pixels, &[output.pixels.shape()[0], groups, filters_per_group])?;
        let (weights, filters) =
            if quantized.is_some() { (None, filters) } else { self.pack_in_panels(filters, epilogue.activation)? };

        let gemm = Gemm {
            window: if skipped_channels == [0; 2] { unless_pointwise(window) } else { Some(window) },
            reversed,
            skipped_channels,
            weights,
            quantized,
            ..Gemm::with_activation(epilogue.activation)
        };
        let inputs = vec![Some(image), Some(filters), bias, residual];
        self.emit(Kernel::Gemm(gemm), by_group.permute(&[1, 0, 2]), inputs)?;
        Ok(output.nchw)
    }
}

/// Leaves a convolution to the CPU unless the kernels can count its `window`, whose taps each have so many `vectors`.
pub fn check_implicit_gemm(window: [WindowAxis; 2], vectors: usize) -> Result<()> {
    // The kernel takes each stride in 12 bits, and the other sizes of the window in 16 signed bits.
    let fits_arguments = |axis: &WindowAxis| {
        axis.stride < 1 << 12 && axis.kernel.max(axis.dilation).max(axis.before.unsigned_abs()) < 1 << 15
    };
    check_window(window.iter().all(fits_arguments))?;
    // The kernel divides by multiplying with a reciprocal, which is exact only for small enough numbers.
    let [height, width] = window.map(|axis| axis.kernel as u64);
    let vectors = vectors as u64;
    check_window((height * width).saturating_mul(vectors).saturating_mul(vectors.max(width)) < 1 << 30)
}

/// Returns `None` if a convolution reads each pixel in place, and so is a plain matmul.
pub fn unless_pointwise(window: [WindowAxis; 2]) -> Option<[WindowAxis; 2]> {
    let is_pointwise =
        |axis: &WindowAxis| axis.kernel <= 1 && axis.stride <= 1 && axis.before == 0 && axis.output == axis.input;
    (!window.iter().all(is_pointwise)).then_some(window)
}

/// Removes `axis` from `layout`, holding it at `position`.
fn select(layout: &Layout, axis: usize, position: usize) -> Layout {
    let mut selected = layout.slice(axis, position, 1, 1);
    selected.shape.remove(axis);
    selected.strides.remove(axis);
    selected
}
