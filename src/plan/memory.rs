//! Gives every buffer its offset. Two activations share memory only if a barrier lies between their lives.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use super::builder::{Draft, Source};
use super::{ALIGNMENT, Plan, PlanBuffer, PlanConfig, Region, UPLOAD_HEADER};
use crate::error::{Result, ensure};

/// Fills in the plan's buffers and region sizes, from its ordered steps.
pub fn place(drafts: Vec<Draft>, capabilities: PlanConfig, plan: &mut Plan) -> Result<()> {
    let (lives, levels) = lives(plan, drafts.len());
    let guard = capabilities.guard_bytes.next_multiple_of(ALIGNMENT);
    plan.buffers = vec![None; drafts.len()];
    plan.region_bytes = [guard; 3];
    plan.region_bytes[Region::Upload as usize] += UPLOAD_HEADER;

    let mut unplaced = Vec::new();
    for (index, (draft, life)) in drafts.into_iter().zip(lives).enumerate() {
        match (draft.source, life) {
            (_, None) => {}
            (Source::Weight(weight), _) => plan.buffers[index] = Some(PlanBuffer::Weight(weight)),
            (Source::Region { region, bytes }, Some(life)) => unplaced.push((index, region, bytes, life)),
        }
    }
    // Largest first, each into the lowest gap that is free for its whole life.
    unplaced.sort_by_key(|&(_, _, bytes, _)| Reverse(bytes));
    // By level, the ranges that are in use then, and those of them that are first used then.
    let mut in_use: Vec<Vec<Range<usize>>> = vec![Vec::new(); levels];
    let mut born = in_use.clone();
    for (index, region, bytes, life) in unplaced {
        let room = bytes.next_multiple_of(ALIGNMENT) + guard;
        let end = &mut plan.region_bytes[region as usize];
        let mut offset = *end;
        if region == Region::Arena {
            let first = *life.start();
            let last = *life.end();
            let taken = born[first + 1..=last].iter().flatten().chain(&in_use[first]);
            offset = lowest_gap(taken.cloned().collect(), guard, room);
            born[first].push(offset..offset + room);
            in_use[life].iter_mut().for_each(|ranges| ranges.push(offset..offset + room));
        }
        *end = (*end).max(offset + room);
        plan.buffers[index] = Some(PlanBuffer::Placed { region, bytes: offset..offset + bytes });
    }

    let bytes = plan.region_bytes.into_iter().max().unwrap_or(0);
    let limit = capabilities.buffer_bytes;
    ensure!(
        bytes <= limit,
        OutOfMemory,
        "these inputs need {bytes} bytes in one allocation; the device's limit is {limit}"
    );
    Ok(())
}

/// The levels in which each buffer is in use, and how many levels there are.
fn lives(plan: &Plan, buffers: usize) -> (Vec<Option<RangeInclusive<usize>>>, usize) {
    let mut lives: Vec<Option<RangeInclusive<usize>>> = vec![None; buffers];
    let mut level = 0;
    for stage in &plan.stages {
        for step in &stage.steps {
            level += usize::from(step.barrier);
            for view in step.inputs.iter().flatten().chain([&step.result]).chain(&step.faults) {
                let life = &mut lives[view.buffer];
                *life = Some(life.as_ref().map_or(level, |life| *life.start())..=level);
            }
        }
        level += 1;
    }
    (lives, level)
}

fn lowest_gap(mut taken: Vec<Range<usize>>, floor: usize, room: usize) -> usize {
    taken.sort_unstable_by_key(|range| range.start);
    let mut offset = floor;
    for range in taken {
        if offset + room <= range.start {
            break;
        }
        offset = offset.max(range.end);
    }
    offset
}
