//! Normalisation layers, per-channel scale and bias, and softmax.

use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::format::lowerings::norm::BatchNorm;
use crate::format::ncnn::layer::NcnnLayer;
use crate::format::ncnn::params::AUTO;
use crate::graph::{Binary, Op, Padding, PoolKind, Reduction, ValueId, Window};
use crate::tensor::Tensor;

pub const LAYERS: LayerTable = &[
    ("BatchNorm", One(batch_norm)),
    ("Bias", One(bias)),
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

/// Applies `lower` to the input as an image. A blob of fewer than 3 dims is treated as a single channel.
fn by_channel(l: &NcnnLayer, lower: &dyn Fn(ValueId) -> Result<ValueId>) -> Result<ValueId> {
    let x = l.input(0)?;
    let y = lower(l.with_dims(x, 3)?)?;
    if l.blob_dims(x)? >= 3 { Ok(y) } else { l.reshape_to(y, &[l.shape(x)?]) }
}

fn bias(l: &NcnnLayer) -> Result<ValueId> {
    by_channel(l, &|x| {
        let bias = l.raw_weights(&[l.params.positive(0)?])?;
        l.add(x, l.align_to_axis(bias, x, 1)?)
    })
}

fn batch_norm(l: &NcnnLayer) -> Result<ValueId> {
    let next = || l.raw_weights(&[l.params.positive(0)?]);
    let scale = next()?;
    let mean = next()?;
    let variance = next()?;
    let bias = next()?;
    let variance = l.add(variance, l.params.float(1, 0.0)?)?;
    // In place of a deviation of 0, ncnn divides by 1e-4.
    let variance = l.select(l.equal(variance, 0.0)?, 1e-8, variance)?;
    let norm = BatchNorm { scale, bias, mean, variance, epsilon: 0.0 };
    l.scale_channels(l.input(0)?, l.fold_batch_norm(norm)?)
}

fn scale(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    if l.params.int(0, 0)? == AUTO {
        l.params.forbid(1, "a bias beside factors from a blob")?;
        let shape = [vec![0, -1], vec![1; l.blob_dims(x)? - 1]].concat();
        return l.mul(x, l.reshape(l.input(1)?, shape)?);
    }
    let channels = l.params.positive(0)?;
    let scaled = l.mul(x, l.align_to_axis(l.raw_weights(&[channels])?, x, 1)?)?;
    l.add_optional(scaled, l.bias(1, channels)?.map(|bias| l.align_to_axis(bias, x, 1)).transpose()?)
}

/// A scale and a bias with as many elements as `count_id` says, or 1 and 0 if the flag `affine_id` is off.
fn affine(l: &NcnnLayer, affine_id: u8, count_id: u8, neutral_count: usize) -> Result<[ValueId; 2]> {
    l.params.ignore(&[count_id]);
    if l.params.int(affine_id, 1)? == 0 {
        let filled = |number: f32| l.expand(l.constant(Tensor::vector(vec![number])), [neutral_count as i64]);
        return Ok([filled(1.0)?, filled(0.0)?]);
    }
    let count = l.params.positive(count_id)?;
    Ok([l.raw_weights(&[count])?, l.raw_weights(&[count])?])
}

fn instance_norm(l: &NcnnLayer) -> Result<ValueId> {
    let [scale, bias] = affine(l, 2, 0, 1)?;
    by_channel(l, &|x| l.instance_norm(x, scale, bias, l.params.float(1, 1e-3)?))
}

fn group_norm(l: &NcnnLayer) -> Result<ValueId> {
    let groups = l.params.at_least(1, 0, 1)?;
    l.group_norm(l.input(0)?, groups as i64, affine(l, 3, 1, groups)?, l.params.float(2, 1e-3)?)
}

/// LayerNorm or RMSNorm over the innermost axes that together have the size in parameter 0, never including channels.
fn row_norm(l: &NcnnLayer, center: bool) -> Result<ValueId> {
    let x = l.input(0)?;
    let size = l.params.at_least(0, 0, 0)?;
    let op = Op::Normalize { axes: vec![-1], epsilon: l.params.float(1, 1e-3)?, center };
    let terms = if l.params.int(2, 1)? == 0 { 0 } else { 1 + usize::from(center) };
    let terms = (0..terms).map(|_| l.raw_weights(&[l.params.positive(0)?])).collect_small::<Result<Vec<_>>>()?;
    let normalize = |rows| l.apply(op, &[&[rows], &terms[..]].concat());
    let rank = l.rank(x)? as i64;
    if rank <= 3 || l.known_size(x, -1) == Some(size) {
        return normalize(x);
    }
    let mut length = l.count_elements(x, 2, rank)?;
    for axis in 3..rank {
        let is_match = l.equal(l.count_elements(x, axis, rank)?, size as i64)?;
        length = l.select(is_match, size as i64, length)?;
    }
    let rows = l.reshape_to(x, &[l.dim(x, 0)?, l.literal([-1]), length])?;
    l.reshape_to(normalize(rows)?, &[l.shape(x)?])
}

fn mean_variance_norm(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.with_dims(l.input(0)?, 3)?;
    let epsilon = l.params.float(2, 1e-4)?;
    let axes = l.literal(Vec::from_iter(2 - i64::from(l.params.flag(1)?)..l.rank(x)? as i64));
    let mean = |x| l.reduce(Reduction::Mean, x, axes, true);
    let centred = l.sub(x, mean(x)?)?;
    if !l.params.flag(0)? {
        return Ok(centred);
    }
    let deviation = l.sqrt(mean(l.mul(centred, centred)?)?)?;
    l.div(centred, l.add(deviation, epsilon)?)
}

/// L2 normalisation. Caffe, PyTorch and TensorFlow each apply the epsilon differently.
fn normalize(l: &NcnnLayer) -> Result<ValueId> {
    let over_space = l.params.flag(0)?;
    let shared = l.params.flag(1)?;
    let over_channels = l.params.int(4, 1)? != 0;
    let epsilon = l.params.float(2, 1e-4)?;
    let epsilon_mode = l.params.choice(9, 0, &[0, 1, 2])?;
    let scale = l.raw_weights(&[l.params.positive(3)?])?;
    let scale = if shared { l.slice(scale, 0, [0], [1])? } else { scale };
    by_channel(l, &|x| {
        let axes = (1..l.rank(x)? as i64).filter(|&axis| if axis == 1 { over_channels } else { over_space });
        if !over_channels && !over_space {
            return Ok(x);
        }
        let sum = l.reduce(Reduction::Sum, l.mul(x, x)?, axes.collect_small::<Vec<_>>(), true)?;
        let length = match epsilon_mode {
            0 => l.sqrt(l.add(sum, epsilon)?)?,
            1 => l.max(l.sqrt(sum)?, epsilon)?,
            _ => l.sqrt(l.max(sum, epsilon)?)?,
        };
        l.mul(l.div(x, length)?, l.align_to_axis(scale, x, 1)?)
    })
}

fn local_response_norm(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input_with_dims(0, 3)?;
    let size = l.params.at_least(1, 1, 5)?;
    let alpha = l.params.float(2, 1.0)?;
    let beta = l.params.float(3, 0.75)?;
    let bias = l.params.float(4, 1.0)?;
    let across_channels = l.params.choice(0, 0, &[true, false])?;
    let kernel = vec![size, if across_channels { 1 } else { size }];
    // An even window reaches further back than forward, unlike ONNX's.
    let pads: Vec<_> = kernel.iter().map(|&size| (size as isize / 2, (size as isize - 1) / 2)).collect_small();
    let window = Window::undilated(vec![1; 2], Padding::Explicit(pads));
    let pool = Op::Pool { kind: PoolKind::Average { count_padding: true }, kernel, window, ceil: false };
    let planes = if across_channels { l.unsqueeze(l.reshape(x, [0, 0, -1])?, [1])? } else { x };
    let mean = l.apply(pool, &[l.mul(planes, planes)?])?;
    let mean = l.reshape_to(mean, &[l.shape(x)?])?;
    let base = l.add(l.mul(mean, alpha)?, bias)?;
    l.mul(x, l.binary(Binary::Pow, base, -beta)?)
}

fn softmax(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input(0)?;
    let axis = l.params.int(0, 0)?;
    ensure!(
        l.params.flag(1)? || axis == 0,
        Unsupported,
        "without 1=1 its axis has an older meaning; convert the model again"
    );
    l.apply(Op::Softmax { axis: l.blob_axis(x, axis)? as isize, log: false }, &[x])
}
