//! The kernel of every operator, one family to a file.
//!
//! A kernel's inputs have passed the shape rule, and at least one of its outputs has elements.

mod conv;
mod depthwise;
mod double;
mod elementwise;
mod encoded;
mod epilogue;
mod gemm;
mod image;
mod indexing;
mod kernel;
mod left;
mod lines;
mod matmul;
mod matrix;
mod movement;
mod normalize;
mod picture;
mod pool;
mod product;
mod random;
mod ranking;
mod recurrent;
mod reduce;
mod resize;
mod rows;
mod separable;
mod softmax;
mod strips;
mod tiling;
mod unary;
mod weights;
mod windows;
mod winograd;

pub use conv::Layer;
pub use encoded::as_bits;
pub use separable::{compute as compute_block, is_block};
pub use weights::Packed;

use super::context::Context;
use super::number::with_float;
use super::value::Value;
use crate::error::{Result, bail, error};
use crate::graph::Op;
use crate::tensor::{DType, Tensor};

/// One use of an operator.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub cx: Context<'a>,
    pub inputs: &'a [Option<Value>],
    /// The shape of the first output, unless it depends on data.
    pub shape: &'a [usize],
    pub packed: &'a Packed,
}

impl<'a> Call<'a> {
    fn optional(&self, index: usize) -> Option<&'a Value> {
        self.inputs.get(index)?.as_ref()
    }

    fn input(&self, index: usize) -> Result<&'a Value> {
        self.optional(index).ok_or_else(|| error!(Internal, "input {index} is missing"))
    }

    fn parameter(&self, index: usize) -> Result<Option<Tensor>> {
        self.optional(index).map(|value| value.to_tensor(self.cx)).transpose()
    }

    /// `axis` of the first input, counted from the start.
    fn axis(&self, axis: isize) -> Result<usize> {
        crate::graph::resolve_axis(axis as i64, self.input(0)?.rank())
    }
}

pub fn compute(op: &Op, call: &Call) -> Result<Vec<Value>> {
    if let (Op::Gather { .. }, Some((bits, encoding))) = (op, as_bits(op, call.inputs)) {
        return encoded::gather(op, call, &bits, encoding);
    }
    let cx = call.cx;
    let x = call.input(0)?;
    let shape = call.shape;
    let is_double = x.dtype == DType::F64;
    let output = match op {
        Op::Unary(function) => unary::unary(cx, *function, x),
        Op::Binary(function) => elementwise::binary(cx, *function, x, call.input(1)?, shape),
        Op::Select => elementwise::select(cx, x, call.input(1)?, call.input(2)?, shape),
        Op::Cast(dtype) => elementwise::cast(cx, x, *dtype),
        Op::Shape => Ok(Tensor::vector(x.shape().iter().map(|&size| size as i64).collect()).into()),
        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => x.reshape(cx, shape),
        Op::Transpose { order } => Ok(x.permute(order)),
        Op::Expand => x.broadcast(shape),
        Op::Slice => movement::slice(call),
        Op::Concat { axis } => movement::concat(call, call.axis(*axis)?),
        Op::Pad(mode) => movement::pad(call, *mode),
        Op::Range => movement::range(call),
        Op::Random { seed } => random::uniform(call, *seed),
        Op::Gather { axis } => indexing::gather(call, call.axis(*axis)?),
        Op::GatherElements { axis } => indexing::gather_elements(call, call.axis(*axis)?),
        Op::GatherNd { batch_axes } => indexing::gather_nd(call, *batch_axes),
        Op::ScatterElements { axis, combine } => indexing::scatter_elements(call, call.axis(*axis)?, *combine),
        Op::ScatterNd { combine } => indexing::scatter_nd(call, *combine),
        Op::Reduce { kind, .. } => reduce::reduce(call, *kind),
        Op::ArgExtreme { axis, largest, last } => ranking::arg_extreme(call, call.axis(*axis)?, *largest, *last),
        Op::CumSum { exclusive, reverse } => reduce::cumulative_sum(call, *exclusive, *reverse),
        Op::Softmax { axis, log } if is_double => double::softmax(call, call.axis(*axis)?, *log),
        Op::Normalize { axes, epsilon, center } if is_double => double::normalize(call, axes, *epsilon, *center),
        Op::Attention { scale, zero_masked_rows } if is_double => double::attention(call, *scale, *zero_masked_rows),
        Op::Softmax { axis, log } => softmax::softmax(call, call.axis(*axis)?, *log),
        Op::Normalize { axes, epsilon, center } => normalize::normalize(call, axes, *epsilon, *center),
        Op::MatMul { activation } => matmul::matmul(call, *activation),
        Op::Conv { .. } => Layer::new(op, *call)?.compute(),
        Op::ConvTranspose { window, groups, output_padding } => {
            conv::conv_transpose(call, window, *groups, output_padding)
        }
        Op::Pool { kind, kernel, window, ceil } => pool::pool(call, *kind, kernel, window, *ceil),
        Op::Resize(resampling) => resize::resize(call, resampling),
        Op::ResizePicture(filter) => picture::resize(call, *filter),
        Op::Attention { scale, zero_masked_rows } => matmul::attention(call, *scale, *zero_masked_rows),
        Op::Recurrent(recurrence) => return with_float!(x.dtype, T => recurrent::recurrent::<T>(call, recurrence)),
        Op::TopK { axis, largest } => return ranking::top_k(call, call.axis(*axis)?, *largest),
        Op::NonZero => indexing::non_zero(call),
        Op::NonMaxSuppression { centered_boxes } => ranking::non_max_suppression(call, *centered_boxes),
        Op::If { .. } => bail!(Internal, "If has no kernel: the interpreter runs its branches"),
    };
    Ok(vec![output?])
}

