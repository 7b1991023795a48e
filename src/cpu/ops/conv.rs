//! Convolutions as products of channels-last pixels and weights, a band of windows at a time.

use std::ops::Range;

use super::epilogue::{Epilogue, Output, with_epilogue};
use super::image::{Image, channels_last, slides};
use super::left::Left;
use super::matrix::{Factor, Matrix, Stack, with_factor};
use super::product::Product;
use super::weights::Weights;
use super::{Call, Packed, depthwise, winograd};
use crate::cpu::memory::filled;
use crate::cpu::value::Value;
use crate::error::Result;
use crate::graph::{Slide, Unary, Window};
use crate::tensor::Layout;

/// Input 1 as `[groups, taps * channels, filters]`, both counted within a group.
pub fn weights(call: &Call, groups: usize) -> Result<Weights> {
    call.packed.weights(call.cx, [1, 0], || {
        let matrices = by_group(call, groups)?.permute(&[0, 2, 1]);
        if matrices.dtype.is_float() { Ok(matrices) } else { matrices.dense(call.cx) }
    })
}

/// Input 1 as `[groups, axis 0 within a group, taps * axis 1]`.
fn by_group(call: &Call, groups: usize) -> Result<Value> {
    let weight = call.input(1)?;
    let shape = [groups, weight.shape()[0] / groups, weight.shape()[1..].iter().product()];
    weight.permute(&Layout::channels_last(weight.rank())).reshape(call.cx, &shape)
}

pub fn conv(call: &Call, window: &Window, groups: usize, activation: Option<Unary>) -> Result<Value> {
    let (x, weight) = (call.input(0)?, call.input(1)?);
    let axes = x.rank() - 2;
    let slides = slides(axes, |axis| window.slide(axis, x.shape()[axis + 2], weight.shape()[axis + 2], false))?;
    let mut shape = vec![x.shape()[0], weight.shape()[0]];
    shape.extend(slides[3 - axes..].iter().map(|slide| slide.output));
    let order = Layout::channels_last(shape.len());
    let is_depthwise = depthwise::suits(weight, groups);
    let output = Output { shape: &shape, order: &order, columns: shape[1], takes_residual: !is_depthwise };
    let layout = Layout::dense_in(&shape, &order);
    if is_depthwise {
        return with_epilogue(call, &output, activation, |epilogue| depthwise::conv(call, slides, layout, epilogue));
    }
    if call.packed.is_constant(1) && winograd::suits(weight, window, groups) {
        return with_epilogue(call, &output, activation, |epilogue| match winograd::conv(call, slides, epilogue)? {
            Some(out) => Ok(Value::new(out, layout)),
            // Without keeping a second form of the weights.
            None => direct(&Call { packed: &Packed::default(), ..*call }, slides, groups, layout, epilogue),
        });
    }
    with_factor!(x.dtype, T => {
        with_epilogue::<T>(call, &output, activation, |epilogue| direct(call, slides, groups, layout, epilogue))
    })
}

fn direct<T: Factor>(
    call: &Call,
    slides: [Slide; 3],
    groups: usize,
    layout: Layout,
    epilogue: &Epilogue<T>,
) -> Result<Value> {
    let (cx, shape) = (call.cx, &layout.shape);
    let (weights, x) = (weights(call, groups)?, channels_last(cx, call.input(0)?)?);
    let (rows, depth) = (layout.len() / shape[1], call.input(1)?.shape()[1..].iter().product());
    let product = Product { batches: 1, groups, rows, depth, columns: shape[1] / groups };
    let out = if slides.iter().all(|s| (s.kernel, s.stride, s.before, s.after) == (1, 1, 0, 0)) {
        product.run(cx, &Stack::new(&pixels(call, &x, groups)?)?, &weights, epilogue)?
    } else {
        product.run(cx, &Windows { image: Image::new(&x, slides)?, groups }, &weights, epilogue)?
    };
    Ok(Value::new(out, layout))
}

/// `x` as `[groups, pixels, channels of a group]`.
fn pixels(call: &Call, x: &Value, groups: usize) -> Result<Value> {
    let shape = [x.shape()[0] * x.shape()[2..].iter().product::<usize>(), groups, x.shape()[1] / groups];
    Ok(x.permute(&Layout::channels_last(x.rank())).reshape(call.cx, &shape)?.permute(&[1, 0, 2]))
}

/// For each group, a matrix with one row for each output pixel: its window, tap by tap.
struct Windows<'a, T> {
    image: Image<'a, T>,
    groups: usize,
}

