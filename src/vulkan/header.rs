//! The header of an I/O slot's upload region: the words through which kernels signal to each other and to the host.
//!
//! Many threads may write them, so they lie in the mapped region that is most likely to be in device memory.
//! `memory.glsl` and `counters.glsl` repeat these numbers.

use std::ops::Range;

use crate::plan::UPLOAD_HEADER;

/// A kernel sets this word if it clamps a value to the range of f16.
const SATURATED: usize = 0;
/// Each of these words counts the finished splits of one tile of a matmul. It is 0 again once all have finished.
pub const TILE_COUNTERS: Range<u32> = 32..256;

/// The first word of the levels' counters. Neighbouring levels have theirs in different cache lines, so that polling
/// one does not delay the updates of another.
pub const LEVEL_COUNTERS: u32 = TILE_COUNTERS.end;
pub const COUNTER_LINES: u32 = 32;
pub const LINE_WORDS: u32 = 32;
pub const MAX_LEVELS: u32 = COUNTER_LINES * LINE_WORDS;
/// This bit of a level's counter says that some of its workgroups did not run.
pub const FAILED: u32 = 1 << 31;
/// A workgroup gives up after reading a counter this often, which takes about 10 ms.
pub const MAX_POLLS: u32 = 30_000;

// A dispatch's counter code is its level, counted from 1, and two flags. It is 0 in a run that has only barriers.
pub const WAITS: u32 = 1;
pub const SIGNALS: u32 = 2;
pub const LEVEL_SHIFT: u32 = 2;

const WORDS: usize = (LEVEL_COUNTERS + MAX_LEVELS) as usize;
const _: () = assert!(4 * WORDS == UPLOAD_HEADER);

/// The header, in mapped memory.
pub struct Header<'a>(&'a mut [u32]);

impl<'a> Header<'a> {
    pub fn of(upload_region: &'a mut [u8]) -> Self {
        Self(bytemuck::cast_slice_mut(&mut upload_region[..UPLOAD_HEADER]))
    }

    /// Clears the saturation flag and the tiles' counters.
    pub fn clear(&mut self) {
        self.0[..LEVEL_COUNTERS as usize].fill(0);
    }

    /// Starts each level's counter at its entry of `counts`.
    pub fn set_level_counters(&mut self, counts: &[u32]) {
        // Mapped memory is fastest when written in order.
        let mut words = [0; MAX_LEVELS as usize];
        for (level, &count) in (0..).zip(counts) {
            words[counter_index(level)] = count;
        }
        self.0[LEVEL_COUNTERS as usize..].copy_from_slice(&words);
    }

    pub fn has_saturated(&self) -> bool {
        self.0[SATURATED] != 0
    }

    pub fn has_failed(&self, level: u32) -> bool {
        self.0[LEVEL_COUNTERS as usize + counter_index(level)] & FAILED != 0
    }
}

fn counter_index(level: u32) -> usize {
    (level % COUNTER_LINES * LINE_WORDS + level / COUNTER_LINES) as usize
}
