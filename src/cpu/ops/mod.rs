//! The CPU kernel of every operator, one family to a file.
//!
//! A kernel's inputs have passed the shape rule, and at least one of its outputs has elements.

mod activation;
mod attention;
mod axis_rows;
mod call;
mod chain;
mod conv;
mod cost;
mod elementwise;
mod encoded;
mod epilogue;
mod float64;
mod fusion;
mod gemm;
mod indexing;
mod matmul;
mod matrix;
mod movement;
mod normalize;
mod normalize_columns;
mod picture;
mod pooling;
mod quantize;
mod random;
mod ranking;
mod recurrent;
mod reduce;
mod resize;
mod sliding_window;
mod softmax;
mod unary;
mod unary_f64;
mod varlen_attention;
mod weight_cache;

pub use call::OpCall;
pub use chain::{Chain, ChainLink, MAX_CHAIN_LENGTH};
pub use conv::{ConvLayer, can_compute_input, compute_fused, conv_of_chain, conv_of_concat, is_fusable};
pub use cost::cost;
pub use encoded::as_bits;
pub use quantize::reads_codes;
pub use weight_cache::WeightCache;

use super::number::with_float;
use super::value::CpuValue;
use super::vnni::Vnni;
use crate::collections::CollectSmall;
use crate::error::{Result, bail};
use crate::graph::Op;
use crate::tensor::{DType, Tensor, WeightRole};

pub fn compute(op: &Op, call: &OpCall) -> Result<Vec<CpuValue>> {
    if let Op::Gather { axis } = op
        && let Some((bits, encoding)) = as_bits(op, call.inputs)
    {
        return Ok(vec![encoded::gather(call, call.axis(*axis)?, &bits, encoding)?]);
    }
    let cx = call.cx;
    let x = call.input(0)?;
    let shape = call.shape;
    let is_f64 = x.dtype == DType::F64;
    let has_codes = call.inputs.iter().flatten().any(|input| input.code_buffer().is_some());
    let quantization = op.result_quantization().filter(|_| Vnni::fastest().is_some());
    let output = match op {
        Op::Unary(_) if x.codes().is_some_and(|(_, own)| own == quantization.as_slice()) => Ok(x.clone()),
        Op::Unary(_) | Op::Binary(_) if has_codes || quantization.is_some() => {
            Chain::new(&[ChainLink { op, call: *call, sources: [None; 2] }], compute)?.compute(cx)
        }
        Op::Unary(function) => unary::unary(cx, *function, x),
        Op::Binary(function) => elementwise::binary(cx, *function, x, call.input(1)?, shape),
        Op::Select => elementwise::select(cx, x, call.input(1)?, call.input(2)?, shape),
        Op::Cast(dtype) => elementwise::cast(cx, x, *dtype),
        Op::Dequantize(layout) => quantize::dequantize(call, layout),
        Op::QuantizeDynamic { axis } => quantize::quantize_dynamic(call, *axis),
        Op::Shape => Ok(Tensor::vector(x.shape().iter().map(|&size| size as i64).collect_small()).into()),
        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => x.reshape(cx, shape),
        Op::Transpose { order } => Ok(x.permute(order)),
        Op::Expand => x.broadcast(shape),
        Op::Slice => movement::slice(call),
        Op::Concat { axis } => movement::concat(call, call.axis(*axis)?),
        Op::Pad(mode) => movement::pad(call, *mode),
        Op::Range => movement::range(call),
        Op::Random { seed } => random::uniform(call, *seed),
        Op::Gather { axis } => match x.quantized_weights(WeightRole::Rows).filter(|_| *axis == 0 && x.rank() == 2) {
            Some(table) => indexing::gather_quantized(call, table),
            None => indexing::gather(call, call.axis(*axis)?),
        },
        Op::GatherElements { axis } => indexing::gather_elements(call, call.axis(*axis)?),
        Op::GatherNd { batch_axes } => indexing::gather_nd(call, *batch_axes),
        Op::ScatterElements { axis, combine } => indexing::scatter_elements(call, call.axis(*axis)?, *combine),
        Op::ScatterNd { combine } => indexing::scatter_nd(call, *combine),
        Op::Reduce { kind, .. } => reduce::reduce(call, *kind),
        Op::ArgExtreme { axis, largest, last } => ranking::arg_extreme(call, call.axis(*axis)?, *largest, *last),
        Op::CumSum { exclusive, reverse } => reduce::cumulative_sum(call, *exclusive, *reverse),
        Op::Softmax { axis, log } if is_f64 => float64::softmax(call, call.axis(*axis)?, *log),
        Op::Normalize { axes, epsilon, center } if is_f64 => float64::normalize(call, axes, *epsilon, *center),
        Op::Attention { scale, zero_masked_rows } if is_f64 => float64::attention(call, *scale, *zero_masked_rows),
        Op::Softmax { axis, log } => softmax::softmax(call, call.axis(*axis)?, *log),
        Op::Normalize { axes, epsilon, center } => normalize::normalize(call, axes, *epsilon, *center),
        Op::MatMul { activation } => matmul::matmul(call, *activation),
        Op::Conv { .. } => conv::compute(&ConvLayer::new(op, *call)?),
        Op::ConvTranspose { window, groups, output_padding } => {
            conv::conv_transpose(call, window, *groups, output_padding)
        }
        Op::Pool { kind, kernel, window, ceil } => pooling::pool(call, *kind, kernel, window, *ceil),
        Op::Resize(resampling) => resize::resize(call, resampling),
        Op::ResizePicture(filter) => picture::resize(call, *filter),
        Op::Attention { scale, zero_masked_rows } => attention::attention(call, *scale, *zero_masked_rows),
        Op::VarlenAttention { scale } => varlen_attention::attention(call, *scale),
        Op::Recurrent(recurrence) => return with_float!(x.dtype, T => recurrent::recurrent::<T>(call, recurrence)),
        Op::TopK { axis, largest } => return ranking::top_k(call, call.axis(*axis)?, *largest),
        Op::NonZero => indexing::non_zero(call),
        Op::NonMaxSuppression { centered_boxes } => ranking::non_max_suppression(call, *centered_boxes),
        Op::If { .. } | Op::Loop { .. } => bail!(Internal, "it has no kernel: the interpreter runs its subgraphs"),
    }?;
    // A layer that has multiplied floats gives codes too, so that the next one can multiply integers.
    match quantization.filter(|_| output.code_buffer().is_none()) {
        Some(quantization) => Ok(vec![quantize::to_codes(cx, &output, quantization)?]),
        None => Ok(vec![output]),
    }
}

