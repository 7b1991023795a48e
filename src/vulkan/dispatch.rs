//! Cuts kernel launches into dispatches, and groups dispatches into submissions.
//!
//! A driver resets a device whose submission runs for a few seconds, and a long submission also delays other models.

use std::sync::Arc;

use super::api::{DeviceCaps, Pipeline, Pipelines, Recorder};
use super::header::WAITS;
use super::kernels::Launch;
use crate::error::Result;
use crate::plan::Step;

/// The overhead of a dispatch, and of each element that it writes, in floating-point operations of equal time.
const DISPATCH_COST: u64 = 400_000_000;
const ELEMENT_COST: u64 = 300;

/// One `vkCmdDispatch`, which runs some or all of a launch's workgroups.
pub struct Dispatch {
    pub pipeline: Arc<Pipeline>,
    pub arguments: Vec<u32>,
    pub workgroups: u32,
    /// A barrier must come before this dispatch.
    pub barrier: bool,
    /// See `header.rs`.
    counter_code: u32,
    flops: u64,
    /// An estimate of the time, for cutting a run into slices of equal length.
    pub cost: u64,
}

impl Dispatch {
    pub fn record(&self, recorder: &mut Recorder) {
        recorder.dispatch(&self.pipeline, &self.arguments, self.workgroups, self.counter_code);
    }
}

/// Makes the dispatches of one plan's steps.
pub struct Dispatcher<'a> {
    pub pipelines: &'a Pipelines,
    pub caps: DeviceCaps,
    /// The device address of each of the plan's buffers.
    pub addresses: Vec<u64>,
}

impl Dispatcher<'_> {
    /// Cuts `launch` so that each dispatch keeps to the device's limits on workgroups and on work per submission.
    pub fn dispatches(&self, step: &Step, launch: &Launch, counter_code: u32) -> Result<Vec<Dispatch>> {
        let with_counters = (counter_code != 0).then(|| launch.pipeline().with_counters()).flatten();
        let pipeline = self.pipelines.get(with_counters.as_ref().unwrap_or(launch.pipeline()))?;
        let mut arguments = launch.arguments.resolve(&self.addresses);
        let parts = launch.flops.div_ceil(self.caps.submission_flops).max(1) as usize;
        let max_workgroups = launch.workgroups.div_ceil(parts).clamp(1, self.caps.workgroups as usize);
        let mut dispatches = Vec::new();
        for first in (0..launch.workgroups).step_by(max_workgroups) {
            let workgroups = max_workgroups.min(launch.workgroups - first);
            let flops = launch.flops / launch.workgroups as u64 * workgroups as u64;
            let elements = step.result.layout.len() / launch.workgroups * workgroups;
            arguments[0] = first as u32;
            dispatches.push(Dispatch {
                pipeline: pipeline.clone(),
                arguments: arguments.clone(),
                workgroups: workgroups as u32,
                barrier: step.barrier && first == 0 && counter_code & WAITS == 0,
                counter_code,
                flops,
                cost: DISPATCH_COST + flops + ELEMENT_COST * elements as u64,
            });
        }
        Ok(dispatches)
    }
}

/// Groups `dispatches` into submissions. One ends where the next dispatch would take it past `max_flops`, and wherever
/// the total cost so far has passed a multiple of `slice_cost`.
pub fn group_into_submissions(dispatches: &[Dispatch], max_flops: u64, slice_cost: u64) -> Vec<&[Dispatch]> {
    let mut submissions = Vec::new();
    let mut start = 0;
    let mut flops = 0;
    let mut total_cost = 0;
    for (index, dispatch) in dispatches.iter().enumerate() {
        let slice = total_cost / slice_cost;
        total_cost += dispatch.cost;
        flops += dispatch.flops;
        let next_fits = dispatches.get(index + 1).is_some_and(|next| flops + next.flops <= max_flops);
        if !next_fits || total_cost / slice_cost != slice {
            submissions.push(&dispatches[start..=index]);
            start = index + 1;
            flops = 0;
        }
    }
    submissions
}
