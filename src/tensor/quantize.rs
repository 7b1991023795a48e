//! Makes quantised constants: from the codes and scales in a model's file, or by rounding floats.

use super::dense::Tensor;
use super::dtype::DType;
use super::layout::Layout;
use super::quantized::{QuantizedFormat, QuantizedMatrix, QuantizedRow};
use super::quantized_constant::{QuantizedElements, WeightRole, row_positions, row_stride};
use crate::error::Result;

/// The codes that share a scale when floats are rounded to 4 bits.
const INT4_BLOCK: usize = 32;

/// How a file lays out codes and their scales.
#[derive(Clone, Debug, PartialEq)]
pub struct CodeLayout {
    /// For each axis, how many positions share a scale. The last block of an axis may be short.
    pub block: Vec<usize>,
    /// The axis of a layer's output channels, or of a table's entries.
    pub channel_axis: usize,
    /// Each byte holds two unsigned codes of the last axis, the first in its lower half.
    pub has_nibbles: bool,
}

/// A file's quantised weights, which have passed the shape rule of `Dequantize`.
pub struct StoredCodes<'a> {
    layout: &'a CodeLayout,
    shape: Vec<usize>,
    bytes: &'a [u8],
    is_signed: bool,
    /// This and `zeros` have an entry for each block, in row-major order.
    scales: Vec<f32>,
    zeros: Option<Vec<f32>>,
    /// The strides of those entries.
    block_strides: Vec<usize>,
}

impl CodeLayout {
    /// The number of blocks along each axis of a tensor of `shape`.
    pub fn block_counts(&self, shape: &[usize]) -> Vec<usize> {
        shape.iter().zip(&self.block).map(|(&size, &block)| size.div_ceil(block)).collect()
    }
}

impl<'a> StoredCodes<'a> {
    pub fn new(layout: &'a CodeLayout, codes: &'a Tensor, scales: &Tensor, zeros: Option<&Tensor>) -> Result<Self> {
        let mut shape = codes.shape().to_vec();
        if let Some(last) = shape.last_mut().filter(|_| layout.has_nibbles) {
            *last *= 2;
        }
        let floats = |tensor: &Tensor| tensor.decoded()?.into_vec();
        Ok(Self {
            layout,
            block_strides: Layout::dense(&layout.block_counts(&shape)).strides,
            shape,
            bytes: codes.as_bytes(),
            is_signed: codes.dtype() == DType::I8,
            scales: floats(scales)?,
            zeros: zeros.map(floats).transpose()?,
        })
    }

    /// Writes all elements in row-major order.
    pub fn decode(&self, values: &mut [f32]) {
        for (index, value) in values.iter_mut().enumerate() {
            let block = self.block_of(index);
            *value = (self.code(index) as f32 - self.zero(block)) * self.scales[block];
        }
    }

    /// Returns these weights as a quantised constant, if a matrix can hold them in less memory than floats would take.
    pub fn to_constant(&self) -> Option<Tensor> {
        let role = if self.layout.channel_axis == 0 { WeightRole::Rows } else { WeightRole::Columns };
        let mut format = whole_row_format(&self.shape, role)?;
        let depth_axis = 1_usize.checked_sub(self.layout.channel_axis)?;
        let is_whole = |axis: usize| self.layout.block[axis] >= self.shape[axis];
        (2..self.shape.len()).all(is_whole).then_some(())?;
        if !is_whole(depth_axis) {
            let block = self.layout.block[depth_axis];
            (format.taps == 1 || format.channels().is_multiple_of(block)).then_some(())?;
            format.block = Some(block);
        }
        // Subtracting `offset` makes the codes signed.
        let (bits, offset) = match self.is_signed {
            true if self.bytes.iter().all(|&byte| (-8..8).contains(&(byte as i8))) => (4, 0),
            true => (8, 0),
            false if self.layout.has_nibbles || self.bytes.iter().all(|&byte| byte < 16) => (4, 8),
            false => (8, 128),
        };
        format.bits = bits;
        format.has_zeros = (0..self.scales.len()).any(|block| self.zero(block) != offset as f32);
        format.is_usable().then_some(())?;

        let is_transposed = role == WeightRole::Columns;
        let channel_axis = self.layout.channel_axis;
        let blocks_per_tap = format.blocks().div_ceil(format.taps);
        let mut fill = |index: usize, row: &mut QuantizedRow| {
            let (start, step) = row_stride(&format, is_transposed, index);
            for (tap, codes) in row.codes.chunks_mut(format.channels()).enumerate() {
                self.read_codes(start + tap, step, offset as u8, codes);
            }
            let first = index / self.layout.block[channel_axis] * self.block_strides[channel_axis];
            for number in 0..row.scales.len() {
                // Each tap of a convolution repeats the blocks of its channels.
                let block = first + number % blocks_per_tap * self.block_strides[depth_axis];
                row.scales[number] = self.scales[block];
                row.zeros[number] = self.zero(block) - offset as f32;
            }
        };
        let matrix = QuantizedMatrix::from_rows(format, &mut fill).ok()?;
        Some(Tensor::of_quantized(self.shape.clone(), QuantizedElements { matrix, is_transposed }))
    }

