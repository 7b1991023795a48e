//! im2col (unfold) and deformable convolution, as gathers. A tap is one position in the kernel.

use super::grid_sample::{GridFilter, GridPadding, GridSampler, grid_sample};
use crate::error::{Result, bail};
use crate::format::builder::Builder;
use crate::graph::{Padding, ValueId, Window};
use crate::tensor::DType;

/// The size of the kernel along a spatial axis, with its dilation.
pub fn dilated_size(window: &Window, kernel: &[usize], axis: usize) -> i64 {
    (kernel[axis] as i64 - 1) * window.dilations[axis] as i64 + 1
}

impl Builder<'_> {
    /// im2col: turns a padded `[N,C,H,W]` into `[N, C * taps, positions]`.
    pub fn unfold(&self, x: ValueId, kernel: &[usize], window: &Window) -> Result<ValueId> {
        let taps = |axis: usize| self.tap_indices(self.dim(x, axis as i64 + 2)?, kernel, window, axis);
        let columns = self.gather(x, 3, taps(1)?)?;
        let patches = self.gather(columns, 2, taps(0)?)?;
        let patches = self.move_axis(patches, 4, 3)?;
        self.reshape_to(
            patches,
            &[self.dim(x, 0)?, self.count_elements(patches, 1, 4)?, self.count_elements(patches, 4, 6)?],
        )
    }

    /// Samples the input of a deformable convolution at each tap, giving `[N, C, kernel height, kernel width, H,
    /// W]`. For each tap, `offsets` has a vertical and a horizontal channel, and `mask` has one factor.
    pub fn deformed_patches(
        &self,
        x: ValueId,
        offsets: ValueId,
        mask: Option<ValueId>,
        kernel: &[usize],
        window: &Window,
    ) -> Result<ValueId> {
        let Padding::Explicit(pads) = &window.padding else { bail!(InvalidModel, "its pads are negative") };
        let plane = self.shape_slice(offsets, 2, 4)?;
        let taps = self.literal([kernel[0] as i64, kernel[1] as i64]);
        let offsets = self.reshape_to(offsets, &[self.dim(offsets, 0)?, taps, self.literal([2]), plane])?;
        // The coordinates along one axis, from -1 to 1, as `[N, kernel height, kernel width, height, width]`.
        let coordinates = |axis: usize| {
            let size = self.dim(x, axis as i64 + 2)?;
            let (before, after) = pads[axis];
            let padded_size = self.add(size, before as i64 + after as i64)?;
            let regular = self.tap_indices(padded_size, kernel, window, axis)?;
            let regular = self.unsqueeze(self.cast(regular, DType::F32)?, if axis == 0 { [1, 3] } else { [0, 2] })?;
            let centres = self.add(regular, 0.5 - before as f32)?;
            let centres = self.add(self.gather(offsets, 3, axis as i64)?, centres)?;
            let scaled = self.div(self.mul(centres, 2.0)?, self.cast(size, DType::F32)?)?;
            self.sub(scaled, 1.0)
        };
        let grid = self.stack(5, &[coordinates(1)?, coordinates(0)?])?;
        let sampler = GridSampler { filter: GridFilter::Linear, padding: GridPadding::Zeros, align_corners: false };
        let samples = grid_sample(self, x, grid, sampler)?;
        let Some(mask) = mask else { return Ok(samples) };
        self.mul(samples, self.reshape_to(mask, &[self.dim(mask, 0)?, self.literal([1]), taps, plane])?)
    }

    /// Convolves patches `[N, C * taps, H, W]` with `weight [M, C * taps / groups, 1, 1]`.
    pub fn convolve_patches(
        &self,
        x: ValueId,
        weight: ValueId,
        bias: Option<ValueId>,
        groups: usize,
    ) -> Result<ValueId> {
        let window = Window::undilated(vec![1; 2], Padding::Explicit(vec![(0, 0); 2]));
        self.conv(x, weight, bias, window, groups)
    }

    /// The index that each tap reads at each output position along a padded axis of `size`, as `[taps, positions]`.
    fn tap_indices(&self, size: ValueId, kernel: &[usize], window: &Window, axis: usize) -> Result<ValueId> {
        window.check(axis, kernel[axis])?;
        let stride = window.strides[axis] as i64;
        let dilation = window.dilations[axis] as i64;
        let positions = self.div(self.add(size, stride - dilated_size(window, kernel, axis))?, stride)?;
        let offsets = self.mul(self.iota(kernel[axis] as i64)?, dilation)?;
        let starts = self.mul(self.iota(positions)?, stride)?;
        self.add(self.unsqueeze(offsets, [1])?, starts)
    }
}
