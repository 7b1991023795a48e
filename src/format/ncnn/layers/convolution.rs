//! Convolution, deconvolution, `Unfold` (im2col) and `Fold` (col2im).

use super::lowering::LayerTable;
use super::lowering::Lowering::One;
use super::matmul::dense;
use super::window;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};
use crate::format::lowerings::im2col::dilated_size;
use crate::format::ncnn::int8::LayerQuantization;
use crate::format::ncnn::layer::NcnnLayer;
use crate::graph::{Op, Padding, ValueId, Window};
use crate::tensor::DType;

pub const LAYERS: LayerTable = &[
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

/// The parameters and weights that convolutions and deconvolutions share.
struct ConvParams {
    kernel: Vec<usize>,
    window: Window,
    groups: usize,
    /// `[outputs, inputs / groups, ...]` if it comes from the file. Weights from a blob have PyTorch's layout.
    weight: ValueId,
    bias: Option<ValueId>,
    quantization: LayerQuantization,
}

impl ConvParams {
    fn read(l: &NcnnLayer, from_blobs: bool) -> Result<Self> {
        if from_blobs || !matches!(l.kind, "Convolution" | "ConvolutionDepthWise") {
            l.params.forbid(8, "int8 quantisation")?;
        }
        let groups = if l.kind.contains("DepthWise") { l.params.at_least(1, 7, 1)? } else { 1 };
        let window = window::of_convolution(l)?;
        if from_blobs {
            l.params.ignore(&[0, 1, 6, 11]);
            // One set of weights serves the whole batch.
            let weight = l.squeeze(l.input_with_dims(1, window::axis_count(l) + 2)?, [0])?;
            let bias = l.params.flag(5)?.then(|| l.squeeze(l.flatten(l.input(2)?, 1)?, [0])).transpose()?;
            let kernel: Vec<_> =
                (2..l.rank(weight)? as i64).map_while(|axis| l.known_size(weight, axis)).collect_small();
            return Ok(Self { kernel, window, groups, weight, bias, quantization: LayerQuantization::default() });
        }
        let kernel = window::kernel(l)?;
        let outputs = l.params.positive(0)?;
        ensure!(outputs.is_multiple_of(groups), InvalidModel, "{outputs} outputs do not make {groups} groups");
        let inputs = l.weights_per(6, &[&[outputs], &kernel[..]].concat())?;
        let scale_count = match l.kind {
            "ConvolutionDepthWise" if l.params.int(8, 0)? % 100 == 2 => 1,
            "ConvolutionDepthWise" => groups,
            _ => outputs,
        };
        let shape = [&[outputs, inputs], &kernel[..]].concat();
        let (weight, bias, quantization) = l.layer_weights(&shape, l.params.flag(5)?, scale_count)?;
        Ok(Self { kernel, window, groups, weight, bias, quantization })
    }
}

fn image(l: &NcnnLayer) -> Result<ValueId> {
    l.input_with_dims(0, window::axis_count(l) + 1)
}

fn convolution(l: &NcnnLayer) -> Result<ValueId> {
    let from_blobs = l.params.flag(19)?;
    let fill = l.params.float(18, 0.0)?;
    // Parameter 17 says which kernel an old ncnnoptimize found fastest.
    l.params.ignore(&[17]);
    // Older converters leave the 1x1 convolutions that follow a global pool as they are.
    if l.kind == "Convolution" && !from_blobs && l.blob_dims(l.input(0)?)? == 1 && window::kernel(l)? == [1, 1] {
        window::of_convolution(l)?;
        let outputs = l.params.positive(0)?;
        let inputs = l.weights_per(6, &[outputs])?;
        return dense(l, l.input(0)?, [outputs, inputs], l.params.flag(5)?);
    }
    let ConvParams { kernel, mut window, groups, weight, bias, quantization } = ConvParams::read(l, from_blobs)?;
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
    let y = l.conv(quantization.of_input(l, x)?, weight, bias, window, groups)?;
    quantization.of_output(l, l.activate(y)?)
}

fn deconvolution(l: &NcnnLayer) -> Result<ValueId> {
    let from_blobs = l.params.flag(28)?;
    let ConvParams { kernel, window, groups, mut weight, bias, .. } = ConvParams::read(l, from_blobs)?;
    if !from_blobs {
        // Within each group the file has the output channels outermost, but the operator needs the input channels
        // there.
        let inputs = l.dim(weight, 1)?;
        let taps = l.literal(kernel.iter().map(|&size| size as i64).collect_small::<Vec<_>>());
        let grouped = l.reshape_to(weight, &[l.literal([groups as i64, -1]), inputs, taps])?;
        let shape = [l.mul(inputs, groups as i64)?, l.literal([-1]), taps];
        weight = l.reshape_to(l.move_axis(grouped, 1, 2)?, &shape)?;
    }
    let output_padding = window::per_axis(l, [18, 19, 20], 0, 0)?;
    let sizes = window::per_axis(l, if window.strides.len() == 3 { [25, 26, 27] } else { [20, 21, 21] }, 0, 0)?;
    // Automatic padding crops the output to the stated sizes, and does nothing if there are none.
    let automatic = !matches!(window.padding, Padding::Explicit(_));
    let own = if automatic { window::unpadded(&window) } else { window.clone() };
    let op = Op::ConvTranspose { window: own, groups, output_padding };
    let mut y = l.apply_optional(op, &[Some(image(l)?), Some(weight), bias])?;
    for (axis, &size) in (2..).zip(&sizes).filter(|_| automatic && !sizes.contains(&0)) {
        let excess = l.sub(l.dim(y, axis)?, size as i64)?;
        let [before, _] = window::split_same_padding(l, excess, &window.padding)?;
        y = l.slice(y, axis, before, l.add(before, size as i64)?)?;
    }
    l.activate(y)
}

/// im2col: turns `[C,H,W]` into `[C * taps, positions]`.
fn unfold(l: &NcnnLayer) -> Result<ValueId> {
    let kernel = window::kernel(l)?;
    let window = window::of_convolution(l)?;
    let x = window::pad(l, image(l)?, &kernel, &window, l.params.float(18, 0.0)?)?;
    l.unfold(x, &kernel, &window)
}

/// col2im, which sums where patches overlap. It is lowered to a transposed convolution with an identity kernel.
fn fold(l: &NcnnLayer) -> Result<ValueId> {
    let x = l.input_with_dims(0, 2)?;
    let kernel = window::kernel(l)?;
    let window = window::of_convolution(l)?;
    let sizes = window::per_axis(l, [20, 21, 21], 1, 0)?;
    let Padding::Explicit(_) = window.padding else { bail!(InvalidModel, "its pads are negative") };
    let taps = kernel[0] as i64 * kernel[1] as i64;
    let mut patches = vec![-1, taps];
    let mut output_padding = Vec::new();
    for axis in 0..2 {
        let slide = window.slide(axis, sizes[axis], kernel[axis], false)?;
        let padded_size = sizes[axis] as i64 + (slide.before + slide.after) as i64;
        let last_start = padded_size - dilated_size(&window, &kernel, axis);
        patches.push(slide.output as i64);
        output_padding.push(last_start as usize % slide.stride);
    }
    let indices = l.iota(taps)?;
    let identity = l.cast(l.equal(l.unsqueeze(indices, [1])?, indices)?, DType::F32)?;
    let weight = l.reshape(identity, [taps, 1, kernel[0] as i64, kernel[1] as i64])?;
    let y = l.apply(Op::ConvTranspose { window, groups: 1, output_padding }, &[l.reshape(x, patches)?, weight])?;
    let channels = l.div(l.dim(x, 1)?, taps)?;
    l.reshape_to(y, &[l.dim(x, 0)?, channels, l.shape_slice(y, 2, 4)?])
}