    /// Fills `out` with the codes from `start` on that lie `step` apart, less `offset`.
    fn read_codes(&self, start: usize, step: usize, offset: u8, out: &mut [i8]) {
        if self.layout.has_nibbles {
            for (index, code) in out.iter_mut().enumerate() {
                *code = (self.code(start + index * step) - i32::from(offset)) as i8;
            }
        } else {
            for (code, byte) in out.iter_mut().zip(self.bytes[start..].iter().step_by(step)) {
                *code = byte.wrapping_sub(offset) as i8;
            }
        }
    }

    #[inline]
    fn code(&self, index: usize) -> i32 {
        if self.layout.has_nibbles {
            i32::from(self.bytes[index / 2] >> (index % 2 * 4) & 15)
        } else if self.is_signed {
            (self.bytes[index] as i8).into()
        } else {
            self.bytes[index].into()
        }
    }

    fn zero(&self, block: usize) -> f32 {
        self.zeros.as_ref().map_or(0.0, |zeros| zeros[block])
    }

    fn block_of(&self, mut index: usize) -> usize {
        let mut block = 0;
        for axis in (0..self.shape.len()).rev() {
            block += index % self.shape[axis] / self.layout.block[axis] * self.block_strides[axis];
            index /= self.shape[axis];
        }
        block
    }
}

impl Tensor {
    /// Rounds float weights to `bits`: to 8 with a scale for each row, or to 4 with one for each block. Weights that
    /// cannot be cut into blocks get 8 bits. Returns `None` if the weights are not finite, or would not shrink.
    pub(crate) fn rounded_to(&self, bits: usize, role: WeightRole) -> Result<Option<Self>> {
        let Some(whole_rows) = whole_row_format(self.shape(), role) else { return Ok(None) };
        let blocks = QuantizedFormat { bits: 4, block: Some(INT4_BLOCK), ..whole_rows };
        let format = if bits == 4 && blocks.is_usable() { blocks } else { whole_rows };
        if !format.is_usable() || format.bytes() >= self.as_bytes().len() {
            return Ok(None);
        }
        let decoded = self.decoded()?;
        if !decoded.all_floats(f32::is_finite) {
            return Ok(None);
        }
        let weights = decoded.as_slice::<f32>()?;
        let is_transposed = role == WeightRole::Columns;
        let mut values = Vec::new();
        let mut fill = |index: usize, row: &mut QuantizedRow| {
            values.clear();
            row_positions(&format, is_transposed, index).for_each(|at| values.push(weights[at]));
            let blocks = values.chunks(format.block_len()).zip(row.codes.chunks_mut(format.block_len()));
            for ((values, codes), scale) in blocks.zip(&mut row.scales) {
                *scale = round_block(values, format.bits, codes);
            }
        };
        let matrix = QuantizedMatrix::from_rows(format, &mut fill)?;
        Ok(Some(Self::of_quantized(self.shape().to_vec(), QuantizedElements { matrix, is_transposed })))
    }
}

/// The 8-bit format for weights of `shape` with one scale in each row.
fn whole_row_format(shape: &[usize], role: WeightRole) -> Option<QuantizedFormat> {
    let (rows, channels, taps) = match (role, shape) {
        (WeightRole::Columns, &[depth, rows]) => (rows, depth, 1),
        (WeightRole::Rows, [rows, channels, kernel @ ..]) => (*rows, *channels, kernel.iter().product()),
        _ => return None,
    };
    Some(QuantizedFormat { rows, depth: channels * taps, taps, bits: 8, block: None, has_zeros: false })
}

