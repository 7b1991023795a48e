//! Normalisations, and factors and terms for each channel.

use super::Lowering::One;
use super::Table;
use crate::error::{Result, ensure};
use crate::format::ncnn::layer::Layer;
use crate::format::ncnn::params::AUTO;
use crate::graph::{Binary, Op, Padding, Pooling, Reduction, Unary, ValueId, Window};
use crate::tensor::Tensor;

pub const LAYERS: Table = &[
    ("BatchNorm", One(batch_norm)),
    ("Bias", One(|l| by_channel(l, |x| l.add(x, l.along(l.plain(&[l.params.positive(0)?])?, x, 1)?)))),
    ("GroupNorm", One(group_norm)),
    ("InstanceNorm", One(instance_norm)),
    ("LRN", One(local_response_norm)),
    ("LayerNorm", One(|l| row_norm(l, true))),
    ("MVN", One(mean_variance_norm)),
    ("Normalize", One(normalize)),
    ("RMSNorm", One(|l| row_norm(l, false))),
    ("Scale", One(scale)),
    ("Softmax", One(softmax)),
];

/// Applies `lower` to the input as an image. A blob of fewer dims is its one channel.
fn by_channel(l: &Layer, lower: impl FnOnce(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = l.input(0)?;
    let y = lower(l.with_dims(x, 3)?)?;
    if l.blob_dims(x)? >= 3 { Ok(y) } else { l.reshape_to(y, &[l.shape(x)?]) }
}

fn batch_norm(l: &Layer) -> Result<ValueId> {
    let next = || l.plain(&[l.params.positive(0)?]);
    let scale = next()?;
    let mean = next()?;
    let variance = next()?;
    let bias = next()?;
    let variance = l.add(variance, l.params.float(1, 0.0)?)?;
    // In place of a deviation of 0, ncnn divides by 1e-4.
    let variance = l.select(l.equal(variance, 0.0)?, 1e-8, variance)?;
    l.scale_channels(l.input(0)?, l.batch_norm_terms([scale, bias, mean, variance], 0.0)?)
}

fn scale(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    if l.params.int(0, 0)? == AUTO {
        l.params.forbid(1, "a bias beside factors from a blob")?;
        return l.mul(x, l.reshape(l.input(1)?, [&[0, -1][..], &vec![1; l.blob_dims(x)? - 1]].concat())?);
    }
    let channels = l.params.positive(0)?;
    let scaled = l.mul(x, l.along(l.plain(&[channels])?, x, 1)?)?;
    l.plus(scaled, l.bias(1, channels)?.map(|bias| l.along(bias, x, 1)).transpose()?)
}

/// A scale and a bias with as many elements as `count_id` says, or 1 and 0 if the flag `affine_id` is off.
fn affine(l: &Layer, affine_id: u8, count_id: u8, neutral_count: usize) -> Result<[ValueId; 2]> {
    l.params.accept(&[count_id]);
    if l.params.int(affine_id, 1)? == 0 {
        let filled = |number: f32| l.expand(l.constant(Tensor::vector(vec![number])), [neutral_count as i64]);
        return Ok([filled(1.0)?, filled(0.0)?]);
    }
    Ok([l.plain(&[l.params.positive(count_id)?])?, l.plain(&[l.params.positive(count_id)?])?])
}

fn instance_norm(l: &Layer) -> Result<ValueId> {
    let [scale, bias] = affine(l, 2, 0, 1)?;
    by_channel(l, |x| l.instance_norm(x, scale, bias, l.params.float(1, 1e-3)?))
}

fn group_norm(l: &Layer) -> Result<ValueId> {
    let groups = l.params.at_least(1, 0, 1)?;
    l.group_norm(l.input(0)?, groups as i64, affine(l, 3, 1, groups)?, l.params.float(2, 1e-3)?)
}

/// Over the innermost axes that together have the size in parameter 0, but never over the channels.
fn row_norm(l: &Layer, center: bool) -> Result<ValueId> {
    let x = l.input(0)?;
    let size = l.params.at_least(0, 0, 0)?;
    let op = Op::Normalize { axes: vec![-1], epsilon: l.params.float(1, 1e-3)?, center };
    let terms = if l.params.int(2, 1)? == 0 { 0 } else { 1 + usize::from(center) };
    let terms = (0..terms).map(|_| l.plain(&[l.params.positive(0)?])).collect::<Result<Vec<_>>>()?;
    let normalize = |rows| l.apply(op, &[&[rows], &terms[..]].concat());
    let rank = l.rank(x)? as i64;
    if rank <= 3 || l.size(x, -1) == Some(size) {
        return normalize(x);
    }
    let mut length = l.count(x, 2, rank)?;
    for axis in 3..rank {
        length = l.select(l.equal(l.count(x, axis, rank)?, size as i64)?, size as i64, length)?;
    }
    l.reshape_to(normalize(l.reshape_to(x, &[l.dim(x, 0)?, l.value([-1]), length])?)?, &[l.shape(x)?])
}

fn mean_variance_norm(l: &Layer) -> Result<ValueId> {
    let x = l.with_dims(l.input(0)?, 3)?;
    let epsilon = l.params.float(2, 1e-4)?;
    let axes = l.value(Vec::from_iter(2 - i64::from(l.params.flag(1)?)..l.rank(x)? as i64));
    let mean = |x| l.reduce(Reduction::Mean, x, axes, true);
    let centred = l.sub(x, mean(x)?)?;
    if !l.params.flag(0)? {
        return Ok(centred);
    }
    l.div(centred, l.add(l.unary(Unary::Sqrt, mean(l.mul(centred, centred)?)?)?, epsilon)?)
}

/// Divides by the Euclidean length. Caffe, PyTorch and TensorFlow each put the epsilon in another place.
fn normalize(l: &Layer) -> Result<ValueId> {
    let over_space = l.params.flag(0)?;
    let shared = l.params.flag(1)?;
    let over_channels = l.params.int(4, 1)? != 0;
    let epsilon = l.params.float(2, 1e-4)?;
    let place = l.params.choice(9, 0, &[0, 1, 2])?;
    let scale = l.plain(&[l.params.positive(3)?])?;
    let scale = if shared { l.slice(scale, 0, [0], [1])? } else { scale };
    by_channel(l, |x| {
        let axes = (1..l.rank(x)? as i64).filter(|&axis| if axis == 1 { over_channels } else { over_space });
        if !over_channels && !over_space {
            return Ok(x);
        }
        let sum = l.reduce(Reduction::Sum, l.mul(x, x)?, Vec::from_iter(axes), true)?;
        let length = match place {
            0 => l.unary(Unary::Sqrt, l.add(sum, epsilon)?)?,
            1 => l.max(l.unary(Unary::Sqrt, sum)?, epsilon)?,
            _ => l.unary(Unary::Sqrt, l.max(sum, epsilon)?)?,
        };
        l.mul(l.div(x, length)?, l.along(scale, x, 1)?)
    })
}

fn local_response_norm(l: &Layer) -> Result<ValueId> {
    let x = l.input_with(0, 3)?;
    let size = l.params.at_least(1, 1, 5)?;
    let [alpha, beta, bias] = [l.params.float(2, 1.0)?, l.params.float(3, 0.75)?, l.params.float(4, 1.0)?];
    let across_channels = l.params.choice(0, 0, &[true, false])?;
    let kernel = vec![size, if across_channels { 1 } else { size }];
    // An even window reaches further back than forward, unlike ONNX's.
    let padding = Padding::Explicit(kernel.iter().map(|&size| (size as isize / 2, (size as isize - 1) / 2)).collect());
    let window = Window::undilated(vec![1; 2], padding);
    let pool = Op::Pool { kind: Pooling::Average { count_padding: true }, kernel, window, ceil: false };
    let planes = if across_channels { l.unsqueeze(l.reshape(x, [0, 0, -1])?, [1])? } else { x };
    let mean = l.reshape_to(l.apply(pool, &[l.mul(planes, planes)?])?, &[l.shape(x)?])?;
    l.mul(x, l.binary(Binary::Pow, l.add(l.mul(mean, alpha)?, bias)?, -beta)?)
}

fn softmax(l: &Layer) -> Result<ValueId> {
    let x = l.input(0)?;
    let axis = l.params.int(0, 0)?;
    ensure!(
        l.params.flag(1)? || axis == 0,
        Unsupported,
        "without 1=1 its axis has an older meaning; convert the model again"
    );
    l.apply(Op::Softmax { axis: l.blob_axis(x, axis)? as isize, log: false }, &[x])
}
