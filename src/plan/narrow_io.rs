//! Halves what crosses the bus in f16 models, where that changes no result.

use std::collections::HashSet;

use super::{Function, Kernel, Narrowing, Stage, Step, Storage};
use crate::tensor::DType;

/// An f32 input that kernels only ever copy to f16 is converted by the host as it is written. An f32 output that is a
/// copy of f16 is widened by the host as it is read. The host's conversion saturates, so inputs need a `narrowing` that
/// does too.
pub fn narrow_transfers(stages: &mut [Stage], narrowing: Narrowing) {
    let is_copy = |step: &Step| matches!(step.kernel, Kernel::Pointwise(Function::Copy, DType::F32));
    let transfers = stages.iter().flat_map(|stage| stage.uploads.iter().chain(&stage.downloads));
    let mut narrowed: HashSet<_> = transfers.filter(|it| it.dtype == DType::F32).map(|it| it.view.buffer).collect();
    for step in stages.iter().flat_map(|stage| &stage.steps) {
        for input in step.inputs.iter().flatten() {
            if !is_copy(step) || step.result.storage != Storage::F16 || !narrowing.saturates() {
                narrowed.remove(&input.buffer);
            }
            if !is_copy(step) || input.storage != Storage::F16 {
                narrowed.remove(&step.result.buffer);
            }
        }
    }

    for Stage { uploads, steps, downloads, .. } in stages {
        let operands = steps.iter_mut().flat_map(|step| step.inputs.iter_mut().flatten().chain([&mut step.result]));
        let views = uploads.iter_mut().chain(downloads).map(|transfer| &mut transfer.view).chain(operands);
        views.filter(|view| narrowed.contains(&view.buffer)).for_each(|view| view.storage = Storage::F16);
    }
}
