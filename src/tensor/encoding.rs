//! The 16-bit float formats in which a constant can be stored: f16 and bf16.

use half::{bf16, f16};

use super::f16_convert::widen;

/// How the elements of an `F32` constant are stored. The bits of either kind are held in `f16`s.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Encoding {
    F16,
    BF16,
}

impl Encoding {
    /// Decodes `bits` into `values`, which has the same length.
    pub fn decode(self, bits: &[f16], values: &mut [f32]) {
        match self {
            Self::F16 => widen(bits, values),
            Self::BF16 => {
                for (value, bits) in values.iter_mut().zip(bits) {
                    *value = f32::from_bits(u32::from(bits.to_bits()) << 16);
                }
            }
        }
    }

    #[inline]
    pub fn decode_one(self, bits: f16) -> f32 {
        match self {
            Self::F16 => bits.to_f32(),
            Self::BF16 => bf16::from_bits(bits.to_bits()).to_f32(),
        }
    }

    /// Returns the bits of the nearest number that this encoding has.
    pub fn encode_one(self, value: f32) -> f16 {
        match self {
            Self::F16 => f16::from_f32(value),
            Self::BF16 => f16::from_bits(bf16::from_f32(value).to_bits()),
        }
    }
}
