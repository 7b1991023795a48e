//! Depthwise convolution, vectorised across channels.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::depthwise_line::{self, LineKernel};
use super::layer::ConvLayer;
use super::line_buffer::LineBuffer;
use crate::cpu::context::OpContext;
use crate::cpu::loops::GRAIN;
use crate::cpu::number::Number;
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::gemm::{Lhs, RowReader};
use crate::cpu::ops::sliding_window::{PixelRun, WindowedImage, channels_last};
use crate::cpu::simd::clamped;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Layout;

/// Returns the weights as `[taps, filters]`.
pub fn filters(call: &OpCall) -> Result<CpuValue> {
    let weight = call.input(1)?;
    let shape = [weight.shape()[0], weight.shape()[1..].iter().product()];
    call.weight_cache.filters(1, &|| weight.reshape(call.cx, &shape)?.permute(&[1, 0]).dense(call.cx))
}

/// The output of a layer, as a matrix of pixels that are computed when they are asked for.
pub struct Depthwise<'a> {
    /// The input. It has no data if there is a `source`.
    image: WindowedImage<'a, f32>,
    source: Option<&'a dyn Lhs<f32>>,
    filters: &'a [f32],
    epilogue: &'a Epilogue<'a, f32>,
}

/// Calls `kernel` with the lazy output of `layer`. If there is a `source`, it computes the input on demand: 2-D images,
/// with a channel for each filter.
pub fn with_output(
    layer: &ConvLayer,
    source: Option<&dyn Lhs<f32>>,
    kernel: &dyn Fn(&Depthwise) -> Result<CpuValue>,
) -> Result<CpuValue> {
    let call = &layer.call;
    let x = layer.call.input(0)?;
    let stored;
    let image = if source.is_some() {
        WindowedImage::laid_out(&[], &Layout::dense_in(x.shape(), &Layout::channels_last(x.rank())), layer.window_axes)
    } else {
        stored = channels_last(call.cx, &repeat_channels(call, layer.layout.shape[1])?)?;
        WindowedImage::new(&stored, layer.window_axes)?
    };
    let filters = filters(call)?;
    layer.with_epilogue(&|epilogue| kernel(&Depthwise { image, source, filters: filters.span()?, epilogue }))
}

impl Depthwise<'_> {
    pub fn compute(&self, layer: &ConvLayer) -> Result<CpuValue> {
        let cx = layer.call.cx;
        let channels = self.image.channels;
        let mut out = cx.allocate::<f32>(&layer.layout.shape)?;
        let pixels = (GRAIN / channels).max(1).next_multiple_of(depthwise_line::PIXELS);
        cx.parallel_for(out.chunks_mut(pixels * channels).enumerate(), &|jobs| {
            let mut read = self.row_reader(cx)?;
            for (job, out) in jobs {
                read(0, job * pixels..job * pixels + out.len() / channels, out)?;
            }
            Ok(())
        })?;
        Ok(CpuValue::new(out, layer.layout.clone()))
    }
}

impl Lhs<f32> for Depthwise<'_> {
    fn row_reader<'a>(&'a self, cx: OpContext<'a>) -> Result<RowReader<'a, f32>> {
        let &Self { ref image, source, filters, epilogue } = self;
        let channels = image.channels;
        let mut lines = source.map(|source| LineBuffer::new(cx, source, image)).transpose()?;
        let slides = depthwise_line::is_applicable(image);
        let walked = if slides { image.by_lines() } else { *image };
        Ok(Box::new(move |_, pixels, out| {
            let mut outcome = Ok(());
            walked.for_each_run(pixels, &mut |run| {
                let out = &mut out[run.pixels.start * channels..run.pixels.end * channels];
                match lines.as_mut().map_or(Ok((image.data, run.taps)), |lines| lines.load_window(run.taps)) {
                    Ok((data, lines)) if slides => {
                        let columns = run.position[2]..run.position[2] + run.pixels.len();
                        LineKernel { image, data, lines, columns, filters, epilogue, out }.dispatch();
                    }
                    Ok((data, taps)) => {
                        DepthwiseKernel { data, filters, channels, run: PixelRun { taps, ..run }, epilogue, out }
                            .dispatch();
                    }
                    Err(error) => outcome = Err(error),
                }
            });
            epilogue.activate(out);
            outcome
        }))
    }
}

