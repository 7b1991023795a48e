//! Depthwise convolution, vectorised across channels.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::Call;
use super::conv::Layer;
use super::epilogue::{Epilogue, bounded};
use super::image::{Image, Stretch, channels_last};
use super::left::{Gatherer, Left};
use super::lines::Lines;
use crate::cpu::context::{Context, GRAIN};
use crate::cpu::number::Number;
use crate::cpu::value::Value;
use crate::error::Result;
use crate::tensor::{DType, Layout};

/// Whether each of several groups has one input channel.
pub fn suits(weight: &Value, groups: usize) -> bool {
    weight.dtype == DType::F32 && groups > 1 && weight.shape()[1] == 1
}

/// Input 1 as `[taps, filters]`.
pub fn filters(call: &Call) -> Result<Value> {
    let weight = call.input(1)?;
    let shape = [weight.shape()[0], weight.shape()[1..].iter().product()];
    call.packed.filters(1, || weight.reshape(call.cx, &shape)?.permute(&[1, 0]).dense(call.cx))
}

/// The output of a layer, as a matrix of pixels that are computed when they are asked for.
pub struct Depthwise<'a> {
    /// Without data, if there is a `source`.
    image: Image<'a, f32>,
    source: Option<&'a dyn Left<f32>>,
    filters: &'a [f32],
    epilogue: &'a Epilogue<'a, f32>,
}

/// Hands `kernel` the output of `layer`. A `source` stands in for its input: 2-D images, with a channel for each filter.
pub fn with(
    layer: &Layer,
    source: Option<&dyn Left<f32>>,
    kernel: impl FnOnce(&Depthwise) -> Result<Value>,
) -> Result<Value> {
    let call = &layer.call;
    let x = layer.call.input(0)?;
    let stored;
    let image = if source.is_some() {
        Image::laid_out(&[], &Layout::dense_in(x.shape(), &Layout::channels_last(x.rank())), layer.slides)
    } else {
        stored = channels_last(call.cx, &repeat_channels(call, layer.layout.shape[1])?)?;
        Image::new(&stored, layer.slides)?
    };
    let filters = filters(call)?;
    layer.with_epilogue(|epilogue| kernel(&Depthwise { image, source, filters: filters.span()?, epilogue }))
}

impl Depthwise<'_> {
    pub fn compute(&self, layer: &Layer) -> Result<Value> {
        let cx = layer.call.cx;
        let channels = self.image.channels;
        let mut out = cx.allocate::<f32>(&layer.layout.shape)?;
        let pixels = (GRAIN / channels).max(1);
        cx.share(out.chunks_mut(pixels * channels).enumerate(), |jobs| {
            let mut gather = self.gatherer(cx)?;
            for (job, out) in jobs {
                gather(0, job * pixels..job * pixels + out.len() / channels, out)?;
            }
            Ok(())
        })?;
        Ok(Value::new(out, layer.layout.clone()))
    }
}

impl Left<f32> for Depthwise<'_> {
    fn gatherer<'a>(&'a self, cx: Context<'a>) -> Result<Gatherer<'a, f32>> {
        let &Self { ref image, source, filters, epilogue } = self;
        let channels = image.channels;
        let mut lines = source.map(|source| Lines::new(cx, source, image)).transpose()?;
        Ok(Box::new(move |_, pixels, out| {
            let mut outcome = Ok(());
            image.stretches(pixels, &mut |stretch| {
                let out = &mut out[stretch.pixels.start * channels..stretch.pixels.end * channels];
                match lines.as_mut().map_or(Ok((image.data, stretch.taps)), |lines| lines.under(stretch.taps)) {
                    Ok((data, taps)) => {
                        Kernel { data, filters, channels, stretch: Stretch { taps, ..stretch }, epilogue, out }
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

/// Input 0 with each channel repeated for each filter that reads it.
fn repeat_channels(call: &Call, filters: usize) -> Result<Value> {
    let x = call.input(0)?;
    let mut repeated = x.layout.clone();
    repeated.shape.insert(2, filters / x.shape()[1]);
    repeated.strides.insert(2, 0);
    x.view(repeated).reshape(call.cx, &[&[x.shape()[0], filters], &x.shape()[2..]].concat())
}

struct Kernel<'a> {
    data: &'a [f32],
    filters: &'a [f32],
    channels: usize,
    stretch: Stretch<'a>,
    epilogue: &'a Epilogue<'a, f32>,
    out: &'a mut [f32],
}

impl SimdOp for Kernel<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(mut self, isa: I) {
        let pixels = self.stretch.pixels.len();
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

impl Kernel<'_> {
    /// All the channels of `PIXELS` pixels.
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
                let terms = self.stretch.taps.iter().map(|tap| {
                    let x = self.data[tap.start + pixel * self.stretch.step + channel];
                    x * self.filters[tap.index * self.channels + channel]
                });
                let sum = self.epilogue.bias[channel] + terms.sum::<f32>();
                let (low, high) = self.epilogue.bounds;
                self.out[pixel * self.channels + channel] = sum.bounded(low, high);
            }
        }
    }

    /// `VECTORS` vectors of channels of `PIXELS` pixels, summed in registers.
    #[inline(always)]
    fn block<I: Isa, const PIXELS: usize, const VECTORS: usize>(&mut self, isa: I, pixel: usize, channel: usize) {
        let ops = isa.f32();
        let step = self.stretch.step;
        let width = VECTORS * ops.len();
        let mut sums = [[ops.zero(); VECTORS]; PIXELS];
        let data = self.data.get(pixel * step + channel..).unwrap_or_default();
        let filters = &self.filters[channel..];
        for tap in self.stretch.taps {
            let filter = &filters[tap.index * self.channels..][..width];
            // Of one length for every tap, so that the bounds of each pixel are checked outside this loop.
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
                ops.store(bounded(isa, ops.add(sum, ops.load(&bias[at..])), self.epilogue.bounds), &mut out[at..]);
            }
        }
    }
}
