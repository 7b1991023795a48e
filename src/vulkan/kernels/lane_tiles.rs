//! The tile shapes of `matmul_mma`, and which of them suits a product.

use super::KernelTarget;
use super::tiles::{CHUNK_BYTES, Problem, Tile};

/// Rows in a run, and columns and depths in a block.
const RUN: u32 = 8;
const BLOCK: u32 = 32;
pub const LANES: u32 = 32;

/// How a workgroup shares out its tile, and what that costs.
#[derive(Clone, Copy)]
struct Shape {
    /// Down, across and along the depth.
    teams: [u32; 3],
    /// What each team has in a round: runs down, blocks across, and blocks along the depth.
    own: [u32; 3],
    staged: bool,
    /// How many such workgroups a core holds at once.
    resident: usize,
    /// Microseconds for each round of those that run together, for each tile, and for each round of each tile.
    prices: [f32; 3],
}

const fn direct(teams: [u32; 3], own: [u32; 3], resident: usize, prices: [f32; 3]) -> Shape {
    Shape { teams, own, staged: false, resident, prices }
}

const fn staged(teams: [u32; 3], own: [u32; 3], resident: usize, prices: [f32; 3]) -> Shape {
    Shape { teams, own, staged: true, resident, prices }
}

pub const VARIANTS: usize = 12;
pub const FUSED_NORM_VARIANTS: usize = 3;

/// Of fifty shapes timed on 140 layers of transformers and convolutional networks on an H200, these twelve, chosen by
/// their prices, come within 3% of the best for each layer. The prices are a least-squares fit to the same times.
const SHAPES: [Shape; VARIANTS] = [
    staged([1, 4, 1], [12, 1, 2], 2, [0.54, 1.826, 0.227]),
    direct([4, 1, 1], [4, 2, 1], 3, [0.404, 1.013, 0.066]),
    staged([1, 4, 1], [8, 1, 1], 4, [0.473, 0.879, 0.082]),
    staged([1, 4, 1], [6, 1, 2], 3, [0.558, 0.726, 0.11]),
    direct([4, 1, 1], [4, 1, 1], 6, [0.296, 0.444, 0.072]),
    staged([1, 2, 2], [6, 1, 2], 2, [0.653, 0.912, 0.07]),
    staged([1, 2, 1], [4, 1, 2], 6, [0.477, 0.279, 0.051]),
    direct([1, 1, 8], [5, 1, 2], 1, [0.49, 0.719, 0.49]),
    direct([1, 1, 4], [4, 1, 1], 3, [0.377, 0.286, 0.076]),
    direct([1, 1, 8], [4, 1, 2], 1, [0.426, 0.599, 0.426]),
    direct([1, 1, 8], [2, 1, 2], 2, [0.312, 0.228, 0.408]),
    direct([1, 1, 8], [1, 1, 4], 2, [0.291, 0.0, 0.718]),
];

/// For products that take a norm, which must be split. The prices are those above, but a core has registers for fewer.
const NORMED_SHAPES: [Shape; FUSED_NORM_VARIANTS] = [
    staged([1, 2, 2], [6, 1, 2], 2, [0.653, 0.912, 0.07]),
    direct([1, 1, 4], [4, 1, 1], 2, [0.377, 0.286, 0.076]),
    direct([1, 1, 8], [2, 1, 2], 1, [0.312, 0.228, 0.408]),
];

/// The results of the largest product that gains by taking a norm itself. Beyond that, its tiles no longer all run at
/// once.
pub fn max_fused_norm_outputs(target: &KernelTarget) -> usize {
    const FOR_EACH_CORE: usize = 5000;
    let can = target.lanes.is_some() && NORMED_SHAPES.iter().any(|shape| shape.tile(target, true).is_some());
    if can { FOR_EACH_CORE * target.caps.cores as usize } else { 0 }
}

/// Those that fit the device, each with an estimate of its time for `problem`, in microseconds.
pub fn priced(target: &KernelTarget, problem: &Problem, normed: bool) -> Vec<(Tile, f32)> {
    let price = |shape: &Shape| {
        let tile = shape.tile(target, normed)?;
        let [wait, start, round] = shape.prices;
        let tiles = tile.count(problem).div_ceil(target.caps.cores as usize);
        let waves = tiles.div_ceil(shape.resident);
        let rounds = problem.depth.div_ceil(tile.depth as usize) as f32;
        Some((tile, waves as f32 * rounds * wait + tiles as f32 * (start + rounds * round)))
    };
    if normed { &NORMED_SHAPES[..] } else { &SHAPES }.iter().filter_map(price).collect()
}

impl Shape {
    fn tile(&self, target: &KernelTarget, normed: bool) -> Option<Tile> {
        let [down, across, splits] = self.teams;
        let [own_down, own_across, steps] = self.own;
        // A software driver takes minutes to compile a tall tile.
        let own_down = if target.caps.keep_loops { own_down.min(3) } else { own_down };
        let rows = down * own_down * RUN;
        let columns = across * own_across * BLOCK;
        let threads = down * across * splits * LANES;
        let norm_bytes = if normed { splits * (8 * rows + 4 * columns) } else { 0 };
        let room = target.room_beside_lanes(threads).saturating_sub(norm_bytes) / CHUNK_BYTES;
        let stages = if self.staged { splits * 2 * steps * (4 * rows + 4) } else { 0 };
        let fits = |pass_down: &u32| splits == 1 || splits * down * pass_down * RUN * (columns / 4 + 1) <= room;
        let passes = own_down.div_ceil((1..=own_down).rev().find(fits)?);
        (stages <= room && threads <= target.caps.workgroup_threads).then_some(Tile {
            threads,
            rows,
            columns,
            depth: splits * steps * BLOCK,
            splits,
            own_down,
            own_across,
            stages: self.staged.into(),
            pass_down: own_down.div_ceil(passes),
        })
    }
}