/// Packs the weights of `op` ahead of its first run. `call` has only the constant inputs, and no shape.
pub fn pack(op: &Op, call: &OpCall) -> Result<()> {
    let Some(weight) = call.optional(1) else { return Ok(()) };
    match op {
        Op::MatMul { .. } => matmul::shared_weights(call).map(drop),
        Op::Conv { window, groups, .. } => conv::pack(call, window, *groups),
        Op::ConvTranspose { groups, .. } => conv::transposed_weights(call, *groups).map(drop),
        Op::Recurrent(recurrence) if call.optional(2).is_some() => {
            with_float!(weight.dtype, T => recurrent::pack::<T>(call, recurrence))
        }
        _ => Ok(()),
    }
}

/// Returns roughly the most memory that [`pack`] takes for these constant inputs.
pub fn packing_bytes(op: &Op, inputs: &[Option<CpuValue>]) -> usize {
    let input = |index: usize| inputs.get(index).and_then(Option::as_ref);
    let bytes = |index: usize| input(index).map_or(0, |input| input.len() * input.dtype.size());
    match op {
        Op::MatMul { .. } => bytes(1),
        Op::Conv { window, groups, .. } => input(1).map_or(0, |weight| conv::packing_bytes(weight, window, *groups)),
        Op::ConvTranspose { .. } => 2 * bytes(1),
        Op::Recurrent(_) => bytes(1) + bytes(2),
        _ => 0,
    }
}
