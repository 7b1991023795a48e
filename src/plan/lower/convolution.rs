//! Convolutions and pools, on channels-last images. One spatial axis is treated as an image one pixel high.

use super::product::Epilogue;
use crate::error::{Result, bail};
use crate::graph::{Pooling, Window, WindowAxis};
use crate::plan::builder::{Builder, check_window};
use crate::plan::{Gemm, Kernel, Region, View, WindowKind};
use crate::tensor::{Layout, element_count};

pub(super) const TO_CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// The operands of a convolution as one product for each group.
pub(super) struct Patches {
    /// Rows `[groups, pixels, channels]`.
    pub image: View,
    /// Rows `[groups, filters, taps, channels]`.
    pub filters: View,
    pub window: [WindowAxis; 2],
    /// Taps go backwards from each position.
    pub reversed: bool,
    /// See [`Gemm::skipped_channels`].
    pub skipped_channels: [usize; 2],
}

impl Builder {
    pub(super) fn convolution(
        &mut self,
        x: &View,
        weight: &View,
        window: &Window,
        groups: usize,
        epilogue: &Epilogue,
    ) -> Result<View> {
        let slides = slides(x, |axis, size| window.slide(axis, size, weight.shape()[2 + axis], false))?;
        let images = x.shape()[0];
        let channels = x.shape()[1];
        let filters = weight.shape()[0];
        let image = [images, filters, slides[0].output, slides[1].output];
        let shape = [&image[..2], &image[6 - x.layout.rank()..]].concat();
        if shape != epilogue.shape {
            let product = self.convolution(
                x,
                weight,
                window,
                groups,
                &Epilogue { bias: epilogue.bias, ..Epilogue::none(&shape) },
            )?;
            return self.epilogue_apart(product, &Epilogue { bias: None, ..*epilogue });
        }

        let x = self.planar(x)?;
        let weight = self.planar(weight)?;
        let residual = epilogue.residual.map(|residual| self.spread(residual, &shape)).transpose()?;
        let residual = residual.map(|residual| self.planar(&residual)).transpose()?;
        let epilogue = Epilogue { residual: residual.as_ref(), shape: &image, ..*epilogue };
        let result = if groups > 1 && groups == channels && groups == filters {
            self.slide_over(
                &x,
                WindowKind::Depthwise { activation: epilogue.activation },
                slides,
                Some(&weight),
                &epilogue,
            )?
        } else {
            let across = slides[1];
            let folds =
                groups == 1 && channels < self.capabilities.vector_width && across.stride > 1 && across.dilation == 1;
            let patches = if folds && across.input.is_multiple_of(across.stride) {
                self.folded_patches(&x, &weight, slides)?
            } else {
                self.patches(&x, &weight, groups, slides)?
            };
            self.multiply(patches, &epilogue)?
        };
        self.reshape(&result, &shape)
    }

    pub(super) fn pool(
        &mut self,
        x: &View,
        kind: Pooling,
        kernel: &[usize],
        window: &Window,
        ceil: bool,
        shape: &[usize],
    ) -> Result<View> {
        let slides = slides(x, |axis, size| window.slide(axis, size, kernel[axis], ceil))?;
        let x = self.planar(x)?;
        let image = [shape[0], shape[1], slides[0].output, slides[1].output];
        let result = self.slide_over(&x, WindowKind::Pool(kind), slides, None, &Epilogue::none(&image))?;
        self.reshape(&result, shape)
    }

    fn patches(&mut self, x: &View, weight: &View, groups: usize, window: [WindowAxis; 2]) -> Result<Patches> {
        let filters = weight.shape()[0] / groups;
        let channels = weight.shape()[1];
        let taps = window[0].kernel * window[1].kernel;
        let weight = weight.permute(&TO_CHANNELS_LAST);
        let shape = [groups, filters, taps, channels];
        let storage = self.factor_storage(&weight);
        let filters =
            if taps == 1 { self.rows_in(storage, &weight, &shape) } else { self.tight_rows(storage, &weight, &shape) }?;
        Ok(Patches { image: self.grouped_rows(x, groups)?, filters, window, reversed: false, skipped_channels: [0; 2] })
    }

