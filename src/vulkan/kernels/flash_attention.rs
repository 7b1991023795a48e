//! Launches the flash attention kernels, and chooses their block sizes.
//!
//! `flash_attention_mma.comp` and `flash_attention_coopmat.comp` use the tensor cores, and
//! `flash_attention_portable.comp` runs on any device.

use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, optional, optional_stride, required, stride};
use super::shaders::{mma_shader, plain_shader};
use super::target::{KernelTarget, WARP_SIZE};
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::plan::Step;
use crate::vulkan::api::PipelineDesc;

/// The most variants of an attention kernel.
#[cfg(feature = "testing")]
pub const VARIANTS: usize = 5;
/// The queries in one fragment of the MMA kernel.
const FRAGMENT_QUERIES: u32 = 16;

/// The queries and keys that a workgroup takes at a time: `BLOCK_QUERIES` and `BLOCK_KEYS` in `flash_attention.glsl`.
#[derive(Clone, Copy)]
struct AttentionBlock {
    threads: u32,
    queries: u32,
    keys: u32,
    /// The fragments of queries that each warp of the MMA kernel takes, or the queries that each thread of the others
    /// takes.
    stacked: u32,
    /// Keys and values pass through shared memory.
    is_staged: bool,
}

impl AttentionBlock {
    /// For each of a few numbers of queries, the block with the most keys that fits the device.
    fn candidates(target: &KernelTarget, head_dim: u32, has_mask: bool) -> Vec<Self> {
        let first_fit = |queries: u32, stacked: u32, keys: &[u32]| {
            keys.iter().find_map(|&keys| Self::staged(target, queries, stacked, keys, head_dim))
        };
        let blocks = match target.coopmat {
            Some(_) if target.mma.is_some() => {
                // Registers limit how many queries and keys a warp can take.
                let is_large = head_dim > 64;
                let keys = if is_large { 32 } else { 64 };
                [
                    Self::direct_mma(target, 1, 4, keys / 2, head_dim),
                    Self::direct_mma(target, 2, 1, keys / 2, head_dim),
                    Self::staged_mma(target, 4, 1, keys, head_dim),
                    match is_large {
                        true => Self::staged_mma(target, 8, 1, keys, head_dim),
                        false => Self::staged_mma(target, 4, 2, if has_mask { keys / 2 } else { keys }, head_dim),
                    },
                    Self::direct_mma(target, 1, 8, 16, head_dim),
                ]
            }
            Some(_) => [first_fit(1, 1, &[8, 4]), first_fit(4, 1, &[4, 2, 1]), None, None, None],
            None => [
                first_fit(8, 1, &[64]),
                first_fit(16, 1, &[64, 32]),
                first_fit(32, 2, &[64, 32]).or_else(|| first_fit(32, 1, &[16])),
                first_fit(64, 4, &[64, 32]),
                None,
            ],
        };
        blocks.into_iter().flatten().collect_small()
    }

    /// A block of the MMA kernel in which each warp loads its own keys. They are divided among `split_kv` sets of
    /// `warps` warps each.
    fn direct_mma(target: &KernelTarget, warps: u32, split_kv: u32, keys: u32, head_dim: u32) -> Option<Self> {
        let threads = warps * split_kv * WARP_SIZE;
        let shared_bytes = if split_kv > 1 { threads * (2 * head_dim + 16) } else { 0 };
        let fits = shared_bytes <= target.mma_shared_bytes(threads) && threads <= target.caps.workgroup_threads;
        fits.then_some(Self { threads, queries: FRAGMENT_QUERIES * warps, keys, stacked: 1, is_staged: false })
    }

    /// A block of the MMA kernel whose warps share up to `max_keys` keys.
    fn staged_mma(target: &KernelTarget, warps: u32, stacked: u32, max_keys: u32, head_dim: u32) -> Option<Self> {
        /// The shader's other shared variables take less than this.
        const SPARE_BYTES: u32 = 1024;
        let threads = warps * WARP_SIZE;
        // There are two buffers, each for keys and values of two bytes.
        let fits = |&keys: &u32| 8 * keys * head_dim + SPARE_BYTES <= target.mma_shared_bytes(threads);
        let keys = [max_keys, max_keys / 2].into_iter().find(fits)?;
        let queries = FRAGMENT_QUERIES * stacked * warps;
        let block = Self { threads, queries, keys, stacked, is_staged: true };
        (threads <= target.caps.workgroup_threads).then_some(block)
    }

