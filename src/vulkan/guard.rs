//! For tests: fills working memory with NaN before a run, and afterwards checks that kernels wrote only their results.

use super::api::{Buffer, MemoryKind, Stream};
use super::workspace::Workspace;
use crate::backend::IoSlot;
use crate::error::{Result, bail};
use crate::plan::{Plan, Region};

/// Unused bytes around every buffer.
pub const GUARD_BYTES: usize = 256;
/// These bits are a NaN as an f32, and two NaNs as f16.
const POISON: u32 = u32::MAX;

pub fn poison(stream: &mut Stream, workspace: &mut Workspace, io_slot: IoSlot) -> Result<()> {
    for region in Region::ALL {
        let buffer = workspace.buffer(io_slot, region)?;
        stream.run(&stream.record(&|recorder| recorder.fill(buffer, POISON))?)?;
    }
    Ok(())
}

pub fn inspect(stream: &mut Stream, workspace: &mut Workspace, io_slot: IoSlot, plan: &Plan) -> Result<()> {
    for region in [Region::Arena, Region::Download] {
        let buffer = workspace.buffer(io_slot, region)?;
        let mut copy = Buffer::new(stream.context(), MemoryKind::Host, buffer.size())?;
        stream.run(&stream.record(&|recorder| recorder.copy(buffer, &copy, 0, buffer.size()))?)?;
        find_stray(copy.mapped(), plan, region)?;
    }
    Ok(())
}

fn find_stray(bytes: &mut [u8], plan: &Plan, region: Region) -> Result<()> {
    for view in plan.steps().flat_map(|step| [&step.result].into_iter().chain(&step.error_word)) {
        let Some((_, start)) = plan.place(view).filter(|(own_region, _)| *own_region == region) else { continue };
        for position in view.layout.positions() {
            bytes[start + position * view.storage.size()..][..view.storage.size()].fill(POISON as u8);
        }
    }
    if region == Region::Arena {
        bytes[plan.scratch.clone()].fill(POISON as u8);
    }
    if let Some(stray) = bytes.iter().position(|&byte| byte != POISON as u8) {
        bail!(Internal, "a kernel wrote byte {stray} of the {region:?} region, which is in no result");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::{Graph, Op, Unary};
    use crate::plan::{Narrowing, PlanConfig, Storage, plan};
    use crate::signature::TensorInfo;
    use crate::tensor::DType;

    #[test]
    fn one_byte_before_or_after_a_result_is_found() {
        let mut graph = Graph::default();
        let x = graph.add_input(TensorInfo::new("x", DType::F32, None));
        let hidden = graph.apply("hidden", Op::Unary(Unary::Neg), &[x]).unwrap();
        let y = graph.apply("y", Op::Softmax { axis: 0, log: false }, &[hidden]).unwrap();
        graph.add_output("y", y);
        let config = PlanConfig {
            storage: Storage::F32,
            narrowing: Narrowing::AsDeclared,
            is_batch_invariant: false,
            vector_width: 4,
            mma_weights: false,
            prefers_wgmma: false,
            code_order: None,
            max_fused_norm_outputs: 0,
            max_head_dim: 0,
            max_f32_head_dim: 0,
            buffer_bytes: 1 << 16,
            max_precomputed_bytes: 0,
            guard_bytes: GUARD_BYTES,
        };
        let plan = plan(&graph, &[vec![3]], config, &|_, _| bail!(Internal, "nothing is constant")).unwrap();

        let is_stray = |&at: &usize| {
            let mut bytes = vec![POISON as u8; plan.region_bytes[Region::Arena as usize]];
            bytes[at] = 0;
            find_stray(&mut bytes, &plan, Region::Arena).is_err()
        };
        let allowed: Vec<_> = (0..3 * GUARD_BYTES).filter(|at| !is_stray(at)).collect();
        assert_eq!(allowed, (GUARD_BYTES..GUARD_BYTES + 12).collect::<Vec<_>>());
    }
}
