//! Transfers f32 inputs and outputs as f16, where that changes no result. This halves an f16 model's PCIe traffic.

use std::collections::HashSet;

use super::builder::PendingStep;
use super::config::Narrowing;
use super::execution_plan::Segment;
use super::step::Step;
use super::view::{Storage, View};
use crate::tensor::DType;

/// An f32 input that kernels only copy to f16 is narrowed by the host as it writes it. An f32 output that is a copy of
/// f16 is widened by the host as it reads it. The host's conversion saturates, so an input is narrowed only if
/// `narrowing` saturates too.
pub fn narrow_transfers(steps: &mut [PendingStep], segments: &mut [Segment], narrowing: Narrowing) {
    let mut narrowed = HashSet::new();
    for segment in &*segments {
        for transfer in segment.uploads.iter().chain(&segment.downloads) {
            if transfer.dtype == DType::F32 {
                narrowed.insert(transfer.view.buffer);
            }
        }
    }
    for pending in steps.iter().filter(|pending| !pending.is_dropped) {
        keep_f32_where_needed(&pending.step, narrowing, &mut narrowed);
    }

    let narrow = |view: &mut View| {
        if narrowed.contains(&view.buffer) {
            view.storage = Storage::F16;
        }
    };
    for segment in segments {
        for transfer in segment.uploads.iter_mut().chain(&mut segment.downloads) {
            narrow(&mut transfer.view);
        }
    }
    for PendingStep { step, .. } in steps {
        step.inputs.iter_mut().flatten().for_each(narrow);
        narrow(&mut step.result);
    }
}

/// Removes from `narrowed` the buffers that `step` needs in f32.
fn keep_f32_where_needed(step: &Step, narrowing: Narrowing, narrowed: &mut HashSet<usize>) {
    let is_copy = step.kernel.is_copy();
    for input in step.inputs.iter().flatten() {
        if !is_copy || step.result.storage != Storage::F16 || !narrowing.saturates() {
            narrowed.remove(&input.buffer);
        }
        if !is_copy || input.storage != Storage::F16 {
            narrowed.remove(&step.result.buffer);
        }
    }
}
