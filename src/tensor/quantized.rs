//! Quantised matrices: weights held as 4-bit or 8-bit codes, with a scale for each block of codes.
//!
//! A row is one output channel of a layer, or one entry of a table. An element is `(code - zero) * scale`.
//!
//! The CPU's kernels read this layout as it is, so a model needs no second copy of its weights. Rows are grouped in
//! panels of 16. A panel is a list of cache lines, each with one word for every row: first the codes, then the scales,
//! then any zero points, and last the sum of the row's codes.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, error};

/// The rows in a panel.
pub const PANEL_ROWS: usize = 16;
/// A block is a multiple of this many codes, and so of whole words. Codes of 0 pad each row to such a multiple.
pub const BLOCK_ALIGNMENT: usize = 8;

/// One word for each row of a panel. A word holds signed codes, the first in its lowest bits, or one `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct PanelLine(pub [i32; PANEL_ROWS]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QuantizedFormat {
    pub rows: usize,
    /// The elements of a row, which is the K of a GEMM.
    pub depth: usize,
    /// A row of a convolution's weights holds all channels of its first tap, then of its second, and so on. Any other
    /// matrix has one tap.
    pub taps: usize,
    /// The bits of a code: 4 or 8.
    pub bits: usize,
    /// The codes that share a scale, unless a whole row does.
    pub block: Option<usize>,
    /// If this is not set, every zero point is 0.
    pub has_zeros: bool,
}

/// One row, unpacked.
#[derive(Debug)]
pub struct QuantizedRow {
    pub codes: Vec<i8>,
    /// This and `zeros` have an entry for each block.
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
}

/// Clones share their codes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuantizedMatrix {
    pub format: QuantizedFormat,
    lines: Arc<Vec<PanelLine>>,
}

#[derive(Clone, Copy, Debug)]
pub struct QuantizedPanel<'a> {
    pub format: &'a QuantizedFormat,
    pub codes: &'a [PanelLine],
    scales: &'a [PanelLine],
    zeros: &'a [PanelLine],
    pub code_sums: &'a PanelLine,
}

impl PanelLine {
    #[inline(always)]
    pub fn splat(word: i32) -> Self {
        Self([word; PANEL_ROWS])
    }
}

impl QuantizedFormat {
    pub fn block_len(&self) -> usize {
        self.block.unwrap_or(self.depth.next_multiple_of(BLOCK_ALIGNMENT))
    }

    pub fn blocks(&self) -> usize {
        self.depth.div_ceil(self.block_len())
    }

    pub fn channels(&self) -> usize {
        self.depth / self.taps
    }

    pub fn codes_per_word(&self) -> usize {
        32 / self.bits
    }

    /// The words that the scales and zero points of one row take.
    pub fn parameter_words(&self) -> usize {
        self.blocks() * (1 + usize::from(self.has_zeros))
    }

    pub fn bytes(&self) -> usize {
        self.rows.div_ceil(PANEL_ROWS).saturating_mul(self.panel_lines() * size_of::<PanelLine>())
    }

    /// Returns true if blocks are aligned, and the matrix takes less memory than it would as floats.
    pub fn is_usable(&self) -> bool {
        let is_aligned = |count: usize| count > 0 && count.is_multiple_of(BLOCK_ALIGNMENT);
        let has_aligned_blocks =
            self.block.is_none_or(|block| is_aligned(block) && (self.taps == 1 || is_aligned(self.channels())));
        self.depth > 0 && has_aligned_blocks && self.bytes() < self.rows * self.depth * size_of::<f32>()
    }

    pub fn empty_row(&self) -> QuantizedRow {
        QuantizedRow { codes: vec![0; self.depth], scales: vec![0.0; self.blocks()], zeros: vec![0.0; self.blocks()] }
    }

    /// Packs up to a word's worth of `codes`.
    #[inline]
    pub fn pack_word(&self, codes: &[i8]) -> i32 {
        if let (8, Ok(bytes)) = (self.bits, <[i8; 4]>::try_from(codes)) {
            return i32::from_le_bytes(bytes.map(i8::cast_unsigned));
        }
        let mask = (1 << self.bits) - 1;
        codes.iter().rev().fold(0, |word, &code| word << self.bits | i32::from(code) & mask)
    }

