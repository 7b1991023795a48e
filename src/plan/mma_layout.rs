//! The orders in which tensor-core kernels read weights.
//!
//! A panel is 32 columns (N), and has one block for every 64 bytes of K. Zeros pad the last panel, and pad every panel
//! to an even number of blocks.

use super::view::Storage;

/// The order of the elements within a panel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PanelOrder {
    /// For `matmul_mma.comp`, in f16. A block is four A fragments of the m16n8k16 MMA, each stored as the 32 lanes of a
    /// warp hold it, so a warp reads a block straight into its registers in four coalesced loads.
    Fragments,
    /// For the Hopper tier. Every two blocks are the bytes of a tile in shared memory, with its rows in order by lane:
    /// see `vulkan/ptx/tile.rs`.
    Swizzled(Storage),
}

/// Two f16 neighbours along K always stay together, so the code below counts 32-bit words.
const BLOCK_WORDS: usize = MmaLayout::PANEL_WIDTH * BLOCK_ROW_WORDS;
const BLOCK_ROW_WORDS: usize = 16;

/// The sizes of a weight `[batches, n, k]` that is packed in panels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MmaLayout {
    pub batches: usize,
    pub n: usize,
    /// K fills whole words.
    pub k: usize,
    pub order: PanelOrder,
}

impl MmaLayout {
    /// The columns of one panel.
    pub const PANEL_WIDTH: usize = 32;

    /// The number of elements, including the padding.
    pub fn elements(&self) -> usize {
        self.batches * self.n.div_ceil(Self::PANEL_WIDTH) * self.panel_words() * self.order.elements_per_word()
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
            for (column, row) in rows.chunks(self.row_words()).enumerate() {
                row.iter().enumerate().for_each(|(word, &value)| panel[self.order.position(column, word)] = value);
            }
        }
    }

    /// Undoes [`Self::pack`]. The words after the row-major weight are left as they are.
    pub fn unpack(&self, words: &mut [u32]) {
        let mut panel = Vec::new();
        for (row_major, packed) in self.panels() {
            panel.clear();
            panel.extend_from_slice(&words[packed..][..self.panel_words()]);
            for (column, row) in words[row_major].chunks_mut(self.row_words()).enumerate() {
                row.iter_mut().enumerate().for_each(|(word, value)| *value = panel[self.order.position(column, word)]);
            }
        }
    }

    fn panel_words(&self) -> usize {
        self.row_words().div_ceil(2 * BLOCK_ROW_WORDS) * 2 * BLOCK_WORDS
    }

    fn row_words(&self) -> usize {
        self.k / self.order.elements_per_word()
    }

    /// Yields the range of each panel's words in row-major order, and the panel's start when packed.
    fn panels(&self) -> impl DoubleEndedIterator<Item = (std::ops::Range<usize>, usize)> {
        let panels_per_batch = self.n.div_ceil(Self::PANEL_WIDTH);
        let row_words = self.row_words();
        (0..self.batches * panels_per_batch).map(move |panel| {
            let batch = panel / panels_per_batch;
            let first = panel % panels_per_batch * Self::PANEL_WIDTH;
            let start = (batch * self.n + first) * row_words;
            (start..start + Self::PANEL_WIDTH.min(self.n - first) * row_words, panel * self.panel_words())
        })
    }
}

impl PanelOrder {
    fn elements_per_word(self) -> usize {
        if self == Self::Swizzled(Storage::F32) { 1 } else { 2 }
    }

    /// The position in its panel of word number `word` of `column`.
    fn position(self, column: usize, word: usize) -> usize {
        match self {
            Self::Fragments => {
                // Each group of four lanes holds four adjacent columns, and each of those lanes holds eight adjacent
                // elements of K.
                let block = word / 16;
                let thread_in_group = word / 4 % 4;
                let group_id = column / 4;
                let fragment = column / 2 % 2 * 2 + word / 2 % 2;
                let register = word % 2 * 2 + column % 2;
                block * BLOCK_WORDS + ((fragment * 8 + group_id) * 4 + thread_in_group) * 4 + register
            }
            Self::Swizzled(_) => {
                // The columns are permuted so that each of four lanes gets the sums of one vector of the result.
                let width = 4 * self.elements_per_word();
                let pair = (column / (4 * width) * width + column % width) / 2;
                let tile = word / 32;
                let row = pair * 8 + column / width % 4 * 2 + column % 2;
                let vector = (word / 4 % 8) ^ (row % 8);
                tile * 2 * BLOCK_WORDS + (row * 8 + vector) * 4 + word % 4
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packing_keeps_every_word_fills_the_rest_with_zeros_and_is_undone() {
        let sizes = [(1, 32, 32), (1, 1, 8), (3, 37, 72), (2, 64, 96)];
        let in_order = |order| sizes.map(|(batches, n, k)| MmaLayout { batches, n, k, order });
        let orders = [PanelOrder::Fragments, PanelOrder::Swizzled(Storage::F16), PanelOrder::Swizzled(Storage::F32)];
        for layout in orders.map(in_order).concat() {
            let row_major: Vec<_> = (1..=(layout.batches * layout.n * layout.row_words()) as u32).collect();
            let mut words = row_major.clone();
            words.resize(layout.elements() / layout.order.elements_per_word(), u32::MAX);
            layout.pack(&mut words);
            let mut kept: Vec<_> = words.iter().copied().filter(|&word| word != 0).collect();
            kept.sort_unstable();
            assert_eq!(kept, row_major);
            layout.unpack(&mut words);
            assert_eq!(words[..row_major.len()], row_major);
        }
    }
}
