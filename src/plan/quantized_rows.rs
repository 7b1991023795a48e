//! The layouts of quantised weights on a GPU. A word holds several codes, the first in its lowest bits.

use super::mma_layout::{MmaLayout, PanelOrder};
use super::view::Storage;
use crate::error::Result;
use crate::tensor::{QuantizedFormat, QuantizedMatrix, QuantizedRow};

/// Integer kernels load this many 8-bit codes at once, so each row of codes starts at a multiple of it.
pub const CODE_VECTOR_WIDTH: usize = 16;
/// Each table after the codes is padded to a multiple of this many rows.
const TABLE_ALIGNMENT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CodeOrder {
    /// For the kernels that unpack weights to floats, with `quantized_rows.glsl`. A row begins with its codes. Its scales
    /// run backwards from its last word, each followed by its zero point if the weights have any. A kernel then needs only
    /// the length of a row to find them.
    WithScales,
    /// For the integer shaders. The codes of all rows come first. Three tables follow, with a word for each row: the
    /// scales, the sums of the codes, and the zero points.
    RowMajor,
    /// For the Hopper tier's integer matmul. The codes are in panels, and the same tables follow.
    Swizzled,
    /// For the state's weights in `recurrent.comp`. Each direction has a word `[k, unit]` with a byte for every gate. Then
    /// come four scales for each unit, and four zero points.
    ByUnit { gates: usize },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantizedRows {
    pub format: QuantizedFormat,
    pub order: CodeOrder,
    /// The codes from one tap to the next: the channels, padded to whole vectors.
    tap_pitch: usize,
}

impl QuantizedRows {
    pub fn with_scales(format: QuantizedFormat, vector_width: usize) -> Self {
        Self { format, order: CodeOrder::WithScales, tap_pitch: format.channels().next_multiple_of(vector_width) }
    }

    /// `format` must have 8 bits, and one scale for each row.
    pub fn for_integer_kernels(format: QuantizedFormat, order: CodeOrder) -> Self {
        Self { order, ..Self::with_scales(format, CODE_VECTOR_WIDTH) }
    }

    /// `format` must have one scale for each row, and an even number of hidden units as its depth.
    pub fn by_unit(format: QuantizedFormat, gates: usize) -> Self {
        Self { format, order: CodeOrder::ByUnit { gates }, tap_pitch: format.depth }
    }

    /// The words from one row's codes to the next row's, before any swizzle.
    pub fn row_words(&self) -> usize {
        self.code_words() + if self.order == CodeOrder::WithScales { self.format.parameter_words() } else { 0 }
    }

    pub fn words(&self) -> usize {
        match self.order {
            CodeOrder::WithScales => self.format.rows * self.row_words(),
            CodeOrder::RowMajor | CodeOrder::Swizzled => self.table_word(3, 0),
            CodeOrder::ByUnit { gates } => self.unit_of(self.format.rows, gates).direction_start,
        }
    }

    /// `words` must be zeros.
    pub fn pack(&self, matrix: &QuantizedMatrix, words: &mut [u32]) {
        let format = &self.format;
        let mut row = format.empty_row();
        let mut padded = vec![0; format.taps * self.tap_pitch];
        for index in 0..format.rows {
            matrix.read_row(index, &mut row);
            if let CodeOrder::ByUnit { gates } = self.order {
                let place = self.unit_of(index, gates);
                for (k, code) in row.codes.iter().enumerate() {
                    words[place.code_word(k)] |= u32::from(code.cast_unsigned()) << (8 * place.gate);
                }
            } else {
                for (padded, tap) in padded.chunks_mut(self.tap_pitch).zip(row.codes.chunks(format.channels())) {
                    padded[..tap.len()].copy_from_slice(tap);
                }
                let code_words = &mut words[index * self.row_words()..];
                for (word, codes) in code_words.iter_mut().zip(padded.chunks(format.codes_per_word())) {
                    *word = format.pack_word(codes).cast_unsigned();
                }
            }
            for block in 0..format.blocks() {
                words[self.scale_word(index, block)] = row.scales[block].to_bits();
                if format.has_zeros {
                    words[self.zero_word(index, block)] = row.zeros[block].to_bits();
                }
            }
            if matches!(self.order, CodeOrder::RowMajor | CodeOrder::Swizzled) {
                let sum: i32 = row.codes.iter().copied().map(i32::from).sum();
                words[self.table_word(1, index)] = sum.cast_unsigned();
            }
        }
        if let Some(panels) = self.panels() {
            panels.pack(words);
        }
    }

    /// Undoes [`Self::pack`], using `words` as scratch.
    pub fn unpack(&self, words: &mut [u32]) -> Result<QuantizedMatrix> {
        if let Some(panels) = self.panels() {
            panels.unpack(words);
        }
        let format = &self.format;
        let per_word = format.codes_per_word();
        QuantizedMatrix::from_rows(*format, &mut |index, row: &mut QuantizedRow| {
            if let CodeOrder::ByUnit { gates } = self.order {
                let place = self.unit_of(index, gates);
                for (k, code) in row.codes.iter_mut().enumerate() {
                    *code = (words[place.code_word(k)] >> (8 * place.gate)) as i8;
                }
            } else {
                let code_words = &words[index * self.row_words()..];
                for (tap, codes) in row.codes.chunks_mut(format.channels()).enumerate() {
                    for (at, code) in (tap * self.tap_pitch..).zip(codes) {
                        let word = code_words[at >> per_word.ilog2()].cast_signed();
                        *code = format.code(word, at & (per_word - 1)) as i8;
                    }
                }
            }
            for block in 0..format.blocks() {
                row.scales[block] = f32::from_bits(words[self.scale_word(index, block)]);
                if format.has_zeros {
                    row.zeros[block] = f32::from_bits(words[self.zero_word(index, block)]);
                }
            }
        })
    }

    fn code_words(&self) -> usize {
        (self.format.taps * self.tap_pitch).div_ceil(self.format.codes_per_word())
    }

    /// Two codes take the place of one f16 element.
    fn panels(&self) -> Option<MmaLayout> {
        let order = PanelOrder::Swizzled(Storage::F16);
        let layout = MmaLayout { batches: 1, n: self.format.rows, k: 2 * self.code_words(), order };
        (self.order == CodeOrder::Swizzled).then_some(layout)
    }

    fn table_word(&self, table: usize, row: usize) -> usize {
        let rows = self.format.rows;
        let codes = self.panels().map_or(rows * self.code_words(), |panels| panels.elements() / 2);
        codes + table * rows.next_multiple_of(TABLE_ALIGNMENT) + row
    }

    fn scale_word(&self, row: usize, block: usize) -> usize {
        match self.order {
            CodeOrder::WithScales => {
                (row + 1) * self.row_words() - 1 - block * (1 + usize::from(self.format.has_zeros))
            }
            CodeOrder::RowMajor | CodeOrder::Swizzled => self.table_word(0, row),
            CodeOrder::ByUnit { gates } => self.unit_of(row, gates).parameter_word(0),
        }
    }

    fn zero_word(&self, row: usize, block: usize) -> usize {
        match self.order {
            CodeOrder::WithScales => self.scale_word(row, block) - 1,
            CodeOrder::RowMajor | CodeOrder::Swizzled => self.table_word(2, row),
            CodeOrder::ByUnit { gates } => self.unit_of(row, gates).parameter_word(1),
        }
    }

    fn unit_of(&self, row: usize, gates: usize) -> UnitPlace {
        let hidden = self.format.depth;
        let direction_start = row / hidden / gates * hidden * (hidden + 8);
        UnitPlace { hidden, direction_start, gate: row / hidden % gates, unit: row % hidden }
    }
}

/// Where one row lies in [`CodeOrder::ByUnit`].
struct UnitPlace {
    hidden: usize,
    direction_start: usize,
    gate: usize,
    unit: usize,
}

impl UnitPlace {
    fn code_word(&self, k: usize) -> usize {
        self.direction_start + k * self.hidden + self.unit
    }

    fn parameter_word(&self, table: usize) -> usize {
        self.direction_start + self.hidden * self.hidden + 4 * (table * self.hidden + self.unit) + self.gate
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_order_unpacks_to_the_same_matrix() {
        let format = QuantizedFormat { rows: 6 * 180, depth: 9 * 20, taps: 9, bits: 8, block: None, has_zeros: true };
        let mut fill = |index: usize, row: &mut QuantizedRow| {
            row.codes.iter_mut().enumerate().for_each(|(at, code)| *code = (index * 31 + at * 7) as i8);
            row.scales[0] = 1.0 + index as f32;
            row.zeros[0] = 3.0 - index as f32;
        };
        let matrix = QuantizedMatrix::from_rows(format, &mut fill).unwrap();
        let integer =
            [CodeOrder::RowMajor, CodeOrder::Swizzled].map(|it| QuantizedRows::for_integer_kernels(format, it));
        for rows in
            integer.into_iter().chain([QuantizedRows::with_scales(format, 8), QuantizedRows::by_unit(format, 3)])
        {
            let mut words = vec![0; rows.words()];
            rows.pack(&matrix, &mut words);
            assert_eq!(rows.unpack(&mut words).unwrap(), matrix, "{:?}", rows.order);
        }
    }
}
