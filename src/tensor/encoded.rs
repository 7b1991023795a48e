//! Encoded tensors: constants that stay as narrow as their file stores them.
//!
//! An encoded tensor has the type `F32`, but its elements cannot be borrowed as such. It holds 16-bit floats
//! in some [`Encoding`], or is quantised. Code that knows the form reads it as it is, and any other code decodes the
//! tensor. No caller of the library sees an encoded tensor.

use super::dense::Tensor;
use super::dtype::{DType, Data};
use super::encoding::Encoding;
use super::quantized::QuantizedMatrix;
use super::quantized_constant::{QuantizedElements, WeightRole};
use crate::error::{Error, Result, error};

/// A smaller constant is decoded at once, since rewrites and shape rules may need its elements.
const MIN_ENCODED_ELEMENTS: usize = 1 << 12;

impl Tensor {
    /// Returns the `F32` tensor that the bits of this `F16` tensor stand for.
    pub(crate) fn encoded_as(self, encoding: Encoding) -> Result<Self> {
        let encoded = Self { encoding: Some(encoding), ..self };
        if encoded.len() < MIN_ENCODED_ELEMENTS { encoded.decoded() } else { Ok(encoded) }
    }

    pub(crate) fn encoding(&self) -> Option<Encoding> {
        self.encoding
    }

    /// Returns the elements as they are stored: the bits of an encoded tensor as `F16`, and any other tensor as it is.
    pub(crate) fn stored(&self) -> Self {
        Self { encoding: None, ..self.clone() }
    }

    pub(crate) fn of_quantized(shape: Vec<usize>, elements: QuantizedElements) -> Self {
        Self::unchecked(shape, Data::Quantized(Box::new(elements)))
    }

    /// Returns the elements of a quantised constant, unless this tensor is only some of its rows.
    pub(crate) fn quantized(&self) -> Option<&QuantizedElements> {
        let Data::Quantized(elements) = &*self.data else { return None };
        let format = &elements.matrix.format;
        (self.len() == format.rows * format.depth).then_some(elements)
    }

    /// Returns the matrix of a quantised constant, if kernels can read it in `role`.
    pub(crate) fn quantized_as(&self, role: WeightRole) -> Option<&QuantizedMatrix> {
        self.quantized().filter(|elements| elements.suits(role, self.shape())).map(|elements| &elements.matrix)
    }

    /// Returns the same quantised elements, rearranged for `role`. That works only for a matrix with one scale.
    pub(crate) fn in_role(&self, role: WeightRole) -> Option<Self> {
        let elements = self.quantized()?;
        let other_role = if role == WeightRole::Rows { WeightRole::Columns } else { WeightRole::Rows };
        (self.shape().len() == 2 && elements.suits(other_role, self.shape())).then_some(())?;
        let turned =
            QuantizedElements { matrix: elements.matrix.transposed()?, is_transposed: !elements.is_transposed };
        Some(Self::of_quantized(self.shape().to_vec(), turned))
    }

    /// Returns a tensor whose elements can be borrowed. Only an encoded tensor is copied.
    pub(crate) fn decoded(&self) -> Result<Self> {
        if !self.is_encoded() {
            return Ok(self.clone());
        }
        if self.is_stripped() {
            return Err(Error::stripped_constant());
        }
        let no_room = |()| error!(OutOfMemory, "there is no room to decode {} elements", self.len());
        let mut values = bytemuck::try_zeroed_vec(self.len()).map_err(no_room)?;
        match (self.encoding, self.quantized()) {
            (Some(encoding), _) => encoding.decode(self.stored().as_slice()?, &mut values),
            (None, Some(elements)) => elements.decode(&mut values),
            (None, None) => values.iter_mut().zip(self.iter_f64()).for_each(|(value, own)| *value = own as f32),
        }
        Self::new(self.shape(), values)
    }

    /// Returns true if every element of a float tensor passes `test`.
    pub(crate) fn all_floats(&self, test: impl Fn(f32) -> bool) -> bool {
        match self.as_slice::<f32>() {
            Ok(values) => values.iter().all(|&value| test(value)),
            _ => self.dtype() == DType::F32 && !self.is_stripped() && self.iter_f64().all(|value| test(value as f32)),
        }
    }
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;

    #[test]
    fn a_large_constant_keeps_its_bits_and_reads_as_f32_through_every_view() {
        for encoding in [Encoding::F16, Encoding::BF16] {
            let values: Vec<_> = (0..MIN_ENCODED_ELEMENTS).map(|at| (at % 251) as f32 / 4.0).collect();
            let bits = Tensor::vector(values.iter().map(|&value| encoding.encode_one(value)).collect());
            let encoded = bits.clone().encoded_as(encoding).unwrap();
            assert_eq!((encoded.dtype(), encoded.as_bytes().len()), (DType::F32, 2 * MIN_ENCODED_ELEMENTS));
            assert!(encoded.as_slice::<f32>().is_err() && encoded.as_slice::<f16>().is_err());
            assert_eq!(encoded.stored(), bits);

            let row = encoded.reshape([MIN_ENCODED_ELEMENTS / 4, 4]).unwrap().rows(1..2).unwrap();
            assert!(row.iter_f64().eq([1.0, 1.25, 1.5, 1.75]));
            assert_eq!(row.decoded().unwrap().as_slice::<f32>().unwrap(), &values[4..8]);
            assert_eq!(bits.rows(0..9).unwrap().encoded_as(encoding).unwrap().as_slice::<f32>().unwrap(), &values[..9]);
        }
    }
}
