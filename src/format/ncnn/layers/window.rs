//! Reads the kernel size, strides, dilations and pads of convolutions and poolings. Lists start at the outermost
//! spatial axis.

use crate::collections::CollectSmall;
use crate::error::{Result, bail};
use crate::format::lowerings::im2col::dilated_size;
use crate::format::ncnn::layer::{NcnnLayer, spatial_axes};
use crate::format::ncnn::params::AUTO;
use crate::graph::{Padding, ValueId, Window};

/// The pad value for SAME_LOWER padding. [`AUTO`] means SAME_UPPER.
const AUTO_LOWER: i64 = -234;

/// The parameters that hold the pads before and after W, H and D.
pub type PadIds = [[u8; 2]; 3];

pub fn axis_count(l: &NcnnLayer) -> usize {
    spatial_axes(l.kind).unwrap_or(2) as usize
}

/// Reads a number of at least `least` for each axis, from the parameters for W, H and D. H and D default to W's value.
pub fn per_axis(l: &NcnnLayer, ids: [u8; 3], least: usize, default: usize) -> Result<Vec<usize>> {
    let width = l.params.at_least(least, ids[0], default)?;
    ids[..axis_count(l)].iter().rev().map(|&id| l.params.at_least(least, id, width)).collect_small()
}

pub fn padding(l: &NcnnLayer, ids: PadIds) -> Result<Padding> {
    let left = l.params.int(ids[0][0], 0)?;
    let pair = |&[before, after]: &[u8; 2]| -> Result<_> {
        let before = l.params.int(before, left)?;
        Ok((before as isize, l.params.int(after, before)? as isize))
    };
    let pads = ids[..axis_count(l)].iter().rev().map(pair).collect_small::<Result<Vec<_>>>()?;
    let all = |test: fn(i64) -> bool| pads.iter().all(|&(before, after)| test(before as i64) && test(after as i64));
    Ok(match () {
        _ if all(|pad| pad >= 0) => Padding::Explicit(pads),
        _ if all(|pad| pad == AUTO) => Padding::SameUpper,
        _ if all(|pad| pad == AUTO_LOWER) => Padding::SameLower,
        _ => bail!(InvalidModel, "its pads {pads:?} must be all -233, all -234, or none of them negative"),
    })
}

pub fn kernel(l: &NcnnLayer) -> Result<Vec<usize>> {
    per_axis(l, [1, 11, 21], 1, 0)
}

/// The window of a convolution, or of a layer with the same parameters.
pub fn of_convolution(l: &NcnnLayer) -> Result<Window> {
    let dilations = per_axis(l, [2, 12, 22], 1, 1)?;
    let strides = per_axis(l, [3, 13, 23], 1, 1)?;
    Ok(Window { strides, dilations, padding: padding(l, [[4, 15], [14, 16], [24, 17]])? })
}

/// Splits `total` into the pads before and after, as SAME padding does.
pub fn split_same_padding(l: &NcnnLayer, total: ValueId, padding: &Padding) -> Result<[ValueId; 2]> {
    let less = l.div(total, 2)?;
    let more = l.sub(total, less)?;
    Ok(if *padding == Padding::SameLower { [more, less] } else { [less, more] })
}

/// Adds the window's padding to `x` itself, filled with `fill`.
pub fn pad(l: &NcnnLayer, x: ValueId, kernel: &[usize], window: &Window, fill: f32) -> Result<ValueId> {
    (0..kernel.len()).try_fold(x, |x, axis| {
        let amounts = match &window.padding {
            Padding::Explicit(pads) => [pads[axis].0, pads[axis].1].map(|pad| l.literal([pad as i64])),
            same => {
                let size = l.dim(x, axis as i64 + 2)?;
                let stride = window.strides[axis] as i64;
                let last_start = l.mul(l.div(l.sub(size, 1)?, stride)?, stride)?;
                let needed_size = l.add(last_start, dilated_size(window, kernel, axis))?;
                let total = l.max(l.sub(needed_size, size)?, 0)?;
                split_same_padding(l, total, same)?
            }
        };
        l.pad_axis(x, axis as i64 + 2, amounts, fill)
    })
}

pub fn unpadded(window: &Window) -> Window {
    Window { padding: Padding::Explicit(vec![(0, 0); window.strides.len()]), ..window.clone() }
}
