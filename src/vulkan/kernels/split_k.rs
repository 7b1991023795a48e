//! The memory of the matmuls whose K is split across workgroups: their partial sums, and a counter for each tile.
//!
//! The steps of one level run together, so each gets its own part. The next level uses the same memory again.

use crate::plan::{Storage, View};
use crate::tensor::Layout;
use crate::vulkan::header::TILE_COUNTERS;

#[derive(Clone)]
pub struct SplitKMemory {
    /// The index that the partial sums will have among the plan's buffers.
    buffer: usize,
    used_counters: usize,
    used_sums: usize,
    /// The most partial sums of any level so far.
    peak_sums: usize,
}

pub struct SplitKReservation {
    pub partial_sums: View,
    /// A word of the header.
    pub first_counter: u32,
}

impl SplitKMemory {
    pub fn new(buffer: usize) -> Self {
        Self { buffer, used_counters: 0, used_sums: 0, peak_sums: 0 }
    }

    pub fn begin_level(&mut self) {
        self.used_counters = 0;
        self.used_sums = 0;
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_sums * Storage::F32.size()
    }

    pub(super) fn has_room_for(&self, tiles: usize) -> bool {
        self.used_counters + tiles <= TILE_COUNTERS.len()
    }

    pub(super) fn reserve(&mut self, tiles: usize, sums_per_tile: usize) -> SplitKReservation {
        let layout = Layout { offset: self.used_sums, ..Layout::dense(&[tiles, sums_per_tile]) };
        let first_counter = TILE_COUNTERS.start + self.used_counters as u32;
        self.used_counters += tiles;
        self.used_sums += layout.len();
        self.peak_sums = self.peak_sums.max(self.used_sums);
        SplitKReservation { partial_sums: View { buffer: self.buffer, storage: Storage::F32, layout }, first_counter }
    }
}
