//! Tiles in shared memory, and the asynchronous copies (`cp.async`) that fill them from global memory.
//!
//! A tile's rows are 128 bytes long, or eight vectors. They have the 128-byte swizzle that `wgmma` reads: vector `v` of
//! row `r` lies in place `v ^ r % 8`.

use super::memory::{ROW_BYTES, ROW_VECTORS, ThreadGroup, VECTOR_BYTES};
use super::module::emit;
use super::values::{Address, Int, List, Predicate, compute};

/// The order in which the rows of a matrix fill a tile.
#[derive(Clone, Copy)]
pub enum RowOrder {
    Plain,
    /// For the B operand of `wgmma`. Each 32 rows are permuted so that a lane's sums belong to eight adjacent ones: row
    /// `8 * j + 2 * lane + i` of the tile is row `8 * lane + 2 * j + i` of the matrix.
    ByLane,
}

/// One thread's share of the copies into a tile: the same vector of every few rows.
pub struct TileCopier {
    pub vector: Int,
    first_row: Int,
    spacing: u32,
    /// The place of the first row's vector, in a tile at the start of shared memory.
    place: Int,
}

/// One thread's view of the rows of a matrix that fill a tile.
#[derive(Clone, Copy)]
pub struct MatrixRows {
    /// The address of the thread's vector in its first row.
    pub start: Address,
    /// The distance between rows, in vectors.
    pub stride: Int,
    /// The signed number of rows from the thread's first to the end. The others are filled with zeros.
    pub rows_left: Int,
    order: RowOrder,
}

/// Walks round the stages of a ring in shared memory.
pub struct StageCursor {
    /// The distance of the current stage from the first.
    pub offset: Int,
    stage_bytes: u32,
    stages: u32,
}

impl StageCursor {
    pub fn new(stages: u32, stage_bytes: u32, first: u32) -> Self {
        Self { offset: Int::variable(first * stage_bytes), stage_bytes, stages }
    }

    pub fn advance(&self) {
        let is_last = self.offset.eq((self.stages - 1) * self.stage_bytes);
        self.offset.set(Int::select(is_last, 0, self.offset + self.stage_bytes));
    }
}

impl MatrixRows {
    /// The rows that lie `count` further down.
    pub fn lower(self, count: Int) -> Self {
        Self { start: self.start.at(count * self.stride, VECTOR_BYTES), rows_left: self.rows_left - count, ..self }
    }

    /// The same rows, so many `vectors` further on. They are all zeros unless those vectors `exist`.
    pub fn further(self, vectors: Int, exist: Predicate) -> Self {
        Self { start: self.start.at(vectors, VECTOR_BYTES), rows_left: Int::select(exist, self.rows_left, 0), ..self }
    }
}

/// The start of the workgroup's shared memory.
pub fn shared_start() -> Int {
    compute!("mov.u32", "tiles")
}

/// The byte offset of a vector within a tile.
pub fn swizzled(row: Int, vector: Int) -> Int {
    row * ROW_BYTES + (vector ^ (row % 8)) * VECTOR_BYTES
}

impl TileCopier {
    pub fn new(thread: Int, threads: u32) -> Self {
        let vector = thread % ROW_VECTORS;
        let first_row = thread / ROW_VECTORS;
        Self { vector, first_row, spacing: threads / ROW_VECTORS, place: shared_start() + swizzled(first_row, vector) }
    }

    /// The rows that this thread copies into a tile of `rows`, in plain order.
    pub fn own_rows(&self, rows: u32) -> Vec<Int> {
        (0..rows / self.spacing).map(|index| self.first_row + index * self.spacing).collect()
    }

    /// Starts copying this thread's vector of its row number `index`. `tile` counts from the start of shared memory.
    /// The vector is filled with zeros unless it `exists`, and beyond its first `bytes` if those are given.
    pub fn copy(&self, tile: Int, index: u32, source: Address, exists: Predicate, bytes: Option<Int>) {
        let place = self.place(tile, index);
        match bytes {
            Some(bytes) => {
                emit!("cp.async.cg.shared.global {place}, [{source}], 16, {}", Int::select(exists, bytes, 0))
            }
            None => emit!("cp.async.cg.shared.global {place}, [{source}], 16, {}", !exists),
        }
    }

    /// Like [`Self::copy`], but where the vector `is_filled`, it gets `words` by an ordinary store.
    pub fn copy_or_fill(
        &self,
        tile: Int,
        index: u32,
        source: Address,
        bytes: Int,
        is_filled: Predicate,
        words: [Int; 4],
    ) {
        let place = self.place(tile, index);
        emit!("@!{is_filled} cp.async.cg.shared.global {place}, [{source}], 16, {bytes}");
        emit!("@{is_filled} st.shared.v4.b32 {place}, {{{}}}", List(&words));
    }

    /// Like [`Self::copy`], for a vector that is in registers.
    pub fn store(&self, tile: Int, index: u32, words: [Int; 4]) {
        emit!("st.shared.v4.b32 {}, {{{}}}", self.place(tile, index), List(&words));
    }

    fn place(&self, tile: Int, index: u32) -> String {
        format!("[{} + {}]", tile + self.place, index * self.spacing * ROW_BYTES)
    }

    /// Locates this thread's share of the `count` rows that begin at vector `first` of `matrix`.
    pub fn rows_of(&self, matrix: Address, first: Int, stride: Int, count: Int, order: RowOrder) -> MatrixRows {
        let first_row = match order {
            RowOrder::Plain => self.first_row,
            RowOrder::ByLane => self.first_row % 8 / 2 * 8 + self.first_row / 8 * 2 + self.first_row % 2,
        };
        let start = matrix.at(first + first_row * stride + self.vector, VECTOR_BYTES);
        MatrixRows { start, stride, rows_left: count - first_row, order }
    }

    /// Starts this thread's copies into a tile of `rows`.
    pub fn copy_matrix(&self, tile: Int, rows: u32, source: MatrixRows, bytes: Option<Int>) {
        let MatrixRows { start, rows_left, .. } = source;
        for index in 0..rows / self.spacing {
            let distance = match (source.order, index * self.spacing) {
                (RowOrder::Plain, distance) => distance,
                (RowOrder::ByLane, distance) => distance / 32 * 32 + distance % 32 / 8 * 2,
            };
            let address = start.at(source.stride, distance * VECTOR_BYTES);
            self.copy(tile, index, address, rows_left.gt_signed(distance), bytes);
        }
    }
}

/// Makes a group of the copies that this thread has started since the last group. There may be none.
pub fn commit_copies() {
    emit!("cp.async.commit_group");
}

/// Waits until `wgmma` can read what the `copiers` have copied, but for their newest `pending` groups.
pub fn await_copies(copiers: &ThreadGroup, pending: u32) {
    emit!("cp.async.wait_group {pending}");
    emit!("fence.proxy.async.shared::cta");
    copiers.synchronise();
}
