//! Copies the rows of a matmul's `a` into shared memory. For a convolution this is implicit GEMM, as in
//! `implicit_gemm.glsl`: the rows are gathered from the image, and K counts the taps and then each tap's channels.

use std::ops::BitOr;

use super::integer_epilogue::input_quantization;
use super::matmul_arguments::{Arguments, MatmulDesc, Operands, SCALES_BY_ROW, WorkItem};
use super::memory::{Element, ROW_VECTORS, VECTOR_BYTES, load_vector};
use super::module::emit;
use super::ring::RingCursor;
use super::tile::{MatrixRows, RowOrder, TileCopier};
use super::values::{Address, Int, Predicate, when};
use super::wgmma::WARPGROUP_THREADS;

/// One producer thread's part in copying `a`.
pub struct InputCopier<'a> {
    desc: &'a MatmulDesc,
    arguments: &'a Arguments,
    copier: TileCopier,
    rows: InputRows,
}

enum InputRows {
    Matrix(MatrixRows),
    /// The window of each row that the thread copies.
    Windows(Vec<RowWindow>),
}

struct RowWindow {
    /// Where the window's top left pixel would lie in `a`, in vectors.
    start: Int,
    x: Int,
    y: Int,
    /// The word that stands for zeros outside the image, in a matmul of codes.
    padding: Int,
}

impl RowWindow {
    fn locate(arguments: &Arguments, batch: Int, row: Int) -> Self {
        /// A row past M gets a window so far from the image that it copies only zeros.
        const FAR_AWAY: u32 = 1 << 31;
        let [vertical, horizontal] = &arguments.window;
        let (image_row, column) = horizontal.output.quotient_and_rest(row);
        let (image, line) = vertical.output.quotient_and_rest(image_row);
        let x = column * horizontal.stride - horizontal.before;
        let y = line * vertical.stride - vertical.before;
        let pixel = (image * vertical.input + y) * horizontal.input + x;
        let y = Int::select(row.lt(arguments.m), y, FAR_AWAY);
        Self { start: arguments.a_strides.offset(batch, pixel), x, y, padding: Int::variable(0) }
    }
}

impl<'a> InputCopier<'a> {
    pub fn new(
        desc: &'a MatmulDesc,
        arguments: &'a Arguments,
        item: &WorkItem,
        thread: Int,
        implicit_gemm: bool,
    ) -> Self {
        let copier = TileCopier::new(thread, WARPGROUP_THREADS);
        let rows = if implicit_gemm {
            let window = |row| RowWindow::locate(arguments, item.batch, item.first_row + row);
            InputRows::Windows(copier.own_rows(desc.tile.m).into_iter().map(window).collect())
        } else {
            let strides = &arguments.a_strides;
            let first = strides.offset(item.batch, item.first_row);
            let count = arguments.m - item.first_row;
            InputRows::Matrix(copier.rows_of(arguments.a, first, strides.row, count, RowOrder::Plain))
        };
        Self { desc, arguments, copier, rows }
    }

    /// Finds the code of 0 for each row of `item`. A dynamic one is among the inputs, so those must be `ready`.
    pub fn find_padding(&self, item: &WorkItem, ready: Predicate) {
        let InputRows::Windows(windows) = &self.rows else { return };
        for (window, row) in windows.iter().zip(self.copier.own_rows(self.desc.tile.m)) {
            let row = item.first_row + row;
            let (_, zero) =
                input_quantization(self.arguments, self.arguments.input_row(row), ready & row.lt(self.arguments.m));
            window.padding.set(zero * 0x0101_0101);
        }
    }

    /// Starts copying the elements of `step` into the stage at `cursor`, and arrives there once they have come. Unless
    /// they are `wanted`, zeros take their place.
    pub fn copy(&self, cursor: &RingCursor, step: Int, wanted: Predicate) {
        let Self { desc, arguments, copier, .. } = self;
        let vector = step * ROW_VECTORS + copier.vector;
        let exists = wanted & vector.lt(arguments.k_vectors);
        match &self.rows {
            InputRows::Matrix(rows) => {
                let rows = rows.further(step * ROW_VECTORS, exists);
                copier.copy_matrix(cursor.offset(), desc.tile.m, rows, self.live_bytes(vector));
            }
            InputRows::Windows(windows) => {
                let tap = Tap::locate(arguments, windows, vector, exists);
                if desc.skipped_channels != [0; 2] {
                    self.copy_masked(cursor.offset(), &tap);
                    return cursor.arrive_after_stores();
                }
                let bytes = self.live_bytes(tap.vector);
                let copy_with_zeros = || {
                    for (index, &(source, is_inside)) in (0..).zip(&tap.sources) {
                        copier.copy(cursor.offset(), index, source, is_inside, bytes);
                    }
                };
                if desc.operands == Operands::Floats {
                    copy_with_zeros();
                } else {
                    let has_zero_point =
                        arguments.flags.has_bits(SCALES_BY_ROW) | arguments.b_strides.batch.has_bits(0xff);
                    when(!has_zero_point, copy_with_zeros);
                    when(has_zero_point, || self.copy_padded(cursor.offset(), windows, &tap, exists, bytes));
                }
            }
        }
        cursor.arrive_after_copies();
    }

