//! Convolutions, transposed ones, and the two halves of a convolution: gathering patches and adding them back.

use super::Lowering::One;
use super::linear::dense;
use super::{Table, window};
use crate::error::{Result, bail, ensure};
use crate::format::layers::patches::reach;
use crate::format::ncnn::layer::Layer;
use crate::graph::{Op, Padding, ValueId, Window};
use crate::tensor::DType;

pub const LAYERS: Table = &[
    ("Convolution", One(convolution)),
    ("Convolution1D", One(convolution)),
    ("Convolution3D", One(convolution)),
    ("ConvolutionDepthWise", One(convolution)),
    ("ConvolutionDepthWise1D", One(convolution)),
    ("ConvolutionDepthWise3D", One(convolution)),
    ("Deconvolution", One(deconvolution)),
    ("Deconvolution1D", One(deconvolution)),
    ("Deconvolution3D", One(deconvolution)),
    ("DeconvolutionDepthWise", One(deconvolution)),
    ("DeconvolutionDepthWise1D", One(deconvolution)),
    ("DeconvolutionDepthWise3D", One(deconvolution)),
    ("Fold", One(fold)),
    ("Unfold", One(unfold)),
];

/// What all the convolutions have in common.
struct Filter {
    kernel: Vec<usize>,
    window: Window,
    groups: usize,
    /// `[outputs, inputs / groups, ...]` from the file, or as PyTorch has it from a blob.
    weight: ValueId,
    bias: Option<ValueId>,
}

impl Filter {
    fn read(l: &Layer, from_blobs: bool) -> Result<Self> {
        l.refuse_int8(8)?;
        let groups = if l.kind.contains("DepthWise") { l.params.at_least(1, 7, 1)? } else { 1 };
        let window = window::of_convolution(l)?;
        if from_blobs {
            l.params.accept(&[0, 1, 6, 11]);
            // One set of weights serves the whole batch.
            let weight = l.squeeze(l.input_with(1, window::axis_count(l) + 2)?, [0])?;
            let bias = l.params.flag(5)?.then(|| l.squeeze(l.flatten(l.input(2)?, 1)?, [0])).transpose()?;
            let kernel = (2..l.rank(weight)? as i64).map_while(|axis| l.size(weight, axis)).collect();
            return Ok(Self { kernel, window, groups, weight, bias });
        }
        let kernel = window::kernel(l)?;
        let outputs = l.params.positive(0)?;
        ensure!(outputs.is_multiple_of(groups), InvalidModel, "{outputs} outputs do not make {groups} groups");
        let inputs = l.weights_per(6, &[&[outputs], &kernel[..]].concat())?;
        let weight = l.tagged(&[&[outputs, inputs], &kernel[..]].concat())?;
        Ok(Self { kernel, window, groups, weight, bias: l.bias(5, outputs)? })
    }
}

fn image(l: &Layer) -> Result<ValueId> {
    l.input_with(0, window::axis_count(l) + 1)
}

fn convolution(l: &Layer) -> Result<ValueId> {
    let from_blobs = l.params.flag(19)?;
    let fill = l.params.float(18, 0.0)?;
    // Which kernel an old ncnnoptimize found fastest.
    l.params.accept(&[17]);
    // Older converters leave the 1x1 convolutions that follow a global pool as they are.
    if l.kind == "Convolution" && !from_blobs && l.blob_dims(l.input(0)?)? == 1 && window::kernel(l)? == [1, 1] {
        l.refuse_int8(8)?;
        window::of_convolution(l)?;
        let outputs = l.params.positive(0)?;
        return l.activate(dense(l, l.input(0)?, [outputs, l.weights_per(6, &[outputs])?], l.params.flag(5)?)?);
    }
    let Filter { kernel, mut window, groups, weight, bias } = Filter::read(l, from_blobs)?;
    let mut x = image(l)?;
    if fill != 0.0 {
        ensure!(
            kernel.len() == window.strides.len(),
            Unsupported,
            "the kernel's size must be known to pad with {fill}"
        );
        x = window::pad(l, x, &kernel, &window, fill)?;
        window = window::unpadded(&window);
    }
    l.activate(l.node(Op::Conv { window, groups, activation: None }, &[Some(x), Some(weight), bias])?[0])
}

