//! Max and average pooling, vectorised across channels.

use super::call::OpCall;
use super::matrix::GemmElement;
use super::sliding_window::{PixelRun, WindowedImage, channels_last, taps_within, window_axes};
use crate::cpu::number::with_float;
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, PoolKind, Window, WindowAxis};
use crate::tensor::Layout;

pub fn pool(call: &OpCall, kind: PoolKind, kernel: &[usize], window: &Window, ceil: bool) -> Result<CpuValue> {
    let (codes, samples) = call.input(0)?.codes().unzip();
    let x = channels_last(call.cx, codes.as_ref().unwrap_or(call.input(0)?))?;
    let window_axes = window_axes(kernel.len(), &|axis| window.slide(axis, x.shape()[axis + 2], kernel[axis], ceil))?;
    if let Some(samples) = samples {
        let maxima = fold(call, &WindowedImage::new(&x, window_axes)?, 0, u8::max, &|_, _| {})?;
        return Ok(CpuValue::of_codes(maxima, samples.to_vec()));
    }
    with_float!(x.dtype, T => pool_image::<T>(call, kind, &WindowedImage::new(&x, window_axes)?, window_axes))
}

fn pool_image<T: GemmElement>(
    call: &OpCall,
    kind: PoolKind,
    image: &WindowedImage<T>,
    window_axes: [WindowAxis; 3],
) -> Result<CpuValue> {
    let PoolKind::Average { count_padding } = kind else {
        return fold(call, image, T::LOWEST, |a, b| a.combine(Binary::Max, b), &|_, _| {});
    };
    fold(call, image, T::default(), T::plus, &|run, sums| {
        let padded = |(along, at): (&WindowAxis, usize)| {
            taps_within(along, at, -along.before..along.input as isize + along.after).len() as f64
        };
        let count = if count_padding {
            window_axes.iter().zip(run.position).map(padded).product()
        } else {
            run.taps.len() as f64
        };
        sums.iter_mut().for_each(|sum| *sum = sum.combine(Binary::Div, T::from_double(count)));
    })
}

/// Folds each window with `step` from `start`, and hands the results of each run of pixels to `finish`.
fn fold<T: GemmElement>(
    call: &OpCall,
    image: &WindowedImage<T>,
    start: T,
    step: impl Fn(T, T) -> T + Sync,
    finish: &(dyn Fn(&PixelRun, &mut [T]) + Sync),
) -> Result<CpuValue> {
    let layout = Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len()));
    let channels = image.channels;
    call.cx.build(layout, channels, 2, &|first, out: &mut [T]| {
        out.fill(start);
        image.for_each_run(first..first + out.len() / channels, &mut |run| {
            let out = &mut out[run.pixels.start * channels..run.pixels.end * channels];
            vectorized(
                #[inline(always)]
                || {
                    for (pixel, out) in out.chunks_exact_mut(channels).enumerate() {
                        for tap in run.taps {
                            for (out, &x) in out.iter_mut().zip(&image.data[tap.start + pixel * run.step..]) {
                                *out = step(*out, x);
                            }
                        }
                    }
                },
            );
            finish(&run, out);
        });
        Ok(())
    })
}
