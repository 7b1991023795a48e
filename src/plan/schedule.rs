//! Orders steps into levels, with one barrier between each level and the next, and drops dead steps.
//!
//! At small batch sizes barriers are the main cost, so independent steps share a level. Each step runs as late as it
//! can, which keeps its result alive for the shortest time.

use std::collections::HashSet;

use super::builder::PendingStep;
use super::execution_plan::Segment;
use crate::collections::CollectSmall;

/// Marks the steps that no download depends on as dropped.
pub fn drop_unused(steps: &mut [PendingStep], segments: &[Segment]) {
    let heights = heights(steps, segments);
    for (pending, height) in steps.iter_mut().zip(heights) {
        pending.is_dropped = height.is_none();
    }
}

/// Fills in each segment's steps, leaving out the dropped ones.
pub fn order(steps: Vec<PendingStep>, segments: &mut [Segment]) {
    let heights = heights(&steps, segments);
    // For each segment, its steps by height.
    let mut levels = vec![Vec::new(); segments.len()];
    for (pending, height) in steps.into_iter().zip(heights) {
        let (Some(height), false) = (height, pending.is_dropped) else { continue };
        let by_height = &mut levels[pending.segment];
        by_height.resize_with(by_height.len().max(height + 1), Vec::new);
        by_height[height].push(pending.step);
    }
    for (segment, by_height) in segments.iter_mut().zip(levels) {
        for mut level in by_height.into_iter().rev() {
            if let Some(first) = level.first_mut() {
                first.barrier = !segment.steps.is_empty();
            }
            segment.steps.append(&mut level);
        }
    }
}

/// For each step, the number of levels of its segment that must follow it. `None` marks a step that is not needed.
fn heights(steps: &[PendingStep], segments: &[Segment]) -> Vec<Option<usize>> {
    let mut downloads = HashSet::new();
    for segment in segments {
        for download in &segment.downloads {
            downloads.insert(download.view.buffer);
        }
    }
    let mut heights: Vec<_> =
        steps.iter().map(|pending| downloads.contains(&pending.step.result.buffer).then_some(0)).collect_small();
    for (index, pending) in steps.iter().enumerate().rev() {
        let Some(height) = heights[index] else { continue };
        let above = height + usize::from(!pending.is_dropped);
        for &dependency in &pending.dependencies {
            let least = if steps[dependency].segment == pending.segment { above } else { 0 };
            heights[dependency] = heights[dependency].max(Some(least));
        }
    }
    heights
}
