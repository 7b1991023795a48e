//! Convolution, deconvolution and im2col. MNN's converter also writes every matmul with constant weights as a
//! convolution.

use super::lowering::Lowering::{Image, One};
use super::lowering::OperatorTable;
use crate::error::{Result, bail, ensure};
use crate::format::mnn::flatbuffer::FlatTable;
use crate::format::mnn::layout::MnnLayout;
use crate::format::mnn::node::{MnnNode, positive};
use crate::format::mnn::quantized_weights::QuantizedArray;
use crate::format::mnn::weights::{StoredArray, StoredType};
use crate::graph::{Op, Padding, Unary, ValueId, Window};

pub const OPERATORS: OperatorTable = &[
    ("Convolution", Image(convolution)),
    ("ConvolutionDepthwise", Image(convolution)),
    ("Deconvolution", Image(|n, x| n.at_rank_4(x, &|x| deconvolution(n, x)))),
    ("DeconvolutionDepthwise", Image(|n, x| n.at_rank_4(x, &|x| deconvolution(n, x)))),
    ("Im2Col", One(im2col)),
];

/// The parameters that all these operators share. A pair lists the height and then the width.
pub struct MnnConv {
    pub outputs: usize,
    /// The weights, unless they are `quantized`.
    floats: StoredArray,
    quantized: Option<QuantizedArray>,
    pub bias: StoredArray,
    kernel: [usize; 2],
    groups: usize,
    window: Window,
    pub activation: Option<Unary>,
}

pub fn is_convolution(kind: &str) -> bool {
    OPERATORS.iter().any(|&(name, _)| name == kind)
}

impl MnnConv {
    pub fn read(kind: &str, params: &FlatTable) -> Result<Self> {
        let common = params.table(0)?;
        let packed = params.table(3)?;
        let external = params.longs(6)?;
        let pair = |slot, what| -> Result<_> {
            let height = positive(common.int(slot + 1, 1)?, what)?;
            let width = positive(common.int(slot, 1)?, what)?;
            Ok([height, width])
        };
        let pad_x = common.int(0, 0)? as isize;
        let pad_y = common.int(1, 0)? as isize;
        let padding = match (common.byte(8, 0)?, &common.ints(14)?[..]) {
            (0, []) => Padding::Explicit(vec![(pad_y, pad_y), (pad_x, pad_x)]),
            (0, &[top, left, bottom, right]) => {
                Padding::Explicit(vec![(top as isize, bottom as isize), (left as isize, right as isize)])
            }
            (1, _) => Padding::Explicit(vec![(0, 0); 2]),
            (2, _) => Padding::SameUpper,
            (mode, pads) => bail!(InvalidModel, "padding of mode {mode} has {} numbers", pads.len()),
        };
        let strides = pair(4, "a stride")?;
        let dilations = pair(6, "a dilation")?;
        // Quantised weights lie where f16 ones do, so this array also tells whether there are any of those.
        let weights = match packed.is_present() {
            true => StoredArray::inline(&packed, 0, StoredType::F16)?,
            false => StoredArray::inline(params, 1, StoredType::F32)?,
        };
        // In the `.weight` file, packed weights are followed by an array of scales, which is empty for f16.
        let bias_part = if packed.is_present() { 2 } else { 1 };
        let outputs = common.int(10, 0)?.max(0);
        let groups = if kind.ends_with("Depthwise") && outputs > 0 { outputs } else { common.int(9, 1)? };
        let clip = common.flag(13)?.then_some(Unary::Clip { min: 0.0, max: 6.0 });
        Ok(Self {
            outputs: outputs as usize,
            floats: weights.or_external(&external, 0),
            quantized: QuantizedArray::read(&packed, &external)?,
            bias: StoredArray::inline(params, 2, StoredType::F32)?.or_external(&external, bias_part),
            kernel: pair(2, "a kernel's side")?,
            groups: positive(groups, "the number of groups")?,
            window: Window { strides: strides.into(), dilations: dilations.into(), padding },
            activation: clip.or(common.flag(12)?.then_some(Unary::Relu)),
        })
    }

