//! Launches the kernels that sum over one axis: `normalize`, `softmax`, the two that reduce, and `cumsum`.

use super::codes::result_type;
use super::{Arguments, KernelTarget, Launch, is_aligned, layer_norm, optional, required, shader, storages, stride};
use crate::error::{Result, bail};
use crate::graph::Reduction;
use crate::plan::{Kernel, Step};
use crate::tensor::DType;
use crate::vulkan::api::PipelineDesc;

/// The axis that is summed over.
const ROW: usize = 3;
/// When neighbouring threads take neighbouring rows, at least this many do, so that their reads merge.
const ADJACENT_ROWS: usize = 16;

pub fn launch(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let x = required(step, 0)?;
    let mut epsilon = 0.0;
    let threads = target.threads() as usize;
    let reduce = |kind: Reduction, index: bool, last: bool, dtype: DType| {
        let choices = vec![reduction(kind), index.into(), last.into()];
        match x.storage.is_float() {
            true => (shader!("reduce"), choices),
            false => (shader!("reduce_integers"), [choices, vec![result_type(dtype)]].concat()),
        }
    };
    let (shader, choices) = match step.kernel {
        Kernel::Normalize { epsilon: own, center, .. } => {
            epsilon = own;
            (shader!("layer_norm"), vec![center.into()])
        }
        Kernel::Softmax { log, zero_masked_rows } => (shader!("softmax"), vec![log.into(), zero_masked_rows.into()]),
        Kernel::Reduce(kind, dtype) => reduce(kind, false, false, dtype),
        Kernel::ArgExtreme { largest, last } => {
            reduce(if largest { Reduction::Max } else { Reduction::Min }, true, last, DType::I64)
        }
        Kernel::RunningSum { exclusive, reverse, dtype } => {
            (shader!("cumsum"), vec![exclusive.into(), reverse.into(), result_type(dtype)])
        }
        _ => bail!(Internal, "{} does not work on rows", step.label),
    };

    let length = x.shape()[ROW];
    let rows = x.layout.len() / x.shape()[ROW];
    let across = stride(Some(x), ROW) > 1 && stride(Some(x), ROW - 1) == 1;
    // A lane for each four elements keeps latency low. Once the device is full, fewer lanes mean fewer barriers.
    let filling = (target.caps.cores as usize * 2048).div_ceil(rows).max(if across { 1 } else { 32 });
    let most = if across { threads / ADJACENT_ROWS.min(rows.next_power_of_two()) } else { threads };
    let lanes = length.div_ceil(4).min(filling).next_power_of_two().min(most);

    let operands = [Some(&step.result), Some(x), optional(step, 1), optional(step, 2)];
    let aligned = operands.map(|view| view.is_some_and(|view| is_aligned(view, ROW)));
    let mut arguments = Arguments::new(aligned.into_iter().chain(operands.map(|view| view.is_some())).chain([across]));
    for view in operands {
        arguments.addresses([view]).sizes((0..=ROW).rev().map(|axis| stride(view, axis)));
    }
    arguments.sizes(x.shape().iter().rev().copied()).sizes([lanes]).words([f32::to_bits(epsilon)]);
    let constants = [threads as u32, storages(operands)].into_iter().chain(choices).collect();
    let general =
        Launch::simple(PipelineDesc { shader, constants }, arguments, rows.div_ceil(threads / lanes), x.layout.len());
    // Other shapes may bring other strides.
    Ok(match layer_norm::launch(target, step) {
        Some(quick) => Launch { variants: [quick.variants, general.variants].concat(), ..quick },
        None => general,
    })
}

fn reduction(kind: Reduction) -> u32 {
    match kind {
        Reduction::Sum => 0,
        Reduction::Mean => 1,
        Reduction::Product => 2,
        Reduction::Min => 3,
        Reduction::Max => 4,
    }
}
