//! Lowers each operator to views and kernel steps. An `Unsupported` error leaves the node to the CPU.

mod attention;
mod channel_blocks;
mod conv_transpose;
mod convolution;
mod depthwise_pool;
mod elementwise;
mod fused_norm;
mod image;
mod indexing;
mod integer_layer;
mod matmul;
mod quantized;
mod random;
mod recurrent;
mod resize;
mod rows;
mod scatter;
mod views;

use super::expression::ElementwiseOp;
use super::node_builder::NodeBuilder;
use super::step::Kernel;
use super::view::View;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Op, pad_amounts, reduced_axes, resolve_axes, resolve_axis, slice_ranges};
use crate::tensor::{DType, Dims, Tensor, element_count};
pub use channel_blocks::{GateLayer, are_spatial_axes};
pub use elementwise::elementwise_function;
pub use integer_layer::{IntegerLayer, LayerInput, Residual};
use matmul::GemmEpilogue;
pub use quantized::MIN_QUANTIZED_CHANNELS;
use quantized::{LayerWeights, QuantizedWeights};
use recurrent::OptionalInputs;

const MAX_ELEMENTS: usize = 1 << 30;

/// A node's input.
pub struct NodeInput {
    pub dtype: DType,
    /// The input's contents, if they are known while planning. Those of a parameter, such as a list of axes, always
    /// are.
    pub known: Option<Tensor>,
    /// The input on the device. A parameter, an empty tensor and weights that stay quantised have no view.
    pub view: Option<View>,
    pub quantized: Option<QuantizedWeights>,
}