/// Writes the codes of `values`, and returns their scale. The largest value gets the lowest code, which has no positive
/// twin, so the scale may be negative.
fn round_block(values: &[f32], bits: usize, codes: &mut [i8]) -> f32 {
    let lowest = -((1 << (bits - 1)) as f32);
    let largest =
        values.iter().fold(0.0_f32, |largest, &value| if value.abs() > largest.abs() { value } else { largest });
    let scale = largest / lowest;
    for (code, &value) in codes.iter_mut().zip(values) {
        // A block of zeros gives NaN here, which becomes the code 0.
        let steps = value / scale;
        *code = (steps + 0.5_f32.copysign(steps)).clamp(lowest, -lowest - 1.0) as i8;
    }
    scale
}

#[cfg(test)]
mod tests {
    use super::*;

    fn constant(shape: &[usize], block: &[usize], channel_axis: usize, modulus: usize) -> (Tensor, Vec<f32>) {
        let layout = CodeLayout { block: block.to_vec(), channel_axis, has_nibbles: false };
        let len = shape.iter().product();
        let codes = Tensor::new(shape, (0..len).map(|at| (at * 7 % modulus) as u8).collect()).unwrap();
        let blocks = layout.block_counts(shape).into_iter().product();
        let scales = Tensor::vector((0..blocks).map(|at| 0.5 + at as f32).collect());
        let zeros = Tensor::vector((0..blocks).map(|at| (at % 5) as f32).collect());
        let stored = StoredCodes::new(&layout, &codes, &scales, Some(&zeros)).unwrap();
        let mut expected = vec![0.0; len];
        stored.decode(&mut expected);
        (stored.to_constant().unwrap(), expected)
    }

    #[test]
    fn a_constant_has_the_elements_of_its_file_in_every_layout() {
        let cases: [(&[usize], &[usize], usize); 6] = [
            (&[33, 45], &[1, 45], 0),
            (&[45, 33], &[45, 1], 1),
            (&[33, 70], &[1, 32], 0),
            (&[70, 33], &[16, 1], 1),
            (&[20, 5, 3, 2], &[1, 5, 3, 2], 0),
            (&[20, 48, 3, 2], &[1, 16, 3, 2], 0),
        ];
        for (shape, block, channel_axis) in cases {
            for (modulus, bits) in [(16, 4), (251, 8)] {
                let (tensor, expected) = constant(shape, block, channel_axis, modulus);
                assert_eq!(tensor.quantized().unwrap().matrix.format.bits, bits);
                assert_eq!(tensor.decoded().unwrap().as_slice::<f32>().unwrap(), expected);
                assert!(tensor.iter_f64().eq(expected.iter().copied().map(f64::from)));
                let second_row = &expected[expected.len() / shape[0]..][..expected.len() / shape[0]];
                assert_eq!(tensor.rows(1..2).unwrap().decoded().unwrap().as_slice::<f32>().unwrap(), second_row);
            }
        }
    }

    #[test]
    fn only_a_matrix_with_one_scale_changes_its_role() {
        let (uniform, expected) = constant(&[33, 45], &[33, 45], 0, 251);
        let turned = uniform.in_role(WeightRole::Columns).unwrap();
        assert!(turned.quantized_as(WeightRole::Columns).is_some() && turned.quantized_as(WeightRole::Rows).is_none());
        assert_eq!(turned.decoded().unwrap().as_slice::<f32>().unwrap(), expected);
        assert!(constant(&[33, 45], &[1, 45], 0, 251).0.in_role(WeightRole::Columns).is_none());
    }

    #[test]
    fn rounding_moves_no_weight_by_more_than_a_step() {
        let values = Vec::from_iter((0..64 * 80).map(|at| if at < 80 { 0.0 } else { (at as f32 * 0.37).sin() }));
        let weights = Tensor::new([64, 80], values).unwrap();
        for role in [WeightRole::Rows, WeightRole::Columns] {
            for (bits, step) in [(8, 1.0 / 128.0), (4, 1.0 / 8.0)] {
                let rounded = weights.rounded_to(bits, role).unwrap().unwrap();
                assert_eq!(rounded.quantized_as(role).unwrap().format.bits, bits);
                assert!(rounded.iter_f64().zip(weights.iter_f64()).all(|(a, b)| (a - b).abs() <= step));
            }
        }
        let infinite = Tensor::new([64, 80], vec![f32::INFINITY; 64 * 80]).unwrap();
        assert!(infinite.rounded_to(8, WeightRole::Rows).unwrap().is_none());
    }
}