    /// Returns true for an unpadded, ungrouped 1x1 convolution with stored weights, which is a matmul at each pixel.
    pub fn is_matmul(&self) -> bool {
        let is_padded = matches!(&self.window.padding, Padding::Explicit(pads) if *pads != [(0, 0); 2]);
        self.kernel == [1, 1] && self.groups == 1 && !is_padded && self.outputs > 0 && self.has_weights()
    }

    /// Returns the weights of a matmul, as `[inputs, outputs]`.
    pub fn matrix(&self, n: &MnnNode) -> Result<ValueId> {
        let shape = |count: usize| [self.outputs, count / self.outputs];
        match self.quantized {
            Some(quantized) => n.transpose(quantized.weights(n, &|count| Ok(shape(count).into()))?, [1, 0]),
            None => Ok(n.constant(n.scope.weights.transposed(self.floats, shape(self.floats.count()))?)),
        }
    }

    /// Returns the weights, which have `channels` along `axis`, 0 or 1. The parameters do not state the size of the other
    /// of those axes.
    fn filters(&self, n: &MnnNode, axis: usize, channels: usize) -> Result<ValueId> {
        ensure!(self.has_weights(), InvalidModel, "the file does not hold its weights");
        let [height, width] = self.kernel;
        let shape = |count: usize| {
            let mut shape =
                vec![count / height / width / positive(channels as i64, "the number of outputs")?, height, width];
            shape.insert(axis, channels);
            Ok(shape)
        };
        match self.quantized {
            Some(quantized) => quantized.weights(n, &shape),
            None => n.weight(self.floats, &shape(self.floats.count())?),
        }
    }

    /// MNN's benchmark models come without weights.
    fn has_weights(&self) -> bool {
        self.floats.count() > 0
    }

    fn bias(&self, n: &MnnNode, given: Option<ValueId>) -> Result<Option<ValueId>> {
        let own = || (self.bias.count() > 0).then(|| n.weight(self.bias, &[self.bias.count()])).transpose();
        given.map_or_else(own, |bias| n.as_vector(bias).map(Some))
    }

    fn activate(&self, n: &MnnNode, x: ValueId) -> Result<ValueId> {
        self.activation.map_or(Ok(x), |function| n.unary(function, x))
    }
}

fn convolution(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let layer = MnnConv::read(n.operator.kind, &n.params)?;
    let given = n.optional(1);
    let bias = layer.bias(n, n.optional(2))?;
    if let Some(source) = n.source_of_1x1_images(x).filter(|_| given.is_none() && layer.is_matmul()) {
        let matrix = layer.matrix(n)?;
        let inputs = n.required_size(matrix, 0)?;
        ensure!(n.known_size(x, 1).is_none_or(|size| size == inputs), InvalidModel, "its weights do not fit its input");
        let operands = [Some(rows(n, source, inputs as i64)?), Some(matrix), bias];
        let y = n.apply_optional(Op::MatMul { activation: None }, &operands)?;
        return n.reshape(layer.activate(n, y)?, [-1, layer.outputs as i64, 1, 1]);
    }
    let weight = given.map_or_else(|| layer.filters(n, 0, layer.outputs), |weight| as_plane(n, weight))?;
    n.at_rank_4(x, &|x| layer.activate(n, n.conv(x, weight, bias, layer.window.clone(), layer.groups)?))
}

