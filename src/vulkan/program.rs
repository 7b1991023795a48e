//! A program is a plan with its kernels chosen. This file records one into command buffers, and profiles it.

use std::rc::Rc;
use std::time::Duration;

use super::api::{Buffer, CommandBuffer, Pipelines, Stream, Timestamps};
use super::counters::{CountedStep, CounterPlan};
use super::device_weights::DeviceWeights;
use super::dispatch::{Dispatcher, group_into_submissions};
use super::kernels::{KernelTarget, Launch, SplitKMemory, VariantChoice, launch_for};
use super::measured_tiles::{MeasuredTiles, Problem};
use super::workspace::Workspace;
use crate::backend::IoSlot;
use crate::collections::{self, CollectSmall};
use crate::error::Result;
use crate::plan::{Plan, PlanBuffer, Step};
use crate::stats::KernelTime;

/// A profile reports the median of this many runs.
const PROFILE_RUNS: usize = 15;

pub struct Program {
    pub plan: Plan,
    /// For each segment, the launch of each of its steps.
    pub launches: Vec<Vec<Launch>>,
    /// Only a plan of one segment has these, because a run that fails on them is repeated from its start.
    pub counters: Option<CounterPlan>,
    /// The number and the problem of each step whose tiles have yet to be measured.
    pub unmeasured: Vec<(usize, Problem)>,
}

/// How a run's kernels are kept in order.
#[derive(Clone, Copy, PartialEq)]
pub enum Synchronisation {
    /// The run is cut into about this many submissions of equal length.
    Barriers {
        slices: usize,
    },
    Counters,
}

/// The memory and the pipelines that a program is recorded against.
pub struct Bindings<'a> {
    pub pipelines: &'a Pipelines,
    pub weights: &'a DeviceWeights,
    pub workspace: &'a mut Workspace,
    pub io_slot: IoSlot,
}

impl Program {
    /// Without `tiles`, the cost model alone chooses.
    pub fn new(mut plan: Plan, target: &KernelTarget, tiles: Option<&MeasuredTiles>) -> Result<Self> {
        let mut split_k = SplitKMemory::new(plan.buffers.len());
        let mut launches = Vec::new();
        let mut counted_steps = Vec::new();
        let mut unmeasured = Vec::new();
        let mut step_numbers = 0..;
        for segment in &plan.segments {
            let mut of_segment = Vec::new();
            for (step, number) in segment.steps.iter().zip(&mut step_numbers) {
                if step.barrier {
                    split_k.begin_level();
                }
                let split_k_before = split_k.clone();
                let mut launch = launch_for(target, step, &mut split_k)?;
                if let Some((tiles, problem)) =
                    tiles.and_then(|tiles| Some((tiles, Problem::of(target, step, &launch)?)))
                {
                    match tiles.variant(problem) {
                        Some(variant) if variant != launch.chosen => {
                            split_k = split_k_before;
                            let target = KernelTarget { choice: VariantChoice::Measured(variant), ..*target };
                            launch = launch_for(&target, step, &mut split_k)?;
                        }
                        None if !tiles.is_full() => unmeasured.push((number, problem)),
                        _ => {}
                    }
                }
                if target.caps.has_counters && plan.segments.len() == 1 {
                    let has_counter_build = launch.pipeline().with_counters().is_some();
                    counted_steps.push(CountedStep { step, workgroups: launch.workgroups, has_counter_build });
                }
                of_segment.push(launch);
            }
            launches.push(of_segment);
        }
        let counters = CounterPlan::new(&counted_steps, &target.caps);
        plan.add_scratch(split_k.peak_bytes());
        Ok(Self { plan, launches, counters, unmeasured })
    }

    /// Returns whether measurement has since found a faster variant for some step.
    pub fn has_slower_tiles(&self, tiles: &MeasuredTiles) -> bool {
        let launches: Vec<_> = self.launches.iter().flatten().collect_small();
        self.unmeasured
            .iter()
            .any(|&(number, problem)| tiles.variant(problem).is_some_and(|it| it != launches[number].chosen))
    }

    /// The index of the buffer that holds the partial sums of split-K.
    pub fn scratch_buffer(&self) -> usize {
        self.plan.buffers.len() - 1
    }

