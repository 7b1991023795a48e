//! Convolutions as products of channels-last pixels and weights, a band of windows at a time.

use super::epilogue::{Epilogue, Output, with_epilogue};
use super::image::{Image, channels_last, slides};
use super::left::Left;
use super::matrix::{Factor, Stack, with_factor};
use super::product::Product;
use super::weights::Weights;
use super::windows::Windows;
use super::{Call, Packed, depthwise, winograd};
use crate::cpu::memory::filled;
use crate::cpu::number::with_float;
use crate::cpu::value::Value;
use crate::error::{Result, bail};
use crate::graph::{Op, Unary, Window, WindowAxis};
use crate::tensor::{DType, Layout};

/// Input 1 as `[groups, taps * channels, filters]`, both counted within a group.
pub fn weights(call: &Call, groups: usize) -> Result<Weights> {
    call.packed.weights(call.cx, [1, 0], || {
        let matrices = by_group(call, groups)?.permute(&[0, 2, 1]);
        if matrices.dtype == DType::F32 { Ok(matrices) } else { matrices.dense(call.cx) }
    })
}

/// Input 1 as `[groups, axis 0 within a group, taps * axis 1]`.
fn by_group(call: &Call, groups: usize) -> Result<Value> {
    let weight = call.input(1)?;
    let shape = [groups, weight.shape()[0] / groups, weight.shape()[1..].iter().product()];
    weight.permute(&Layout::channels_last(weight.rank())).reshape(call.cx, &shape)
}

/// One use of a convolution, with its window settled.
#[derive(Clone)]
pub struct Layer<'a> {
    pub call: Call<'a>,
    window: &'a Window,
    pub slides: [WindowAxis; 3],
    pub groups: usize,
    activation: Option<Unary>,
    /// Of its sums, which a residual may broadcast.
    pub layout: Layout,
}

impl<'a> Layer<'a> {
    pub fn new(op: &'a Op, call: Call<'a>) -> Result<Self> {
        let &Op::Conv { ref window, groups, activation } = op else { bail!(Internal, "{} is no Conv", op.name()) };
        let x = call.input(0)?;
        let weight = call.input(1)?;
        let axes = x.rank() - 2;
        let slides = slides(axes, |axis| window.slide(axis, x.shape()[axis + 2], weight.shape()[axis + 2], false))?;
        let mut shape = vec![x.shape()[0], weight.shape()[0]];
        shape.extend(slides[3 - axes..].iter().map(|slide| slide.output));
        let layout = Layout::dense_in(&shape, &Layout::channels_last(shape.len()));
        Ok(Self { call, window, slides, groups, activation, layout })
    }

    pub fn is_depthwise(&self) -> bool {
        self.call.optional(1).is_some_and(|weight| depthwise::suits(weight, self.groups))
    }

    pub fn is_pointwise(&self) -> bool {
        self.slides.iter().all(|s| (s.kernel, s.stride, s.before, s.after) == (1, 1, 0, 0))
    }

    pub fn is_winograd(&self) -> bool {
        let suits = |weight| winograd::suits(weight, self.window, self.groups);
        self.call.packed.is_constant(1) && self.call.optional(1).is_some_and(suits)
    }

    pub fn product(&self) -> Result<Product> {
        let filters = self.layout.shape[1];
        let depth = self.call.input(1)?.shape()[1..].iter().product();
        let groups = self.groups;
        let rows = self.layout.len() / filters;
        Ok(Product { batches: 1, groups, rows, depth, columns: filters / groups })
    }

    pub fn compute(&self) -> Result<Value> {
        if self.is_depthwise() {
            return depthwise::with(self, None, |depthwise| depthwise.compute(self));
        }
        if self.is_winograd() {
            return self.with_epilogue(|epilogue| match winograd::conv(&self.call, self.slides, epilogue)? {
                Some(out) => Ok(Value::new(out, self.layout.clone())),
                // Without keeping a second form of the weights.
                None => {
                    let layer = Layer { call: Call { packed: &Packed::default(), ..self.call }, ..self.clone() };
                    layer.with_windows(|windows| layer.multiply(windows, epilogue))
                }
            });
        }
        with_factor!(self.call.input(0)?.dtype, T => {
            self.with_epilogue::<T>(|epilogue| self.with_windows(|windows| self.multiply(windows, epilogue)))
        })
    }

