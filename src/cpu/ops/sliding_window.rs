//! Slides a window over channels-last images, for convolutions and pooling. Every image is treated as having three
//! spatial axes, with leading axes of size 1 added as needed.

use std::ops::Range;

use super::matrix::Matrix;
use crate::cpu::context::OpContext;
use crate::cpu::number::Scalar;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::WindowAxis;
use crate::tensor::Layout;

/// Pads the `count` axes of a window, which `slide` gives, to three.
pub fn window_axes(count: usize, slide: &dyn Fn(usize) -> Result<WindowAxis>) -> Result<[WindowAxis; 3]> {
    let mut axes = [WindowAxis::UNIT; 3];
    for axis in 0..count {
        axes[3 - count + axis] = slide(axis)?;
    }
    Ok(axes)
}

/// Returns `x` with its channels next to each other, and copies it only if they are not.
pub fn channels_last(cx: OpContext, x: &CpuValue) -> Result<CpuValue> {
    if x.shape()[1] == 1 || x.layout.strides[1] == 1 {
        return Ok(x.clone());
    }
    x.dense_in(cx, &Layout::channels_last(x.rank()))
}

/// Returns how many input positions a window spans.
pub fn dilated_size(along: &WindowAxis) -> usize {
    (along.kernel - 1) * along.dilation + 1
}

/// Returns the taps of output position `output` that fall within `bounds` of the input.
pub fn taps_within(along: &WindowAxis, output: usize, bounds: Range<isize>) -> Range<usize> {
    let start = (output * along.stride) as isize - along.before;
    let first_at = |bound: isize| {
        let distance = (bound - start).max(0) as usize;
        if along.dilation == 1 { distance } else { distance.div_ceil(along.dilation) }.min(along.kernel)
    };
    first_at(bounds.start)..first_at(bounds.end)
}

#[derive(Clone, Copy)]
pub struct WindowedImage<'a, T> {
    pub data: &'a [T],
    pub channels: usize,
    pub window_axes: [WindowAxis; 3],
    batch_stride: usize,
    strides: [usize; 3],
}

/// One tap of a window.
#[derive(Clone, Copy)]
pub struct Tap {
    /// The tap's row-major index in the kernel.
    pub index: usize,
    /// Where the tap's pixel starts in the image's data.
    pub start: usize,
}

/// Neighbouring output pixels whose windows have the same taps inside the image.
pub struct PixelRun<'a> {
    /// The pixels, numbered from the first that was asked for.
    pub pixels: Range<usize>,
    /// The position of the first pixel along each spatial axis.
    pub position: [usize; 3],
    /// The taps of the first pixel.
    pub taps: &'a [Tap],
    /// How far each tap moves in the image's data from one pixel to the next.
    pub step: usize,
}

impl<'a, T: Scalar> WindowedImage<'a, T> {
    /// `x` must have come from [`channels_last`].
    pub fn new(x: &'a CpuValue, window_axes: [WindowAxis; 3]) -> Result<Self> {
        Ok(Self::laid_out(x.span()?, &x.layout, window_axes))
    }

    pub fn laid_out(data: &'a [T], layout: &Layout, window_axes: [WindowAxis; 3]) -> Self {
        let mut strides = [0; 3];
        strides[5 - layout.rank()..].copy_from_slice(&layout.strides[2..]);
        Self { data, channels: layout.shape[1], window_axes, batch_stride: layout.strides[0], strides }
    }

    pub fn kernel_len(&self) -> usize {
        self.window_axes.iter().map(|along| along.kernel).product()
    }

    /// Returns the distance between neighbouring pixels of a line.
    pub fn pixel_stride(&self) -> usize {
        self.strides[2]
    }

    /// Returns the image with each line taken as one pixel. A run is then part of a line of the output, and its taps
    /// are the rows of the window, each with the start of its line.
    pub fn by_lines(mut self) -> Self {
        let output = self.window_axes[2].output;
        self.window_axes[2] = WindowAxis { input: output, output, ..WindowAxis::UNIT };
        self.strides[2] = 0;
        self
    }

    /// Returns the windows of `pixels` as the rows of a matrix, if each window is contiguous in memory, as it is in an
    /// unpadded sequence.
    pub fn contiguous_windows(&self, pixels: Range<usize>) -> Option<Matrix<'a, T>> {
        let [depth, height, width] = self.window_axes;
        let is_unit = |along: WindowAxis| (along.input, along.output, along.kernel, along.before) == (1, 1, 1, 0);
        let is_sequence = is_unit(depth) && is_unit(height) && width.dilation == 1 && self.strides[2] == self.channels;
        let first = pixels.start % width.output;
        let start = (first * width.stride).checked_add_signed(-width.before)?;
        let end = start + pixels.len().checked_sub(1)? * width.stride + width.kernel;
        (is_sequence && first + pixels.len() <= width.output && end <= width.input).then(|| Matrix {
            data: &self.data[pixels.start / width.output * self.batch_stride + start * self.channels..],
            shape: [pixels.len(), width.kernel * self.channels],
            strides: [width.stride * self.channels, 1],
        })
    }

    /// Calls `visit` for each run of `pixels`, which are numbered through the whole batch of outputs.
    pub fn for_each_run(&self, pixels: Range<usize>, visit: &mut dyn FnMut(PixelRun)) {
        let [depth, height, width] = &self.window_axes;
        let inside = |along: &WindowAxis, output| taps_within(along, output, 0..along.input as isize);
        let reach = dilated_size(width) - 1;
        // This is the first output column whose window runs over the right edge.
        let overhang = ((width.input as isize + width.before - reach as isize).max(0) as usize).div_ceil(width.stride);
        let mut taps = Vec::new();
        let mut pixel = pixels.start;
        while pixel < pixels.end {
            let row = pixel / width.output;
            let x = pixel % width.output;
            let plane = row / height.output;
            let y = row % height.output;
            let image = plane / depth.output;
            let z = plane % depth.output;
            let columns = inside(width, x);
            let count = if columns.len() == width.kernel { overhang.min(width.output) - x } else { 1 };
            let count = count.min(pixels.end - pixel);

            let offset = |axis: usize, output: usize, tap: usize| {
                let along = &self.window_axes[axis];
                (output * along.stride + tap * along.dilation - along.before as usize) * self.strides[axis]
            };
            taps.clear();
            for i in inside(depth, z) {
                for j in inside(height, y) {
                    let index = (i * height.kernel + j) * width.kernel;
                    let start = image * self.batch_stride + offset(0, z, i) + offset(1, y, j);
                    taps.extend(columns.clone().map(|k| Tap { index: index + k, start: start + offset(2, x, k) }));
                }
            }
            let first = pixel - pixels.start;
            let step = width.stride * self.strides[2];
            visit(PixelRun { pixels: first..first + count, position: [z, y, x], taps: &taps, step });
            pixel += count;
        }
    }
}
