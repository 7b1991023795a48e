//! Chooses among the tiles and split-K factors of the Hopper tier's matmul, `ptx/matmul.rs`.

use super::launch::{Launch, PushConstants};
use super::matmul_tiles::GemmSize;
use super::operands::{is_aligned_to, optional};
use super::split_k::SplitKMemory;
use super::target::KernelTarget;
use crate::error::{Result, error};
use crate::plan::{Gemm, Step, Storage};
use crate::vulkan::ptx::{
    Divisor, Element, Formula, IMPLICIT_GEMM, LOGISTIC, Logistic, MatmulDesc, Operands, PtxDesc, ROW_VECTORS, WgmmaTile,
};

/// The most pairs of a tile and a number of splits that one matmul can have.
#[cfg(feature = "testing")]
pub const VARIANTS: usize = 18;

/// The numbers of splits that are considered for a tile that allows split-K.
const SPLITS: [u32; 6] = [1, 2, 3, 4, 6, 8];

const fn tile(consumers: u32, m: u32, n: u32, stages: u32, max_splits: u32) -> WgmmaTile {
    WgmmaTile { consumers, m, n, stages, max_splits }
}

/// The driver compiles one PTX kernel at a time, so there are few tiles. Thirteen were timed on the layers of fourteen
/// networks on an H200, and these come within about 2% of the best of all.
const F16_TILES: [WgmmaTile; 7] = [
    tile(2, 128, 256, 4, 1),
    tile(2, 128, 192, 5, 1),
    tile(2, 128, 128, 6, 1),
    tile(2, 256, 32, 4, 1),
    tile(2, 128, 64, 8, 4),
    tile(1, 64, 64, 12, 8),
    tile(1, 64, 32, 16, 8),
];

/// In f32 a stage also holds the weights' corrections, and a thread has two sets of sums.
const F32_TILES: [WgmmaTile; 4] =
    [tile(2, 128, 128, 4, 1), tile(2, 128, 64, 6, 4), tile(1, 64, 64, 8, 8), tile(1, 64, 32, 12, 8)];

/// A step covers twice as much of K as in f16, which leaves little for split-K to gain.
const INTEGER_TILES: [WgmmaTile; 7] = [
    tile(2, 128, 256, 4, 1),
    tile(2, 128, 192, 5, 1),
    tile(2, 128, 128, 6, 1),
    tile(2, 256, 64, 5, 1),
    tile(2, 128, 64, 8, 1),
    tile(1, 64, 64, 12, 1),
    tile(1, 64, 32, 16, 1),
];

pub fn tiles(element: Element, operands: Operands) -> &'static [WgmmaTile] {
    match (operands, element) {
        (Operands::Floats, Element::F16) => &F16_TILES,
        (Operands::Floats, Element::F32) => &F32_TILES,
        _ => &INTEGER_TILES,
    }
}

/// Returns whether `tile` can be the best one for weights of `n` columns, at some M.
fn suits(tile: &WgmmaTile, n: usize) -> bool {
    let width = tile.n as usize;
    // The two widest tiles are about as fast as each other, and the slowest to compile.
    let widest = if n.next_multiple_of(192) <= n.next_multiple_of(256) { 192 } else { 256 };
    match width {
        _ if tile.m > 128 => n <= width,
        32 => true,
        192 | 256 => width == widest && n > 128,
        _ => n > width / 2,
    }
}

/// A tile, and how its workgroups divide K.
struct WgmmaCandidate {
    tile: WgmmaTile,
    tiles: usize,
    splits: usize,
    split_steps: usize,
}

impl WgmmaCandidate {
    /// There are fewer splits than `wanted` if K is short, or if `memory` has no room for so many tiles.
    fn new(tile: WgmmaTile, wanted: u32, size: &GemmSize, steps: usize, memory: &SplitKMemory) -> Self {
        let tiles = size.batches * size.m.div_ceil(tile.m as usize) * size.n.div_ceil(tile.n as usize);
        let split_steps = steps.div_ceil(if memory.has_room_for(tiles) { wanted as usize } else { 1 });
        Self { tile, tiles, splits: steps.div_ceil(split_steps), split_steps }
    }

    fn microseconds(&self, target: &KernelTarget, operands: Operands) -> f32 {
        let WgmmaTile { m, n, .. } = self.tile;
        let per_sm = (self.tiles * self.splits).div_ceil(target.caps.sm_count as usize) as f32;
        let steps = self.split_steps as f32;
        let outputs = (m * n) as f32;
        let step = match (operands, target.storage) {
            (Operands::Floats, Storage::F32) => (m + n) as f32 * 3.6e-3,
            _ => (outputs * 1.9e-5).max((m + n) as f32 * 1.7e-3),
        };
        let reduction = if self.splits > 1 { 1.2 + self.splits as f32 * outputs * 3e-5 } else { 0.0 };
        per_sm * (0.4 + steps * step + outputs * 5e-5 + reduction)
    }
}

