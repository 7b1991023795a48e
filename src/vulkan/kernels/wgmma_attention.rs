//! Launches the Hopper tier's flash attention, `ptx/attention.rs`, and chooses its block size.

use super::flash_attention::{add_mask_arguments, seen_keys};
use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned_to, optional, required, stride};
use super::target::KernelTarget;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::plan::{Step, Storage};
use crate::vulkan::ptx::{AttentionDesc, Divisor, MaskStorage, PtxDesc};

/// The variants for heads of up to `head_dim` elements.
pub fn variants(head_dim: u32, mask: MaskStorage, has_ranges: bool, saturates: bool) -> Vec<AttentionDesc> {
    let block = |keys, stages, warpgroups| AttentionDesc {
        keys,
        stages,
        warpgroups,
        head_dim,
        mask,
        has_ranges: has_ranges.into(),
        saturates: saturates.into(),
    };
    // The first has the lowest latency and the last the highest throughput. A mask's terms, and a large head's results,
    // take the registers that more warpgroups would need.
    match (head_dim <= 64, mask) {
        (true, MaskStorage::Absent) => vec![block(128, 3, 1), block(128, 3, 2), block(64, 3, 4)],
        (true, _) => vec![block(128, 3, 1), block(64, 3, 3)],
        (false, _) => vec![block(64, 3, 1), block(64, 3, 2)],
    }
}

pub fn launch(target: &KernelTarget, step: &Step, scale: f32, zero_masked_rows: bool) -> Result<Launch> {
    let queries = required(step, 0)?;
    let keys = required(step, 1)?;
    let values = required(step, 2)?;
    let mask = optional(step, 3);
    let [batches, heads, query_count, head_dim] = queries.sizes();
    let [_, kv_heads, key_count, value_dim] = values.sizes();
    let mask_storage = match mask.map(|mask| mask.storage) {
        None => MaskStorage::Absent,
        Some(Storage::F16) => MaskStorage::F16,
        Some(Storage::BF16) => MaskStorage::BF16,
        Some(_) => MaskStorage::F32,
    };
    let has_ranges = optional(step, 4).is_some();
    let seen_keys = seen_keys(step, key_count);
    let padded_head_dim = head_dim.max(value_dim).next_multiple_of(32) as u32;
    let mut descs = variants(padded_head_dim, mask_storage, has_ranges, target.saturates());
    if target.is_batch_invariant {
        // Only the size of a block of keys decides the order of the sums.
        descs.iter_mut().for_each(|desc| desc.keys = 64);
    }
    let query_blocks = query_count.div_ceil(64);
    let workgroups = |desc: &AttentionDesc| (batches * heads * query_blocks).div_ceil(desc.warpgroups as usize);
    // Microseconds, fitted to the attention layers of nine networks on an H200.
    let cost = |desc: &AttentionDesc| {
        let waves = workgroups(desc).div_ceil(target.caps.sm_count as usize) as f32;
        let warpgroups = desc.warpgroups as f32;
        waves * (1.5 + seen_keys.next_multiple_of(desc.keys as usize) as f32 * (0.004 + 0.0045 * warpgroups))
    };
    let chosen = target.choose(descs.len(), &|index| cost(&descs[index]))?;

    let vector_width = target.vector_width();
    let is_mask_aligned = !has_ranges && mask.is_some_and(|mask| is_aligned_to(mask, 3, vector_width));
    let mut arguments = PushConstants::new(&[mask.is_some(), is_mask_aligned, zero_masked_rows]);
    arguments.addresses(&[Some(&step.result), mask]);
    for view in [queries, keys, values] {
        arguments.addresses(&[Some(view)]).sizes(&[0, 1, 2].map(|axis| stride(view, axis) / vector_width)).sizes(&[
            view.shape()[2],
            view.shape()[3] / vector_width,
            0,
        ]);
    }
    add_mask_arguments(&mut arguments, step);
    arguments.sizes(&[batches]);
    for divisor in [query_blocks, heads, heads / kv_heads, mask.map_or(1, |mask| mask.shape()[0])] {
        arguments.words(&Divisor::words(divisor));
    }
    arguments.words(&[scale.to_bits()]);
    Ok(Launch {
        variants: descs.iter().map(PtxDesc::pipeline).collect_small(),
        chosen,
        arguments,
        workgroups: workgroups(&descs[chosen]),
        flops: 2 * (batches * heads * query_count) as u64 * (seen_keys * (head_dim + value_dim)) as u64,
    })
}
