//! Lowers each operator to views and kernels. An `Unsupported` error leaves the node to the host.

mod attention;
mod convolution;
mod folded_norm;
mod indexing;
mod picture;
mod pointwise;
mod product;
mod random;
mod recurrent;
mod rows;
mod scatter;
mod transposed;
mod views;

use super::builder::Builder;
use super::{Function, Kernel, View};
use crate::error::{Result, bail, ensure, error};
use crate::graph::{Op, pad_amounts, reduced_axes, resolve_axes, resolve_axis, slice_ranges};
use crate::tensor::{DType, Dims, Tensor, element_count};
use product::Epilogue;
use recurrent::Extras;

const MOST_ELEMENTS: usize = 1 << 30;

/// A node's input.
pub struct Operand {
    pub dtype: DType,
    /// Its contents, if they are known while planning, as a parameter's always are.
    pub known: Option<Tensor>,
    /// Absent for a parameter and for an empty tensor.
    pub view: Option<View>,
}

/// Gives the outputs of a node, of which the first has `dtype` and `shape`, and at least one is not empty.
pub fn lower(
    b: &mut Builder,
    op: &Op,
    operands: &[Option<Operand>],
    dtype: DType,
    shape: &[usize],
) -> Result<Vec<View>> {
    // A broadcast takes no memory, so no allocation would refuse it.
    let fits = element_count(shape)? <= MOST_ELEMENTS;
    ensure!(
        fits,
        OutOfMemory,
        "a tensor of shape {} has more than the {MOST_ELEMENTS} elements that kernels count",
        Dims(shape)
    );
    let operand = |at: usize| operands.get(at).and_then(Option::as_ref);
    let known = |at: usize| operand(at).and_then(|operand| operand.known.as_ref());
    let optional = |at: usize| operand(at).and_then(|operand| operand.view.as_ref());
    let view = |at: usize| optional(at).ok_or_else(|| error!(Unsupported, "an input is empty"));
    let floats = |at: usize| match operand(at) {
        Some(Operand { dtype: DType::F32, .. }) | None => view(at),
        Some(Operand { dtype, .. }) => bail!(Unsupported, "there is no GPU kernel for {dtype}"),
    };
    let axis_of = |axis: isize| resolve_axis(axis as i64, view(0)?.layout.rank());
    let epilogue = |activation| Epilogue { bias: optional(2), residual: optional(3), activation, shape };

    let output = match op {
        Op::Unary(function) => b.pointwise(Function::Unary(*function), dtype, &[view(0)?]),
        Op::Binary(function) => b.pointwise(Function::Binary(*function), dtype, &[view(0)?, view(1)?]),
        Op::Select => b.pointwise(Function::Select, dtype, &[view(0)?, view(1)?, view(2)?]),
        Op::Cast(_) => b.cast(view(0)?, operand(0).map_or(dtype, |x| x.dtype), dtype),

        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => b.reshape(view(0)?, shape),
        Op::Transpose { order } => Ok(view(0)?.permute(order)),
        Op::Expand => b.spread(view(0)?, shape),
        Op::Slice => {
            let parameters: Vec<_> = (1..operands.len()).map(|at| known(at).cloned()).collect();
            b.slice(view(0)?, &slice_ranges(view(0)?.shape(), &parameters)?)
        }
        Op::Concat { axis } => {
            let parts: Vec<_> = (0..operands.len()).filter_map(optional).collect();
            b.concat(&parts, resolve_axis(*axis as i64, shape.len())?, shape)
        }
        Op::Pad(mode) => {
            let pads = known(1).ok_or_else(|| error!(Internal, "the pads are not known"))?;
            b.pad(view(0)?, *mode, &pad_amounts(shape.len(), pads, known(3))?, optional(2))
        }

        &Op::Random { seed } => b.random(seed, shape),

        Op::Gather { axis } => match known(1).filter(|index| index.len() == 1) {
            Some(index) => b.pick(view(0)?, axis_of(*axis)?, index.to_i64s()?[0], shape),
            None => b.gather(view(0)?, axis_of(*axis)?, view(1)?),
        },
        Op::GatherElements { axis } => b.gather_elements(view(0)?, axis_of(*axis)?, view(1)?),
        Op::GatherNd { batch_axes } => b.gather_nd(view(0)?, *batch_axes, view(1)?),
        Op::ScatterElements { .. } | Op::ScatterNd { .. } if optional(2).is_none() => view(0).cloned(),
        Op::ScatterElements { axis, combine: None } => {
            b.scatter_elements([view(0)?, view(1)?, view(2)?], axis_of(*axis)?, dtype)
        }
        Op::ScatterNd { combine: None } => b.scatter_nd([view(0)?, view(1)?, view(2)?], dtype),
        Op::Resize(resampling) => b.resize(floats(0)?, *resampling, known(1), shape),
        Op::ResizePicture(filter) => b.resize_picture(view(0)?, *filter, known(1), known(2), shape),

        Op::Reduce { kind, .. } => {
            let reduced = b.reduce(view(0)?, *kind, dtype, &reduced_axes(view(0)?.layout.rank(), known(1))?)?;
            b.reshape(&reduced, shape)
        }
        &Op::ArgExtreme { axis, largest, last } => {
            b.along(Kernel::ArgExtreme { largest, last }, &[axis_of(axis)?], &[Some(view(0)?)])
        }
        &Op::CumSum { exclusive, reverse } => {
            let axis = known(1).ok_or_else(|| error!(Internal, "the axis is not known"))?.to_i64s()?[0];
            let kernel = Kernel::RunningSum { exclusive, reverse, dtype };
            b.along(kernel, &[resolve_axis(axis, shape.len())?], &[Some(view(0)?)])
        }
        &Op::Softmax { axis, log } => {
            b.along(Kernel::Softmax { log, zero_masked_rows: false }, &[axis_of(axis)?], &[Some(view(0)?)])
        }
        &Op::Normalize { ref axes, epsilon, center } => {
            let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), shape.len())?;
            let whole_scale =
                optional(1).is_some_and(|it| b.recipe(it).is_some_and(|weight| weight.len == it.layout.len()));
            let is_ones = |scale: &Tensor| scale.all_floats(|factor| factor == 1.0);
            let is_bare = optional(2).is_none() && (optional(1).is_none() || known(1).is_some_and(is_ones));
            b.along(
                Kernel::Normalize { epsilon, center, whole_scale, is_bare },
                &axes,
                &[Some(view(0)?), optional(1), optional(2)],
            )
        }

        // A sum of no terms.
        Op::MatMul { activation } if optional(0).is_none() && dtype == DType::F32 => {
            let zeros = b.zeros(shape)?;
            b.epilogue_apart(zeros, &epilogue(*activation))
        }
        Op::Attention { .. } if optional(2).is_none() => b.zeros(shape),
        Op::MatMul { activation } => b.matmul(floats(0)?, view(1)?, &epilogue(*activation)),
        Op::Conv { window, groups, activation } => {
            b.convolution(floats(0)?, view(1)?, window, *groups, &epilogue(*activation))
        }
        Op::ConvTranspose { window, groups, output_padding } => {
            b.transposed_convolution(floats(0)?, view(1)?, window, *groups, output_padding, &epilogue(None))
        }
        Op::Pool { kind, kernel, window, ceil } => b.pool(floats(0)?, *kind, kernel, window, *ceil, shape),
        &Op::Attention { scale, zero_masked_rows } => {
            b.attention([view(0)?, view(1)?, view(2)?], optional(3), scale, zero_masked_rows, shape)
        }
        Op::Recurrent(recurrence) => {
            let is_whole = |lengths: Vec<i64>| lengths.iter().all(|&length| length == shape[0] as i64);
            let lengths = optional(4).filter(|_| !known(4).is_some_and(|it| it.to_i64s().is_ok_and(is_whole)));
            let states = [optional(5), optional(6)];
            let extras = Extras { bias: optional(3), lengths, states, peepholes: optional(7) };
            return b.recurrent(recurrence, [view(0)?, view(1)?, view(2)?], &extras);
        }

        Op::Shape
        | Op::Range
        | Op::ScatterElements { .. }
        | Op::ScatterNd { .. }
        | Op::TopK { .. }
        | Op::NonZero
        | Op::NonMaxSuppression { .. }
        | Op::If { .. } => bail!(Unsupported, "it has no GPU kernel"),
    };
    Ok(vec![output?])
}
