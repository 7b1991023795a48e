//! Decodes the weights that MNN's converter and its quantiser have quantised.
//!
//! The codes are stored plainly, or as indices into a palette of the codes that occur, densely or sparsely. A weight is
//! `code * scale + offset`. Each scale serves an equal share of all weights, in their order.

use super::flatbuffer::FlatTable;
use super::node::MnnNode;
use super::weights::{StoredArray, StoredType};
use crate::collections::{CollectSmall, sort};
use crate::error::{Result, bail, ensure, error};
use crate::graph::ValueId;
use crate::tensor::{CodeLayout, Tensor};

// The values of the field `type`.
const DENSE: i64 = 1;
const SPARSE: i64 = 2;
const F16: i64 = 3;
const PLAIN: i64 = 4;

/// The sparse form stores a step of at most 255 before each code. Longer runs of zeros occur only at its end.
const MAX_SPARSE_GROWTH: usize = 1 << 11;

#[derive(Clone, Copy)]
pub struct QuantizedArray {
    form: i64,
    bytes: StoredArray,
    /// The scales, or if there is a `lowest_code`, pairs of that code's weight and a scale.
    parameters: StoredArray,
    lowest_code: Option<f32>,
    /// A factor for all parameters.
    factor: f32,
    has_wide_sizes: bool,
}

impl QuantizedArray {
    /// Reads the table `quanParameter`. Returns `None` if it is absent, or holds f16 weights.
    pub fn read(table: &FlatTable, external: &[u64]) -> Result<Option<Self>> {
        let form = table.int(2, 0)?;
        if !table.is_present() || form == F16 {
            return Ok(None);
        }
        let is_supported = [DENSE, SPARSE, PLAIN].contains(&form) && table.span(13, 4)?.bytes == 0;
        ensure!(is_supported, Unsupported, "weights that are packed in form {form}, or pruned, are not supported");
        let parameters = match table.byte(15, 0)? {
            0 => StoredArray::inline(table, 1, StoredType::F32)?,
            _ => StoredArray::of_halves(table, 14)?,
        };
        let stated_lowest = table.int(8, 0)?;
        let factor = table.float(4, 0.0)?;
        // Early converters wrote plain codes with neither of those fields.
        let is_early = form == PLAIN && stated_lowest == 0 && factor.abs() < 1e-6;
        let lowest_code = if stated_lowest == 0 { -128.0 } else { stated_lowest.min(0) as f32 };
        Ok(Some(Self {
            form,
            bytes: StoredArray::inline(table, 0, StoredType::U8)?.or_external(external, 0),
            parameters: parameters.or_external(external, 1),
            lowest_code: (is_early || table.int(9, 0)? != 0).then_some(lowest_code),
            factor: if is_early || table.flag(10)? { 1.0 } else { factor },
            has_wide_sizes: table.flag(11)?,
        }))
    }

    /// Returns the weights, in the shape that `shape_of` gives for their number. Its first axis has the channels.
    pub fn weights(self, n: &MnnNode, shape_of: &dyn Fn(usize) -> Result<Vec<usize>>) -> Result<ValueId> {
        let weights = n.scope.weights;
        let parameters = weights.tensor(self.parameters, &[self.parameters.count()])?;
        let parameters: Vec<_> = parameters.iter_f64().map(|number| number as f32).collect();
        let codes = weights.unpacked(self.bytes, &|bytes| self.unpack(bytes, &parameters).map(Tensor::vector))?;
        let shape = shape_of(codes.len())?;
        let (scales, zeros) = self.scales_and_zeros(&parameters);
        let fits = shape.iter().product::<usize>() == codes.len()
            && !codes.is_empty()
            && codes.len().is_multiple_of(scales.len());
        ensure!(fits, InvalidModel, "its {} weights do not fit its shape and its {} scales", codes.len(), scales.len());

        let block = codes.len() / scales.len();
        let row = codes.len() / shape[0];
        let count = scales.len();
        let scales = n.constant(Tensor::vector(scales));
        let zeros = zeros.map(|zeros| n.constant(Tensor::vector(zeros)));
        if block.is_multiple_of(row) {
            return n.dequantize_channels(n.constant(codes.reshape(shape)?), scales, zeros, 0, count);
        }
        let taps: usize = shape.iter().skip(2).product();
        if shape.len() > 1 && row.is_multiple_of(block) && block.is_multiple_of(taps) {
            let block = [&[1, block / taps], &shape[2..]].concat();
            let layout = CodeLayout { block, channel_axis: 0, has_nibbles: false };
            return n.dequantize(n.constant(codes.reshape(shape)?), scales, zeros, layout);
        }
        let layout = CodeLayout { block: vec![1, block], channel_axis: 0, has_nibbles: false };
        let weights = n.dequantize(n.constant(codes.reshape([count, block])?), scales, zeros, layout)?;
        n.reshape(weights, shape.iter().map(|&size| size as i64).collect_small::<Vec<_>>())
    }

