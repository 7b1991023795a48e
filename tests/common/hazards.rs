//! Finds memory hazards in a GPU plan: a missing barrier (read after write, write after read), or two live tensors in
//! one place. The check replays the plan byte by byte, and shares no code with the planner's scheduling.

use std::ops::Range;

use vkserve::testing::cpu::CpuPool;
use vkserve::testing::graph::Graph;
use vkserve::testing::plan::{CodeOrder, Narrowing, Plan, PlanBuffer, PlanConfig, Storage, View, plan, plan_stage};

/// A plan for each way that a device may hold its operands, each followed by plans for the stages that might come next.
pub fn plans(graph: &Graph, shapes: &[Vec<usize>]) -> Vec<Plan> {
    let cpu_pool = CpuPool::new(Some(1));
    let make = |(storage, vector_width, mma_weights)| {
        let config = PlanConfig {
            storage,
            narrowing: Narrowing::Everywhere,
            is_batch_invariant: false,
            vector_width,
            mma_weights,
            prefers_wgmma: false,
            code_order: Some(CodeOrder::RowMajor),
            max_fused_norm_outputs: usize::MAX,
            max_head_dim: 128,
            max_f32_head_dim: 128,
            buffer_bytes: 1 << 31,
            max_precomputed_bytes: u64::MAX,
            guard_bytes: 0,
        };
        let evaluate = |op: &_, inputs: &[_]| cpu_pool.evaluate(op, inputs);
        let first = plan(graph, shapes, config, &evaluate).unwrap();
        let guesses = first.next_stage.as_ref().map(|next| next.guesses(graph, 4)).unwrap_or_default();
        let later = guesses.iter().filter_map(|stage| plan_stage(graph, stage, config, &evaluate).ok());
        Vec::from_iter([first].into_iter().chain(later))
    };
    [(Storage::F32, 4, false), (Storage::F16, 4, false), (Storage::F16, 8, true)].into_iter().flat_map(make).collect()
}

/// The last accesses to one byte. A time is the number of a step, counted from 1.
#[derive(Clone, Copy, Default)]
struct ByteState {
    /// The buffer whose data the byte holds, counted from 1.
    holder: u32,
    written: u32,
    read: u32,
}

struct Replay<'a> {
    plan: &'a Plan,
    regions: [Vec<ByteState>; 3],
    now: u32,
    /// Every access up to this time has finished.
    last_barrier: u32,
}

pub fn check(plan: &Plan) -> Result<(), String> {
    let regions = plan.region_bytes.map(|bytes| vec![ByteState::default(); bytes]);
    let mut replay = Replay { plan, regions, now: 0, last_barrier: 0 };
    plan.literals.iter().try_for_each(|(_, view)| replay.write(view))?;
    for segment in &plan.segments {
        segment.uploads.iter().try_for_each(|upload| replay.write(&upload.view))?;
        replay.last_barrier = replay.now;
        for step in &segment.steps {
            if step.barrier {
                replay.last_barrier = replay.now;
            }
            replay.now += 1;
            let read = step.inputs.iter().flatten().try_for_each(|view| replay.read(view));
            let written = read.and_then(|()| {
                [&step.result].into_iter().chain(&step.error_word).try_for_each(|view| replay.write(view))
            });
            written.map_err(|hazard| format!("step {} of {} {hazard}", replay.now, step.label))?;
        }
        replay.last_barrier = replay.now;
        segment.downloads.iter().try_for_each(|download| replay.read(&download.view))?;
    }
    Ok(())
}

impl Replay<'_> {
    fn read(&mut self, view: &View) -> Result<(), String> {
        let now = self.now;
        let last_barrier = self.last_barrier;
        self.for_each_byte(view, |byte| {
            byte.read = now;
            match byte {
                _ if byte.written > last_barrier => {
                    Err(format!("reads what step {} writes, with no barrier", byte.written))
                }
                _ if byte.holder != view.buffer as u32 + 1 => Err("reads memory that does not hold its input".into()),
                _ => Ok(()),
            }
        })
    }

    fn write(&mut self, view: &View) -> Result<(), String> {
        let now = self.now;
        let last_barrier = self.last_barrier;
        self.for_each_byte(view, |byte| {
            let last = byte.written.max(byte.read);
            *byte = ByteState { holder: view.buffer as u32 + 1, written: now, read: 0 };
            if last > last_barrier { Err(format!("overwrites what step {last} uses, with no barrier")) } else { Ok(()) }
        })
    }

    fn for_each_byte(
        &mut self,
        view: &View,
        mut access: impl FnMut(&mut ByteState) -> Result<(), String>,
    ) -> Result<(), String> {
        let (mut memory, bytes) =
            match self.plan.buffers[view.buffer].as_ref().ok_or("uses a buffer that has no memory")? {
                PlanBuffer::Weight(weight) => (None, weight.bytes()),
                PlanBuffer::Placed { region, bytes } => {
                    (Some(&mut self.regions[*region as usize][bytes.clone()]), bytes.len())
                }
            };
        for range in byte_ranges(view) {
            if range.end > bytes {
                return Err("reaches past the end of a buffer".into());
            }
            memory.iter_mut().try_for_each(|memory| memory[range.clone()].iter_mut().try_for_each(&mut access))?;
        }
        Ok(())
    }
}

fn byte_ranges(view: &View) -> Vec<Range<usize>> {
    let size = view.storage.size();
    let mut axes: Vec<_> = view.layout.shape.iter().zip(&view.layout.strides).filter(|axis| *axis.1 > 0).collect();
    axes.sort_by_key(|axis| axis.1);
    let mut starts = vec![view.layout.offset];
    let mut run = 1;
    for (&count, &stride) in axes {
        if stride == run && starts.len() == 1 {
            run *= count;
        } else {
            starts = (0..count).flat_map(|index| starts.iter().map(move |start| start + index * stride)).collect();
        }
    }
    starts.into_iter().map(|start| start * size..(start + run) * size).collect()
}