/// Packs the weights of `op` ahead of its first run. The call has the constant inputs alone, and no shape.
pub fn pack(op: &Op, call: &Call) -> Result<()> {
    let Some(weight) = call.optional(1) else { return Ok(()) };
    match op {
        Op::MatMul { .. } => matmul::shared_weights(call).map(drop),
        Op::Conv { groups, .. } if depthwise::suits(weight, *groups) => depthwise::filters(call).map(drop),
        Op::Conv { window, groups, .. } if winograd::suits(weight, window, *groups) => {
            winograd::weights(call).map(drop)
        }
        Op::Conv { groups, .. } => conv::weights(call, *groups).map(drop),
        Op::ConvTranspose { groups, .. } => conv::transposed_weights(call, *groups).map(drop),
        Op::Recurrent(recurrence) if call.optional(2).is_some() => {
            with_float!(weight.dtype, T => recurrent::pack::<T>(call, recurrence))
        }
        _ => Ok(()),
    }
}

/// Roughly the most memory that [`pack`] takes for these constant inputs. A convolution's are first rearranged.
pub fn packing_bytes(op: &Op, inputs: &[Option<Value>]) -> usize {
    let input = |index: usize| inputs.get(index).and_then(Option::as_ref);
    let bytes = |index: usize| input(index).map_or(0, |it| it.len() * it.dtype.size());
    match op {
        Op::MatMul { .. } => bytes(1),
        Op::Conv { window, groups, .. } if input(1).is_some_and(|it| winograd::suits(it, window, *groups)) => {
            4 * bytes(1)
        }
        Op::Conv { .. } | Op::ConvTranspose { .. } => 2 * bytes(1),
        Op::Recurrent(_) => bytes(1) + bytes(2),
        _ => 0,
    }
}

/// Roughly how many multiplications or moves it takes to compute an output of `shape`.
pub fn steps(op: &Op, inputs: &[Option<Value>], shape: &[usize]) -> usize {
    let product = |sizes: &[usize]| sizes.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
    let shape_of = |index: usize| inputs.get(index).and_then(Option::as_ref).map_or(&[][..], Value::shape);
    let trailing = |index: usize| product(shape_of(index).get(1..).unwrap_or_default());
    let from_end = |index: usize, back: usize| shape_of(index).iter().rev().nth(back).copied().unwrap_or(1);
    let outputs = product(shape);
    let operands = inputs.iter().flatten().map(Value::len).max().unwrap_or(0);
    let work = match op {
        Op::Shape | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } | Op::Expand => return 0,
        Op::Reshape { .. } if inputs.iter().flatten().take(1).any(|x| x.layout.is_dense()) => return 0,
        Op::Slice | Op::Gather { .. } => return outputs,
        Op::MatMul { .. } => product(&[outputs, from_end(0, 0)]),
        Op::Conv { .. } => product(&[outputs, trailing(1)]),
        Op::ConvTranspose { .. } => product(&[product(shape_of(0)), trailing(1)]).max(outputs),
        Op::Pool { kernel, .. } => product(&[outputs, product(kernel)]),
        Op::ResizePicture(_) => product(&[outputs.max(operands), 4]),
        Op::Attention { .. } => product(&[outputs, from_end(1, 1), 2]),
        Op::Recurrent(_) => product(&[outputs, 4, from_end(1, 0).saturating_add(from_end(2, 0))]),
        _ => outputs,
    };
    work.max(operands)
}