    fn scales_and_zeros(self, parameters: &[f32]) -> (Vec<f32>, Option<Vec<f32>>) {
        let Some(lowest_code) = self.lowest_code else {
            return (parameters.iter().map(|scale| scale * self.factor).collect(), None);
        };
        let (scales, zeros) = parameters
            .as_chunks()
            .0
            .iter()
            .map(|&[lowest, scale]| {
                // Equal weights have the scale 0. One this small gives them back, whatever their codes.
                let scale = if scale.abs() > lowest.abs() * 1e-12 { scale } else { lowest * 1e-12 };
                (scale * self.factor, if scale == 0.0 { 0.0 } else { lowest_code - lowest / scale })
            })
            .unzip();
        (scales, Some(zeros))
    }

    fn unpack(self, bytes: &[u8], parameters: &[f32]) -> Result<Vec<i8>> {
        if self.form == PLAIN {
            return Ok(bytemuck::cast_slice(bytes).to_vec());
        }
        let mut reader = PackedReader(bytes);
        let mut shape = Vec::new();
        for _ in 0..reader.number(1)? {
            shape.push(reader.number(if self.has_wide_sizes { 4 } else { 2 })?);
        }
        let count = shape.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
        if self.form == DENSE {
            return Ok(reader.codes(count)?.0);
        }

        let fits = !shape.is_empty() && (1..=bytes.len().saturating_mul(MAX_SPARSE_GROWTH)).contains(&count);
        ensure!(fits, InvalidModel, "its {} bytes cannot hold {count} weights", bytes.len());
        let stored = reader.number(4)?;
        let step_bits = reader.number(1)?;
        let steps = reader.indices(stored, step_bits)?;
        let (stored_codes, bits) = reader.codes(stored)?;
        let mut codes = vec![0; count];
        if parameters.len() == 2 * shape[0] {
            // The weights that are left out have the code nearest to 0.
            for (row, &[lowest, scale]) in codes.chunks_mut(count / shape[0]).zip(parameters.as_chunks().0) {
                let steps = if scale > 1e-6 { (-lowest / scale).round() as i32 } else { 0 };
                row.fill(steps.wrapping_sub(1 << (bits - 1)) as i8);
            }
        }
        let mut position = 0;
        for (step, code) in steps.into_iter().zip(stored_codes) {
            position += usize::from(step);
            *codes.get_mut(position).ok_or_else(|| error!(InvalidModel, "a weight lies past the last of {count}"))? =
                code;
        }
        Ok(codes)
    }
}

/// The bytes that have not been read yet.
struct PackedReader<'a>(&'a [u8]);

impl<'a> PackedReader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| error!(InvalidModel, "its quantised weights are truncated"))
    }

    fn number(&mut self, bytes: usize) -> Result<usize> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Reads `count` numbers of `bits` each, which are packed from the highest bit of a byte.
    fn indices(&mut self, count: usize, bits: usize) -> Result<Vec<u8>> {
        ensure!((1..=8).contains(&bits), InvalidModel, "its quantised weights have numbers of {bits} bits");
        let bytes = self.take(count.saturating_mul(bits).div_ceil(8))?;
        let number = |index: usize| {
            let bit = index * bits;
            let pair = u16::from_be_bytes([bytes[bit / 8], bytes.get(bit / 8 + 1).copied().unwrap_or(0)]);
            (pair << (bit % 8) >> (16 - bits)) as u8
        };
        Ok((0..count).map(number).collect())
    }

    /// Reads a palette, and then `count` indices into it. Returns the codes, and the bits of an index.
    fn codes(&mut self, count: usize) -> Result<(Vec<i8>, usize)> {
        let size = match self.number(1)? {
            0 => 256,
            size => size,
        };
        let mut palette: Vec<i8> = bytemuck::cast_slice(self.take(size)?).to_vec();
        sort(&mut palette);
        let bits = size.next_power_of_two().ilog2().max(1) as usize;
        let indices = self.indices(count, bits)?;
        if let Some(index) = indices.iter().find(|&&index| usize::from(index) >= size) {
            bail!(InvalidModel, "its quantised weights use entry {index} of a palette of {size}");
        }
        Ok((indices.into_iter().map(|index| palette[usize::from(index)]).collect(), bits))
    }
}
