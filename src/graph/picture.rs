//! The filters of `ResizePicture`, and the tables of weights that tell every back end how to apply them.
//!
//! Pillow's filters follow Pillow 13 to the last bit: one pass for each axis, with weights in fixed point, and the
//! result of each pass rounded and clipped to bytes.

use std::ops::Range;

use super::resample::{MAX_TAPS, Taps, cubic};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor};

/// The bits after the point in the weights of a pass over bytes.
pub const WEIGHT_BITS: u32 = 22;
/// The most that Pillow's filters shrink a side by. It bounds the loop of one GPU thread, and keeps sums in 32 bits.
const MAX_SHRINKAGE: usize = 4096;

const HEIGHT: usize = 1;
const WIDTH: usize = 2;

/// How a [`Picture`](crate::Picture) is resized. A model wants the filter that it was trained with.
///
/// A filter parses from, and displays as, `opencv_bilinear`, `pillow_bilinear` or `pillow_bicubic`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ResizeFilter {
    /// OpenCV's `INTER_LINEAR`, which does not antialias. The result is not rounded back to bytes.
    #[default]
    OpenCvBilinear,
    /// Pillow's `BILINEAR`, which antialiases.
    PillowBilinear,
    /// Pillow's `BICUBIC`, which antialiases.
    PillowBicubic,
}

impl ResizeFilter {
    /// The type of the pixels that the filter reads and writes.
    pub(crate) fn dtype(self) -> DType {
        if self.antialiases() { DType::U8 } else { DType::F32 }
    }

    fn antialiases(self) -> bool {
        self != Self::OpenCvBilinear
    }

    /// The distance from which the weight is 0.
    fn radius(self) -> f64 {
        if self == Self::PillowBicubic { 2.0 } else { 1.0 }
    }

    fn weight(self, distance: f64) -> f64 {
        if self == Self::PillowBicubic { cubic(-0.5, distance) } else { (1.0 - distance).max(0.0) }
    }
}

/// How to compute a `ResizePicture`: cut `rows` out of the input, and run the `passes` in turn.
///
/// Only the pixels that the crop keeps are computed. A thin image would otherwise grow without bound.
pub struct PictureResize {
    pub rows: Range<usize>,
    pub passes: [PicturePass; 2],
}

impl PictureResize {
    /// Takes the shapes of a node's input and output, and its parameters, all of which have passed the shape rule.
    pub fn new(
        filter: ResizeFilter,
        input: &[usize],
        output: &[usize],
        sizes: Option<&Tensor>,
        starts: Option<&Tensor>,
    ) -> Result<Self> {
        let integers = |list: Option<&Tensor>| list.ok_or_else(|| error!(Internal, "a size is not known"))?.to_i64s();
        let sizes = integers(sizes)?;
        let starts = integers(starts)?;
        let pass = |axis: usize| {
            let start = starts[axis - HEIGHT] as usize;
            PicturePass::new(filter, axis, input[axis], sizes[axis - HEIGHT] as usize, start..start + output[axis])
        };
        let horizontal = pass(WIDTH)?;
        let mut vertical = pass(HEIGHT)?;

        let first_row = vertical.firsts.iter().copied().min().unwrap_or(0);
        let end_row = vertical.firsts.iter().max().map_or(0, |first| first + vertical.width);
        for first in &mut vertical.firsts {
            *first -= first_row;
        }

        // The order changes the rounding, so it is Pillow's.
        let lost_rows = input[HEIGHT] as i64 - sizes[0];
        let lost_columns = input[WIDTH] as i64 - sizes[1];
        let is_vertical_first = lost_rows > 0 && lost_rows > lost_columns.saturating_mul(2);
        let passes = if is_vertical_first { [vertical, horizontal] } else { [horizontal, vertical] };
        Ok(Self { rows: first_row..end_row, passes })
    }
}

/// Output position `o` of `axis` is a weighted sum of the `width` input positions from `firsts[o]` on.
pub struct PicturePass {
    pub axis: usize,
    pub width: usize,
    pub firsts: Vec<usize>,
    /// True if the side keeps its size, so that the pass only cuts out the positions `firsts`, which are consecutive.
    pub is_crop: bool,
    /// The weights, `width` for each output position.
    weights: Vec<f64>,
}

impl PicturePass {
    /// Creates the pass for the positions `kept` of an axis that goes from `input` to `output` positions.
    fn new(filter: ResizeFilter, axis: usize, input: usize, output: usize, kept: Range<usize>) -> Result<Self> {
        if input == output {
            return Ok(Self { axis, width: 1, is_crop: true, weights: vec![1.0; kept.len()], firsts: kept.collect() });
        }
        ensure!(
            !filter.antialiases() || input.div_ceil(MAX_SHRINKAGE) <= output,
            InvalidInput,
            "a side of {input} pixels would shrink to {output}; the limit is {MAX_SHRINKAGE} times"
        );
        let step = input as f64 / output as f64;
        // Antialiasing stretches the filter over as many inputs as go into one output.
        let stretch = if filter.antialiases() { step.max(1.0) } else { 1.0 };
        let radius = filter.radius() * stretch;
        let width = ((2.0 * radius).ceil() as usize).min(input);
        let fits = kept.len().saturating_mul(width) <= MAX_TAPS && i32::try_from(input).is_ok();
        ensure!(fits, OutOfMemory, "resizing a side of {input} to {output} is over the limit of {MAX_TAPS} taps");

        let mut firsts = Vec::with_capacity(kept.len());
        let mut weights = Vec::with_capacity(kept.len() * width);
        for position in kept {
            let center = (position as f64 + 0.5) * step;
            // Nothing beyond an edge counts: the window moves inside, and its weights are scaled to a sum of 1.
            let first = ((center - radius + 0.5) as usize).min(input - width);
            let distance = |source: usize| (source as f64 - center + 0.5).abs() * stretch.recip();
            let window = (first..first + width).map(|source| filter.weight(distance(source)));
            let total: f64 = window.clone().sum();
            firsts.push(first);
            weights.extend(window.map(|weight| weight / total));
        }
        Ok(Self { axis, width, firsts, is_crop: false, weights })
    }

    /// The input position of each weight.
    pub fn sources(&self) -> impl Iterator<Item = usize> {
        self.firsts.iter().flat_map(|&first| first..first + self.width)
    }

    /// The table for pixels that are floats.
    pub fn taps(&self) -> Taps {
        let sources = self.sources().map(|source| source as u32).collect();
        Taps { width: self.width, sources, weights: self.weights.clone() }
    }

    /// The weights for pixels that are bytes, with [`WEIGHT_BITS`] after the point.
    pub fn fixed_point_weights(&self) -> Vec<i32> {
        self.weights.iter().map(|weight| (weight * f64::from(1 << WEIGHT_BITS)).round() as i32).collect()
    }
}