/// Returns the input with each channel repeated for each filter that reads it.
fn repeat_channels(call: &OpCall, filters: usize) -> Result<CpuValue> {
    let x = call.input(0)?;
    let mut repeated = x.layout.clone();
    repeated.shape.insert(2, filters / x.shape()[1]);
    repeated.strides.insert(2, 0);
    x.view(repeated).reshape(call.cx, &[&[x.shape()[0], filters], &x.shape()[2..]].concat())
}

/// The kernel for any window.
struct DepthwiseKernel<'a> {
    data: &'a [f32],
    filters: &'a [f32],
    channels: usize,
    run: PixelRun<'a>,
    epilogue: &'a Epilogue<'a, f32>,
    out: &'a mut [f32],
}

impl SimdOp for DepthwiseKernel<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let pixels = self.run.pixels.len();
        let mut pixel = 0;
        while pixel + 3 <= pixels {
            self.pixels::<I, 3>(isa, pixel);
            pixel += 3;
        }
        match pixels - pixel {
            2 => self.pixels::<I, 2>(isa, pixel),
            1 => self.pixels::<I, 1>(isa, pixel),
            _ => {}
        }
    }
}

impl DepthwiseKernel<'_> {
    /// Computes all the channels of `PIXELS` pixels.
    #[inline(always)]
    fn pixels<I: Isa, const PIXELS: usize>(&mut self, isa: I, pixel: usize) {
        let lanes = isa.f32().len();
        let mut channel = 0;
        while channel + 4 * lanes <= self.channels {
            self.block::<I, PIXELS, 4>(isa, pixel, channel);
            channel += 4 * lanes;
        }
        while channel < self.channels && self.channels >= lanes {
            // The last vector may overlap the one before it.
            self.block::<I, PIXELS, 1>(isa, pixel, channel.min(self.channels - lanes));
            channel += lanes;
        }
        for channel in channel..self.channels {
            for pixel in pixel..pixel + PIXELS {
                let terms = self.run.taps.iter().map(|tap| {
                    let x = self.data[tap.start + pixel * self.run.step + channel];
                    x * self.filters[tap.index * self.channels + channel]
                });
                let sum = self.epilogue.bias[channel] + terms.sum::<f32>();
                let (low, high) = self.epilogue.bounds;
                self.out[pixel * self.channels + channel] = sum.clamped(low, high);
            }
        }
    }

    /// Computes `VECTORS` vectors of channels of `PIXELS` pixels, accumulating in registers.
    #[inline(always)]
    fn block<I: Isa, const PIXELS: usize, const VECTORS: usize>(&mut self, isa: I, pixel: usize, channel: usize) {
        let ops = isa.f32();
        let step = self.run.step;
        let width = VECTORS * ops.len();
        let mut sums = [[ops.zero(); VECTORS]; PIXELS];
        let data = self.data.get(pixel * step + channel..).unwrap_or_default();
        let filters = &self.filters[channel..];
        for tap in self.run.taps {
            let filter = &filters[tap.index * self.channels..][..width];
            // This slice has the same length for every tap, so that the bounds of each pixel are checked outside this
            // loop.
            let x = &data[tap.start..][..(PIXELS - 1) * step + width];
            for (offset, sums) in sums.iter_mut().enumerate() {
                let x = &x[offset * step..][..width];
                for (vector, sum) in sums.iter_mut().enumerate() {
                    let at = vector * ops.len();
                    *sum = ops.mul_add(ops.load(&x[at..]), ops.load(&filter[at..]), *sum);
                }
            }
        }
        let bias = &self.epilogue.bias[channel..][..width];
        for (offset, sums) in sums.iter().enumerate() {
            let out = &mut self.out[(pixel + offset) * self.channels + channel..][..width];
            for (vector, &sum) in sums.iter().enumerate() {
                let at = vector * ops.len();
                ops.store(clamped(isa, ops.add(sum, ops.load(&bias[at..])), self.epilogue.bounds), &mut out[at..]);
            }
        }
    }
}