/// Emits the steps of a node, and returns its outputs. The first has `dtype` and `shape`, and at least one is not
/// empty.
pub fn lower(
    builder: &mut NodeBuilder,
    op: &Op,
    inputs: &[Option<NodeInput>],
    dtype: DType,
    shape: &[usize],
) -> Result<Vec<View>> {
    // A broadcast takes no memory, so the limit on allocations would not catch this.
    let fits = element_count(shape)? <= MAX_ELEMENTS;
    ensure!(
        fits,
        OutOfMemory,
        "a tensor of shape {} has more than the {MAX_ELEMENTS} elements that kernels count",
        Dims(shape)
    );
    let input = |at: usize| inputs.get(at).and_then(Option::as_ref);
    let known = |at: usize| input(at).and_then(|input| input.known.as_ref());
    let optional = |at: usize| input(at).and_then(|input| input.view.as_ref());
    let view = |at: usize| optional(at).ok_or_else(|| error!(Unsupported, "an input is empty"));
    let quantized = |at: usize| input(at).and_then(|input| input.quantized.as_ref());
    let weights = |at: usize| {
        quantized(at).map_or_else(|| view(at).map(LayerWeights::Floats), |it| Ok(LayerWeights::Quantized(it)))
    };
    let floats = |at: usize| match input(at) {
        Some(NodeInput { dtype: DType::F32, .. }) | None => view(at),
        Some(NodeInput { dtype, .. }) => bail!(Unsupported, "there is no GPU kernel for {dtype}"),
    };
    let axis_of = |axis: isize| resolve_axis(axis as i64, view(0)?.layout.rank());
    let epilogue = |activation| GemmEpilogue { bias: optional(2), residual: optional(3), activation, shape };

    let output = match op {
        Op::Unary(function) => builder.elementwise(ElementwiseOp::Unary(*function), dtype, &[view(0)?]),
        Op::Binary(function) => builder.elementwise(ElementwiseOp::Binary(*function), dtype, &[view(0)?, view(1)?]),
        Op::Select => builder.elementwise(ElementwiseOp::Select, dtype, &[view(0)?, view(1)?, view(2)?]),
        Op::Cast(_) => builder.cast(view(0)?, input(0).map_or(dtype, |x| x.dtype), dtype),
        &Op::QuantizeDynamic { axis } => builder.quantize_dynamic(view(0)?, axis, optional(1)),

        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => builder.reshape(view(0)?, shape),
        Op::Transpose { order } => Ok(view(0)?.permute(order)),
        Op::Expand => builder.broadcast(view(0)?, shape),
        Op::Slice => {
            let parameters: Vec<_> = (1..inputs.len()).map(|at| known(at).cloned()).collect_small();
            builder.slice(view(0)?, &slice_ranges(view(0)?.shape(), &parameters)?)
        }
        Op::Concat { axis } => {
            let parts: Vec<_> = (0..inputs.len()).filter_map(optional).collect_small();
            builder.concat(&parts, resolve_axis(*axis as i64, shape.len())?, shape)
        }
        Op::Pad(mode) => {
            let pads = known(1).ok_or_else(|| error!(Internal, "the pads are not known"))?;
            builder.pad(view(0)?, *mode, &pad_amounts(shape.len(), pads, known(3))?, optional(2))
        }

        &Op::Random { seed } => builder.random(seed, shape),

        Op::Gather { axis } => match (quantized(0), known(1).filter(|index| index.len() == 1)) {
            (Some(table), _) => builder.gather_quantized(table, view(1)?, shape),
            (None, Some(index)) => builder.pick(view(0)?, axis_of(*axis)?, index.to_i64s()?[0], shape),
            (None, None) => builder.gather(view(0)?, axis_of(*axis)?, view(1)?),
        },
        Op::GatherElements { axis } => builder.gather_elements(view(0)?, axis_of(*axis)?, view(1)?),
        Op::GatherNd { batch_axes } => builder.gather_nd(view(0)?, *batch_axes, view(1)?, known(1)),
        Op::ScatterElements { .. } | Op::ScatterNd { .. } if optional(2).is_none() => view(0).cloned(),
        Op::ScatterElements { axis, combine: None } => {
            builder.scatter_elements([view(0)?, view(1)?, view(2)?], axis_of(*axis)?, dtype)
        }
        Op::ScatterNd { combine: None } => builder.scatter_nd([view(0)?, view(1)?, view(2)?], dtype),
        Op::Resize(resampling) => builder.resize(floats(0)?, *resampling, known(1), shape),
        Op::ResizePicture(filter) => builder.resize_picture(view(0)?, *filter, known(1), known(2), shape),

        Op::Reduce { kind, .. } => {
            let reduced = builder.reduce(view(0)?, *kind, dtype, &reduced_axes(view(0)?.layout.rank(), known(1))?)?;
            builder.reshape(&reduced, shape)
        }
        &Op::ArgExtreme { axis, largest, last } => {
            builder.emit_row_kernel(Kernel::ArgExtreme { largest, last }, &[axis_of(axis)?], &[Some(view(0)?)])
        }
        &Op::CumSum { exclusive, reverse } => {
            let axis = known(1).ok_or_else(|| error!(Internal, "the axis is not known"))?.to_i64s()?[0];
            let kernel = Kernel::CumSum { exclusive, reverse, dtype };
            builder.emit_row_kernel(kernel, &[resolve_axis(axis, shape.len())?], &[Some(view(0)?)])
        }
        &Op::Softmax { axis, log } => builder.emit_row_kernel(
            Kernel::Softmax { log, zero_masked_rows: false },
            &[axis_of(axis)?],
            &[Some(view(0)?)],
        ),
        &Op::Normalize { ref axes, epsilon, center } => {
            let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), shape.len())?;
            let is_ones = |scale: &Tensor| scale.all_floats(|factor| factor == 1.0);
            let is_non_affine = optional(2).is_none() && (optional(1).is_none() || known(1).is_some_and(is_ones));
            builder.normalize(view(0)?, [optional(1), optional(2)], &axes, epsilon, center, is_non_affine)
        }

        // If K is 0, every sum is 0.
        Op::MatMul { activation } if optional(0).is_none() && dtype == DType::F32 => {
            let zeros = builder.zeros(shape)?;
            builder.unfused_epilogue(zeros, &epilogue(*activation))
        }
        Op::Attention { .. } | Op::VarlenAttention { .. } if optional(2).is_none() => builder.zeros(shape),
        Op::MatMul { activation } => match quantized(1) {
            Some(weights) => builder.quantized_matmul(view(0)?, weights, &epilogue(*activation)),
            None => builder.matmul(floats(0)?, view(1)?, &epilogue(*activation)),
        },
        Op::Conv { window, groups, activation } => {
            builder.convolution(floats(0)?, weights(1)?, window, *groups, &epilogue(*activation))
        }
        Op::ConvTranspose { window, groups, output_padding } => {
            builder.transposed_convolution(floats(0)?, view(1)?, window, *groups, output_padding, &epilogue(None))
        }
        Op::Pool { kind, kernel, window, ceil } => builder.pool(floats(0)?, *kind, kernel, window, *ceil, shape),
        &Op::Attention { scale, zero_masked_rows } => {
            builder.attention([view(0)?, view(1)?, view(2)?], optional(3), scale, zero_masked_rows, shape)
        }
        &Op::VarlenAttention { scale } => {
            builder.varlen_attention([view(0)?, view(1)?, view(2)?], view(3)?, optional(4), scale)
        }
        Op::Recurrent(recurrence) => {
            let all_full_length = |lengths: Vec<i64>| lengths.iter().all(|&length| length == shape[0] as i64);
            let lengths =
                optional(4).filter(|_| !known(4).is_some_and(|known| known.to_i64s().is_ok_and(all_full_length)));
            let optional_inputs = OptionalInputs {
                bias: optional(3),
                lengths,
                initial_state: optional(5),
                initial_cell_state: optional(6),
                peepholes: optional(7),
            };
            return builder.recurrent(recurrence, view(0)?, [weights(1)?, weights(2)?], &optional_inputs);
        }

        Op::Shape
        | Op::Range
        | Op::Dequantize(_)
        | Op::ScatterElements { .. }
        | Op::ScatterNd { .. }
        | Op::TopK { .. }
        | Op::NonZero
        | Op::NonMaxSuppression { .. }
        | Op::If { .. }
        | Op::Loop { .. } => bail!(Unsupported, "it has no GPU kernel"),
    };
    Ok(vec![output?])
}