/// Gives a row for each channel and tap, and a column for each sample and position. The converter builds 3D
/// convolutions from this operator.
fn im2col(n: &MnnNode) -> Result<ValueId> {
    let MnnConv { kernel, window, .. } = MnnConv::read(n.operator.kind, &n.params)?;
    let mut x = n.input_with_layout(0)?.to_layout(MnnLayout::Nchw, n)?;
    let Padding::Explicit(pads) = &window.padding else { bail!(Unsupported, "its pads must be stated") };
    for (axis, &(before, after)) in (2..).zip(pads) {
        x = n.pad_axis(x, axis, [before, after].map(|pad| n.literal([pad as i64])), 0.0)?;
    }
    n.flatten(n.transpose(n.unfold(x, &kernel, &window)?, [1, 0, 2])?, 1)
}

/// Turns the weights of a 1D convolution into those of a 2D convolution that is one column wide.
fn as_plane(n: &MnnNode, weight: ValueId) -> Result<ValueId> {
    if n.rank(weight)? == 3 { n.unsqueeze(weight, [3]) } else { Ok(weight) }
}

/// Reshapes `x` to a last axis of `width`, and keeps as many of its leading axes as possible.
fn rows(n: &MnnNode, x: ValueId, width: i64) -> Result<ValueId> {
    let dims = n.dims(x).unwrap_or_default();
    let mut product = Some(1_i64);
    for (axis, dim) in dims.iter().enumerate().skip(1).rev() {
        product = product.zip(dim.value()).and_then(|(a, b)| a.checked_mul(b));
        if product == Some(width) {
            return if axis + 1 == dims.len() { Ok(x) } else { n.reshape(x, [vec![0; axis], vec![width]].concat()) };
        }
    }
    n.reshape(x, [-1, width])
}

fn deconvolution(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let mut layer = MnnConv::read(n.operator.kind, &n.params)?;
    let common = n.params.table(0)?;
    let operands = n.input_count() - usize::from(common.flag(16)?);
    let shape = common.flag(16)?.then(|| n.sizes(operands)).transpose()?;
    let given = |index| (index < operands).then(|| n.optional(index)).flatten();
    let own = || layer.filters(n, 1, layer.outputs / layer.groups);
    let weight = given(1).map_or_else(own, |weight| as_plane(n, weight))?;
    let bias = layer.bias(n, given(2))?;

    let Window { strides, dilations, padding } = &mut layer.window;
    let is_same = *padding == Padding::SameUpper;
    let centred = |axis: usize| {
        let kernel = layer.kernel[axis] as isize;
        let stride = strides[axis] as isize;
        let before = (kernel - stride) / 2;
        (before, (kernel - 1) * dilations[axis] as isize + 1 - stride - before)
    };
    let pads = if let Padding::Explicit(pads) = padding { pads.clone() } else { vec![centred(0), centred(1)] };
    *padding = Padding::Explicit(if shape.is_some() { vec![(0, 0); 2] } else { pads.clone() });
    let output_padding = match common.ints(15)?[..] {
        [rows @ (0..), columns @ (0..)] if !is_same && shape.is_none() => vec![rows as usize, columns as usize],
        [] | [(0..), (0..)] => vec![0; 2],
        _ => bail!(InvalidModel, "its output padding must be two sizes"),
    };
    let op = Op::ConvTranspose { window: layer.window.clone(), groups: layer.groups, output_padding };
    let Some(shape) = shape else { return layer.activate(n, n.apply_optional(op, &[Some(x), Some(weight), bias])?) };

    // TensorFlow states the result's shape, as `NHWC`.
    let mut result = n.apply(op, &[x, weight])?;
    for (axis, (stated, _)) in (2..).zip(pads) {
        let excess = n.sub(n.dim(result, axis)?, n.gather(shape, 0, [axis - 1])?)?;
        let before = if is_same { n.div(excess, 2)? } else { n.literal([stated as i64]) };
        result = n.pad_axis(result, axis, [n.sub(0, before)?, n.sub(before, excess)?], 0.0)?;
    }
    layer.activate(n, n.add_optional(result, bias.map(|bias| n.align_to_axis(bias, x, 1)).transpose()?)?)
}
