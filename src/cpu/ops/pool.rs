//! Max and average pooling, vectorised across channels.

use super::Call;
use super::image::{Image, Stretch, channels_last, slides, taps_within};
use crate::cpu::number::Number;
use crate::cpu::simd::vectorized;
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{Binary, Pooling, Slide, Window};
use crate::tensor::Layout;

pub fn pool(call: &Call, kind: Pooling, kernel: &[usize], window: &Window, ceil: bool) -> Result<Value> {
    let x = channels_last(call.cx, call.input(0)?)?;
    let slides = slides(kernel.len(), |axis| window.slide(axis, x.shape()[axis + 2], kernel[axis], ceil))?;
    let image = Image::new(&x, slides)?;
    let Pooling::Average { count_padding } = kind else {
        return fold(call, &image, f32::NEG_INFINITY, |a, b| a.combine(Binary::Max, b), &|_, _| {});
    };
    fold(call, &image, 0.0, f32::plus, &|stretch, sums| {
        let padded = |(slide, at): (&Slide, usize)| {
            taps_within(slide, at, -slide.before..slide.input as isize + slide.after).len() as f32
        };
        let count = if count_padding {
            slides.iter().zip(stretch.position).map(padded).product()
        } else {
            stretch.taps.len() as f32
        };
        sums.iter_mut().for_each(|sum| *sum /= count);
    })
}

/// Folds each window with `step` from `start`, and hands the results of each stretch to `finish`.
fn fold(
    call: &Call,
    image: &Image<f32>,
    start: f32,
    step: impl Fn(f32, f32) -> f32 + Sync,
    finish: &(dyn Fn(&Stretch, &mut [f32]) + Sync),
) -> Result<Value> {
    let (layout, channels) = (Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len())), image.channels);
    call.cx.build(layout, channels, 2, &|first, out: &mut [f32]| {
        out.fill(start);
        image.stretches(first..first + out.len() / channels, &mut |stretch| {
            let out = &mut out[stretch.pixels.start * channels..stretch.pixels.end * channels];
            vectorized(
                #[inline(always)]
                || {
                    for (pixel, out) in out.chunks_exact_mut(channels).enumerate() {
                        for tap in stretch.taps {
                            for (out, &x) in out.iter_mut().zip(&image.data[tap.start + pixel * stretch.step..]) {
                                *out = step(*out, x);
                            }
                        }
                    }
                },
            );
            finish(&stretch, out);
        });
        Ok(())
    })
}
