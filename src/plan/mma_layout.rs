//! The order in which `matmul_mma.comp` reads a product's f16 weights.
//!
//! A band is 32 columns, and holds a block for each 32 of the depth. A block is four left operands of the matrix units,
//! each as the 32 lanes hold it, so a team reads one in four contiguous loads. Zeros fill the last band, and
//! each band up to an even number of blocks.

/// Columns in a band, and halves of depth in a block.
pub const SIDE: usize = 32;
/// Two depths always stay together, so everything below counts such words.
const BLOCK_WORDS: usize = SIDE * SIDE / 2;

/// The sizes of the weights as plain rows, one for each column of each batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MmaLayout {
    pub batches: usize,
    pub columns: usize,
    /// An even number.
    pub depth: usize,
}

impl MmaLayout {
    /// Halves, with the zeros.
    pub fn elements(&self) -> usize {
        self.batches * self.columns.div_ceil(SIDE) * self.band_words() * 2
    }

    /// Rearranges `words`, which begin with the plain rows, in place.
    pub fn pack(&self, words: &mut [u32]) {
        let mut rows = Vec::new();
        // No band starts before its rows do, so from the end none overwrites rows that are still to come.
        for (plain, packed) in self.bands().rev() {
            rows.clear();
            rows.extend_from_slice(&words[plain]);
            let band = &mut words[packed..][..self.band_words()];
            band.fill(0);
            for (column, row) in rows.chunks(self.depth / 2).enumerate() {
                row.iter().enumerate().for_each(|(word, &value)| band[place(column, word)] = value);
            }
        }
    }

    /// The reverse of [`Self::pack`]. What follows the rows is left as it was.
    pub fn unpack(&self, words: &mut [u32]) {
        let mut band = Vec::new();
        for (plain, packed) in self.bands() {
            band.clear();
            band.extend_from_slice(&words[packed..][..self.band_words()]);
            for (column, row) in words[plain].chunks_mut(self.depth / 2).enumerate() {
                row.iter_mut().enumerate().for_each(|(word, value)| *value = band[place(column, word)]);
            }
        }
    }

    fn band_words(&self) -> usize {
        self.depth.div_ceil(2 * SIDE) * 2 * BLOCK_WORDS
    }

    /// For each band, where its rows are and where it starts.
    fn bands(&self) -> impl DoubleEndedIterator<Item = (std::ops::Range<usize>, usize)> {
        let across = self.columns.div_ceil(SIDE);
        let row_words = self.depth / 2;
        (0..self.batches * across).map(move |band| {
            let batch = band / across;
            let first = band % across * SIDE;
            let start = (batch * self.columns + first) * row_words;
            (start..start + SIDE.min(self.columns - first) * row_words, band * self.band_words())
        })
    }
}

/// Where a word of one of a band's columns goes. A crew has four adjacent columns, and a member one chunk of depth.
fn place(column: usize, word: usize) -> usize {
    let block = word / 16;
    let member = word / 4 % 4;
    let crew = column / 4;
    let operand = column / 2 % 2 * 2 + word / 2 % 2;
    let register = word % 2 * 2 + column % 2;
    block * BLOCK_WORDS + ((operand * 8 + crew) * 4 + member) * 4 + register
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_keeps_every_word_fills_the_rest_with_zeros_and_is_undone() {
        for (batches, columns, depth) in [(1, 32, 32), (1, 1, 8), (3, 37, 72), (2, 64, 96)] {
            let blocks = MmaLayout { batches, columns, depth };
            let plain: Vec<_> = (1..=(batches * columns * depth / 2) as u32).collect();
            let mut words = plain.clone();
            words.resize(blocks.elements() / 2, u32::MAX);
            blocks.pack(&mut words);
            let mut kept: Vec<_> = words.iter().copied().filter(|&word| word != 0).collect();
            kept.sort_unstable();
            assert_eq!(kept, plain);
            blocks.unpack(&mut words);
            assert_eq!(words[..plain.len()], plain);
        }
    }
}
