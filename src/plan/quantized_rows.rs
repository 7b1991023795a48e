//! The layout of quantised weights on a GPU. `shaders/include/quantized_rows.glsl` reads it.
//!
//! A row begins with its codes, the first in the lowest bits of a word. Its scales run backwards from its last word,
//! each followed by its zero point if the weights have any. A kernel then needs only the length of a row to find them.

use crate::error::Result;
use crate::tensor::{QuantizedFormat, QuantizedMatrix, QuantizedRow};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantizedRows {
    pub format: QuantizedFormat,
    /// The codes from one tap to the next: the channels, padded to whole vectors.
    tap_pitch: usize,
}

impl QuantizedRows {
    pub fn new(format: QuantizedFormat, vector_width: usize) -> Self {
        Self { format, tap_pitch: format.channels().next_multiple_of(vector_width) }
    }

    pub fn row_words(&self) -> usize {
        self.code_words() + self.format.parameter_words()
    }

    pub fn pack(&self, matrix: &QuantizedMatrix, words: &mut [i32]) {
        let format = &self.format;
        let mut row = format.empty_row();
        let mut padded = vec![0; format.taps * self.tap_pitch];
        for (index, words) in words.chunks_exact_mut(self.row_words()).enumerate() {
            matrix.read_row(index, &mut row);
            for (padded, tap) in padded.chunks_mut(self.tap_pitch).zip(row.codes.chunks(format.channels())) {
                padded[..tap.len()].copy_from_slice(tap);
            }
            for (word, codes) in words.iter_mut().zip(padded.chunks(format.codes_per_word())) {
                *word = format.pack_word(codes);
            }
            for block in 0..format.blocks() {
                words[self.scale_word(block)] = row.scales[block].to_bits() as i32;
                if format.has_zeros {
                    words[self.scale_word(block) - 1] = row.zeros[block].to_bits() as i32;
                }
            }
        }
    }

    /// Undoes [`Self::pack`].
    pub fn unpack(&self, words: &[i32]) -> Result<QuantizedMatrix> {
        let format = &self.format;
        let per_word = format.codes_per_word();
        QuantizedMatrix::from_rows(*format, &mut |index, row: &mut QuantizedRow| {
            let words = &words[index * self.row_words()..];
            for (tap, codes) in row.codes.chunks_mut(format.channels()).enumerate() {
                for (at, code) in (tap * self.tap_pitch..).zip(codes) {
                    *code = format.code(words[at >> per_word.ilog2()], at & (per_word - 1)) as i8;
                }
            }
            for block in 0..format.blocks() {
                row.scales[block] = f32::from_bits(words[self.scale_word(block)] as u32);
                if format.has_zeros {
                    row.zeros[block] = f32::from_bits(words[self.scale_word(block) - 1] as u32);
                }
            }
        })
    }

    fn code_words(&self) -> usize {
        (self.format.taps * self.tap_pitch).div_ceil(self.format.codes_per_word())
    }

    fn scale_word(&self, block: usize) -> usize {
        self.row_words() - 1 - block * (1 + usize::from(self.format.has_zeros))
    }
}
