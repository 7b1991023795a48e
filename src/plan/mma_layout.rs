//! The order in which `matmul_mma.comp` reads f16 weights: straight into the registers of tensor-core fragments.
//!
//! A panel is 32 columns (N), and has one block for every 32 elements of K. A block is four A fragments of the m16n8k16
//! MMA, each stored as the 32 lanes of a warp hold it, so a warp reads a block in four coalesced loads. Zeros pad the
//! last panel, and pad every panel to an even number of blocks.

/// The extent of a block along both N and K.
const BLOCK_SIDE: usize = 32;
/// Two neighbours along K always stay together, so the code below counts 32-bit words.
const BLOCK_WORDS: usize = BLOCK_SIDE * BLOCK_SIDE / 2;

/// The sizes of a weight `[batches, n, k]` that is packed in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MmaLayout {
    pub batches: usize,
    pub n: usize,
    /// K is even.
    pub k: usize,
}

impl MmaLayout {
    /// The columns of one panel.
    pub const PANEL_WIDTH: usize = BLOCK_SIDE;

    /// The number of f16 elements, including the padding.
    pub fn elements(&self) -> usize {
        self.batches * self.n.div_ceil(BLOCK_SIDE) * self.panel_words() * 2
    }

    /// Packs `words` in place. They begin with the weight in row-major order.
    pub fn pack(&self, words: &mut [u32]) {
        let mut rows = Vec::new();
        // No panel starts before its source rows do, so working from the end never overwrites rows that are still
        // needed.
        for (row_major, packed) in self.panels().rev() {
            rows.clear();
            rows.extend_from_slice(&words[row_major]);
            let panel = &mut words[packed..][..self.panel_words()];
            panel.fill(0);
            for (column, row) in rows.chunks(self.k / 2).enumerate() {
                row.iter().enumerate().for_each(|(word, &value)| panel[word_position(column, word)] = value);
            }
        }
    }

    /// Undoes [`Self::pack`]. The words after the row-major weight are left as they are.
    pub fn unpack(&self, words: &mut [u32]) {
        let mut panel = Vec::new();
        for (row_major, packed) in self.panels() {
            panel.clear();
            panel.extend_from_slice(&words[packed..][..self.panel_words()]);
            for (column, row) in words[row_major].chunks_mut(self.k / 2).enumerate() {
                row.iter_mut().enumerate().for_each(|(word, value)| *value = panel[word_position(column, word)]);
            }
        }
    }

    fn panel_words(&self) -> usize {
        self.k.div_ceil(2 * BLOCK_SIDE) * 2 * BLOCK_WORDS
    }

    /// Yields the range of each panel's words in row-major order, and the panel's start when packed.
    fn panels(&self) -> impl DoubleEndedIterator<Item = (std::ops::Range<usize>, usize)> {
        let panels_per_batch = self.n.div_ceil(BLOCK_SIDE);
        let row_words = self.k / 2;
        (0..self.batches * panels_per_batch).map(move |panel| {
            let batch = panel / panels_per_batch;
            let first = panel % panels_per_batch * BLOCK_SIDE;
            let start = (batch * self.n + first) * row_words;
            (start..start + BLOCK_SIDE.min(self.n - first) * row_words, panel * self.panel_words())
        })
    }
}

/// The position in its panel of word number `word` of `column`. Each group of four lanes holds four adjacent columns,
/// and each of those lanes holds eight adjacent elements of K.
fn word_position(column: usize, word: usize) -> usize {
    let block = word / 16;
    let thread_in_group = word / 4 % 4;
    let group_id = column / 4;
    let fragment = column / 2 % 2 * 2 + word / 2 % 2;
    let register = word % 2 * 2 + column % 2;
    block * BLOCK_WORDS + ((fragment * 8 + group_id) * 4 + thread_in_group) * 4 + register
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_keeps_every_word_fills_the_rest_with_zeros_and_is_undone() {
        for (batches, n, k) in [(1, 32, 32), (1, 1, 8), (3, 37, 72), (2, 64, 96)] {
            let layout = MmaLayout { batches, n, k };
            let row_major: Vec<_> = (1..=(batches * n * k / 2) as u32).collect();
            let mut words = row_major.clone();
            words.resize(layout.elements() / 2, u32::MAX);
            layout.pack(&mut words);
            let mut kept: Vec<_> = words.iter().copied().filter(|&word| word != 0).collect();
            kept.sort_unstable();
            assert_eq!(kept, row_major);
            layout.unpack(&mut words);
            assert_eq!(words[..row_major.len()], row_major);
        }
    }
}
