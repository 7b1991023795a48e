//! Index arithmetic that shape rules and both back ends must agree on: axes, slices and sliding windows.

use super::attributes::{Padding, Window};
use crate::collections::{CollectSmall, sort};
use crate::error::{Result, bail, ensure, error};
use crate::tensor::Tensor;

/// Resolves `axis`, which may be negative, for a tensor of `rank`.
pub fn resolve_axis(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    ensure!((0..rank as i64).contains(&from_start), InvalidInput, "axis {axis} is out of range for rank {rank}");
    Ok(from_start as usize)
}

/// Resolves `index`, which may be negative, on an axis of `size`.
pub fn resolve_index(index: i64, size: usize) -> Result<usize> {
    let from_start = if index < 0 { index + size as i64 } else { index };
    ensure!(
        (0..size as i64).contains(&from_start),
        InvalidInput,
        "index {index} is out of range for an axis of {size}"
    );
    Ok(from_start as usize)
}

/// Resolves each of `axes`, in order, and refuses repeats.
pub fn resolve_axes(axes: impl IntoIterator<Item = i64>, rank: usize) -> Result<Vec<usize>> {
    let mut resolved = Vec::new();
    for axis in axes {
        push_axis(&mut resolved, axis, rank)?;
    }
    Ok(resolved)
}

fn push_axis(resolved: &mut Vec<usize>, axis: i64, rank: usize) -> Result<()> {
    let axis = resolve_axis(axis, rank)?;
    ensure!(!resolved.contains(&axis), InvalidInput, "axis {axis} is named twice");
    resolved.push(axis);
    Ok(())
}

/// Returns the axes that a `Reduce` with this `axes` input removes, ascending.
pub fn reduced_axes(rank: usize, axes: Option<&Tensor>) -> Result<Vec<usize>> {
    let mut axes = named_axes(rank, integers(axes)?, rank)?;
    sort(&mut axes);
    Ok(axes)
}

/// Returns what a `Pad` with these `pads` and `axes` inputs adds before and after every axis.
pub fn pad_amounts(rank: usize, pads: &Tensor, axes: Option<&Tensor>) -> Result<Vec<(i64, i64)>> {
    spread_pads(rank, &pads.to_i64s()?, integers(axes)?, 0)
}

/// Returns the range that a `Slice` picks from every axis of `shape`. `parameters` are its inputs after the first.
pub fn slice_ranges(shape: &[usize], parameters: &[Option<Tensor>]) -> Result<Vec<SliceRange>> {
    let parameter = |index: usize| integers(parameters.get(index).and_then(Option::as_ref));
    let (Some(starts), Some(ends)) = (parameter(0)?, parameter(1)?) else {
        bail!(InvalidInput, "a slice needs starts and ends");
    };
    let steps = parameter(3)?.unwrap_or_else(|| vec![1; starts.len()]);
    let axes = sliced_axes(shape.len(), parameter(2)?, [starts.len(), ends.len(), steps.len()])?;
    let mut ranges: Vec<_> = shape.iter().map(|&count| SliceRange { start: 0, count, step: 1 }).collect_small();
    for (index, axis) in axes.into_iter().enumerate() {
        ranges[axis] = SliceRange::new(shape[axis], starts[index], ends[index], steps[index])?;
    }
    Ok(ranges)
}

/// Returns the axis of each entry of a slice. `lengths` has the numbers of its starts, ends and steps.
pub(super) fn sliced_axes(rank: usize, axes: Option<Vec<i64>>, lengths: [usize; 3]) -> Result<Vec<usize>> {
    let [starts, ends, steps] = lengths;
    let axes = named_axes(rank, axes, starts)?;
    let count = axes.len();
    ensure!(lengths == [count; 3], InvalidInput, "{count} axes have {starts} starts, {ends} ends and {steps} steps");
    Ok(axes)
}

/// Pairs up `pads`, and gives `zero` to the axes that are not named.
pub(super) fn spread_pads<T: Copy>(rank: usize, pads: &[T], axes: Option<Vec<i64>>, zero: T) -> Result<Vec<(T, T)>> {
    let axes = named_axes(rank, axes, rank)?;
    let count = axes.len();
    ensure!(pads.len() == 2 * count, InvalidInput, "{count} axes take {} pads, not {}", 2 * count, pads.len());
    let mut amounts = vec![(zero, zero); rank];
    for (index, axis) in axes.into_iter().enumerate() {
        amounts[axis] = (pads[index], pads[count + index]);
    }
    Ok(amounts)
}

