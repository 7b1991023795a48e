//! Split-K across workgroups, for a matmul with few tiles and a long K.
//!
//! Each split stores its partial sums, and counts itself in the tile's counter. The last to arrive adds them all up in
//! a fixed order, so the result does not depend on which one that is. No workgroup waits for another.

use super::counters::Counters;
use super::matmul_arguments::{Arguments, WgmmaTile, WorkItem};
use super::memory::{ThreadGroup, VECTOR_BYTES, load_vector};
use super::module::emit;
use super::values::{Float, Int, List, Predicate, for_each, when};
use super::wgmma::Accumulator;

/// The registers that the loads of partial sums may fill at once.
const LOADED_SUMS: u32 = 128;

/// Returns whether this workgroup now has the whole tile's sums. A thread takes part only if it `has_rows` within M.
pub fn reduce(
    tile: &WgmmaTile,
    arguments: &Arguments,
    item: &WorkItem,
    counters: &Counters,
    consumers: &ThreadGroup,
    sums: &[Accumulator],
    has_rows: Predicate,
) -> Predicate {
    let sums: Vec<_> = sums.iter().flat_map(Accumulator::all).copied().collect();
    let splits = arguments.splits.value;
    let split_bytes = 4 * tile.m * tile.n;
    let quad_spacing = consumers.threads * VECTOR_BYTES;
    let is_last = Int::variable(1);
    when(!splits.eq(1), || {
        let start = arguments.partial_sums.at(item.tile * splits, split_bytes).at(Int::thread(), VECTOR_BYTES);
        let own = start.at(item.split, split_bytes);
        for (index, quad) in (0..).zip(sums.chunks(4)) {
            emit!("@{has_rows} st.global.cg.v4.b32 [{own} + {}], {{{}}}", index * quad_spacing, List(quad));
        }
        consumers.synchronise();
        let earlier = Int::variable(0);
        when(Int::thread().eq(0), || earlier.set(counters.arrive(arguments.first_tile_counter + item.tile, splits)));
        is_last.set(Int::select(consumers.any(earlier.eq(splits - 1)), 1, 0));
        when(is_last.eq(1), || {
            sums.iter().for_each(|sum| sum.set(0.0));
            let together = (LOADED_SUMS / tile.consumers / sums.len() as u32).clamp(1, tile.max_splits);
            for_each(splits, together, |first| {
                for offset in 0..together {
                    let split = first + offset;
                    let partial = start.at(split, split_bytes);
                    for (index, quad) in (0..).zip(sums.chunks(4)) {
                        let terms = load_vector(partial.plus(index * quad_spacing), has_rows & split.lt(splits));
                        quad.iter().zip(terms).for_each(|(&sum, term)| sum.set(sum + Float::from_bits(term)));
                    }
                }
            });
        });
    });
    is_last.eq(1)
}