    /// Returns the code at `position` of `word`.
    #[inline(always)]
    pub fn code(&self, word: i32, position: usize) -> i32 {
        word << (32 - self.bits * (position + 1)) >> (32 - self.bits)
    }

    fn code_lines(&self) -> usize {
        self.depth.next_multiple_of(BLOCK_ALIGNMENT) / self.codes_per_word()
    }

    pub fn panel_lines(&self) -> usize {
        self.code_lines() + self.parameter_words() + 1
    }
}

impl QuantizedMatrix {
    /// Builds a matrix whose rows `fill` writes, in order.
    pub fn from_rows(format: QuantizedFormat, fill: &mut dyn FnMut(usize, &mut QuantizedRow)) -> Result<Self> {
        let no_room = |()| error!(OutOfMemory, "there is no room for {} bytes of weights", format.bytes());
        let mut lines: Vec<PanelLine> =
            bytemuck::try_zeroed_vec(format.bytes() / size_of::<PanelLine>()).map_err(no_room)?;
        let mut row = format.empty_row();
        for index in 0..format.rows {
            fill(index, &mut row);
            let lane = index % PANEL_ROWS;
            let panel = &mut lines[index / PANEL_ROWS * format.panel_lines()..][..format.panel_lines()];
            let (codes, rest) = panel.split_at_mut(format.code_lines());
            for (line, codes) in codes.iter_mut().zip(row.codes.chunks(format.codes_per_word())) {
                line.0[lane] = format.pack_word(codes);
            }
            let (parameters, sums) = rest.split_at_mut(format.parameter_words());
            for (line, parameter) in parameters.iter_mut().zip(row.scales.iter().chain(&row.zeros)) {
                line.0[lane] = parameter.to_bits() as i32;
            }
            sums[0].0[lane] = row.codes.iter().fold(0_i32, |sum, &code| sum.wrapping_add(code.into()));
        }
        Ok(Self { format, lines: Arc::new(lines) })
    }

