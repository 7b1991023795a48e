//! The one tile of `matmul_vector.comp`, the kernel for matmuls of a few rows, and its cost.

use super::matmul_tiles::{GemmSize, GemmTile, TileCandidate};
use super::target::KernelTarget;

const THREADS: u32 = 128;
/// The threads that share four columns.
const SPLIT_K: u32 = 64;
const TILE_ROWS: u32 = 4;
/// The vectors along K that a thread loads at once.
const STEPS: u32 = 2;
/// Each tile reads its weights anew, so the kernel is not considered for more rows than this.
const MAX_ROWS: usize = 8;

/// Returns whether `tile` is this kernel's. No other kernel splits K so finely.
pub fn has_tile(tile: &GemmTile) -> bool {
    tile.split_k == SPLIT_K
}

pub fn candidate(target: &KernelTarget, size: &GemmSize) -> TileCandidate {
    const TILES_AT_ONCE: usize = 4;
    /// These are in microseconds of one SM. They are estimated from the kernel's instructions.
    const ITERATION_LATENCY: f32 = 0.45;
    const PER_QUAD: f32 = 0.07;
    const PER_TILE: f32 = 0.12;
    let vector_width = target.vector_width() as u32;
    let tile = GemmTile {
        threads: THREADS,
        m: TILE_ROWS,
        n: 4 * THREADS / SPLIT_K,
        k: STEPS * SPLIT_K * vector_width,
        split_k: SPLIT_K,
        fragments_m: vector_width / 4,
        fragments_n: 0,
        stages: 0,
        pass_fragments: 0,
    };
    let tiles_per_sm = tile.count(size).div_ceil(target.caps.sm_count as usize);
    let iterations = size.k.div_ceil(tile.k as usize) as f32;
    let latency = tiles_per_sm.div_ceil(TILES_AT_ONCE) as f32 * iterations * ITERATION_LATENCY;
    let work = tiles_per_sm as f32 * (PER_TILE + iterations * (STEPS * tile.fragments_m) as f32 * PER_QUAD);
    TileCandidate { tile, microseconds: if size.m <= MAX_ROWS { latency + work } else { f32::INFINITY } }
}