    /// For a first layer, whose three channels would leave most of each chunk empty: the pixels of one stride become
    /// the channels of one wide pixel.
    fn folded_patches(&mut self, x: &View, weight: &View, [down, across]: [WindowAxis; 2]) -> Result<Patches> {
        let fold = across.stride;
        let channels = x.shape()[1];
        let split_channels = |layout: &Layout| {
            let mut split = layout.clone();
            let last = layout.rank() - 1;
            split.shape.splice(last.., [fold, channels]);
            split.strides.splice(last.., [channels, 1]);
            split
        };
        let wide = self.padded_rows(&[x.shape()[0], down.input, across.input / fold, fold * channels]);
        let narrow = split_channels(&wide);
        let x = self.reshape(&x.permute(&TO_CHANNELS_LAST), &narrow.shape)?;
        let image = self.arrange(&x, narrow, self.capabilities.storage)?.with(wide.clone());
        let image = self.reshape(&image, &[1, wide.len() / wide.shape[3], fold * channels])?;

        let before = (across.before as usize).div_ceil(fold);
        let shift = before * fold - across.before as usize;
        let kernel = (across.kernel + shift).div_ceil(fold);
        let from = weight.permute(&TO_CHANNELS_LAST);
        let to = self.checked_rows(&[from.shape()[0], down.kernel, kernel, fold * channels])?;
        let piece = |tap| {
            (
                at(&from.layout, &[(2, tap)]),
                at(&split_channels(&to), &[(2, (tap + shift) / fold), (3, (tap + shift) % fold)]),
            )
        };
        let filters = self.overlay(&from, to.clone(), (0..across.kernel).map(piece))?;
        let filters = self.reshape(&filters, &[1, from.shape()[0], down.kernel * kernel, fold * channels])?;
        let skipped_channels = [shift, kernel * fold - shift - across.kernel].map(|pixels| pixels * channels);
        let across = WindowAxis {
            input: across.input / fold,
            output: across.output,
            kernel,
            before: before as isize,
            ..WindowAxis::UNIT
        };
        Ok(Patches { image, filters, window: [down, across], reversed: false, skipped_channels })
    }

    /// Gives the image of `epilogue.shape`, which the residual also has.
    pub(super) fn multiply(&mut self, patches: Patches, epilogue: &Epilogue) -> Result<View> {
        let Patches { image, filters, window, reversed, skipped_channels } = patches;
        // The kernel packs a window into few bits, and divides by multiplying.
        let packs =
            |it: &WindowAxis| it.stride < 1 << 12 && it.kernel.max(it.dilation).max(it.before.unsigned_abs()) < 1 << 15;
        let taps = filters.shape()[2] as u64;
        let chunks = filters.shape()[3].div_ceil(self.capabilities.vector_width) as u64;
        let divides = (taps * chunks).saturating_mul(chunks.max(window[1].kernel as u64)) < 1 << 30;
        check_window(window.iter().all(packs) && divides)?;
        let groups = filters.shape()[0];
        let per_group = filters.shape()[1];
        let bias = epilogue.bias.map(|bias| self.bias(bias, &[groups, per_group])).transpose()?;
        let residual = epilogue.residual.map(|residual| self.grouped_rows(residual, groups)).transpose()?;
        let (result, pixels) = self.new_image(epilogue.shape)?;
        let written = self.reshape(&pixels, &[pixels.shape()[0], groups, per_group])?.permute(&[1, 0, 2]);
        let moves = window.iter().any(|it| it.kernel > 1 || it.stride > 1 || it.before != 0 || it.output != it.input);
        let (filters, in_blocks) = self.for_product(filters)?;
        let activation = epilogue.activation;
        let window = (moves || skipped_channels != [0; 2]).then_some(window);
        let product =
            Gemm { window, reversed, skipped_channels, depth_varies: false, in_blocks, norm: None, activation };
        self.emit(Kernel::Gemm(product), written, vec![Some(image), Some(filters), bias, residual])?;
        Ok(result)
    }