impl<T: Factor> Left<T> for Windows<'_, T> {
    fn view(&self, _: usize, _: Range<usize>) -> Option<Matrix<'_, T>> {
        None
    }

    fn gather(&self, group: usize, rows: Range<usize>, scratch: &mut [T]) {
        let (channels, kernel_len) = (self.image.channels / self.groups, self.image.kernel_len());
        let depth = kernel_len * channels;
        // Source, destination and length. Taps that are neighbours on both sides make one copy.
        let mut copies: Vec<[usize; 3]> = Vec::new();
        self.image.stretches(rows, &mut |stretch| {
            copies.clear();
            for tap in stretch.taps {
                let (from, to) = (tap.start + group * channels, tap.index * channels);
                match copies.last_mut() {
                    Some([start, at, len]) if (*start + *len, *at + *len) == (from, to) => *len += channels,
                    _ => copies.push([from, to, channels]),
                }
            }
            let out = &mut scratch[stretch.pixels.start * depth..stretch.pixels.end * depth];
            if stretch.taps.len() < kernel_len {
                out.fill(T::default());
            }
            for (pixel, out) in out.chunks_exact_mut(depth).enumerate() {
                for &[from, to, len] in &copies {
                    out[to..][..len].copy_from_slice(&self.image.data[from + pixel * stretch.step..][..len]);
                }
            }
        });
    }
}

/// Input 1 of a transposed convolution as `[groups, channels, taps * filters]`, both counted within a group.
pub fn transposed_weights(call: &Call, groups: usize) -> Result<Weights> {
    call.packed.weights(call.cx, [1, 0], || by_group(call, groups))
}

pub fn conv_transpose(call: &Call, window: &Window, groups: usize, output_padding: &[usize]) -> Result<Value> {
    let (x, weight) = (call.input(0)?, call.input(1)?);
    let slides = slides(x.rank() - 2, |axis| {
        let extra = output_padding.get(axis).copied().unwrap_or(0);
        window.slide_transposed(axis, x.shape()[axis + 2], weight.shape()[axis + 2], extra)
    })?;
    spread(call, slides, groups)
}

/// One product gives what each input pixel adds at each tap. Each output pixel then sums the shares that land on it.
fn spread(call: &Call, slides: [Slide; 3], groups: usize) -> Result<Value> {
    let (cx, weight) = (call.cx, call.input(1)?);
    let x = pixels(call, &channels_last(cx, call.input(0)?)?, groups)?;
    let (filters, columns) = (weight.shape()[1], weight.shape()[1..].iter().product());
    let product = Product { batches: 1, groups, rows: x.shape()[1], depth: x.shape()[2], columns };
    let zeros = filled(groups * columns, 0.0)?;
    let weights = transposed_weights(call, groups)?;
    let shares = product.run(cx, &Stack::new(&x)?, &weights, &Epilogue::new(&zeros, None, None))?;
    let bias = call.optional(2).map_or(Ok(zeros), Value::list)?;

    // The input positions and taps that reach an output position.
    let sources = |slide: Slide, output: usize| {
        (0..slide.kernel).filter_map(move |tap| {
            let reached = usize::try_from(output as isize + slide.before - (tap * slide.dilation) as isize).ok()?;
            (reached % slide.stride == 0 && reached / slide.stride < slide.input).then(|| (reached / slide.stride, tap))
        })
    };
    let ([depth, height, width], channels) = (slides, groups * filters);
    let layout = Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len()));
    cx.build(layout, channels, 4, &|first, out: &mut [f32]| {
        let (mut rows, mut current) = (Vec::new(), None);
        for (pixel, out) in (first..).zip(out.chunks_exact_mut(channels)) {
            let (row, x) = (pixel / width.output, pixel % width.output);
            if current.replace(row) != Some(row) {
                let (plane, y) = (row / height.output, row % height.output);
                rows.clear();
                for (z, i) in sources(depth, plane % depth.output) {
                    let plane = plane / depth.output * depth.input + z;
                    rows.extend(sources(height, y).map(|(y, j)| (plane * height.input + y, i * height.kernel + j)));
                }
            }
            out.copy_from_slice(&bias[..channels]);
            for (x, k) in sources(width, x) {
                for &(row, taps) in &rows {
                    let start = (row * width.input + x) * groups * columns + (taps * width.kernel + k) * filters;
                    for (out, shares) in out.chunks_exact_mut(filters).zip(shares[start..].chunks(columns)) {
                        out.iter_mut().zip(shares).for_each(|(out, &share)| *out += share);
                    }
                }
            }
        }
        Ok(())
    })
}
