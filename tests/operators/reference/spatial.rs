//! Operators that slide a window over spatial axes, or resample them.

use vkserve::testing::graph::{Coordinates, Filter, Padding, PoolKind, Resampling, Rounding, Window};

use super::Inputs;
use super::array::{Array, Number, each_index, with};

/// The pads of `axis`, where `Same` padding comes to `total`.
fn pads(window: &Window, axis: usize, total: isize) -> (isize, isize) {
    let less = (total as f64 / 2.0).floor() as isize;
    match &window.padding {
        Padding::Explicit(pads) => pads[axis],
        Padding::SameUpper => (less, total - less),
        Padding::SameLower => (total - less, less),
    }
}

struct Windows<'a> {
    window: &'a Window,
    kernel: &'a [usize],
    pads: Vec<(isize, isize)>,
    /// The number of windows along each axis.
    counts: Vec<usize>,
}

impl<'a> Windows<'a> {
    fn new(sizes: &[usize], kernel: &'a [usize], window: &'a Window, ceil: bool) -> Self {
        let fit = |(axis, &size): (usize, &usize)| {
            let stride = window.strides[axis];
            let reach = (kernel[axis] - 1) * window.dilations[axis] + 1;
            let (before, after) =
                pads(window, axis, ((size.div_ceil(stride) - 1) * stride + reach).saturating_sub(size) as isize);
            let room = (size as isize + before + after - reach as isize) as f64 / stride as f64;
            let last = if ceil { room.ceil() } else { room } as usize;
            ((before, after), last + usize::from(!ceil || last * stride < size + before as usize))
        };
        let (pads, counts) = sizes.iter().enumerate().map(fit).unzip();
        Self { window, kernel, pads, counts }
    }

    /// The position of each tap of the window at `at`, in the kernel's row-major order.
    fn taps(&self, at: &[usize]) -> Vec<Vec<isize>> {
        let mut taps = Vec::new();
        each_index(self.kernel, |tap| {
            let along = |axis: usize| at[axis] * self.window.strides[axis] + tap[axis] * self.window.dilations[axis];
            taps.push((0..at.len()).map(|axis| along(axis) as isize - self.pads[axis].0).collect());
        });
        taps
    }

    /// For each window in turn, the number of each tap that falls inside `sizes`, and of the position where it does.
    fn inside(&self, sizes: &[usize]) -> Vec<Vec<(usize, usize)>> {
        let position = |tap: &[isize]| {
            let step = |position, (&at, &size): (&isize, &usize)| {
                (0..size as isize).contains(&at).then(|| position * size + at as usize)
            };
            tap.iter().zip(sizes).try_fold(0, step)
        };
        let mut all = Vec::new();
        each_index(&self.counts, |at| {
            all.push(
                self.taps(at).iter().enumerate().filter_map(|(number, tap)| Some((number, position(tap)?))).collect(),
            );
        });
        all
    }
}

fn volume(shape: &[usize]) -> usize {
    shape[2..].iter().product()
}

pub fn conv(x: &Array, weight: &Array, window: &Window, groups: usize) -> Array {
    let windows = Windows::new(&x.shape[2..], &weight.shape[2..], window, false);
    let inside = windows.inside(&x.shape[2..]);
    let pixels = x.floats();
    let weights = weight.floats();
    let filters = weight.shape[0];
    let channels = weight.shape[1];
    let plane = volume(&x.shape);
    let taps = volume(&weight.shape);
    let out = Array::from_fn(x.dtype, &[x.shape[0], filters, inside.len()], |at| {
        let first = at[0] * x.shape[1] + at[1] / (filters / groups) * channels;
        let mut sum = 0.0;
        for &(tap, position) in &inside[at[2]] {
            for channel in 0..channels {
                sum +=
                    pixels[(first + channel) * plane + position] * weights[(at[1] * channels + channel) * taps + tap];
            }
        }
        Number::Float(sum).cast(x.dtype)
    });
    out.reshaped(&[&[x.shape[0], filters], &windows.counts[..]].concat())
}

/// Each input pixel adds to the outputs under its window.
pub fn conv_transpose(x: &Array, weight: &Array, window: &Window, groups: usize, extra: &[usize]) -> Array {
    let counts = x.shape[2..].to_vec();
    let kernel = &weight.shape[2..];
    let fit = |(axis, &size): (usize, &usize)| {
        let full = ((size - 1) * window.strides[axis] + (kernel[axis] - 1) * window.dilations[axis] + 1 + extra[axis])
            as isize;
        let (before, after) = pads(window, axis, full - (size * window.strides[axis]) as isize);
        ((before, after), (full - before - after) as usize)
    };
    let (pads, sizes): (_, Vec<_>) = counts.iter().enumerate().map(fit).unzip();
    let inside = Windows { window, kernel, pads, counts }.inside(&sizes);
    let filters = weight.shape[1];
    let shape = [&[x.shape[0], groups * filters], &sizes[..]].concat();
    let mut sums = vec![0.0; shape.iter().product()];
    let weights = weight.floats();
    let plane = volume(&shape);
    let taps = volume(&weight.shape);
    each_index(&[x.shape[0], x.shape[1], inside.len()], |at| {
        let value = x.values[(at[0] * x.shape[1] + at[1]) * inside.len() + at[2]].float();
        let first = at[0] * shape[1] + at[1] / (x.shape[1] / groups) * filters;
        for &(tap, position) in &inside[at[2]] {
            for filter in 0..filters {
                sums[(first + filter) * plane + position] += value * weights[(at[1] * filters + filter) * taps + tap];
            }
        }
    });
    Array { dtype: x.dtype, shape, values: sums.into_iter().map(Number::Float).collect() }
}