    /// A block of the kernels that work through shared memory. In the matrix tier, `queries` and `keys` count
    /// fragments, and a workgroup is four subgroups.
    fn staged(target: &KernelTarget, queries: u32, stacked: u32, keys: u32, head_dim: u32) -> Option<Self> {
        let (threads, queries, keys) = match target.coopmat {
            Some(fragment) => (4 * target.caps.subgroup_size, queries * fragment.m, keys * fragment.n.max(fragment.k)),
            None => (128, queries, keys),
        };
        let block = Self { threads, queries, keys, stacked, is_staged: true };
        let fits = (threads * stacked).is_multiple_of(queries)
            && (keys / 4).is_multiple_of(threads * stacked / queries)
            && threads <= target.caps.workgroup_threads
            && block.staged_shared_bytes(target, head_dim) <= target.caps.shared_bytes;
        fits.then_some(block)
    }

    /// The total size of the shader's `shared` arrays.
    fn staged_shared_bytes(self, target: &KernelTarget, head_dim: u32) -> u32 {
        let Self { threads, queries, keys, .. } = self;
        let pitch = head_dim / target.vector_width() as u32 + 1;
        let partials = 4 * threads * self.stacked;
        if target.coopmat.is_some() {
            let staged = 16 * queries.max(keys) * pitch;
            let sums = 16 * queries * (keys.max(head_dim) / 4 + 1);
            let probabilities = 8 * queries * (keys / 4 + 2);
            partials + staged + sums + probabilities
        } else {
            let staged = 16 * (queries + keys) * pitch;
            let probabilities = 16 * queries * (keys / 4 + 1);
            partials + staged + probabilities
        }
    }

    /// A cost without a unit, which serves only to compare blocks.
    fn cost(self, target: &KernelTarget, workgroups: usize, key_count: usize, head_dim: u32) -> f32 {
        let sm_count = target.caps.sm_count as usize;
        if target.mma.is_some() {
            return self.mma_cycles(workgroups.div_ceil(sm_count), key_count, head_dim);
        }
        // An SM overlaps two workgroups. Loading a block of keys takes as long as 24 more queries would.
        let waves = workgroups.div_ceil(2 * sm_count);
        // Reads of shared memory bound the kernel, and a thread's queries share those of keys and values.
        let queries = self.queries as f32 * (0.25 + 0.75 / self.stacked as f32);
        (waves * key_count.next_multiple_of(self.keys as usize)) as f32 * (queries + 24.0)
    }

    /// Estimates the clock cycles that an SM takes for its `workgroups`. Those that run at once overlap their
    /// latencies.
    fn mma_cycles(self, workgroups: usize, key_count: usize, head_dim: u32) -> f32 {
        // On an H100, staging did not pay for a sequence of 128 keys.
        let start_and_finish = if self.is_staged { 8000 } else { 1400 };
        let warps = self.threads / WARP_SIZE;
        let split_kv = warps * self.stacked * FRAGMENT_QUERIES / self.queries;
        let blocks = key_count.div_ceil((self.keys * split_kv) as usize);
        let warps_at_once = match self.stacked * self.keys {
            ..=16 => 16,
            _ if self.stacked > 1 => 8,
            _ => 12,
        };
        let waves = workgroups.div_ceil((warps_at_once / warps) as usize);
        let block_latency = if self.is_staged { 500 } else { 350 + 11 * self.keys as usize };
        // This is one warp's share of the SM, for 32 keys with heads of 64.
        let work = if self.is_staged { 60 + 50 * self.stacked } else { 175 };
        let block_work = (warps * work * self.keys * head_dim) as f32 / (32.0 * 64.0);
        (waves * (start_and_finish + blocks * block_latency)) as f32 + (workgroups * blocks) as f32 * block_work
    }
}

