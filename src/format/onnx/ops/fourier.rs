//! DFT and STFT, as matmuls with a matrix of sines and cosines. That suits the short frames of audio models. The last
//! axis of a signal holds the real part, and optionally the imaginary part.

use std::f64::consts::TAU;

use super::lowering::Lowering::One;
use super::lowering::OperatorTable;
use crate::error::{Result, bail, error};
use crate::format::onnx::node::OnnxNode;
use crate::graph::{Binary, Unary, ValueId};
use crate::tensor::DType;

pub const OPERATORS: OperatorTable = &[("DFT", One(dft)), ("STFT", One(stft))];

fn dft(n: &OnnxNode) -> Result<ValueId> {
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
    let default_length = if inverse && one_sided { n.mul(n.sub(size, 1)?, 2)? } else { size };
    let length = match n.optional(1)? {
        Some(length) => n.reshape(n.cast(length, DType::I64)?, [1])?,
        None => default_length,
    };
    let transformed = transform(n, n.move_axis(x, axis, -2)?, length, inverse, one_sided)?;
    n.move_axis(transformed, -2, axis)
}

fn stft(n: &OnnxNode) -> Result<ValueId> {
    let signal = n.input(0)?;
    let step = n.cast(n.input(1)?, DType::I64)?;
    let window = n.optional(2)?;
    let signal = if n.rank(signal)? == 2 { n.unsqueeze(signal, [2])? } else { signal };
    let length = match (n.optional(3)?, window) {
        (Some(length), _) => n.reshape(n.cast(length, DType::I64)?, [1])?,
        (None, Some(window)) => n.dim(window, 0)?,
        (None, None) => n.dim(signal, 1)?,
    };
    let last_start = n.sub(n.dim(signal, 1)?, length)?;
    let frame_count = n.add(n.div(last_start, step)?, 1)?;
    let starts = n.mul(n.iota(frame_count)?, step)?;
    let indices = n.add(n.unsqueeze(starts, [1])?, n.iota(length)?)?;
    let frames = n.gather(signal, 1, indices)?;
    let frames = window.map_or(Ok(frames), |window| n.mul(frames, n.unsqueeze(window, [1])?))?;
    transform(n, frames, length, false, n.flag("onesided", true)?)
}

/// Transforms the axis before the last, as if that axis were truncated or zero-padded to `length`.
fn transform(n: &OnnxNode, x: ValueId, length: ValueId, inverse: bool, one_sided: bool) -> Result<ValueId> {
    let half = n.add(n.div(length, 2)?, 1)?;
    let input_length = if one_sided && inverse { half } else { length };
    let output_length = if one_sided && !inverse { half } else { length };
    let x = n.slice(x, -2, [0], input_length)?;
    let rows = n.unsqueeze(n.iota(n.dim(x, -2)?)?, [1])?;
    // Reducing the phase while it is still an integer keeps the angle accurate.
    let phase = n.binary(Binary::Mod, n.mul(rows, n.iota(output_length)?)?, length)?;
    let real_length = n.cast(length, n.dtype(x))?;
    let turn = n.scalar_like(x, if inverse { TAU } else { -TAU })?;
    let angle = n.mul(n.div(n.cast(phase, n.dtype(x))?, real_length)?, turn)?;
    let gain = match (inverse, one_sided) {
        (false, _) => n.literal(1.0),
        (true, false) => n.div(1.0, real_length)?,
        // Each frequency but the first and the middle one stands for its mirror image too.
        (true, true) => {
            let is_own_mirror = n.equal(n.binary(Binary::Mod, n.mul(rows, 2)?, length)?, 0)?;
            n.div(n.select(is_own_mirror, 1.0, 2.0)?, real_length)?
        }
    };
    let cos = n.mul(n.unary(Unary::Cos, angle)?, gain)?;
    let sin = n.mul(n.unary(Unary::Sin, angle)?, gain)?;
    let times = |part: i64, matrix| n.matmul(n.gather(x, -1, part)?, matrix);
    let parts = match n.required_size(x, -1)? {
        1 => [times(0, cos)?, times(0, sin)?],
        2 => {
            let real = n.sub(times(0, cos)?, times(1, sin)?)?;
            let imaginary = n.add(times(0, sin)?, times(1, cos)?)?;
            [real, imaginary]
        }
        size => bail!(InvalidModel, "the last axis of a signal has size {size}, not 1 or 2"),
    };
    n.stack(-1, &parts[..if inverse && one_sided { 1 } else { 2 }])
}
