//! The arguments and the tiles that are particular to a matmul in integers. `integer_sums.glsl` names the arguments.

use super::codes::FunctionCode;
use super::launch::PushConstants;
use super::operands::optional;
use super::target::{IntegerKernels, KernelTarget};
use crate::graph::{Quantization, Unary};
use crate::plan::{IntegerGemm, Step, Storage};
use crate::vulkan::api::DeviceCaps;
use crate::vulkan::ptx::{RESIDUAL_HAS_CODES, RESULT_HAS_CODES, ROUNDS_BEFORE_RESIDUAL, SCALES_BY_ROW};

/// The shared memory that a shader may need for the sums of a tile's rows.
const ROW_SUM_BYTES: u32 = 512;

/// Returns `target` with the fragments and the shared memory that the integer shaders have.
pub fn tile_target(target: &KernelTarget) -> KernelTarget {
    let coopmat = if let Some(IntegerKernels::CoopMat(shape)) = target.integers { Some(shape) } else { None };
    let caps = DeviceCaps { shared_bytes: target.caps.shared_bytes - ROW_SUM_BYTES, ..target.caps };
    // Integers give the same sum in any order.
    KernelTarget { coopmat, caps, is_batch_invariant: false, ..*target }
}

/// The two parameters that take the place of the activation's.
pub fn rounding_parameters(integers: IntegerGemm) -> Option<[u32; 2]> {
    integers
        .before_residual
        .map(|quantization| FunctionCode::of_optional(Some(Unary::Quantize(quantization))).parameters)
}

pub fn add_flags(arguments: &mut PushConstants, step: &Step, integers: IntegerGemm) {
    let flags = [
        (SCALES_BY_ROW, integers.input.is_none()),
        (ROUNDS_BEFORE_RESIDUAL, integers.before_residual.is_some()),
        (RESIDUAL_HAS_CODES, integers.residual.is_some()),
        (RESULT_HAS_CODES, step.result.storage == Storage::U8),
    ];
    arguments.add_flag_bits(flags.into_iter().filter(|&(_, is_set)| is_set).map(|(flag, _)| flag).sum());
}

/// The words that take the place of the batch strides of `a`, `b`, the result and the residual.
pub fn scale_words(step: &Step, integers: IntegerGemm) -> [u32; 4] {
    let IntegerGemm { input, residual, result, .. } = integers;
    let scale = |quantization: Option<Quantization>| quantization.map_or(0, |it| it.scale.to_bits());
    let zero = |quantization: Option<Quantization>| quantization.map_or(0, |it| it.min.unsigned_abs() as u8);
    let bytes = [zero(input), zero(residual), zero(result), result.map_or(0, |it| it.max as u8)];
    let input_scale = optional(step, 4).map_or(scale(input), |table| table.layout.offset as u32 / 2);
    [input_scale, u32::from_le_bytes(bytes), scale(result), scale(residual)]
}
