//! Assigns every buffer its offset. Two activations share memory only if a barrier lies between their lifetimes.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use super::builder::{BufferDecl, BufferSource};
use super::config::PlanConfig;
use super::execution_plan::{ALIGNMENT, Plan, PlanBuffer, Region, UPLOAD_HEADER};
use crate::collections;
use crate::error::{Result, ensure};

struct Unplaced {
    /// The buffer's index in the plan.
    index: usize,
    region: Region,
    bytes: usize,
    /// The levels in which the buffer is in use.
    lifetime: RangeInclusive<usize>,
}

/// Fills in the plan's buffers and region sizes, from its ordered steps.
pub fn place(buffers: Vec<BufferDecl>, config: PlanConfig, plan: &mut Plan) -> Result<()> {
    let (lifetimes, levels) = lifetimes(plan, buffers.len());
    let guard = config.guard_bytes.next_multiple_of(ALIGNMENT);
    plan.buffers = vec![None; buffers.len()];
    plan.region_bytes = [guard; 3];
    plan.region_bytes[Region::Upload as usize] += UPLOAD_HEADER;

    let mut unplaced = Vec::new();
    for (index, (buffer, lifetime)) in buffers.into_iter().zip(lifetimes).enumerate() {
        match (buffer.source, lifetime) {
            (_, None) => {}
            (BufferSource::Weight(weight), _) => plan.buffers[index] = Some(PlanBuffer::Weight(weight)),
            (BufferSource::Region { region, bytes }, Some(lifetime)) => {
                unplaced.push(Unplaced { index, region, bytes, lifetime })
            }
        }
    }
    // Buffers are placed largest first, each in the lowest gap that is free for its whole lifetime.
    collections::sort_by_key(&mut unplaced, |buffer| Reverse(buffer.bytes));
    // For each level, the byte ranges that are in use, and those whose lifetime starts there.
    let mut in_use: Vec<Vec<Range<usize>>> = vec![Vec::new(); levels];
    let mut starting = in_use.clone();
    for Unplaced { index, region, bytes, lifetime } in unplaced {
        let padded_bytes = bytes.next_multiple_of(ALIGNMENT) + guard;
        let end = &mut plan.region_bytes[region as usize];
        let mut offset = *end;
        if region == Region::Arena {
            let first = *lifetime.start();
            let last = *lifetime.end();
            let mut taken = in_use[first].clone();
            for ranges in &starting[first + 1..=last] {
                taken.extend_from_slice(ranges);
            }
            offset = lowest_gap(taken, guard, padded_bytes);
            starting[first].push(offset..offset + padded_bytes);
            for ranges in &mut in_use[lifetime] {
                ranges.push(offset..offset + padded_bytes);
            }
        }
        *end = (*end).max(offset + padded_bytes);
        plan.buffers[index] = Some(PlanBuffer::Placed { region, bytes: offset..offset + bytes });
    }

    let bytes = plan.region_bytes.into_iter().max().unwrap_or(0);
    let limit = config.buffer_bytes;
    ensure!(
        bytes <= limit,
        OutOfMemory,
        "these inputs need {bytes} bytes in one allocation; the device's limit is {limit}"
    );
    Ok(())
}

/// Returns the lifetime of each buffer, in levels, and the number of levels.
fn lifetimes(plan: &Plan, buffers: usize) -> (Vec<Option<RangeInclusive<usize>>>, usize) {
    let mut lifetimes: Vec<Option<RangeInclusive<usize>>> = vec![None; buffers];
    let mut level = 0;
    for segment in &plan.segments {
        for step in &segment.steps {
            level += usize::from(step.barrier);
            for view in step.inputs.iter().flatten().chain([&step.result]).chain(&step.error_word) {
                let lifetime = &mut lifetimes[view.buffer];
                *lifetime = Some(lifetime.as_ref().map_or(level, |lifetime| *lifetime.start())..=level);
            }
        }
        level += 1;
    }
    (lifetimes, level)
}

fn lowest_gap(mut taken: Vec<Range<usize>>, floor: usize, padded_bytes: usize) -> usize {
    taken.sort_unstable_by_key(|range| range.start);
    let mut offset = floor;
    for range in taken {
        if offset + padded_bytes <= range.start {
            break;
        }
        offset = offset.max(range.end);
    }
    offset
}