pub fn pool(x: &Array, kind: PoolKind, kernel: &[usize], window: &Window, ceil: bool) -> Array {
    let windows = Windows::new(&x.shape[2..], kernel, window, ceil);
    let inside = windows.inside(&x.shape[2..]);
    let mut padded = Vec::new();
    each_index(&windows.counts, |at| {
        let within = |tap: &&Vec<isize>| (0..at.len()).all(|a| tap[a] < x.shape[a + 2] as isize + windows.pads[a].1);
        padded.push(windows.taps(at).iter().filter(within).count());
    });
    let out = Array::of_floats(&[x.shape[0] * x.shape[1], inside.len()], |at| {
        let values = inside[at[1]].iter().map(|&(_, position)| x.values[at[0] * volume(&x.shape) + position].float());
        match kind {
            PoolKind::Max => values.fold(f64::NEG_INFINITY, f64::max),
            PoolKind::Average { count_padding: true } => values.sum::<f64>() / padded[at[1]] as f64,
            PoolKind::Average { count_padding: false } => values.sum::<f64>() / inside[at[1]].len() as f64,
        }
    });
    out.reshaped(&[&x.shape[..2], &windows.counts].concat())
}

pub fn resize(inputs: &Inputs, resampling: Resampling) -> Array {
    let mut x = inputs[0].clone();
    for axis in 0..x.rank() {
        let size = x.shape[axis];
        // The output's size, before it is rounded down.
        let ideal =
            inputs.get(1).map_or_else(|| inputs[2].floats()[axis], |scales| scales.floats()[axis] * size as f64);
        if ideal == size as f64 {
            continue;
        }
        let weights: Vec<_> =
            (0..ideal as usize).map(|at| weights(resampling, at as f64, size as f64, ideal)).collect();
        x = Array::of_floats(&with(&x.shape, axis, weights.len()), |at| {
            weights[at[axis]].iter().map(|&(source, weight)| weight * x.float(&with(at, axis, source))).sum()
        });
    }
    x
}

/// The inputs that output position `at` reads, each with its weight.
fn weights(Resampling { filter, coordinates }: Resampling, at: f64, size: f64, ideal: f64) -> Vec<(usize, f64)> {
    let center = match coordinates {
        Coordinates::AlignCorners | Coordinates::PytorchHalfPixel if ideal < 2.0 => 0.0,
        Coordinates::PaddleHalfPixel if ideal < 2.0 => -0.5,
        Coordinates::HalfPixel | Coordinates::PytorchHalfPixel | Coordinates::PaddleHalfPixel => {
            (at + 0.5) * size / ideal - 0.5
        }
        Coordinates::HalfPixelSymmetric => (at + 0.5 + ideal.fract() / 2.0) * size / ideal - 0.5,
        Coordinates::TfHalfPixelForNearest => (at + 0.5) * size / ideal,
        Coordinates::AlignCorners => at * (size - 1.0) / (ideal.floor() - 1.0),
        Coordinates::Asymmetric => at * size / ideal,
    };
    let weight = |position: f64| {
        let offset = position - center;
        let distance = |antialias: bool| offset.abs() * if antialias { (ideal / size).min(1.0) } else { 1.0 };
        match filter {
            Filter::Nearest(Rounding::Floor) => f64::from(-1.0 < offset && offset <= 0.0),
            Filter::Nearest(Rounding::Ceil) => f64::from((0.0..1.0).contains(&offset)),
            Filter::Nearest(Rounding::HalfDown) => f64::from((-0.5..0.5).contains(&offset)),
            Filter::Nearest(Rounding::HalfUp) => f64::from(-0.5 < offset && offset <= 0.5),
            Filter::Linear { antialias } => 1.0 - distance(antialias).min(1.0),
            Filter::Cubic { exclude_outside: true, .. } if position < 0.0 || position >= size => 0.0,
            Filter::Cubic { a, antialias, .. } => match (f64::from(a), distance(antialias).min(2.0)) {
                (a, d) if d < 1.0 => (d - 1.0) * ((a + 2.0) * d * d - d - 1.0),
                (a, d) => a * (d - 1.0) * (d - 2.0) * (d - 2.0),
            },
        }
    };
    let positions = (-3 * size as i64..4 * size as i64).map(|position| position as f64);
    let all: Vec<_> = positions.map(|at| (at.clamp(0.0, size - 1.0) as usize, weight(at))).collect();
    let total: f64 = all.iter().map(|(_, weight)| weight).sum();
    all.into_iter().filter(|(_, weight)| *weight != 0.0).map(|(source, weight)| (source, weight / total)).collect()
}
