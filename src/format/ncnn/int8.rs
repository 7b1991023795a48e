//! Reads the weights and scales of layers that `ncnn2int8` has quantised.
//!
//! ncnn's scales multiply a number to give its code, and its codes run from -127 to 127 with no zero point.

use super::layer::NcnnLayer;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::graph::{Quantization, Reduction, Unary, ValueId};
use crate::tensor::{CodeLayout, DType, Tensor};

const HIGHEST_CODE: i64 = 127;
/// A layer whose int8 parameter is above this quantises its result too.
const REQUANTIZES: i64 = 100;
/// From this value on, the parameter of a `Gemm` or an attention describes weights that are quantised in blocks.
const FIRST_BLOCK_TERM: i64 = 400;

/// The quantisations of a layer's input and result. A float layer has neither.
#[derive(Clone, Copy, Default)]
pub struct LayerQuantization {
    input: Option<Quantization>,
    output: Option<Quantization>,
}

/// Weights that are quantised in blocks along each row.
#[derive(Clone, Copy)]
pub struct BlockFormat {
    bits: usize,
    block: usize,
    /// A factor for each input channel follows the scales.
    pub scales_input: bool,
}

impl LayerQuantization {
    pub fn of_input(self, l: &NcnnLayer, x: ValueId) -> Result<ValueId> {
        self.input.map_or(Ok(x), |quantization| l.quantize(quantization, x))
    }

    pub fn of_output(self, l: &NcnnLayer, y: ValueId) -> Result<ValueId> {
        self.output.map_or(Ok(y), |quantization| l.quantize(quantization, y))
    }
}

