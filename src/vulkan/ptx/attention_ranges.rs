//! The ranges of keys, and the bias by distance, with which a PTX attention kernel takes packed sequences.

use super::memory::{VECTOR_WIDTH, load_element};
use super::values::{Address, Float, Int, when};
use super::wgmma::{Accumulator, WGMMA_M};

/// Which keys a warpgroup loads, and which of those one thread's two queries see.
pub struct KeyRanges {
    /// The first key that the warpgroup loads. All other keys are counted from this one.
    pub first: Int,
    /// The number of keys that the warpgroup loads, which is at least 1.
    pub count: Int,
    queries: [Int; 2],
    starts: [Int; 2],
    ends: [Int; 2],
}

impl KeyRanges {
    /// Whatever `ranges` holds, the keys lie among the `key_count` that exist. Queries past the end get the last one's.
    pub fn load(ranges: Address, first_query: Int, query_count: Int, key_count: Int) -> Self {
        let bound = |query: Int, side: u32| {
            let address = ranges.at(query.min(query_count - 1), 8).plus(4 * side);
            load_element(address, 4, query.eq(query)).min(key_count)
        };
        let first = bound(first_query, 0).min(key_count - 1).warp_uniform();
        let end = bound(first_query + (WGMMA_M - 1), 1).max(first + 1).warp_uniform();
        let queries = [0, 8].map(|distance| first_query + Accumulator::upper_row() + distance);
        let [starts, ends] = [0, 1].map(|side| queries.map(|query| bound(query, side).min(end).max(first) - first));
        let ends = [0, 1].map(|row| ends[row].max(starts[row]));
        Self { first, count: end - first, queries, starts, ends }
    }

    /// Loads each row's bias for the `keys` keys from `first_key` on, in the order of [`Accumulator::row`]. `bias` has
    /// an `F32` for each of its `distances`.
    pub fn load_bias(&self, bias: Address, distances: Int, first_key: Int, keys: u32) -> [Vec<Float>; 2] {
        let last = distances - 1;
        let always = last.eq(last);
        self.queries.map(|query| {
            let own_index = self.first + own_key(first_key) - query + distances / 2;
            let load = |index: u32| {
                let clamped = (own_index + key_offset(index)).max_signed(0).min(last);
                Float::from_bits(load_element(bias.at(clamped, 4), 4, always))
            };
            (0..keys / 4).map(load).collect()
        })
    }

    /// Makes the scores of the keys that a query does not see minus infinity.
    pub fn hide_keys(&self, scores: &Accumulator, first_key: Int, keys: u32) {
        let is_cut =
            first_key.lt(self.starts[0].max(self.starts[1])) | self.ends[0].min(self.ends[1]).lt(first_key + keys);
        when(is_cut, || {
            for row in [0, 1] {
                // A key before the start wraps around to a large number.
                let position = own_key(first_key) - self.starts[row];
                let seen = self.ends[row] - self.starts[row];
                for (index, score) in (0..).zip(scores.row(row as u32)) {
                    score.set(Float::select((position + key_offset(index)).lt(seen), score, f32::NEG_INFINITY));
                }
            }
        });
    }
}

/// The first of this thread's keys in the block that begins with `first_key`.
fn own_key(first_key: Int) -> Int {
    first_key + Accumulator::thread_in_row() * VECTOR_WIDTH
}

/// The distance from a thread's first key to that of the score at `index` of [`Accumulator::row`].
pub fn key_offset(index: u32) -> u32 {
    index / VECTOR_WIDTH * 32 + index % VECTOR_WIDTH
}
