//! The tile shapes of `matmul_mma.comp`, the kernel for NVIDIA's tensor cores, with their split-K factors and cost
//! model.

use super::matmul_tiles::{GemmSize, GemmTile, Mnk, TileCandidate, VECTOR_BYTES, mnk};
use super::target::{KernelTarget, WARP_SIZE};

pub const VARIANTS: usize = 12;
pub const FUSED_NORM_VARIANTS: usize = 3;

/// The rows of `a` in one fragment.
const FRAGMENT_ROWS: u32 = 8;
/// The extent of a block of weights along both N and K.
const BLOCK: u32 = 32;

/// The division of a tile among a workgroup's warps, and its cost.
struct MmaShape {
    /// The grid of warps. Its extent along K is the split-K factor.
    warps: Mnk,
    /// Each warp's part of one iteration: fragments along M, and blocks along N and K.
    per_warp: Mnk,
    /// If set, the rows of `a` pass through shared memory. Otherwise each warp loads its own.
    staged: bool,
    /// The number of such workgroups that an SM runs at once.
    occupancy: usize,
    costs: MmaCosts,
}

/// The coefficients of the cost model, in microseconds.
struct MmaCosts {
    /// The latency of one iteration along K, which the workgroups on an SM overlap.
    iteration_latency: f32,
    per_tile: f32,
    per_tile_iteration: f32,
}

const fn direct(warps: Mnk, per_warp: Mnk, occupancy: usize, costs: MmaCosts) -> MmaShape {
    MmaShape { warps, per_warp, staged: false, occupancy, costs }
}

const fn staged(warps: Mnk, per_warp: Mnk, occupancy: usize, costs: MmaCosts) -> MmaShape {
    MmaShape { warps, per_warp, staged: true, occupancy, costs }
}

const fn costs(iteration_latency: f32, per_tile: f32, per_tile_iteration: f32) -> MmaCosts {
    MmaCosts { iteration_latency, per_tile, per_tile_iteration }
}

/// Fifty shapes were timed on 140 layers of transformers and convolutional networks on an H200, and the costs are a
/// least-squares fit to those times. With these twelve, the cost model's pick is within 3% of the best for each layer.
const SHAPES: [MmaShape; VARIANTS] = [
    staged(mnk(1, 4, 1), mnk(12, 1, 2), 2, costs(0.54, 1.826, 0.227)),
    direct(mnk(4, 1, 1), mnk(4, 2, 1), 3, costs(0.404, 1.013, 0.066)),
    staged(mnk(1, 4, 1), mnk(8, 1, 1), 4, costs(0.473, 0.879, 0.082)),
    staged(mnk(1, 4, 1), mnk(6, 1, 2), 3, costs(0.558, 0.726, 0.11)),
    direct(mnk(4, 1, 1), mnk(4, 1, 1), 6, costs(0.296, 0.444, 0.072)),
    staged(mnk(1, 2, 2), mnk(6, 1, 2), 2, costs(0.653, 0.912, 0.07)),
    staged(mnk(1, 2, 1), mnk(4, 1, 2), 6, costs(0.477, 0.279, 0.051)),
    direct(mnk(1, 1, 8), mnk(5, 1, 2), 1, costs(0.49, 0.719, 0.49)),
    direct(mnk(1, 1, 4), mnk(4, 1, 1), 3, costs(0.377, 0.286, 0.076)),
    direct(mnk(1, 1, 8), mnk(4, 1, 2), 1, costs(0.426, 0.599, 0.426)),
    direct(mnk(1, 1, 8), mnk(2, 1, 2), 2, costs(0.312, 0.228, 0.408)),
    direct(mnk(1, 1, 8), mnk(1, 1, 4), 2, costs(0.291, 0.0, 0.718)),
];

/// The shapes for a matmul with a fused norm, which needs split-K. Their costs are those above, but they use more
/// registers, which lowers their occupancy.
const FUSED_NORM_SHAPES: [MmaShape; FUSED_NORM_VARIANTS] = [
    staged(mnk(1, 2, 2), mnk(6, 1, 2), 2, costs(0.653, 0.912, 0.07)),
    direct(mnk(1, 1, 4), mnk(4, 1, 1), 2, costs(0.377, 0.286, 0.076)),
    direct(mnk(1, 1, 8), mnk(2, 1, 2), 1, costs(0.312, 0.228, 0.408)),
];

/// The output elements of the largest matmul that gains from a fused norm. A larger one's tiles do not all run at once.
pub fn max_fused_norm_outputs(target: &KernelTarget) -> usize {
    const OUTPUTS_PER_SM: usize = 5000;
    let can_fuse = target.mma.is_some()
        && !target.wgmma
        && FUSED_NORM_SHAPES.iter().any(|shape| shape.tile(target, true).is_some());
    if can_fuse { OUTPUTS_PER_SM * target.caps.sm_count as usize } else { 0 }
}

/// The tiles that fit the device, with their estimated times for a matmul of `size`.
pub fn candidates(target: &KernelTarget, size: &GemmSize, fused_norm: bool) -> Vec<TileCandidate> {
    let shapes = if fused_norm { &FUSED_NORM_SHAPES[..] } else { &SHAPES };
    let mut candidates = Vec::new();
    for shape in shapes {
        let Some(tile) = shape.tile(target, fused_norm) else { continue };
        let costs = &shape.costs;
        let tiles_per_sm = tile.count(size).div_ceil(target.caps.sm_count as usize);
        let waves = tiles_per_sm.div_ceil(shape.occupancy) as f32;
        let iterations = size.k.div_ceil(tile.k as usize) as f32;
        let latency = waves * iterations * costs.iteration_latency;
        let work = tiles_per_sm as f32 * (costs.per_tile + iterations * costs.per_tile_iteration);
        candidates.push(TileCandidate { tile, microseconds: latency + work });
    }
    candidates
}

impl MmaShape {
    /// Returns `None` if this shape does not fit the device.
    fn tile(&self, target: &KernelTarget, fused_norm: bool) -> Option<GemmTile> {
        let Self { warps, per_warp, staged, .. } = *self;
        let split_k = warps.k;
        // A software driver takes minutes to compile a tall tile.
        let fragments_m = if target.caps.keep_loops { per_warp.m.min(3) } else { per_warp.m };
        let m = warps.m * fragments_m * FRAGMENT_ROWS;
        let n = warps.n * per_warp.n * BLOCK;
        let threads = warps.m * warps.n * split_k * WARP_SIZE;

        let norm_bytes = if fused_norm { split_k * (8 * m + 4 * n) } else { 0 };
        let shared_vectors = target.mma_shared_bytes(threads).saturating_sub(norm_bytes) / VECTOR_BYTES;
        let staging_vectors = if staged { split_k * 2 * per_warp.k * (4 * m + 4) } else { 0 };
        let partial_sums_fit = |&pass_fragments: &u32| {
            split_k == 1 || split_k * warps.m * pass_fragments * FRAGMENT_ROWS * (n / 4 + 1) <= shared_vectors
        };
        let largest_pass = (1..=fragments_m).rev().find(partial_sums_fit)?;
        let passes = fragments_m.div_ceil(largest_pass);
        let fits = staging_vectors <= shared_vectors && threads <= target.caps.workgroup_threads;
        fits.then_some(GemmTile {
            threads,
            m,
            n,
            k: split_k * per_warp.k * BLOCK,
            split_k,
            fragments_m,
            fragments_n: per_warp.n,
            stages: staged.into(),
            pass_fragments: fragments_m.div_ceil(passes),
        })
    }
}