fn deconvolution(l: &Layer) -> Result<ValueId> {
    let from_blobs = l.params.flag(28)?;
    let Filter { kernel, window, groups, mut weight, bias } = Filter::read(l, from_blobs)?;
    if !from_blobs {
        // Within each group the file has the outputs outermost, and the operator the inputs.
        let inputs = l.dim(weight, 1)?;
        let taps = l.value(Vec::from_iter(kernel.iter().map(|&size| size as i64)));
        let grouped = l.reshape_to(weight, &[l.value([groups as i64, -1]), inputs, taps])?;
        weight = l.reshape_to(l.move_axis(grouped, 1, 2)?, &[l.mul(inputs, groups as i64)?, l.value([-1]), taps])?;
    }
    let output_padding = window::per_axis(l, [18, 19, 20], 0, 0)?;
    let sizes = window::per_axis(l, if window.strides.len() == 3 { [25, 26, 27] } else { [20, 21, 21] }, 0, 0)?;
    // Automatic pads cut the output down to the stated sizes, and do nothing without them.
    let automatic = !matches!(window.padding, Padding::Explicit(_));
    let own = if automatic { window::unpadded(&window) } else { window.clone() };
    let op = Op::ConvTranspose { window: own, groups, output_padding };
    let mut y = l.node(op, &[Some(image(l)?), Some(weight), bias])?[0];
    for (axis, &size) in (2..).zip(&sizes).filter(|_| automatic && !sizes.contains(&0)) {
        let [before, _] = window::halves(l, l.sub(l.dim(y, axis)?, size as i64)?, &window.padding)?;
        y = l.slice(y, axis, before, l.add(before, size as i64)?)?;
    }
    l.activate(y)
}

/// `[C,H,W]` to `[C * taps, positions]`.
fn unfold(l: &Layer) -> Result<ValueId> {
    let kernel = window::kernel(l)?;
    let window = window::of_convolution(l)?;
    let x = window::pad(l, image(l)?, &kernel, &window, l.params.float(18, 0.0)?)?;
    l.unfold(x, &kernel, &window)
}

/// The reverse of [`unfold`], which sums where patches overlap: a transposed convolution that gives each tap one place.
fn fold(l: &Layer) -> Result<ValueId> {
    let x = l.input_with(0, 2)?;
    let kernel = window::kernel(l)?;
    let window = window::of_convolution(l)?;
    let sizes = window::per_axis(l, [20, 21, 21], 1, 0)?;
    let Padding::Explicit(_) = window.padding else { bail!(InvalidModel, "its pads are negative") };
    let taps = kernel[0] as i64 * kernel[1] as i64;
    let mut patches = vec![-1, taps];
    let mut output_padding = Vec::new();
    for axis in 0..2 {
        let slide = window.slide(axis, sizes[axis], kernel[axis], false)?;
        let room = (sizes[axis] as i64 + (slide.before + slide.after) as i64) - reach(&window, &kernel, axis);
        patches.push(slide.output as i64);
        output_padding.push(room as usize % slide.stride);
    }
    let places = l.iota(taps)?;
    let identity = l.cast(l.equal(l.unsqueeze(places, [1])?, places)?, DType::F32)?;
    let weight = l.reshape(identity, [taps, 1, kernel[0] as i64, kernel[1] as i64])?;
    let y = l.apply(Op::ConvTranspose { window, groups: 1, output_padding }, &[l.reshape(x, patches)?, weight])?;
    l.reshape_to(y, &[l.dim(x, 0)?, l.div(l.dim(x, 1)?, taps)?, l.shape_part(y, 2, 4)?])
}
