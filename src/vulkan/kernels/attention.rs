//! Launches `flash_attention_mma`, `flash_attention_coopmat` and `flash_attention_portable`.

use super::lane_tiles::LANES;
use super::{Arguments, KernelTarget, Launch, is_aligned, lanes_shader, optional, required, shader, stride};
use crate::error::Result;
use crate::plan::Step;
use crate::vulkan::api::PipelineDesc;

/// The queries and keys that a workgroup takes at a time: the constants of the same names in `flash_attention.glsl`.
#[derive(Clone, Copy)]
struct Block {
    threads: u32,
    rows: u32,
    keys: u32,
}

impl Block {
    /// For each number of queries, the block with the most keys that fits the device.
    fn all(target: &KernelTarget, depth: u32) -> Vec<Self> {
        let widest = |rows: u32, keys: &[u32]| keys.iter().find_map(|&keys| Self::new(target, rows, keys, depth));
        let blocks = match target.fragment {
            Some(_) if target.lanes.is_some() => {
                vec![Self::of_teams(target, 1, 4, depth), Self::of_teams(target, 2, 1, depth)]
            }
            Some(_) => vec![widest(1, &[8, 4]), widest(4, &[4, 2, 1])],
            None => vec![widest(8, &[64]), widest(16, &[64, 32]), widest(32, &[32, 16])],
        };
        blocks.into_iter().flatten().collect()
    }

    /// For `flash_attention_mma`: so many teams take sixteen queries each, in each of the `splits` of the keys.
    fn of_teams(target: &KernelTarget, teams: u32, splits: u32, depth: u32) -> Option<Self> {
        let threads = teams * splits * LANES;
        let shared_bytes = if splits > 1 { threads * (2 * depth + 16) } else { 0 };
        // Deep heads leave no registers for more.
        let keys = if depth > 64 { 16 } else { 32 };
        (shared_bytes <= target.room_beside_lanes(threads) && threads <= target.caps.workgroup_threads)
            .then_some(Self { threads, rows: 16 * teams, keys })
    }

    /// On the matrix tier `rows` and `keys` count fragments, and a workgroup is four subgroups.
    fn new(target: &KernelTarget, rows: u32, keys: u32, depth: u32) -> Option<Self> {
        let block = match target.fragment {
            Some(fragment) => {
                let side = fragment.columns.max(fragment.depth);
                Self { threads: 4 * target.caps.subgroup_size, rows: rows * fragment.rows, keys: keys * side }
            }
            None => Self { threads: 128, rows, keys },
        };
        let Self { threads, rows, keys } = block;
        let pitch = depth / target.chunk() as u32 + 1;
        let shared_bytes = 4 * threads
            + match target.fragment {
                Some(_) => 16 * (rows.max(keys) * pitch + rows * (keys.max(depth) / 4 + 1)) + 8 * rows * (keys / 4 + 2),
                None => 16 * ((rows + keys) * pitch + rows * (keys / 4 + 1)),
            };
        let divides = threads.is_multiple_of(rows) && (keys / 4).is_multiple_of(threads / rows);
        (divides && shared_bytes <= target.caps.shared_bytes && threads <= target.caps.workgroup_threads)
            .then_some(block)
    }

    /// In no unit: it only compares blocks.
    fn cost(&self, target: &KernelTarget, workgroups: usize, key_count: usize) -> f32 {
        let [cores, teams, rows, keys] =
            [target.caps.cores, self.threads / LANES, self.rows, self.keys].map(|it| it as usize);
        if target.lanes.is_some() {
            // A core holds twelve teams. Starting and finishing take as long as two blocks of keys.
            return (workgroups.div_ceil(cores * 12 / teams) * (key_count.div_ceil(keys * teams * 16 / rows) + 2))
                as f32;
        }
        // A workgroup's time is part its rows and part reading the keys, and a core overlaps two of them.
        (workgroups.div_ceil(2 * cores) * key_count.next_multiple_of(keys) * (rows + 24)) as f32
    }
}

/// The largest head for which some block fits the device.
pub fn deepest_head(target: &KernelTarget) -> usize {
    [128, 96, 64, 32].into_iter().find(|&depth| !Block::all(target, depth).is_empty()).unwrap_or(0) as usize
}

pub fn launch(target: &KernelTarget, step: &Step, scale: f32, zero_masked_rows: bool) -> Result<Launch> {
    let queries = required(step, 0)?;
    let keys = required(step, 1)?;
    let values = required(step, 2)?;
    let mask = optional(step, 3);
    let [batches, heads, query_count, depth] = [0, 1, 2, 3].map(|axis| queries.shape()[axis]);
    let key_count = values.shape()[2];
    let value_depth = values.shape()[3];
    let padded_depth = depth.max(value_depth).next_multiple_of(32) as u32;
    let blocks = Block::all(target, padded_depth);
    let workgroups = |block: &Block| batches * heads * query_count.div_ceil(block.rows as usize);
    let chosen = target.choose(&blocks, |block| block.cost(target, workgroups(block), key_count))?;

    let mut arguments =
        Arguments::new([mask.is_some(), mask.is_some_and(|mask| is_aligned(mask, 3)), zero_masked_rows]);
    arguments.addresses([Some(&step.result), Some(queries), Some(keys), Some(values), mask]);
    for view in [queries, keys, values] {
        arguments.sizes((0..3).map(|axis| stride(Some(view), axis) / target.chunk()));
    }
    arguments
        .sizes((0..4).map(|axis| stride(mask, axis)))
        .sizes([heads, query_count, key_count])
        .words([scale.to_bits()])
        .sizes([(depth / target.chunk()) | (value_depth / target.chunk()) << 16]);

    let shader = match target.fragment {
        Some(_) if target.lanes.is_some() => lanes_shader!("flash_attention_mma", target),
        Some(_) => shader!("flash_attention_coopmat", true),
        None => shader!("flash_attention_portable"),
    };
    let pipeline = |block: &Block| {
        let storages = [target.storage as u32, mask.map_or(0, |mask| mask.storage as u32)];
        let sizes = [padded_depth, block.rows, block.keys];
        PipelineDesc { shader, constants: target.tiled([&[block.threads][..], &storages, &sizes].concat()) }
    };
    Ok(Launch {
        variants: blocks.iter().map(pipeline).collect(),
        chosen,
        arguments,
        workgroups: workgroups(&blocks[chosen]),
        flops: 2 * (batches * heads * query_count) as u64 * (key_count * (depth + value_depth)) as u64,
    })
}