    /// The bytes of a tap's `vector` that hold channels, if those may be fewer than all. The rest may hold anything.
    fn live_bytes(&self, vector: Int) -> Option<Int> {
        let size = self.desc.operand_bytes();
        let width = VECTOR_BYTES / size;
        (!self.desc.whole_vectors).then(|| (self.arguments.channels - vector * width).min(width) * size)
    }

    /// `cp.async` fills only with zeros, so any other code of 0 is stored from registers.
    fn copy_padded(&self, stage: Int, windows: &[RowWindow], tap: &Tap, exists: Predicate, bytes: Option<Int>) {
        let masks = bytes.map(|bytes| {
            let unused_bits = |end: u32| (Int::Literal(end) - bytes.min(end)) * 8;
            [4, 8, 12, 16].map(|end| Int::Literal(u32::MAX) >> unused_bits(end))
        });
        let bytes = Int::select(exists, bytes.unwrap_or(VECTOR_BYTES.into()), 0);
        let mut fills = Vec::new();
        for ((index, &(source, is_inside)), window) in (0..).zip(&tap.sources).zip(windows) {
            let words = masks.map_or([window.padding; 4], |masks| masks.map(|mask| mask & window.padding));
            fills.push(exists & !is_inside);
            self.copier.copy_or_fill(stage, index, source, bytes, fills[index as usize], words);
        }
        if let Some(has_stored) = fills.into_iter().reduce(BitOr::bitor) {
            emit!("@{has_stored} fence.proxy.async.shared::cta");
        }
    }

    /// `cp.async` cannot leave out the start of a vector, so a first layer's pass through registers.
    fn copy_masked(&self, stage: Int, tap: &Tap) {
        let [skipped_first, skipped_last] = self.desc.skipped_channels;
        let first = Int::select(tap.x.eq(0), skipped_first, 0);
        let end =
            self.arguments.channels - Int::select(tap.x.eq(self.arguments.kernel_width.value - 1), skipped_last, 0);
        let mask = |index: u32, bits: u32| {
            let channel = tap.vector * self.desc.element.vector_width() + index;
            Int::select(!channel.lt(first) & channel.lt(end), bits, 0)
        };
        let masks = [0, 1, 2, 3].map(|word| match self.desc.element {
            Element::F16 => mask(2 * word, 0xffff) + mask(2 * word + 1, 0xffff_0000),
            Element::F32 => mask(word, u32::MAX),
        });
        let vectors: Vec<_> = tap.sources.iter().map(|&(source, is_inside)| load_vector(source, is_inside)).collect();
        for (index, words) in (0..).zip(vectors) {
            self.copier.store(stage, index, std::array::from_fn(|at| words[at] & masks[at]));
        }
    }
}

/// The vector along K that a thread copies in one step of a convolution.
struct Tap {
    /// The tap's horizontal position in the window.
    x: Int,
    /// The vector's position among the tap's channels.
    vector: Int,
    /// For each of the thread's rows, the vector's address and whether it lies inside the image.
    sources: Vec<(Address, Predicate)>,
}

impl Tap {
    fn locate(arguments: &Arguments, windows: &[RowWindow], k_vector: Int, exists: Predicate) -> Self {
        let [vertical, horizontal] = &arguments.window;
        let (tap, vector) = arguments.channel_vectors.quotient_and_rest(k_vector);
        let (y, x) = arguments.kernel_width.quotient_and_rest(tap);
        let shift_x = x * horizontal.dilation;
        let shift_y = y * vertical.dilation;
        let offset = (shift_y * horizontal.input + shift_x) * arguments.a_strides.row + vector;
        let width = Int::select(exists, horizontal.input, 0);
        let source = |window: &RowWindow| {
            let is_inside = (window.x + shift_x).lt(width) & (window.y + shift_y).lt(vertical.input);
            (arguments.a.at(window.start + offset, VECTOR_BYTES), is_inside)
        };
        Self { x, vector, sources: windows.iter().map(source).collect() }
    }
}