/// `arguments` holds those that the shaders have too.
pub fn launch(
    target: &KernelTarget,
    step: &Step,
    gemm: Gemm,
    size: &GemmSize,
    mut arguments: PushConstants,
    memory: &mut SplitKMemory,
) -> Result<Launch> {
    let GemmSize { channels, vector_width, .. } = *size;
    let element = if target.storage == Storage::F16 { Element::F16 } else { Element::F32 };
    let operands = match gemm.quantized {
        None => Operands::Floats,
        Some(rows) if rows.format.has_zeros => Operands::CodesWithZeroPoints,
        Some(_) => Operands::Codes,
    };
    let steps = (size.k / vector_width).div_ceil(ROW_VECTORS as usize);
    let activation = Formula::of(gemm.activation, element);
    let activation = activation.ok_or_else(|| error!(Internal, "{} has no PTX", step.label))?;
    // Skipping channels masks those past the end too.
    let skips_channels = gemm.skipped_channels != [0; 2];
    // Whatever follows the last code meets a weight of 0, so only a sum of the codes themselves needs a mask.
    let needs_no_mask = channels.is_multiple_of(vector_width) || skips_channels || operands == Operands::Codes;
    let lane_columns = operands.lane_columns(element) as usize;
    let whole_vectors = size.n.is_multiple_of(lane_columns)
        && needs_no_mask
        && is_aligned_to(&step.result, 2, element.vector_width() as usize)
        && optional(step, 2).is_none_or(|bias| is_aligned_to(bias, 1, 4));
    let mut candidates = Vec::new();
    let mut variants = Vec::new();
    for &tile in tiles(element, operands).iter().filter(|tile| suits(tile, size.n)) {
        let desc = MatmulDesc {
            tile,
            activation,
            skipped_channels: gemm.skipped_channels.map(|count| count as u32),
            whole_vectors,
            saturates: target.saturates(),
            element,
            operands,
        };
        // Without split-K, every tile adds its products in the same order.
        let max_splits = if target.is_batch_invariant { 1 } else { tile.max_splits };
        for splits in SPLITS.into_iter().filter(|&splits| splits <= max_splits) {
            candidates.push(WgmmaCandidate::new(tile, splits, size, steps, memory));
            variants.push(desc.pipeline());
        }
    }
    let chosen = target.choose(candidates.len(), &|index| candidates[index].microseconds(target, operands))?;
    let WgmmaCandidate { tile, tiles, splits, split_steps } = candidates[chosen];

    // A launch that is too long for one submission is cut into parts, and each part needs a workgroup for every SM.
    let flops = size.flops();
    let parts = flops.div_ceil(target.caps.submission_flops) as usize;
    let workgroups = (tiles * splits).min(parts * target.caps.sm_count as usize);
    let reserved = (splits > 1).then(|| memory.reserve(tiles, splits * (tile.m * tile.n) as usize));
    let counts_rows_first = size.m < size.n;
    let line_tiles =
        if counts_rows_first { size.m.div_ceil(tile.m as usize) } else { size.n.div_ceil(tile.n as usize) };
    arguments
        .sizes(&[tiles * splits, workgroups, counts_rows_first.into()])
        .addresses(&[reserved.as_ref().map(|reserved| &reserved.partial_sums)])
        .words(&[reserved.map_or(0, |reserved| reserved.first_counter)])
        .sizes(&[size.k / vector_width, steps, split_steps])
        .words([splits, tiles / size.batches, line_tiles].map(Divisor::words).as_flattened());
    let logistic = gemm.activation.and_then(|activation| Logistic::of(activation, element));
    arguments.add_flag_bits(if logistic.is_some() { LOGISTIC } else { 0 }).words(&logistic.unwrap_or_default().words());
    if let Some(window) = gemm.window {
        arguments.add_flag_bits(IMPLICIT_GEMM);
        for axis in window {
            let dilation = if gemm.reversed { axis.dilation.wrapping_neg() } else { axis.dilation };
            arguments
                .sizes(&[axis.input, axis.stride, dilation, axis.before as usize])
                .words(&Divisor::words(axis.output));
        }
        arguments.words([window[1].kernel, channels.div_ceil(vector_width)].map(Divisor::words).as_flattened());
    }
    Ok(Launch { variants, chosen, arguments, workgroups, flops })
}