    /// Records the submissions of each segment. There are more than asked for if one would otherwise be long enough for
    /// the driver to reset the device.
    pub fn record(
        &self,
        stream: &Stream,
        bindings: Bindings,
        synchronisation: Synchronisation,
    ) -> Result<Vec<Vec<Rc<CommandBuffer>>>> {
        let descriptor = bindings.workspace.descriptor(bindings.io_slot, bindings.pipelines)?;
        let dispatcher = self.dispatcher(stream, bindings)?;
        let (slices, codes) = match (synchronisation, &self.counters) {
            (Synchronisation::Barriers { slices }, _) => (slices, &[][..]),
            (Synchronisation::Counters, counters) => (1, counters.as_ref().map_or(&[][..], |counters| &counters.codes)),
        };
        let mut codes = codes.iter().copied();
        let mut segments = Vec::new();
        let mut total_cost = 0;
        for (segment, launches) in self.plan.segments.iter().zip(&self.launches) {
            let mut dispatches = Vec::new();
            for (step, launch) in segment.steps.iter().zip(launches) {
                dispatches.append(&mut dispatcher.dispatches(step, launch, codes.next().unwrap_or(0))?);
            }
            total_cost += dispatches.iter().map(|dispatch| dispatch.cost).sum::<u64>();
            segments.push(dispatches);
        }

        let slice_cost = total_cost / slices.max(1) as u64 + 1;
        let mut recorded = Vec::new();
        for dispatches in &segments {
            let mut submissions = Vec::new();
            for submission in group_into_submissions(dispatches, dispatcher.caps.submission_flops, slice_cost) {
                let commands = stream.record(&|recorder| {
                    recorder.bind(&descriptor);
                    for dispatch in submission {
                        if dispatch.barrier {
                            recorder.kernel_barrier();
                        }
                        dispatch.record(recorder);
                    }
                })?;
                submissions.push(Rc::new(commands));
            }
            recorded.push(submissions);
        }
        Ok(recorded)
    }

    /// Times each step on its own. The workspace must hold the inputs of a run that has just succeeded.
    pub fn profile(&self, stream: &mut Stream, bindings: Bindings) -> Result<Vec<KernelTime>> {
        let steps: Vec<_> = self.plan.steps().zip(self.launches.iter().flatten()).collect_small();
        if steps.is_empty() {
            return Ok(Vec::new());
        }
        let runs = self.time_steps(&steps, stream, bindings, None, PROFILE_RUNS)?;
        let mut profile = Vec::new();
        for (index, (step, launch)) in steps.iter().enumerate() {
            let mut times: Vec<Duration> = runs.iter().map(|run| run[index]).collect_small();
            collections::sort(&mut times);
            profile.push(KernelTime {
                label: step.label.to_string(),
                kernel: describe_kernel(step, launch),
                flops: launch.flops,
                time: times[PROFILE_RUNS / 2],
            });
        }
        Ok(profile)
    }

    /// Runs `steps` with a barrier after each, so many times. Returns each step's time in each run. `scratch` takes the
    /// place of the plan's own.
    pub fn time_steps(
        &self,
        steps: &[(&Step, &Launch)],
        stream: &mut Stream,
        bindings: Bindings,
        scratch: Option<&Buffer>,
        runs: usize,
    ) -> Result<Vec<Vec<Duration>>> {
        let descriptor = bindings.workspace.descriptor(bindings.io_slot, bindings.pipelines)?;
        let mut dispatcher = self.dispatcher(stream, bindings)?;
        if let Some(scratch) = scratch {
            dispatcher.addresses[self.scratch_buffer()] = scratch.address();
        }
        let mut step_dispatches = Vec::new();
        for (step, launch) in steps {
            step_dispatches.push(dispatcher.dispatches(step, launch, 0)?);
        }
        let timestamps = Timestamps::new(stream.context(), steps.len())?;
        let commands = stream.record(&|recorder| {
            recorder.bind(&descriptor);
            timestamps.mark(recorder, 0);
            for (index, dispatches) in step_dispatches.iter().enumerate() {
                for dispatch in dispatches {
                    dispatch.record(recorder);
                }
                recorder.kernel_barrier();
                timestamps.mark(recorder, index + 1);
            }
        })?;
        (0..runs).map(|_| stream.run(&commands).and_then(|()| timestamps.intervals())).collect_small()
    }

    fn dispatcher<'a>(&self, stream: &Stream, bindings: Bindings<'a>) -> Result<Dispatcher<'a>> {
        let Bindings { pipelines, weights, workspace, io_slot } = bindings;
        let mut addresses = Vec::new();
        for buffer in &self.plan.buffers {
            addresses.push(match buffer {
                Some(PlanBuffer::Placed { region, bytes }) => {
                    workspace.buffer(io_slot, *region)?.address() + bytes.start as u64
                }
                Some(PlanBuffer::Weight(weight)) => weights.address(weight)?,
                None => 0,
            });
        }
        Ok(Dispatcher { pipelines, caps: stream.context().physical.caps, addresses })
    }
}

/// The shader, its variant, and the shapes of the result and the first two inputs.
fn describe_kernel(step: &Step, launch: &Launch) -> String {
    let mut shapes = vec![step.result.shape()];
    for input in step.inputs.iter().take(2).flatten() {
        shapes.push(input.shape());
    }
    format!("{}#{} {shapes:?}", launch.pipeline().shader.name, launch.chosen)
}
