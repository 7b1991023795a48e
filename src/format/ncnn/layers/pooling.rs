//! Pooling and reductions.

use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use super::window;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::lowerings::pooling::pad_for_ceil_mode;
use crate::format::ncnn::layer::NcnnLayer;
use crate::format::ncnn::params::AUTO;
use crate::graph::{Op, Padding, PoolKind, Reduction, Unary, ValueId, Window};

pub const LAYERS: LayerTable = &[
    ("CumulativeSum", One(cumulative_sum)),
    ("Pooling", One(pooling)),
    ("Pooling1D", One(pooling)),
    ("Pooling3D", One(pooling)),
    ("Reduction", One(reduction)),
    ("StatisticsPooling", One(statistics_pooling)),
];

fn pooling(l: &NcnnLayer) -> Result<ValueId> {
    // A global or adaptive pooling may still list a window, and any other pooling may list an output size.
    l.params.ignore(&[1, 2, 3, 5, 6, 7, 8, 11, 12, 13, 14, 15, 16, 18, 21, 22, 23, 28]);
    let axes = window::axis_count(l);
    let kind = l.params.choice(0, 0, &[Reduction::Max, Reduction::Mean])?;
    let x = l.with_dims(l.input(0)?, axes + 1)?;
    ensure!(l.blob_dims(x)? == axes + 1, InvalidModel, "its input has more than {} dimensions", axes + 1);
    if l.params.flag(4)? {
        return l.reduce(kind, x, l.spatial_axes(x)?, false);
    }
    if l.params.flag(7)? {
        let width = l.params.int(8, 0)?;
        let mut sides = (2..axes as i64 + 2).rev().zip([8, 18, 28]);
        return sides.try_fold(x, |x, (axis, id)| match l.params.int(id, width)? {
            AUTO => Ok(x),
            count => l.adaptive_pool(x, axis, count, kind),
        });
    }
    let kernel = window::kernel(l)?;
    let strides = window::per_axis(l, [2, 12, 22], 1, 1)?;
    let Padding::Explicit(mut pads) = window::padding(l, [[3, 14], [13, 15], [23, 16]])? else {
        bail!(InvalidModel, "its pads are negative");
    };
    let mode = l.params.choice(5, 0, &[0, 1, 2, 3])?;
    // Automatic padding always counts towards an average.
    let count_padding = l.params.flag(6)? || mode >= 2;
    let padding = match mode {
        0 => {
            pad_for_ceil_mode(&mut pads, &strides);
            Padding::Explicit(pads)
        }
        1 => Padding::Explicit(pads),
        2 => Padding::SameUpper,
        _ => Padding::SameLower,
    };
    let kind = if kind == Reduction::Max { PoolKind::Max } else { PoolKind::Average { count_padding } };
    l.apply(Op::Pool { kind, kernel, window: Window::undilated(strides, padding), ceil: false }, &[x])
}

fn reduction(l: &NcnnLayer) -> Result<ValueId> {
    use Reduction::*;
    let x = l.input(0)?;
    let listed = l.params.ints(3)?;
    let keep_axes = l.params.flag(4)?;
    let is_current = l.params.flag(5)? || listed.is_empty();
    ensure!(is_current, Unsupported, "without 5=1 its axes have an older meaning; convert the model again");
    let dims = l.blob_dims(x)?;
    let axes: Vec<_> = match l.params.int(1, 1)? != 0 || dims == 1 {
        true => (1..=dims as i64).collect_small(),
        false => listed.iter().map(|&axis| l.blob_axis(x, axis)).collect_small::<Result<_>>()?,
    };
    let reduce = |kind, x| l.reduce(kind, x, axes.clone(), true);
    let y = match l.params.int(0, 0)? {
        0 => reduce(Sum, x)?,
        1 | 7 => reduce(Sum, l.abs(x)?)?,
        2 => reduce(Sum, l.mul(x, x)?)?,
        3 => reduce(Mean, x)?,
        4 => reduce(Max, x)?,
        5 => reduce(Min, x)?,
        6 => reduce(Product, x)?,
        8 => l.sqrt(reduce(Sum, l.mul(x, x)?)?)?,
        9 => l.log(reduce(Sum, x)?)?,
        10 => {
            let peak = l.unary(Unary::Clip { min: f32::MIN, max: f32::MAX }, reduce(Max, x)?)?;
            let sum = reduce(Sum, l.exp(l.sub(x, peak)?)?)?;
            l.add(l.log(sum)?, peak)?
        }
        kind => bail!(Unsupported, "operation {kind} is not supported"),
    };
    let y = l.scaled(y, l.params.float(2, 1.0)?)?;
    // A blob keeps one dim at least.
    if keep_axes { Ok(y) } else { l.squeeze(y, axes[..axes.len().min(dims - 1)].to_vec()) }
}

/// The mean of each channel, optionally followed by the standard deviation of each.
fn statistics_pooling(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.with_dims(l.input(0)?, 3)?;
    let mut parts = vec![l.global_pool(Reduction::Mean, x)?];
    if l.params.flag(0)? {
        let centred = l.sub(x, parts[0])?;
        parts.push(l.sqrt(l.global_pool(Reduction::Mean, l.mul(centred, centred)?)?)?);
    }
    l.flatten(l.concat(1, &parts)?, 1)
}

fn cumulative_sum(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let axis = l.blob_axis(x, l.params.int(0, 0)?)?;
    l.apply(Op::CumSum { exclusive: false, reverse: false }, &[x, l.literal(axis)])
}