/// The largest head size for which some block fits the device.
pub fn max_head_dim(target: &KernelTarget) -> usize {
    let fits = |&head_dim: &u32| !AttentionBlock::candidates(target, head_dim, true).is_empty();
    [128, 96, 64, 32].into_iter().find(fits).unwrap_or(0) as usize
}

/// The number of keys that a query sees. Ranges are not known while planning, so a usual length stands for them.
pub(super) fn seen_keys(step: &Step, key_count: usize) -> usize {
    const USUAL_SEQUENCE: usize = 384;
    if optional(step, 4).is_some() { key_count.min(USUAL_SEQUENCE) } else { key_count }
}

/// Appends the four strides of the mask. With ranges, those words hold the address of the ranges, and then the number
/// of distances in a head's bias.
pub(super) fn add_mask_arguments(arguments: &mut PushConstants, step: &Step) {
    let mask = optional(step, 3);
    match optional(step, 4) {
        Some(ranges) => arguments.addresses(&[Some(ranges)]).sizes(&[mask.map_or(0, |bias| bias.shape()[1]), 0]),
        None => arguments.sizes(&[0, 1, 2, 3].map(|axis| optional_stride(mask, axis))),
    };
}

pub fn launch(target: &KernelTarget, step: &Step, scale: f32, zero_masked_rows: bool) -> Result<Launch> {
    let queries = required(step, 0)?;
    let keys = required(step, 1)?;
    let values = required(step, 2)?;
    let mask = optional(step, 3);
    let ranges = optional(step, 4);
    let [batches, heads, query_count, head_dim] = queries.sizes();
    let [_, kv_heads, key_count, value_dim] = values.sizes();
    let seen_keys = seen_keys(step, key_count);
    let padded_head_dim = head_dim.max(value_dim).next_multiple_of(32) as u32;
    let blocks = AttentionBlock::candidates(target, padded_head_dim, mask.is_some());
    let workgroups =
        |batches: usize, index: usize| batches * heads * query_count.div_ceil(blocks[index].queries as usize);
    let costed_batches = target.batch_for_choices(batches);
    let cost = |index: usize| blocks[index].cost(target, workgroups(costed_batches, index), seen_keys, padded_head_dim);
    let chosen = target.choose(blocks.len(), &cost)?;

    let vector_width = target.vector_width();
    let is_mask_aligned = ranges.is_none() && mask.is_some_and(|mask| is_aligned(mask, 3));
    let mask_period = mask.map(|mask| mask.shape()[0]).filter(|&period| period < batches);
    let mut arguments = PushConstants::new(&[is_mask_aligned, zero_masked_rows]);
    arguments.addresses(&[Some(&step.result), Some(queries), Some(keys), Some(values), mask]);
    for view in [queries, keys, values] {
        arguments.sizes(&[0, 1, 2].map(|axis| stride(view, axis) / vector_width));
    }
    add_mask_arguments(&mut arguments, step);
    arguments
        .sizes(&[heads, query_count, key_count])
        .words(&[scale.to_bits()])
        .sizes(&[(head_dim / vector_width) | (value_dim / vector_width) << 16])
        .sizes(&[heads / kv_heads, mask_period.unwrap_or(0)]);

    let shader = match target.coopmat {
        Some(_) if target.mma.is_some() => mma_shader!(plain_shader!("flash_attention_mma"), target),
        Some(_) => plain_shader!("flash_attention_coopmat", needs_full_subgroups: true),
        None => plain_shader!("flash_attention_portable", needs_full_subgroups: false),
    };
    let mask_storage = mask.map_or(0, |mask| mask.storage as u32);
    let mut variants = Vec::new();
    for block in &blocks {
        let constants = [
            block.threads,
            target.storage as u32,
            mask_storage,
            padded_head_dim,
            block.queries,
            block.keys,
            mask.is_some().into(),
            block.stacked,
            block.is_staged.into(),
            ranges.is_some().into(),
        ];
        variants.push(PipelineDesc { shader, constants: target.with_device_constants(&constants) });
    }
    Ok(Launch {
        variants,
        chosen,
        arguments,
        workgroups: workgroups(batches, chosen),
        flops: 2 * (batches * heads * query_count) as u64 * (seen_keys * (head_dim + value_dim)) as u64,
    })
}
