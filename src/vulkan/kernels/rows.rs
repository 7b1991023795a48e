//! Launches the kernels that work along one axis: `layer_norm`, `softmax`, `reduce`, `reduce_integers` and `cumsum`.

use super::codes::result_type;
use super::launch::{Launch, PushConstants};
use super::operands::{is_aligned, optional, optional_stride, required, storages, stride};
use super::shaders::shader;
use super::target::KernelTarget;
use super::{channel_blocks, layer_norm};
use crate::error::{Result, bail};
use crate::graph::Reduction;
use crate::plan::{Kernel, Step, View};
use crate::tensor::DType;
use crate::vulkan::api::{PipelineDesc, Shader};

/// The axis that the kernels work along.
const ROW: usize = 3;
/// If neighbouring threads take neighbouring rows, at least this many do, so that their loads coalesce.
const ADJACENT_ROWS: usize = 16;
/// The threads that keep one SM fully occupied.
const THREADS_PER_SM: usize = 2048;
/// If a few workgroups each have at least this many elements, they get `LONG_ROW_THREADS` threads.
const LONG_ROW: usize = 8192;
const LONG_ROW_THREADS: usize = 1024;
/// A thread's partial result takes up to 16 bytes.
const LONG_ROW_SHARED_BYTES: usize = 16 * LONG_ROW_THREADS;

pub fn launch(target: &KernelTarget, step: &Step) -> Result<Launch> {
    let x = required(step, 0)?;
    let scale = optional(step, 1).filter(|_| !matches!(step.kernel, Kernel::Normalize { is_non_affine: true, .. }));
    let operands = [Some(&step.result), Some(x), scale, optional(step, 2)];
    let [outer, middle, inner, length] = x.sizes();
    let rows = outer * middle * inner;
    let costed_rows = target.batch_for_choices(rows);
    let interleaves_rows = stride(x, ROW) > 1 && stride(x, ROW - 1) == 1;
    let mut workgroup_sizes = vec![target.workgroup_size() as usize];
    let is_always_short = matches!(step.kernel, Kernel::Normalize { scale_is_weight: true, .. }) && length < LONG_ROW;
    if target.caps.workgroup_threads as usize >= LONG_ROW_THREADS
        && target.caps.shared_bytes as usize >= LONG_ROW_SHARED_BYTES
        && !is_always_short
    {
        workgroup_sizes.push(LONG_ROW_THREADS);
    }
    let min_rows = if interleaves_rows { ADJACENT_ROWS.min(costed_rows.next_power_of_two()) } else { 1 };
    let has_few_long_rows =
        length * min_rows >= LONG_ROW && costed_rows.div_ceil(min_rows) <= 2 * target.caps.sm_count as usize;
    let chosen = if has_few_long_rows { workgroup_sizes.len() - 1 } else { 0 };
    let threads = workgroup_sizes[chosen];

    // One thread for every four elements gives the lowest latency. Once the device is full, fewer threads per row are
    // faster, because they need fewer barriers.
    let device_threads = target.caps.sm_count as usize * THREADS_PER_SM;
    let to_fill_device = device_threads.div_ceil(costed_rows).max(if interleaves_rows { 1 } else { 32 });
    let row_threads = length.div_ceil(4).min(to_fill_device).next_power_of_two().min(threads / min_rows);

    let aligned = operands.map(|view| view.is_some_and(|view| is_aligned(view, ROW)));
    let present = operands.map(|view| view.is_some());
    let mut arguments = PushConstants::new(&[&aligned[..], &present, &[interleaves_rows]].concat());
    for view in operands {
        arguments.addresses(&[view]).sizes(&[3, 2, 1, 0].map(|axis| optional_stride(view, axis)));
    }
    let epsilon = if let Kernel::Normalize { epsilon, .. } = step.kernel { epsilon } else { 0.0 };
    arguments.sizes(&[length, inner, middle, outer, row_threads]).words(&[epsilon.to_bits()]);

    let (shader, own_constants) = choose_shader(step, x)?;
    let pipeline = |threads: usize| PipelineDesc {
        shader,
        constants: [&[threads as u32, storages(&operands)][..], &own_constants].concat(),
    };
    let workgroups = rows.div_ceil(threads / row_threads);
    let mut launch = Launch::memory_bound(pipeline(workgroup_sizes[0]), arguments, workgroups, x.layout.len());
    launch.variants.extend(workgroup_sizes.get(1).copied().map(pipeline));
    launch.chosen = chosen;
    layer_norm::add_fast_path(&mut launch, target, step, &operands);
    channel_blocks::add_sums(&mut launch, target, step)?;
    Ok(launch)
}

/// Returns the step's shader, and the specialisation constants that follow those of `rows.glsl`.
fn choose_shader(step: &Step, x: &View) -> Result<(&'static Shader, Vec<u32>)> {
    let reduce = |kind: Reduction, gives_index: bool, last: bool, dtype: DType| {
        let mut constants = vec![reduction_code(kind), gives_index.into(), last.into()];
        if x.storage.is_float() {
            return (shader!("reduce"), constants);
        }
        constants.push(result_type(dtype));
        (shader!("reduce_integers"), constants)
    };
    Ok(match step.kernel {
        Kernel::Normalize { center, .. } => (shader!("layer_norm"), vec![center.into()]),
        Kernel::Softmax { log, zero_masked_rows } => (shader!("softmax"), vec![log.into(), zero_masked_rows.into()]),
        Kernel::Reduce(kind, dtype) => reduce(kind, false, false, dtype),
        Kernel::ArgExtreme { largest, last } => {
            reduce(if largest { Reduction::Max } else { Reduction::Min }, true, last, DType::I64)
        }
        Kernel::CumSum { exclusive, reverse, dtype } => {
            (shader!("cumsum"), vec![exclusive.into(), reverse.into(), result_type(dtype)])
        }
        _ => bail!(Internal, "{} does not work on rows", step.label),
    })
}

/// The constant `KIND` of the reduction shaders.
fn reduction_code(kind: Reduction) -> u32 {
    match kind {
        Reduction::Sum => 0,
        Reduction::Mean => 1,
        Reduction::Product => 2,
        Reduction::Min => 3,
        Reduction::Max => 4,
    }
}