    /// Returns the format without the codes.
    pub fn stripped(&self) -> Self {
        Self { format: self.format, lines: Arc::default() }
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.lines)
    }

    /// Returns the panel that holds `row`.
    #[inline(always)]
    pub fn panel(&self, row: usize) -> QuantizedPanel<'_> {
        let format = &self.format;
        let lines = &self.lines[row / PANEL_ROWS * format.panel_lines()..];
        let (codes, rest) = lines.split_at(format.code_lines());
        let (parameters, rest) = rest.split_at(format.parameter_words());
        let (scales, zeros) = parameters.split_at(format.blocks());
        QuantizedPanel { format, codes, scales, zeros, code_sums: &rest[0] }
    }

    pub fn read_row(&self, index: usize, row: &mut QuantizedRow) {
        let panel = self.panel(index);
        let lane = index % PANEL_ROWS;
        for (codes, line) in row.codes.chunks_mut(self.format.codes_per_word()).zip(panel.codes) {
            for (position, code) in codes.iter_mut().enumerate() {
                *code = self.format.code(line.0[lane], position) as i8;
            }
        }
        for block in 0..row.scales.len() {
            row.scales[block] = panel.scales(block)[lane];
            row.zeros[block] = panel.zeros(block)[lane];
        }
    }

    /// Writes the elements of one row to `values`. `row` is scratch memory.
    pub fn decode_row(&self, index: usize, row: &mut QuantizedRow, values: &mut [f32]) {
        self.read_row(index, row);
        let len = self.format.block_len();
        for (block, (values, codes)) in values.chunks_mut(len).zip(row.codes.chunks(len)).enumerate() {
            let zero = row.zeros[block];
            let scale = row.scales[block];
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = (f32::from(code) - zero) * scale;
            }
        }
    }

    pub fn element(&self, row: usize, k: usize) -> f32 {
        let mut element = 0.0;
        self.panel(row).decode(k..k + 1, |_, values| element = values[row % PANEL_ROWS]);
        element
    }

    /// Returns this matrix with `change` applied to each scale. `change` also gets the scale's row.
    pub fn with_scales(&self, change: &dyn Fn(usize, f32) -> f32) -> Self {
        let format = self.format;
        let mut lines = Vec::clone(&self.lines);
        for row in 0..format.rows {
            let first = row / PANEL_ROWS * format.panel_lines() + format.code_lines();
            for line in &mut lines[first..][..format.blocks()] {
                let scale = &mut bytemuck::cast_slice_mut::<i32, f32>(&mut line.0)[row % PANEL_ROWS];
                *scale = change(row, *scale);
            }
        }
        Self { format, lines: Arc::new(lines) }
    }

    /// Joins the rows of `parts`. Returns `None` unless their rows are alike.
    pub fn concat(parts: &[&Self]) -> Option<Self> {
        let rows = parts.iter().map(|part| part.format.rows).sum();
        let has_zeros = parts.iter().any(|part| part.format.has_zeros);
        let joined = |part: &Self| QuantizedFormat { rows, has_zeros, ..part.format };
        let format = joined(parts.first()?);
        parts.iter().all(|part| joined(part) == format).then_some(())?;
        let mut sources = parts.iter().flat_map(|part| (0..part.format.rows).map(move |index| (part, index)));
        let mut copy = |_, row: &mut QuantizedRow| {
            if let Some((part, index)) = sources.next() {
                part.read_row(index, row);
            }
        };
        Self::from_rows(format, &mut copy).ok()
    }

    /// Returns the matrix of the rows with these `indices`.
    pub fn select_rows(&self, indices: &[usize]) -> Result<Self> {
        let format = QuantizedFormat { rows: indices.len(), ..self.format };
        Self::from_rows(format, &mut |index, row| self.read_row(indices[index], row))
    }

    /// Swaps rows and columns. Returns `None` unless all elements share one scale and one zero point.
    pub fn transposed(&self) -> Option<Self> {
        let QuantizedFormat { rows, depth, taps, block, .. } = self.format;
        let format = QuantizedFormat { rows: depth, depth: rows, ..self.format };
        (taps == 1 && block.is_none() && format.is_usable()).then_some(())?;
        let parameters = |row: usize| {
            let panel = self.panel(row);
            [panel.scales(0), panel.zeros(0)].map(|line| line[row % PANEL_ROWS])
        };
        let [scale, zero] = parameters(0);
        (0..rows).all(|row| parameters(row) == [scale, zero]).then_some(())?;
        let per_word = format.codes_per_word();
        let mut copy = |k: usize, row: &mut QuantizedRow| {
            row.scales[0] = scale;
            row.zeros[0] = zero;
            for (index, codes) in row.codes.chunks_mut(PANEL_ROWS).enumerate() {
                let line = &self.panel(index * PANEL_ROWS).codes[k / per_word];
                for (code, &word) in codes.iter_mut().zip(&line.0) {
                    *code = format.code(word, k % per_word) as i8;
                }
            }
        };
        Self::from_rows(format, &mut copy).ok()
    }
}

impl QuantizedPanel<'_> {
    #[inline(always)]
    pub fn scales(&self, block: usize) -> &[f32; PANEL_ROWS] {
        bytemuck::cast_ref(&self.scales[block].0)
    }

    #[inline(always)]
    pub fn zeros(&self, block: usize) -> &[f32; PANEL_ROWS] {
        self.zeros.get(block).map_or(&[0.0; PANEL_ROWS], |line| bytemuck::cast_ref(&line.0))
    }

    /// Calls `visit` with each position in `range`, and the element of every row at that position.
    #[inline(always)]
    pub fn decode(&self, range: Range<usize>, mut visit: impl FnMut(usize, [f32; PANEL_ROWS])) {
        let len = self.format.block_len();
        let shift = self.format.codes_per_word().ilog2();
        for block in range.start / len..range.end.div_ceil(len) {
            let scales = *self.scales(block);
            let zeros = *self.zeros(block);
            for k in range.start.max(block * len)..range.end.min((block + 1) * len) {
                let words = &self.codes[k >> shift].0;
                let position = k & ((1 << shift) - 1);
                let mut values = [0.0; PANEL_ROWS];
                for (lane, value) in values.iter_mut().enumerate() {
                    *value = (self.format.code(words[lane], position) as f32 - zeros[lane]) * scales[lane];
                }
                visit(k, values);
            }
        }
    }
}
