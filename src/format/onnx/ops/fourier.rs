//! Fourier transforms, as products with a matrix of sines and cosines. That suits the short frames of audio models.
//! The last axis of a signal holds its real part, and perhaps its imaginary one.

use std::f64::consts::TAU;

use super::Lowering::One;
use super::Table;
use crate::error::{Result, bail, error};
use crate::format::onnx::node::Node;
use crate::graph::{Binary, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: Table = &[("DFT", One(dft)), ("STFT", One(stft))];

fn dft(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let inverse = n.flag("inverse", false)?;
    let one_sided = n.flag("onesided", false)?;
    let axis = match n.optional(2)? {
        Some(axis) => {
            n.known_int(axis).ok_or_else(|| error!(Unsupported, "the axis must be known when the model loads"))?
        }
        None if n.opset < 20 => n.int_or("axis", 1)?,
        None => -2,
    };
    let size = n.dim(x, axis)?;
    let usual = if inverse && one_sided { n.mul(n.sub(size, 1)?, 2)? } else { size };
    let length = n.optional(1)?.map_or(Ok(usual), |length| n.reshape(n.cast(length, DType::I64)?, [1]))?;
    n.move_axis(transform(n, n.move_axis(x, axis, -2)?, length, inverse, one_sided)?, -2, axis)
}

fn stft(n: &Node) -> Result<ValueId> {
    let signal = n.input(0)?;
    let step = n.cast(n.input(1)?, DType::I64)?;
    let window = n.optional(2)?;
    let signal = if n.rank(signal)? == 2 { n.unsqueeze(signal, [2])? } else { signal };
    let length = match (n.optional(3)?, window) {
        (Some(length), _) => n.reshape(n.cast(length, DType::I64)?, [1])?,
        (None, Some(window)) => n.dim(window, 0)?,
        (None, None) => n.dim(signal, 1)?,
    };
    let starts = n.mul(n.iota(n.add(n.div(n.sub(n.dim(signal, 1)?, length)?, step)?, 1)?)?, step)?;
    let frames = n.gather(signal, 1, n.add(n.unsqueeze(starts, [1])?, n.iota(length)?)?)?;
    let frames = window.map_or(Ok(frames), |window| n.mul(frames, n.unsqueeze(window, [1])?))?;
    transform(n, frames, length, false, n.flag("onesided", true)?)
}

/// Transforms the axis before the last, as if it were cut or padded to `length`.
fn transform(n: &Node, x: ValueId, length: ValueId, inverse: bool, one_sided: bool) -> Result<ValueId> {
    let half = n.add(n.div(length, 2)?, 1)?;
    let [taken, given] = [inverse, !inverse].map(|spectrum| if one_sided && spectrum { half } else { length });
    let x = n.slice(x, -2, [0], taken)?;
    let rows = n.unsqueeze(n.iota(n.dim(x, -2)?)?, [1])?;
    // Whole turns are taken out while the angle is still an integer.
    let phase = n.binary(Binary::Mod, n.mul(rows, n.iota(given)?)?, length)?;
    let real_length = n.cast(length, n.dtype(x))?;
    let turn = n.like(x, if inverse { TAU } else { -TAU })?;
    let angle = n.mul(n.div(n.cast(phase, n.dtype(x))?, real_length)?, turn)?;
    let gain = match (inverse, one_sided) {
        (false, _) => n.value(1.0),
        (true, false) => n.div(1.0, real_length)?,
        // Each frequency but the first and the middle one stands for its mirror image too.
        (true, true) => {
            n.div(n.select(n.equal(n.binary(Binary::Mod, n.mul(rows, 2)?, length)?, 0)?, 1.0, 2.0)?, real_length)?
        }
    };
    let cos = n.mul(n.unary(Unary::Cos, angle)?, gain)?;
    let sin = n.mul(n.unary(Unary::Sin, angle)?, gain)?;
    let times = |part: i64, matrix| n.matmul(n.gather(x, -1, part)?, matrix);
    let parts = match n.fixed_size(x, -1)? {
        1 => [times(0, cos)?, times(0, sin)?],
        2 => [n.sub(times(0, cos)?, times(1, sin)?)?, n.add(times(0, sin)?, times(1, cos)?)?],
        size => bail!(InvalidModel, "the last axis of a signal has size {size}, not 1 or 2"),
    };
    n.stack(-1, &parts[..if inverse && one_sided { 1 } else { 2 }])
}
