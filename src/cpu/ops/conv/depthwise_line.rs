//! The depthwise kernel for the usual window widths. It slides along a line, and loads each input once for all the
//! windows that hold it.

use std::ops::Range;

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::gemm::PackedLayout;
use crate::cpu::ops::sliding_window::{Tap, WindowedImage};
use crate::cpu::simd::{clamped, load_vectors, vector_starts};

/// The pixels that are summed in registers at once. With a row of seven weights they fit in 16 registers.
pub const PIXELS: usize = 7;
/// The most channels that are summed at once.
const MIN_CHANNELS: usize = 32;

pub fn is_applicable(image: &WindowedImage<f32>) -> bool {
    let along = image.window_axes[2];
    let is_usual = matches!((along.kernel, along.stride, along.dilation), (3 | 5, 1 | 2, 1) | (7, 1, 1));
    is_usual && along.input > 0 && image.channels >= MIN_CHANNELS && image.pixel_stride() >= image.channels
}

/// Computes some neighbouring pixels of one line of the output.
pub struct LineKernel<'a> {
    pub image: &'a WindowedImage<'a, f32>,
    pub data: &'a [f32],
    /// The rows of the window that lie inside the image, each with the start of its line in `data`.
    pub lines: &'a [Tap],
    pub columns: Range<usize>,
    pub filters: &'a [f32],
    pub epilogue: &'a Epilogue<'a, f32>,
    pub out: &'a mut [f32],
}

impl SimdOp for LineKernel<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        // A second vector of channels shares the bounds checks, where there are 32 registers to hold it.
        if const { PackedLayout::vectors_for::<I>() == 4 } {
            self.choose::<I, 2>(isa)
        } else {
            self.choose::<I, 1>(isa)
        }
    }
}

impl LineKernel<'_> {
    #[inline(always)]
    fn choose<I: Isa, const VECTORS: usize>(self, isa: I) {
        let along = self.image.window_axes[2];
        match (along.kernel, along.stride) {
            (3, 1) => self.run::<I, VECTORS, 3, 1>(isa),
            (3, _) => self.run::<I, VECTORS, 3, 2>(isa),
            (5, 1) => self.run::<I, VECTORS, 5, 1>(isa),
            (5, _) => self.run::<I, VECTORS, 5, 2>(isa),
            _ => self.run::<I, VECTORS, 7, 1>(isa),
        }
    }

    #[inline(always)]
    fn run<I: Isa, const VECTORS: usize, const WIDTH: usize, const STRIDE: usize>(self, isa: I) {
        let ops = isa.f32();
        let len = VECTORS * ops.len();
        let along = self.image.window_axes[2];
        let channels = self.image.channels;
        let step = self.image.pixel_stride();
        let line_len = (along.input - 1) * step + channels;
        for (column, out) in self.columns.step_by(PIXELS).zip(self.out.chunks_mut(PIXELS * channels)) {
            // Left of the image this wraps around, so that the bounds check finds the padding on both sides.
            let left = (column * STRIDE).wrapping_add_signed(-along.before).wrapping_mul(step);
            for channel in vector_starts(channels, len) {
                let mut sums = [load_vectors::<I, VECTORS>(isa, &self.epilogue.bias[channel..][..len]); PIXELS];
                for line in self.lines {
                    let mut weights = [[ops.zero(); VECTORS]; WIDTH];
                    for (tap, weight) in weights.iter_mut().enumerate() {
                        let start = (line.index * WIDTH + tap) * channels + channel;
                        *weight = load_vectors(isa, &self.filters[start..start + len]);
                    }
                    let inputs = &self.data[line.start..][..line_len];
                    let first = left.wrapping_add(channel);
                    add_line::<I, VECTORS, WIDTH, STRIDE>(isa, &mut sums, weights, inputs, first, step);
                }
                for (pixel, sums) in sums.iter().enumerate() {
                    let start = pixel * channels + channel;
                    if let Some(out) = out.get_mut(start..start + len) {
                        for (vector, &sum) in sums.iter().enumerate() {
                            ops.store(clamped(isa, sum, self.epilogue.bounds), &mut out[vector * ops.len()..]);
                        }
                    }
                }
            }
        }
    }
}

/// Adds one row of each pixel's window. The windows start at `first`, and may reach outside `inputs` on either side.
#[inline(always)]
fn add_line<I: Isa, const VECTORS: usize, const WIDTH: usize, const STRIDE: usize>(
    isa: I,
    sums: &mut [[I::F32; VECTORS]; PIXELS],
    weights: [[I::F32; VECTORS]; WIDTH],
    inputs: &[f32],
    first: usize,
    step: usize,
) {
    let ops = isa.f32();
    // The sums stay in registers only if the loop over the inputs is unrolled, which the compiler finds too long.
    macro_rules! for_inputs {
        ($($input:literal)+) => {$(
            let at = first.wrapping_add(step.wrapping_mul($input));
            if const { $input < (PIXELS - 1) * STRIDE + WIDTH }
                && let Some(x) = inputs.get(at..).and_then(|rest| rest.get(..VECTORS * ops.len()))
            {
                let x = load_vectors::<I, VECTORS>(isa, x);
                for (pixel, sums) in sums.iter_mut().enumerate() {
                    if let Some(weight) = weights.get(usize::wrapping_sub($input, pixel * STRIDE)) {
                        for vector in 0..VECTORS {
                            sums[vector] = ops.mul_add(x[vector], weight[vector], sums[vector]);
                        }
                    }
                }
            }
        )+};
    }
    for_inputs!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16);
}