/// Resolves `axes`, or without them returns the first `default` axes.
pub(super) fn named_axes(rank: usize, axes: Option<Vec<i64>>, default: usize) -> Result<Vec<usize>> {
    axes.map_or_else(|| resolve_axes(0..default as i64, rank), |axes| resolve_axes(axes, rank))
}

fn integers(tensor: Option<&Tensor>) -> Result<Option<Vec<i64>>> {
    tensor.map(Tensor::to_i64s).transpose()
}

/// The positions `start + i * step` for `i` in `0..count`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SliceRange {
    pub start: usize,
    pub count: usize,
    pub step: i64,
}

impl SliceRange {
    /// Returns the positions that `start..end` by `step` picks from an axis of `size`, clamped as `Slice` does.
    pub fn new(size: usize, start: i64, end: i64, step: i64) -> Result<Self> {
        ensure!(step != 0, InvalidInput, "a slice's step is 0");
        if size == 0 {
            return Ok(Self { start: 0, count: 0, step });
        }
        let size = size as i64;
        let wrap = |index: i64| if index < 0 { index + size } else { index };
        let (start, distance) = if step > 0 {
            let start = wrap(start).clamp(0, size);
            (start, wrap(end).clamp(0, size) - start)
        } else {
            let start = wrap(start).clamp(0, size - 1);
            (start, start - wrap(end).clamp(-1, size - 1))
        };
        let count = (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize;
        Ok(Self { start: start as usize, count, step })
    }
}

/// One spatial axis of a window, with its padding worked out. For a convolution or a pool, tap `t` of output `o` reads
/// input `o * stride + t * dilation - before`. For a transposed convolution, input and output change places.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WindowAxis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    pub before: isize,
    pub after: isize,
}

impl WindowAxis {
    /// An axis of one element, along which nothing moves.
    pub const UNIT: Self = Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, before: 0, after: 0 };
}

impl Window {
    pub fn undilated(strides: Vec<usize>, padding: Padding) -> Self {
        Self { dilations: vec![1; strides.len()], strides, padding }
    }

    /// Resolves spatial axis `axis` of a convolution or a pool. With `ceil`, a last window that starts inside the input
    /// counts even if it overhangs the padding.
    pub fn slide(&self, axis: usize, input: usize, kernel: usize, ceil: bool) -> Result<WindowAxis> {
        let (size, stride, dilated) = self.measure(axis, input, kernel)?;
        let same = (input.div_ceil(stride as usize) as i128 - 1) * stride + dilated - size;
        let (before, after) = self.pads(axis, same.max(0))?;
        ensure!(before >= 0 && after >= 0, InvalidInput, "a window has negative padding");
        let slack = size + before + after - dilated + if ceil { stride - 1 } else { 0 };
        ensure!(slack >= 0, InvalidInput, "a window of {dilated} does not fit an axis of {input} with its padding");
        let steps = slack / stride;
        let starts_outside = ceil && steps * stride >= size + before;
        self.finish(axis, input, kernel, steps + i128::from(!starts_outside), (before, after))
    }

    /// Resolves spatial axis `axis` of a transposed convolution.
    pub fn slide_transposed(
        &self,
        axis: usize,
        input: usize,
        kernel: usize,
        output_padding: usize,
    ) -> Result<WindowAxis> {
        let (size, stride, dilated) = self.measure(axis, input, kernel)?;
        let full = (size - 1) * stride + dilated + output_padding as i128;
        let (before, after) = self.pads(axis, full - size * stride)?;
        ensure!(full >= before + after, InvalidInput, "the padding is larger than the output");
        self.finish(axis, input, kernel, full - before - after, (before, after))
    }

