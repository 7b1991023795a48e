//! Layers that gather the pixels under a window, as no operator slides it for them.

use super::sampling::{Outside, Sampler, sample};
use crate::error::{Result, bail};
use crate::format::builder::Builder;
use crate::graph::{Op, Padding, ValueId, Window};
use crate::tensor::DType;

/// How far the kernel stretches along a spatial axis.
pub fn reach(window: &Window, kernel: &[usize], axis: usize) -> i64 {
    (kernel[axis] as i64 - 1) * window.dilations[axis] as i64 + 1
}

impl Builder<'_> {
    /// `[N,C,H,W]`, which has been padded, to `[N, C * taps, positions]`.
    pub fn unfold(&self, x: ValueId, kernel: &[usize], window: &Window) -> Result<ValueId> {
        let taps = |axis: usize| self.taps(self.dim(x, axis as i64 + 2)?, kernel, window, axis);
        let patches = self.move_axis(self.gather(self.gather(x, 3, taps(1)?)?, 2, taps(0)?)?, 4, 3)?;
        self.reshape_to(patches, &[self.dim(x, 0)?, self.count(patches, 1, 4)?, self.count(patches, 4, 6)?])
    }

    /// What each tap of a deformable convolution reads, as `[N, C, kernel height, kernel width, H, W]`. `shifts` has a
    /// vertical and a horizontal channel for each tap, and `mask` one factor.
    pub fn deformed_patches(
        &self,
        [x, shifts]: [ValueId; 2],
        mask: Option<ValueId>,
        kernel: &[usize],
        window: &Window,
    ) -> Result<ValueId> {
        let Padding::Explicit(pads) = &window.padding else { bail!(InvalidModel, "its pads are negative") };
        let plane = self.shape_part(shifts, 2, 4)?;
        let taps = self.value([kernel[0] as i64, kernel[1] as i64]);
        let shifts = self.reshape_to(shifts, &[self.dim(shifts, 0)?, taps, self.value([2]), plane])?;
        // Each is `[N, kernel height, kernel width, height, width]`.
        let places = |axis: usize| {
            let size = self.dim(x, axis as i64 + 2)?;
            let (before, after) = pads[axis];
            let regular = self.taps(self.add(size, before as i64 + after as i64)?, kernel, window, axis)?;
            let regular = self.unsqueeze(self.cast(regular, DType::F32)?, if axis == 0 { [1, 3] } else { [0, 2] })?;
            let centres = self.add(self.gather(shifts, 3, axis as i64)?, self.add(regular, 0.5 - before as f32)?)?;
            self.sub(self.div(self.mul(centres, 2.0)?, self.cast(size, DType::F32)?)?, 1.0)
        };
        let grid = self.stack(5, &[places(1)?, places(0)?])?;
        let samples = sample(self, x, grid, Sampler { width: 2, outside: Outside::Zeros, corners: false })?;
        let Some(mask) = mask else { return Ok(samples) };
        self.mul(samples, self.reshape_to(mask, &[self.dim(mask, 0)?, self.value([1]), taps, plane])?)
    }

    /// Convolves patches `[N, C * taps, H, W]` with `weight [M, C * taps / groups, 1, 1]`.
    pub fn convolve_patches(&self, [x, weight]: [ValueId; 2], bias: Option<ValueId>, groups: usize) -> Result<ValueId> {
        let window = Window::undilated(vec![1; 2], Padding::Explicit(vec![(0, 0); 2]));
        Ok(self.node(Op::Conv { window, groups, activation: None }, &[Some(x), Some(weight), bias])?[0])
    }

    /// The place that each tap reads at each position along a padded axis of `size`, as `[taps, positions]`.
    fn taps(&self, size: ValueId, kernel: &[usize], window: &Window, axis: usize) -> Result<ValueId> {
        window.check(axis, kernel[axis])?;
        let stride = window.strides[axis] as i64;
        let dilation = window.dilations[axis] as i64;
        let positions = self.div(self.add(size, stride - reach(window, kernel, axis))?, stride)?;
        let offsets = self.unsqueeze(self.mul(self.iota(kernel[axis] as i64)?, dilation)?, [1])?;
        self.add(offsets, self.mul(self.iota(positions)?, stride)?)
    }
}