impl NcnnLayer<'_> {
    /// Reads the weights of a convolution or an `InnerProduct`, its bias if `has_bias`, and the scales that parameter 8
    /// asks for. The weights have `scale_count` scales along their first axis.
    pub fn layer_weights(
        &self,
        shape: &[usize],
        has_bias: bool,
        scale_count: usize,
    ) -> Result<(ValueId, Option<ValueId>, LayerQuantization)> {
        let term = self.params.int(8, 0)?;
        let stored = self.weights_or_codes(shape, term != 0)?;
        let bias = has_bias.then(|| self.raw_weights(&shape[..1])).transpose()?;
        if term == 0 {
            return Ok((stored, bias, LayerQuantization::default()));
        }
        let weights = self.with_next_scales(stored, 0, scale_count)?;
        let input = Some(self.next_quantization()?);
        let requantizes = term > REQUANTIZES && self.kind != "InnerProduct";
        let output = requantizes.then(|| self.next_quantization()).transpose()?;
        Ok((weights, bias, LayerQuantization { input, output }))
    }

    /// Reads `count` scales, each for an equal share of `channel_axis`, and returns the numbers that `stored` stands
    /// for. Float weights are rounded first, as ncnn rounds them.
    pub fn with_next_scales(&self, stored: ValueId, channel_axis: usize, count: usize) -> Result<ValueId> {
        let scales = self.raw_floats(count)?;
        let mut codes = stored;
        if self.dtype(stored) == DType::F32 {
            let channels = self.required_size(stored, channel_axis as i64)?;
            let repeated = (0..channels).map(|channel| scales[channel * count / channels]).collect_small::<Vec<_>>();
            let factors = self.align_to_axis(self.constant(Tensor::vector(repeated)), stored, channel_axis as i64)?;
            codes = self.cast(self.round_to_codes(self.mul(stored, factors)?)?, DType::I8)?;
        }
        self.dequantize_channels(codes, self.steps(scales), None, channel_axis, count)
    }

    /// Quantises `x` with the scale that its largest magnitude along `axes` gives.
    pub fn quantize_over(&self, x: ValueId, axes: Vec<i64>) -> Result<ValueId> {
        let largest = self.reduce(Reduction::Max, self.abs(x)?, axes, true)?;
        let scale = self.select(self.equal(largest, 0.0)?, 1.0, self.div(HIGHEST_CODE as f32, largest)?)?;
        self.div(self.round_to_codes(self.mul(x, scale)?)?, scale)
    }

    /// Returns the format that parameter 18 describes, if it is one in blocks. Its digits are the bits, whether the input
    /// is scaled, and the size of a block.
    pub fn block_format(&self) -> Result<Option<BlockFormat>> {
        let term = self.params.int(18, 0)?;
        if term < FIRST_BLOCK_TERM {
            return Ok(None);
        }
        let [bits, scales_input, size] = [term / 100, term / 10 % 10, term % 10];
        ensure!([4, 6, 8].contains(&bits) && scales_input <= 1 && size <= 2, Unsupported, "18={term} is not supported");
        Ok(Some(BlockFormat { bits: bits as usize, block: 32 << size, scales_input: scales_input == 1 }))
    }

    /// Reads the codes of a matrix in `format`. Each row's are packed into bytes from the lowest bit.
    pub fn block_codes(&self, format: BlockFormat, [rows, depth]: [usize; 2]) -> Result<ValueId> {
        let row_bytes = (depth * format.bits).div_ceil(8);
        let packed = self.raw_bytes(&[rows, row_bytes])?;
        let code = |row: &[u8], k: usize| {
            let bit = k * format.bits;
            let pair = u16::from_le_bytes([row[bit / 8], row.get(bit / 8 + 1).copied().unwrap_or(0)]);
            ((pair >> (bit % 8) << (8 - format.bits)) as i8) >> (8 - format.bits)
        };
        let codes = packed.chunks(row_bytes).flat_map(|row| (0..depth).map(move |k| code(row, k)));
        Ok(self.constant(Tensor::new([rows, depth], codes.collect())?))
    }

    /// Reads the scales of a matrix of `codes` in `format`, and returns its numbers.
    pub fn with_next_block_scales(&self, format: BlockFormat, codes: ValueId) -> Result<ValueId> {
        let blocks = self.required_size(codes, 0)? * self.required_size(codes, 1)?.div_ceil(format.block);
        let layout = CodeLayout { block: vec![1, format.block], channel_axis: 0, has_nibbles: false };
        self.dequantize(codes, self.steps(self.raw_floats(blocks)?), None, layout)
    }

    /// Prepares `x` for weights in `format`, whose rows have `depth` codes. With 8 bits, each block of `x` is quantised
    /// too.
    pub fn block_input(
        &self,
        format: BlockFormat,
        x: ValueId,
        scales: Option<ValueId>,
        depth: usize,
    ) -> Result<ValueId> {
        let x = scales.map_or(Ok(x), |scales| self.mul(x, scales))?;
        if format.bits < 8 {
            return Ok(x);
        }
        let padded = depth.next_multiple_of(format.block) as i64;
        let rows = vec![0; self.rank(x)? - 1];
        let x = self.pad_axis(x, -1, [self.literal([0]), self.literal([padded - depth as i64])], 0.0)?;
        let blocks = self.reshape(x, [&rows[..], &[-1, format.block as i64]].concat())?;
        let joined = self.reshape(self.quantize_over(blocks, vec![-1])?, [&rows[..], &[padded]].concat())?;
        self.slice(joined, -1, [0], [depth as i64])
    }

    fn next_quantization(&self) -> Result<Quantization> {
        let scale = self.raw_floats(1)?[0];
        let quantization = Quantization::new(scale.recip(), 0, [-HIGHEST_CODE, HIGHEST_CODE]);
        quantization.ok_or_else(|| error!(InvalidModel, "it quantises a blob with the scale {scale}"))
    }

    fn round_to_codes(&self, steps: ValueId) -> Result<ValueId> {
        let limit = HIGHEST_CODE as f32;
        self.unary(Unary::Clip { min: -limit, max: limit }, self.unary(Unary::Round, steps)?)
    }

    /// The size of one step for each of ncnn's `scales`. A channel of zeros has the scale 0 or infinity.
    fn steps(&self, scales: Vec<f32>) -> ValueId {
        let step = |scale: f32| if scale == 0.0 { 0.0 } else { scale.recip() };
        self.constant(Tensor::vector(scales.into_iter().map(step).collect_small()))
    }
}
