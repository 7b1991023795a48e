//! Max and average pooling, vectorised across channels.

use super::Call;
use super::image::{Image, Stretch, channels_last, slides, taps_within};
use super::matrix::Factor;
use crate::cpu::number::with_float;
use crate::cpu::simd::vectorized;
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{Binary, Pooling, Window, WindowAxis};
use crate::tensor::Layout;

pub fn pool(call: &Call, kind: Pooling, kernel: &[usize], window: &Window, ceil: bool) -> Result<Value> {
    let x = channels_last(call.cx, call.input(0)?)?;
    let slides = slides(kernel.len(), |axis| window.slide(axis, x.shape()[axis + 2], kernel[axis], ceil))?;
    with_float!(x.dtype, T => pool_image::<T>(call, kind, &Image::new(&x, slides)?, slides))
}

fn pool_image<T: Factor>(call: &Call, kind: Pooling, image: &Image<T>, slides: [WindowAxis; 3]) -> Result<Value> {
    let Pooling::Average { count_padding } = kind else {
        return fold(call, image, T::LOWEST, |a, b| a.combine(Binary::Max, b), &|_, _| {});
    };
    fold(call, image, T::default(), T::plus, &|stretch, sums| {
        let padded = |(slide, at): (&WindowAxis, usize)| {
            taps_within(slide, at, -slide.before..slide.input as isize + slide.after).len() as f64
        };
        let count = if count_padding {
            slides.iter().zip(stretch.position).map(padded).product()
        } else {
            stretch.taps.len() as f64
        };
        sums.iter_mut().for_each(|sum| *sum = sum.combine(Binary::Div, T::from_double(count)));
    })
}

/// Folds each window with `step` from `start`, and hands the results of each stretch to `finish`.
fn fold<T: Factor>(
    call: &Call,
    image: &Image<T>,
    start: T,
    step: impl Fn(T, T) -> T + Sync,
    finish: &(dyn Fn(&Stretch, &mut [T]) + Sync),
) -> Result<Value> {
    let layout = Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len()));
    let channels = image.channels;
    call.cx.build(layout, channels, 2, &|first, out: &mut [T]| {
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