    /// Checks that spatial axis `axis` has a stride, a dilation and a `kernel` from 1 to `i32::MAX`.
    pub fn check(&self, axis: usize, kernel: usize) -> Result<()> {
        let (Some(&stride), Some(&dilation)) = (self.strides.get(axis), self.dilations.get(axis)) else {
            bail!(InvalidInput, "the window has no stride or dilation for spatial axis {axis}");
        };
        let sane = [stride, dilation, kernel].iter().all(|size| (1..=i32::MAX as usize).contains(size));
        ensure!(sane, InvalidInput, "a window has size {kernel}, stride {stride} and dilation {dilation}");
        Ok(())
    }

    /// Returns the input's size, the stride and the dilated kernel's size, in a type that no multiplication overflows.
    fn measure(&self, axis: usize, input: usize, kernel: usize) -> Result<(i128, i128, i128)> {
        self.check(axis, kernel)?;
        Ok((input as i128, self.strides[axis] as i128, (kernel as i128 - 1) * self.dilations[axis] as i128 + 1))
    }

    /// Returns the padding before and after an axis. `same` is the total that `Same` padding needs.
    fn pads(&self, axis: usize, same: i128) -> Result<(i128, i128)> {
        let half = same.div_euclid(2);
        match &self.padding {
            Padding::Explicit(pads) => pads
                .get(axis)
                .map(|&(before, after)| (before as i128, after as i128))
                .ok_or_else(|| error!(InvalidInput, "the window has no padding for spatial axis {axis}")),
            Padding::SameUpper => Ok((half, same - half)),
            Padding::SameLower => Ok((same - half, half)),
        }
    }

    fn finish(&self, axis: usize, input: usize, kernel: usize, output: i128, pads: (i128, i128)) -> Result<WindowAxis> {
        let fits = [output, pads.0, pads.1].iter().all(|&size| i32::try_from(size).is_ok());
        ensure!(fits, InvalidInput, "a window's output or padding is too large");
        let stride = self.strides[axis];
        let dilation = self.dilations[axis];
        let before = pads.0 as isize;
        let after = pads.1 as isize;
        Ok(WindowAxis { input, output: output as usize, kernel, stride, dilation, before, after })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(stride: usize, padding: Padding) -> Window {
        Window { strides: vec![stride], dilations: vec![1], padding }
    }

    #[test]
    fn slices_clamp_in_both_directions() {
        let picks = |start, end, step| SliceRange::new(5, start, end, step).map(|s| (s.start, s.count)).unwrap();
        assert_eq!(picks(1, i64::MAX, 2), (1, 2));
        assert_eq!(picks(-1, i64::MIN, -1), (4, 5));
        assert_eq!(picks(9, 1, i64::MIN), (4, 1));
        assert_eq!(picks(3, 2, 1).1, 0);
    }

    #[test]
    fn parameters_are_spread_over_every_axis() {
        let list = |values: &[i64]| Tensor::vector(values.to_vec());
        let strides = slice_ranges(&[4, 5], &[Some(list(&[1])), Some(list(&[9])), Some(list(&[-1]))]).unwrap();
        assert_eq!(strides, [SliceRange { start: 0, count: 4, step: 1 }, SliceRange { start: 1, count: 4, step: 1 }]);
        assert_eq!(pad_amounts(3, &list(&[1, 2, 3, 4]), Some(&list(&[2, 0]))).unwrap(), [(2, 4), (0, 0), (1, 3)]);
        assert_eq!(reduced_axes(3, Some(&list(&[-1, 0]))).unwrap(), [0, 2]);
        assert_eq!(reduced_axes(2, None).unwrap(), [0, 1]);
        assert!(reduced_axes(2, Some(&list(&[]))).unwrap().is_empty());
    }

    #[test]
    fn same_padding_puts_the_odd_pad_on_its_side() {
        let pads = |padding| window(2, padding).slide(0, 6, 3, false).map(|s| (s.before, s.after, s.output)).unwrap();
        assert_eq!(pads(Padding::SameUpper), (0, 1, 3));
        assert_eq!(pads(Padding::SameLower), (1, 0, 3));
    }

    #[test]
    fn ceil_never_adds_a_window_that_starts_in_the_padding() {
        assert_eq!(window(2, Padding::Explicit(vec![(0, 0)])).slide(0, 6, 3, true).unwrap().output, 3);
        assert_eq!(window(3, Padding::Explicit(vec![(1, 1)])).slide(0, 2, 3, true).unwrap().output, 1);
    }
}
