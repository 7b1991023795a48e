//! The shape rules of convolution, pooling and resizing.

use super::layers::{epilogue, gemm_type};
use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Dim, Fact, Padding, Unary, Window, WindowAxis};
use crate::tensor::{DType, Dims};

pub fn conv(operands: &mut Operands, window: &Window, groups: usize, activation: Option<Unary>) -> Result<Fact> {
    let types = &[gemm_type(operands)?];
    let (x, weight) = image_and_weight(operands, types, window, groups)?;
    let channels = weight[1].size().map(|size| size.saturating_mul(groups));
    let fits = x[1].size().zip(channels).is_none_or(|(given, needed)| given == needed);
    check_groups(fits, &x, &weight, groups)?;
    operands.conform(2, types, &weight[..1])?;
    let slide = |axis, size, kernel| window.slide(axis, size, kernel, false);
    let shape = slide_over(operands, &x, weight[0], &weight[2..], &slide)?;
    epilogue(operands, Some(shape), activation)
}

pub fn conv_transpose(operands: &mut Operands, window: &Window, groups: usize, extra: &[usize]) -> Result<Fact> {
    let dtype = operands.typed(0, FLOAT)?.dtype;
    let (x, weight) = image_and_weight(operands, &[dtype], window, groups)?;
    check_per_axis(window, "output paddings", extra.len())?;
    check_groups(may_equal(x[1], weight[0]), &x, &weight, groups)?;
    let channels = operands.symbols.ratio(&[weight[1], groups.into()], &[]);
    ensure!(channels.is_some(), InvalidInput, "{groups} groups of {} channels are too many", weight[1]);
    operands.conform(2, &[dtype], channels.as_slice())?;
    let slide = |axis, size, kernel| window.slide_transposed(axis, size, kernel, extra[axis]);
    Ok(output(dtype, Some(slide_over(operands, &x, channels.unwrap_or(ONE), &weight[2..], &slide)?)))
}

pub fn pool(operands: &mut Operands, kernel: &[usize], window: &Window, ceil: bool) -> Result<Fact> {
    let dtype = operands.typed(0, FLOAT)?.dtype;
    let x = operands.ranked(0, FLOAT, rank_of(window)?)?;
    check_per_axis(window, "kernel sizes", kernel.len())?;
    let kernel: Vec<_> = kernel.iter().map(|&size| Dim::Fixed(i64::try_from(size).unwrap_or(i64::MAX))).collect_small();
    let slide = |axis, size, kernel| window.slide(axis, size, kernel, ceil);
    Ok(output(dtype, Some(slide_over(operands, &x, x[1], &kernel, &slide)?)))
}

pub fn resize(operands: &mut Operands) -> Result<Fact> {
    ensure!(operands.has(1) != operands.has(2), InvalidInput, "exactly one of scales and sizes must be given");
    let (index, types) = if operands.has(1) { (1, &[DType::F32][..]) } else { (2, INDEX) };
    let dtype = operands.typed(0, FLOAT)?.dtype;
    let parameter = operands.typed(index, types)?;
    let Some(rank) = operands.typed(0, FLOAT)?.rank().or(length(parameter)) else {
        return Ok(output(dtype, None));
    };
    ensure!(rank <= MAX_RANK, InvalidInput, "input {index} has {rank} entries");
    operands.conform(index, types, &[rank.into()])?;
    let from = operands.ranked(0, FLOAT, rank)?;
    let shape = if let Some(sizes) = elements(parameter) {
        sizes.into_iter().map(|size| operands.size(size)).collect_small::<Result<_>>()?
    } else if let Some(scales) = parameter.constant() {
        let scaled = from.iter().zip(scales.as_slice::<f32>()?).map(|(&dim, &scale)| {
            ensure!(scale > 0.0 && scale.is_finite(), InvalidInput, "a scale of {scale} is not a positive number");
            Ok(match dim {
                _ if scale == 1.0 => dim,
                // In f32, so that 10 * 0.7 is 7.
                Dim::Fixed(size) => Dim::Fixed((size as f32 * scale) as i64),
                Dim::Symbol(_) => operands.symbols.fresh(),
            })
        });
        scaled.collect_small::<Result<_>>()?
    } else {
        operands.fresh(rank)
    };
    let from_nothing = from.iter().zip(&shape).any(|(from, to)| from.size() == Some(0) && to.size() > Some(0));
    ensure!(!from_nothing, InvalidInput, "cannot resize {} to {}", Dims(&from), Dims(&shape));
    Ok(output(dtype, Some(shape)))
}

/// The rank of the tensors that `window` slides over.
fn rank_of(window: &Window) -> Result<usize> {
    let axes = window.strides.len();
    ensure!((1..=3).contains(&axes), InvalidInput, "a window has {axes} spatial axes; it must have one to three");
    check_per_axis(window, "dilations", window.dilations.len())?;
    if let Padding::Explicit(pads) = &window.padding {
        check_per_axis(window, "pairs of pads", pads.len())?;
    }
    Ok(axes + 2)
}

fn check_per_axis(window: &Window, what: &str, count: usize) -> Result<()> {
    let axes = window.strides.len();
    ensure!(count == axes, InvalidInput, "a window over {axes} axes has {count} {what}");
    Ok(())
}

fn image_and_weight(
    operands: &mut Operands,
    types: &[DType],
    window: &Window,
    groups: usize,
) -> Result<(Vec<Dim>, Vec<Dim>)> {
    let rank = rank_of(window)?;
    ensure!((1..=i32::MAX as usize).contains(&groups), InvalidInput, "a convolution cannot have {groups} groups");
    Ok((operands.ranked(0, types, rank)?, operands.ranked(1, types, rank)?))
}

fn check_groups(channels_fit: bool, x: &[Dim], weight: &[Dim], groups: usize) -> Result<()> {
    let fits = channels_fit && weight[0].size().is_none_or(|size| size.is_multiple_of(groups));
    ensure!(fits, InvalidInput, "weight {} in {groups} group(s) does not fit input {}", Dims(weight), Dims(x));
    Ok(())
}

/// Returns the output's shape. `slide` takes a spatial axis, its size and the kernel's size.
fn slide_over(
    operands: &mut Operands,
    x: &[Dim],
    channels: Dim,
    kernel: &[Dim],
    slide: &dyn Fn(usize, usize, usize) -> Result<WindowAxis>,
) -> Result<Vec<Dim>> {
    /// Stands in for an unknown size, to check the window and to see whether it keeps every size as it is.
    const TRIAL: usize = 1 << 16;
    let mut shape = vec![x[0], channels];
    for (axis, (&dim, kernel)) in x[2..].iter().zip(kernel).enumerate() {
        shape.push(match (dim.size(), kernel.size()) {
            (Some(size), Some(kernel)) => slide(axis, size, kernel)?.output.into(),
            (None, Some(kernel)) => match slide(axis, TRIAL.max(kernel), kernel)? {
                WindowAxis { stride: 1, input, output, .. } if input == output => dim,
                _ => operands.symbols.fresh(),
            },
            (_, None) => operands.symbols.fresh(),
        });
    }
    Ok(shape)
}