    pub fn with_epilogue<T: Factor>(&self, kernel: impl FnOnce(&Epilogue<T>) -> Result<Value>) -> Result<Value> {
        let shape = &self.layout.shape;
        let order = &Layout::channels_last(self.layout.rank());
        let output = Output { shape, order, columns: shape[1], takes_residual: !self.is_depthwise() };
        with_epilogue(&self.call, &output, self.activation, kernel)
    }

    /// Hands `kernel` the left side of this layer's product.
    pub fn with_windows<T: Factor>(&self, kernel: impl FnOnce(&dyn Left<T>) -> Result<Value>) -> Result<Value> {
        let x = channels_last(self.call.cx, self.call.input(0)?)?;
        if self.is_pointwise() {
            kernel(&Stack::new(&pixels(&self.call, &x, self.groups)?)?)
        } else {
            kernel(&Windows { image: Image::new(&x, self.slides)?, groups: self.groups })
        }
    }

    pub fn multiply<T: Factor>(&self, windows: &dyn Left<T>, epilogue: &Epilogue<T>) -> Result<Value> {
        let out = self.product()?.run(self.call.cx, windows, &weights(&self.call, self.groups)?, epilogue)?;
        Ok(Value::new(out, self.layout.clone()))
    }
}

/// `x` as `[groups, pixels, channels of a group]`.
fn pixels(call: &Call, x: &Value, groups: usize) -> Result<Value> {
    let shape = [x.shape()[0] * x.shape()[2..].iter().product::<usize>(), groups, x.shape()[1] / groups];
    Ok(x.permute(&Layout::channels_last(x.rank())).reshape(call.cx, &shape)?.permute(&[1, 0, 2]))
}

/// Input 1 of a transposed convolution as `[groups, channels, taps * filters]`, both counted within a group.
pub fn transposed_weights(call: &Call, groups: usize) -> Result<Weights> {
    call.packed.weights(call.cx, [1, 0], || by_group(call, groups))
}

pub fn conv_transpose(call: &Call, window: &Window, groups: usize, output_padding: &[usize]) -> Result<Value> {
    let x = call.input(0)?;
    let weight = call.input(1)?;
    let slides = slides(x.rank() - 2, |axis| {
        let extra = output_padding.get(axis).copied().unwrap_or(0);
        window.slide_transposed(axis, x.shape()[axis + 2], weight.shape()[axis + 2], extra)
    })?;
    with_float!(x.dtype, T => spread::<T>(call, slides, groups))
}

/// One product gives what each input pixel adds at each tap. Each output pixel then sums the shares that land on it.
fn spread<T: Factor>(call: &Call, slides: [WindowAxis; 3], groups: usize) -> Result<Value> {
    let cx = call.cx;
    let weight = call.input(1)?;
    let x = pixels(call, &channels_last(cx, call.input(0)?)?, groups)?;
    let filters = weight.shape()[1];
    let columns = weight.shape()[1..].iter().product();
    let product = Product { batches: 1, groups, rows: x.shape()[1], depth: x.shape()[2], columns };
    let zeros = filled(groups * columns, T::default())?;
    let weights = transposed_weights(call, groups)?;
    let shares = product.run(cx, &Stack::new(&x)?, &weights, &Epilogue::new(&zeros, None, None))?;
    let bias = call.optional(2).map_or(Ok(zeros), Value::list)?;

    // The input positions and taps that reach an output position.
    let sources = |slide: WindowAxis, output: usize| {
        (0..slide.kernel).filter_map(move |tap| {
            let reached = usize::try_from(output as isize + slide.before - (tap * slide.dilation) as isize).ok()?;
            (reached % slide.stride == 0 && reached / slide.stride < slide.input).then(|| (reached / slide.stride, tap))
        })
    };
    let [depth, height, width] = slides;
    let channels = groups * filters;
    let layout = Layout::dense_in(call.shape, &Layout::channels_last(call.shape.len()));
    cx.build(layout, channels, 4, &|first, out: &mut [T]| {
        let mut rows = Vec::new();
        let mut current = None;
        for (pixel, out) in (first..).zip(out.chunks_exact_mut(channels)) {
            let row = pixel / width.output;
            let x = pixel % width.output;
            if current.replace(row) != Some(row) {
                let plane = row / height.output;
                let y = row % height.output;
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
                        out.iter_mut().zip(shares).for_each(|(out, &share)| *out = out.plus(share));
                    }
                }
            }
        }
        Ok(())
    })
}
