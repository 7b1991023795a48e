//! Shape inference: the type and shape rule of every operator, one family to a file.

mod branch;
mod elementwise;
mod indexing;
mod layers;
mod operands;
mod picture;
mod quantization;
mod reduction;
mod shaping;
mod spatial;
#[cfg(test)]
mod tests;

use operands::{MAX_RANK, Operands};

use super::{Cell, Fact, Op, Symbols};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Dims, element_count};

/// Checks `inputs` against `op` and describes its outputs.
///
/// One set of rules serves both a graph with symbolic sizes and a request with concrete ones. Given concrete shapes,
/// and the contents of the inputs that act as parameters (shapes, axes, pads), every output shape is concrete unless it
/// depends on data. Inputs that pass are safe to compute on: back ends check nothing again but the values of indices. A
/// mismatch is `InvalidInput`. No output is ever [`Contents::Constant`](super::Contents::Constant).
pub fn infer(op: &Op, inputs: &[Option<&Fact>], symbols: &mut Symbols) -> Result<Vec<Fact>> {
    check_inputs(op, inputs)?;
    let outputs = apply(op, &mut Operands::new(inputs, symbols))?;
    outputs.iter().try_for_each(check_extent)?;
    Ok(outputs)
}

fn apply(op: &Op, operands: &mut Operands) -> Result<Vec<Fact>> {
    let output = match op {
        Op::Unary(function) => elementwise::unary(operands, *function),
        Op::Binary(function) => elementwise::binary(operands, *function),
        Op::Select => elementwise::select(operands),
        Op::Cast(dtype) => elementwise::cast(operands, *dtype),
        Op::Dequantize(layout) => quantization::dequantize(operands, layout),
        Op::QuantizeDynamic { axis } => quantization::quantize_dynamic(operands, *axis),
        Op::Shape => shaping::shape(operands),
        Op::Reshape { allow_zero } => shaping::reshape(operands, *allow_zero),
        Op::Squeeze => shaping::squeeze(operands),
        Op::Unsqueeze => shaping::unsqueeze(operands),
        Op::Transpose { order } => shaping::transpose(operands, order),
        Op::Expand => shaping::expand(operands),
        Op::Concat { axis } => shaping::concat(operands, *axis),
        Op::Pad(mode) => shaping::pad(operands, *mode),
        Op::Range => shaping::range(operands),
        Op::Random { .. } => shaping::random(operands),
        Op::Slice => indexing::slice(operands),
        Op::Gather { axis } => indexing::gather(operands, *axis),
        Op::GatherElements { axis } => indexing::gather_elements(operands, *axis),
        Op::GatherNd { batch_axes } => indexing::gather_nd(operands, *batch_axes),
        Op::ScatterElements { axis, combine } => {
            let picked = indexing::gather_elements(operands, *axis)?;
            indexing::scatter(operands, &picked, *combine)
        }
        Op::ScatterNd { combine } => {
            let picked = indexing::gather_nd(operands, 0)?;
            indexing::scatter(operands, &picked, *combine)
        }
        Op::Reduce { kind, keep_axes } => reduction::reduce(operands, *kind, *keep_axes),
        Op::ArgExtreme { axis, .. } => reduction::arg_extreme(operands, *axis),
        Op::CumSum { .. } => reduction::cumulative_sum(operands),
        Op::TopK { axis, .. } => return reduction::top_k(operands, *axis),
        Op::NonZero => reduction::non_zero(operands),
        Op::NonMaxSuppression { .. } => reduction::non_max_suppression(operands),
        Op::Softmax { axis, .. } => layers::softmax(operands, *axis),
        Op::Normalize { axes, .. } => layers::normalize(operands, axes),
        Op::MatMul { activation } => layers::matmul(operands, *activation),
        Op::Attention { .. } => layers::attention(operands),
        Op::VarlenAttention { scale } => layers::varlen_attention(operands, *scale),
        Op::Recurrent(recurrence) => return layers::recurrent(operands, recurrence),
        Op::Conv { window, groups, activation } => spatial::conv(operands, window, *groups, *activation),
        Op::ConvTranspose { window, groups, output_padding } => {
            spatial::conv_transpose(operands, window, *groups, output_padding)
        }
        Op::Pool { kernel, window, ceil, .. } => spatial::pool(operands, kernel, window, *ceil),
        Op::Resize(_) => spatial::resize(operands),
        Op::ResizePicture(filter) => picture::resize(operands, *filter),
        Op::If { then, otherwise } => return branch::conditional(operands, then, otherwise),
        Op::Loop { body, states } => return branch::repetition(operands, body, *states),
    };
    Ok(vec![output?])
}

/// Checks what all operators require. Each rule then asks for the inputs that it cannot do without.
fn check_inputs(op: &Op, inputs: &[Option<&Fact>]) -> Result<()> {
    let given = inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let most = max_inputs(op);
    ensure!(given <= most, InvalidInput, "{given} inputs are given; the operator takes at most {most}");
    let takes_f16 = matches!(op, Op::Cast(_)) || op.has_subgraphs();
    for (index, input) in inputs.iter().enumerate() {
        let Some(input) = input else { continue };
        ensure!(takes_f16 || input.dtype != DType::F16, InvalidInput, "input {index} is f16, which only Cast takes");
        check_extent(input)?;
    }
    Ok(())
}

fn max_inputs(op: &Op) -> usize {
    use Op::*;
    match op {
        Unary(_) | Cast(_) | Shape | Transpose { .. } | ArgExtreme { .. } | Softmax { .. } | Pool { .. } | NonZero => 1,
        Random { .. } => 1,
        Binary(_) | Reshape { .. } | Squeeze | Unsqueeze | Expand | Reduce { .. } | CumSum { .. } | TopK { .. } => 2,
        Gather { .. } | GatherElements { .. } | GatherNd { .. } | QuantizeDynamic { .. } => 2,
        Select | Range | ScatterElements { .. } | ScatterNd { .. } => 3,
        Normalize { .. } | ConvTranspose { .. } | Resize(_) | Dequantize(_) => 3,
        Pad(_) | MatMul { .. } | Conv { .. } | Attention { .. } | ResizePicture(_) => 4,
        Slice | NonMaxSuppression { .. } | VarlenAttention { .. } => 5,
        Recurrent(recurrence) if recurrence.cell == Cell::Lstm => 8,
        Recurrent(_) => 6,
        Concat { .. } | If { .. } | Loop { .. } => usize::MAX,
    }
}

/// Refuses a shape whose strides or size in bytes could overflow.
fn check_extent(fact: &Fact) -> Result<()> {
    let shape = fact.shape.as_deref().unwrap_or_default();
    ensure!(shape.len() <= MAX_RANK, InvalidInput, "rank {} is over the limit of {MAX_RANK}", shape.len());
    let mut sizes = shape.iter().filter_map(|dim| dim.value());
    let extent = sizes.try_fold(1_usize, |extent, size| extent.checked_mul(usize::try_from(size).ok()?.max(1)));
    ensure!(
        extent.is_some_and(|extent| element_count(&[extent]).is_ok()),
        InvalidInput,
        "shape {} is too large",
        Dims(shape)
    );
    Ok(())
}
