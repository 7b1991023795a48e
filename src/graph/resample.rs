//! The filter taps of `Resize`: which input positions each output position reads, and with what weights. Every filter
//! is separable, so one table for each axis describes it to any back end.

use super::attributes::{Coordinates, Filter, Resampling, Rounding};
use crate::error::{Result, ensure};

/// The most entries in one table.
pub(super) const MAX_TAPS: usize = 1 << 26;

/// Output position `o` is the sum of `weights[i] * input[sources[i]]` over `i` in `o * width..(o + 1) * width`.
#[derive(Clone, Debug, PartialEq)]
pub struct Taps {
    /// The number of taps for each output position. If it is 1, every weight is 1.
    pub width: usize,
    /// The input position of each tap, which is always inside the input.
    pub sources: Vec<u32>,
    pub weights: Vec<f64>,
}

impl Resampling {
    /// Returns the table for an axis that goes from `input` to `output` positions, or `None` if the axis stays as it
    /// is. `scale` is the axis's entry in the `scales` input, if there is one.
    pub fn taps(&self, input: usize, output: usize, scale: Option<f32>) -> Result<Option<Taps>> {
        if input == output && scale.is_none_or(|scale| scale == 1.0) {
            return Ok(None);
        }
        ensure!(input > 0 || output == 0, InvalidInput, "cannot resize an empty axis to {output}");
        let scale = scale.map_or(output as f64 / input as f64, f64::from);
        let axis = AxisScaling { coordinates: self.coordinates, input, output, scale };
        // Antialiasing stretches the filter over as many inputs as go into one output.
        let squeeze = |antialias: bool| if antialias && output > 0 { scale.min(1.0) } else { 1.0 };
        let taps = match self.filter {
            Filter::Nearest(rounding) => axis.nearest(rounding),
            Filter::Linear { antialias } => axis.weighted(1.0, squeeze(antialias), false, &|x| (1.0 - x).max(0.0)),
            Filter::Cubic { a, exclude_outside, antialias } => {
                axis.weighted(2.0, squeeze(antialias), exclude_outside, &|x| cubic(a.into(), x))
            }
        };
        taps.map(Some)
    }
}

/// Keys' cubic convolution kernel at the distance `x`.
pub(super) fn cubic(a: f64, x: f64) -> f64 {
    match x {
        ..=1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        ..2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
        _ => 0.0,
    }
}

struct AxisScaling {
    coordinates: Coordinates,
    input: usize,
    output: usize,
    scale: f64,
}

impl AxisScaling {
    /// Returns where output position `at` falls in the input. `round` is applied to each quotient, and to the scale.
    fn source(&self, at: usize, round: fn(f64) -> f64) -> f64 {
        let at = at as f64;
        let input = self.input as f64;
        let scale = round(self.scale);
        // The output's size before it was rounded down.
        let ideal = round(self.scale * input);
        let centered = round((at + 0.5) / scale);
        match self.coordinates {
            Coordinates::PytorchHalfPixel | Coordinates::AlignCorners if self.output == 1 => 0.0,
            Coordinates::PaddleHalfPixel if self.output == 1 => -0.5,
            Coordinates::HalfPixel | Coordinates::PytorchHalfPixel | Coordinates::PaddleHalfPixel => centered - 0.5,
            Coordinates::HalfPixelSymmetric => input / 2.0 * (1.0 - self.output as f64 / ideal) + centered - 0.5,
            Coordinates::TfHalfPixelForNearest => centered,
            Coordinates::AlignCorners => round(at * (input - 1.0) / (self.output as f64 - 1.0)),
            Coordinates::Asymmetric => round(at / scale),
        }
    }

    fn clamp(&self, position: f64) -> u32 {
        (position as u32).min(self.input as u32 - 1)
    }

    fn table(&self, width: usize) -> Result<Taps> {
        let input = self.input;
        let output = self.output;
        let entries = self.output.saturating_mul(width);
        let fits = entries <= MAX_TAPS && u32::try_from(input).is_ok();
        ensure!(fits, OutOfMemory, "resizing an axis of {input} to {output} is over the limit of {MAX_TAPS} taps");
        Ok(Taps { width, sources: Vec::with_capacity(entries), weights: Vec::with_capacity(entries) })
    }

    /// Works in f32, as the engines that models come from do: a scale of 1/3 must take position 1 to 3, not to 2.9999.
    fn nearest(&self, rounding: Rounding) -> Result<Taps> {
        let mut taps = self.table(1)?;
        taps.sources.extend((0..self.output).map(|at| {
            let source = self.source(at, |value| f64::from(value as f32));
            self.clamp(match rounding {
                Rounding::Floor => source.floor(),
                Rounding::Ceil => source.ceil(),
                Rounding::HalfDown => (source - 0.5).ceil(),
                Rounding::HalfUp => (source + 0.5).floor(),
            })
        }));
        taps.weights.resize(self.output, 1.0);
        Ok(taps)
    }

    /// `filter` is a function of distance that is 0 from `radius` on. Positions beyond an edge repeat the edge.
    fn weighted(&self, radius: f64, squeeze: f64, exclude_outside: bool, filter: &dyn Fn(f64) -> f64) -> Result<Taps> {
        let reach = (radius / squeeze).ceil();
        let mut taps = self.table((2.0 * reach) as usize)?;
        for at in 0..self.output {
            let source = self.source(at, |value| value);
            let positions = (1..=taps.width).map(|tap| source.floor() - reach + tap as f64);
            let weights = positions.clone().map(|position| {
                let excluded = exclude_outside && !(0.0..self.input as f64).contains(&position);
                if excluded { 0.0 } else { filter((position - source).abs() * squeeze) }
            });
            let total: f64 = weights.clone().sum();
            for position in positions {
                taps.sources.push(self.clamp(position));
            }
            for weight in weights {
                taps.weights.push(weight / total);
            }
        }
        Ok(taps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scale_of_a_third_picks_every_third_position() {
        let nearest = Resampling { filter: Filter::Nearest(Rounding::Floor), coordinates: Coordinates::Asymmetric };
        assert_eq!(nearest.taps(9, 3, Some(1.0 / 3.0)).unwrap().unwrap().sources, [0, 3, 6]);
        assert_eq!(nearest.taps(9, 9, None).unwrap(), None);
    }

    #[test]
    fn aligned_corners_meet_even_where_a_scale_gives_no_whole_size() {
        let linear = Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::AlignCorners };
        let taps = linear.taps(7, 3, Some(0.5)).unwrap().unwrap();
        assert_eq!(taps.sources, [0, 1, 3, 4, 6, 6]);
        assert_eq!(taps.weights, [1.0, 0.0, 1.0, 0.0, 1.0, 0.0]);
    }

    #[test]
    fn linear_taps_repeat_the_edges() {
        let linear = Resampling { filter: Filter::Linear { antialias: false }, coordinates: Coordinates::HalfPixel };
        let taps = linear.taps(2, 4, None).unwrap().unwrap();
        assert_eq!(taps.sources, [0, 0, 0, 1, 0, 1, 1, 1]);
        assert_eq!(taps.weights, [0.25, 0.75, 0.75, 0.25, 0.25, 0.75, 0.75, 0.25]);
    }
}
