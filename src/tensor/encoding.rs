//! Constants that stay as narrow as their file stores them.
//!
//! An encoded tensor has the type `F32`, but its elements cannot be borrowed as such. Whoever knows its [`Encoding`]
//! reads the stored bits, and anyone else decodes it. No caller of the library sees one.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::{DType, Tensor, widen};
use crate::error::{Result, error};

/// A smaller constant is decoded at once, since rewrites and shape rules may need its elements.
const LEAST_ENCODED: usize = 1 << 12;

/// How the elements of an `F32` constant are stored. The bits of either kind are held in `f16`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    F16,
    BF16,
}

impl Encoding {
    /// `values` is as long as `bits`.
    pub fn decode(self, bits: &[f16], values: &mut [f32]) {
        match self {
            Self::F16 => widen(bits, values),
            Self::BF16 => bytemuck::cast_slice::<f16, bf16>(bits).convert_to_f32_slice(values),
        }
    }

    #[inline]
    pub fn decode_one(self, bits: f16) -> f32 {
        match self {
            Self::F16 => bits.to_f32(),
            Self::BF16 => bf16::from_bits(bits.to_bits()).to_f32(),
        }
    }

    /// The bits of the nearest number that this encoding has.
    pub fn encode_one(self, value: f32) -> f16 {
        match self {
            Self::F16 => f16::from_f32(value),
            Self::BF16 => f16::from_bits(bf16::from_f32(value).to_bits()),
        }
    }
}

impl Tensor {
    /// The `F32` tensor that the bits of this `F16` one stand for.
    pub(crate) fn encoded_as(self, encoding: Encoding) -> Result<Self> {
        let encoded = Self { encoding: Some(encoding), ..self };
        if encoded.len() < LEAST_ENCODED { encoded.decoded() } else { Ok(encoded) }
    }

    pub(crate) fn encoding(&self) -> Option<Encoding> {
        self.encoding
    }

    /// The elements as they are stored: the bits of an encoded tensor as `F16`, and any other tensor as it is.
    pub(crate) fn stored(&self) -> Self {
        Self { encoding: None, ..self.clone() }
    }

    /// This tensor with elements that can be borrowed. Only an encoded one is copied.
    pub(crate) fn decoded(&self) -> Result<Self> {
        let Some(encoding) = self.encoding else { return Ok(self.clone()) };
        let no_room = |()| error!(OutOfMemory, "there is no room to decode {} elements", self.len());
        let stored = self.stored();
        let bits = stored.as_slice()?;
        let mut values = bytemuck::try_zeroed_vec(bits.len()).map_err(no_room)?;
        encoding.decode(bits, &mut values);
        Self::new(self.shape(), values)
    }

    /// Whether every element of a float tensor passes `test`.
    pub(crate) fn all_floats(&self, test: impl Fn(f32) -> bool) -> bool {
        match self.as_slice::<f32>() {
            Ok(values) => values.iter().all(|&value| test(value)),
            _ => self.dtype() == DType::F32 && !self.is_stripped() && self.iter_f64().all(|value| test(value as f32)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_constant_keeps_its_bits_and_reads_as_f32_through_every_view() {
        for encoding in [Encoding::F16, Encoding::BF16] {
            let values: Vec<_> = (0..LEAST_ENCODED).map(|at| (at % 251) as f32 / 4.0).collect();
            let bits = Tensor::vector(values.iter().map(|&value| encoding.encode_one(value)).collect());
            let encoded = bits.clone().encoded_as(encoding).unwrap();
            assert_eq!((encoded.dtype(), encoded.as_bytes().len()), (DType::F32, 2 * LEAST_ENCODED));
            assert!(encoded.as_slice::<f32>().is_err() && encoded.as_slice::<f16>().is_err());
            assert_eq!(encoded.stored(), bits);

            let row = encoded.reshape([LEAST_ENCODED / 4, 4]).unwrap().rows(1..2).unwrap();
            assert!(row.iter_f64().eq([1.0, 1.25, 1.5, 1.75]));
            assert_eq!(row.decoded().unwrap().as_slice::<f32>().unwrap(), &values[4..8]);
            assert_eq!(bits.rows(0..9).unwrap().encoded_as(encoding).unwrap().as_slice::<f32>().unwrap(), &values[..9]);
        }
    }
}
