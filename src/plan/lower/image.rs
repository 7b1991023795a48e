//! Channels-last images and sliding windows, as convolutions and pools share them.
//!
//! An input with one spatial axis is treated as an image that is one pixel high.

use crate::error::{Result, bail, ensure};
use crate::graph::WindowAxis;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Region, View};
use crate::tensor::{Layout, element_count};

/// Permutes NCHW to NHWC.
pub const TO_CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// Two views of one channels-last activation.
pub struct OutputImage {
    /// `[n, c, h, w]`, as the graph sees it.
    pub nchw: View,
    /// Aligned rows `[pixels, c]`, as a kernel writes it.
    pub pixels: View,
}

impl NodeBuilder<'_> {
    /// Declares an activation for an image of `shape`, which is `[n, c, h, w]`.
    pub(super) fn output_image(&mut self, shape: &[usize]) -> Result<OutputImage> {
        let rows = self.checked_padded_rows(&[shape[0] * shape[2] * shape[3], shape[1]])?;
        let pixels = self.reserve(Region::Arena, self.config.storage, rows)?;
        let nhwc = self.reshape(&pixels, &TO_CHANNELS_LAST.map(|axis| shape[axis]))?;
        Ok(OutputImage { nchw: nhwc.permute(&[0, 3, 1, 2]), pixels })
    }

    /// Returns whether each pixel of `image [n, c, ...]` is an aligned row of several channels, in device memory.
    pub(super) fn is_channels_last(&self, image: &View) -> bool {
        image.shape()[1] > 1
            && image.storage == self.config.storage
            && !self.plan.is_uploaded(image)
            && self.has_aligned_rows(&image.permute(&Layout::channels_last(image.layout.rank())))
    }

    /// Returns an `[n, c, h, w]` image as aligned rows `[groups, pixels, channels]`.
    pub(super) fn grouped_rows(&mut self, image: &View, groups: usize) -> Result<View> {
        let shape = image.shape();
        let channels = shape[1] / groups;
        let pixels = shape[0] * shape[2] * shape[3];
        let split = self.reshape(image, &[shape[0], groups, channels, shape[2], shape[3]])?;
        self.aligned_rows(&split.permute(&[1, 0, 3, 4, 2]), &[groups, pixels, channels])
    }

    /// Like [`Self::padded_rows`], but fails on overflow. A model file can ask for any stride or kernel size.
    pub(super) fn checked_padded_rows(&self, shape: &[usize]) -> Result<Layout> {
        element_count(shape)?;
        Ok(self.padded_rows(shape))
    }

    /// Gives a tensor with one spatial axis a height of 1.
    pub(super) fn with_two_spatial_axes(&mut self, view: &View) -> Result<View> {
        match *view.shape() {
            [outer, channels, width] => self.reshape(view, &[outer, channels, 1, width]),
            _ => Ok(view.clone()),
        }
    }
}

/// The window over `x`, vertical axis first. `along` is given the number and the size of each spatial axis.
pub fn window_axes(x: &View, along: &dyn Fn(usize, usize) -> Result<WindowAxis>) -> Result<[WindowAxis; 2]> {
    match x.shape()[2..] {
        [width] => Ok([WindowAxis::UNIT, along(0, width)?]),
        [height, width] => Ok([along(0, height)?, along(1, width)?]),
        _ => bail!(Unsupported, "there is no GPU kernel for three spatial axes"),
    }
}

/// Leaves the node to the CPU unless its window `fits` the kernel.
pub fn check_window(fits: bool) -> Result<()> {
    ensure!(fits, Unsupported, "its window is too large for the GPU's kernel");
    Ok(())
}

/// Refuses to repack `filters` as `packed` if that takes too many `copies` or is nearly all zeros. A few bytes of a
/// model file can ask for any stride, dilation or kernel size.
pub fn check_filter_padding(filters: &View, packed: &Layout, copies: usize) -> Result<()> {
    const MAX_COPIES: usize = 4096;
    let max_elements = (64 * filters.layout.len()).max(1 << 20);
    check_window(copies <= MAX_COPIES && packed.len() <= max_elements)
}
