//! Channels-last images under a sliding window. Every image counts as having three spatial axes, the first of size 1.

use std::ops::Range;

use crate::cpu::context::Context;
use crate::cpu::number::Scalar;
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::WindowAxis;
use crate::tensor::Layout;

/// The three axes of a window whose real axes are `slide(0)`, `slide(1)` and so on.
pub fn slides(axes: usize, slide: impl Fn(usize) -> Result<WindowAxis>) -> Result<[WindowAxis; 3]> {
    let mut slides = [WindowAxis::UNIT; 3];
    for axis in 0..axes {
        slides[3 - axes + axis] = slide(axis)?;
    }
    Ok(slides)
}

/// `x` with its channels next to each other, copied only if they are not.
pub fn channels_last(cx: Context, x: &Value) -> Result<Value> {
    if x.shape()[1] == 1 || x.layout.strides[1] == 1 {
        return Ok(x.clone());
    }
    x.dense_in(cx, &Layout::channels_last(x.rank()))
}

/// How many input positions a window spans.
pub fn span(slide: &WindowAxis) -> usize {
    (slide.kernel - 1) * slide.dilation + 1
}

/// The taps of output position `output` that fall within `bounds` of the input.
pub fn taps_within(slide: &WindowAxis, output: usize, bounds: Range<isize>) -> Range<usize> {
    let start = (output * slide.stride) as isize - slide.before;
    let first_at = |bound: isize| {
        let distance = (bound - start).max(0) as usize;
        if slide.dilation == 1 { distance } else { distance.div_ceil(slide.dilation) }.min(slide.kernel)
    };
    first_at(bounds.start)..first_at(bounds.end)
}

pub struct Image<'a, T> {
    pub data: &'a [T],
    pub channels: usize,
    pub slides: [WindowAxis; 3],
    batch_stride: usize,
    strides: [usize; 3],
}

/// One tap of a window.
#[derive(Clone, Copy)]
pub struct Tap {
    /// Its row-major index in the kernel.
    pub index: usize,
    /// Where its pixel starts in the image's data.
    pub start: usize,
}

/// Neighbouring output pixels whose windows have the same taps inside the image.
pub struct Stretch<'a> {
    /// Counted from the first that was asked for.
    pub pixels: Range<usize>,
    /// The position of the first along each spatial axis.
    pub position: [usize; 3],
    /// Those of the first pixel.
    pub taps: &'a [Tap],
    /// How far each tap moves in the image's data from one pixel to the next.
    pub step: usize,
}

impl<'a, T: Scalar> Image<'a, T> {
    /// `x` must have come from [`channels_last`].
    pub fn new(x: &'a Value, slides: [WindowAxis; 3]) -> Result<Self> {
        Ok(Self::laid_out(x.span()?, &x.layout, slides))
    }

    pub fn laid_out(data: &'a [T], layout: &Layout, slides: [WindowAxis; 3]) -> Self {
        let mut strides = [0; 3];
        strides[5 - layout.rank()..].copy_from_slice(&layout.strides[2..]);
        Self { data, channels: layout.shape[1], slides, batch_stride: layout.strides[0], strides }
    }

    pub fn kernel_len(&self) -> usize {
        self.slides.iter().map(|slide| slide.kernel).product()
    }

    /// Calls `visit` for each stretch of `pixels`, which are counted through the whole batch of outputs.
    pub fn stretches(&self, pixels: Range<usize>, visit: &mut dyn FnMut(Stretch)) {
        let [depth, height, width] = &self.slides;
        let inside = |slide: &WindowAxis, output| taps_within(slide, output, 0..slide.input as isize);
        let reach = span(width) - 1;
        // The first output column whose window runs over the right edge.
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
                let slide = &self.slides[axis];
                (output * slide.stride + tap * slide.dilation - slide.before as usize) * self.strides[axis]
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
            visit(Stretch { pixels: first..first + count, position: [z, y, x], taps: &taps, step });
            pixel += count;
        }
    }
}