    fn slide_over(
        &mut self,
        x: &View,
        kind: WindowKind,
        window: [WindowAxis; 2],
        weight: Option<&View>,
        epilogue: &Epilogue,
    ) -> Result<View> {
        let channels = x.shape()[1];
        let x = x.permute(&TO_CHANNELS_LAST);
        let (result, pixels) = self.new_image(epilogue.shape)?;
        let taps = [window[0].kernel * window[1].kernel, channels];
        // One thread walks a whole window, and nothing can cut that short.
        check_window(taps[0] <= 1 << 16 && window.iter().all(|slide| slide.kernel * slide.dilation < 1 << 30))?;
        let inputs = [
            Some(self.rows(&x, x.shape())),
            weight.map(|weight| self.rows(&weight.permute(&[1, 2, 3, 0]), &taps)),
            epilogue.bias.map(|bias| self.bias(bias, &[channels])),
            epilogue.residual.map(|residual| self.rows(&residual.permute(&TO_CHANNELS_LAST), pixels.shape())),
        ];
        self.emit(
            Kernel::Window { kind, window },
            pixels,
            inputs.into_iter().map(Option::transpose).collect::<Result<_>>()?,
        )?;
        Ok(result)
    }

    /// A new `[n, c, h, w]` image, and the same as rows `[pixels, c]`.
    fn new_image(&mut self, shape: &[usize]) -> Result<(View, View)> {
        let rows = self.checked_rows(&[shape[0] * shape[2] * shape[3], shape[1]])?;
        let pixels = self.reserve(Region::Arena, self.capabilities.storage, rows)?;
        let image = self.reshape(&pixels, &TO_CHANNELS_LAST.map(|axis| shape[axis]))?.permute(&[0, 3, 1, 2]);
        Ok((image, pixels))
    }

    /// An `[n, c, h, w]` image as rows `[groups, pixels, channels]`.
    pub(super) fn grouped_rows(&mut self, image: &View, groups: usize) -> Result<View> {
        let shape = image.shape();
        let split = self.reshape(image, &[shape[0], groups, shape[1] / groups, shape[2], shape[3]])?;
        self.rows(&split.permute(&[1, 0, 3, 4, 2]), &[groups, shape[0] * shape[2] * shape[3], shape[1] / groups])
    }

    /// For a shape made of strides and kernel sizes, which a model may set as large as it likes.
    pub(super) fn checked_rows(&self, shape: &[usize]) -> Result<Layout> {
        element_count(shape)?;
        Ok(self.padded_rows(shape))
    }

    pub(super) fn planar(&mut self, view: &View) -> Result<View> {
        match *view.shape() {
            [outer, channels, width] => self.reshape(view, &[outer, channels, 1, width]),
            _ => Ok(view.clone()),
        }
    }
}

pub(super) fn slides(x: &View, slide: impl Fn(usize, usize) -> Result<WindowAxis>) -> Result<[WindowAxis; 2]> {
    match x.shape()[2..] {
        [width] => Ok([WindowAxis::UNIT, slide(0, width)?]),
        [height, width] => Ok([slide(0, height)?, slide(1, width)?]),
        _ => bail!(Unsupported, "there is no GPU kernel for three spatial axes"),
    }
}

/// `layout` without the given axes, each held at one position.
fn at(layout: &Layout, places: &[(usize, usize)]) -> Layout {
    let held = places.iter().fold(layout.clone(), |layout, &(axis, position)| layout.slice(axis, position, 1, 1));
    held.permute(&(0..layout.rank()).filter(|&axis| places.iter().all(|place| place.0 != axis)).collect::<Vec<_>>())
}
