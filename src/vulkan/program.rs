//! A plan with its kernels chosen, and the command buffers recorded from it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::api::{CommandBuffer, PUSH_WORDS, Pipeline, Pipelines, Recorder, Stream, Timestamps};
use super::device_weights::DeviceWeights;
use super::kernels::{KernelTarget, Launch};
use super::workspace::Workspace;
use crate::backend::IoSlot;
use crate::error::Result;
use crate::plan::{Plan, PlanBuffer, Step};
use crate::stats::KernelTime;

/// What a launch, and each element that it writes, cost beside its arithmetic, as operations. Only for cutting slices.
const LAUNCH_COST: u64 = 400_000_000;
const ELEMENT_COST: u64 = 300;

pub struct Program {
    pub plan: Plan,
    /// One for each step, by stage.
    pub launches: Vec<Vec<Launch>>,
}

/// Some or all of a launch's workgroups.
struct Dispatch {
    pipeline: Arc<Pipeline>,
    arguments: [u32; PUSH_WORDS],
    workgroups: u32,
    barrier: bool,
    flops: u64,
    cost: u64,
}

impl Dispatch {
    fn record(&self, recorder: &mut Recorder) {
        if self.barrier {
            recorder.kernel_barrier();
        }
        recorder.dispatch(&self.pipeline, &self.arguments, self.workgroups);
    }
}

/// Where a program's memory and pipelines are.
pub struct Bindings<'a> {
    pub pipelines: &'a Pipelines,
    pub weights: &'a DeviceWeights,
    pub workspace: &'a mut Workspace,
    pub io_slot: IoSlot,
}

impl Program {
    pub fn new(plan: Plan, target: &KernelTarget) -> Result<Self> {
        let launches = plan.stages.iter().map(|stage| stage.steps.iter().map(|step| target.launch(step)).collect());
        Ok(Self { launches: launches.collect::<Result<_>>()?, plan })
    }

    /// For each stage, the submissions that run it: about `slices` in all, of about equal length. None holds more work
    /// than the device's watchdog allows.
    pub fn record(&self, stream: &Stream, bindings: Bindings, slices: usize) -> Result<Vec<Vec<Rc<CommandBuffer>>>> {
        let descriptor = bindings.workspace.descriptor(bindings.io_slot, bindings.pipelines)?;
        let stages = self.dispatches(stream, bindings)?;
        let budget = stream.context().physical.caps.submission_flops;
        let slice = stages.iter().flatten().flatten().map(|it| it.cost).sum::<u64>() / slices.max(1) as u64 + 1;
        let submissions = |launches: Vec<Vec<Dispatch>>| {
            let dispatches = launches.into_iter().flatten().collect::<Vec<_>>();
            let mut flops = 0;
            let mut cost = 0;
            let continues = |last: &Dispatch, next: &Dispatch| {
                flops += last.flops;
                cost += last.cost;
                let fits = flops + next.flops <= budget && cost / slice == (cost - last.cost) / slice;
                flops *= u64::from(fits);
                fits
            };
            let record = |part: &[Dispatch]| {
                stream.record(|recorder| {
                    recorder.bind(&descriptor);
                    part.iter().for_each(|it| it.record(recorder));
                })
            };
            dispatches.chunk_by(continues).map(|part| record(part).map(Rc::new)).collect()
        };
        stages.into_iter().map(submissions).collect()
    }

    /// Times each step alone. The slot must hold the inputs of a run that has just succeeded.
    pub fn profile(&self, stream: &mut Stream, bindings: Bindings) -> Result<Vec<KernelTime>> {
        const REPEATS: usize = 15;
        let descriptor = bindings.workspace.descriptor(bindings.io_slot, bindings.pipelines)?;
        let launches: Vec<_> = self.dispatches(stream, bindings)?.into_iter().flatten().collect();
        let timestamps = Timestamps::new(stream.context(), launches.len())?;
        let commands = stream.record(|recorder| {
            recorder.bind(&descriptor);
            timestamps.mark(recorder, 0);
            for (index, dispatches) in launches.iter().enumerate() {
                dispatches.iter().for_each(|it| recorder.dispatch(&it.pipeline, &it.arguments, it.workgroups));
                recorder.kernel_barrier();
                timestamps.mark(recorder, index + 1);
            }
        })?;
        let runs = (0..REPEATS).map(|_| stream.run(&commands).and_then(|()| timestamps.intervals()));
        let runs = runs.collect::<Result<Vec<_>>>()?;

        let steps = self.plan.steps().zip(self.launches.iter().flatten()).enumerate();
        let timed = steps.map(|(index, (step, launch))| {
            let mut times: Vec<Duration> = runs.iter().map(|run| run[index]).collect();
            times.sort_unstable();
            let shapes: Vec<_> =
                [&step.result].into_iter().chain(step.inputs.iter().take(2).flatten()).map(|it| it.shape()).collect();
            let kernel = format!("{}#{} {shapes:?}", launch.pipeline().shader.name, launch.chosen);
            KernelTime { label: step.label.to_string(), kernel, flops: launch.flops, time: times[REPEATS / 2] }
        });
        Ok(timed.collect())
    }

    /// The dispatches of each step of each stage.
    fn dispatches(&self, stream: &Stream, bindings: Bindings) -> Result<Vec<Vec<Vec<Dispatch>>>> {
        let Bindings { pipelines, weights, workspace, io_slot } = bindings;
        let address = |buffer: &Option<PlanBuffer>| match buffer {
            Some(PlanBuffer::Placed { region, bytes }) => {
                Ok(workspace.buffer(io_slot, *region)?.address() + bytes.start as u64)
            }
            Some(PlanBuffer::Weight(weight)) => weights.address(weight),
            None => Ok(0),
        };
        let addresses = self.plan.buffers.iter().map(address).collect::<Result<Vec<_>>>()?;
        let caps = stream.context().physical.caps;

        let cut = |step: &Step, launch: &Launch| {
            let pipeline = pipelines.get(launch.pipeline())?;
            let mut arguments = launch.arguments.resolve(&addresses);
            let pieces = launch.flops.div_ceil(caps.submission_flops).max(1) as usize;
            let most = launch.workgroups.div_ceil(pieces).clamp(1, caps.workgroups as usize);
            let dispatch = |first: usize| {
                let workgroups = most.min(launch.workgroups - first);
                let flops = launch.flops / launch.workgroups as u64 * workgroups as u64;
                arguments[0] = first as u32;
                Dispatch {
                    pipeline: pipeline.clone(),
                    arguments,
                    workgroups: workgroups as u32,
                    barrier: step.barrier && first == 0,
                    flops,
                    cost: LAUNCH_COST
                        + flops
                        + ELEMENT_COST * (step.result.layout.len() / launch.workgroups * workgroups) as u64,
                }
            };
            Ok((0..launch.workgroups).step_by(most).map(dispatch).collect())
        };
        let stages = self.plan.stages.iter().zip(&self.launches);
        stages
            .map(|(stage, launches)| stage.steps.iter().zip(launches).map(|(step, it)| cut(step, it)).collect())
            .collect()
    }
}
