//! The shape rules of dequantising weights, and of quantising activations over their own range.

use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure, error};
use crate::graph::{Dim, Fact};
use crate::tensor::{CodeLayout, DType, Dims};

pub fn dequantize(operands: &mut Operands, layout: &CodeLayout) -> Result<Fact> {
    let types: &[DType] = if layout.has_nibbles { &[DType::U8] } else { &[DType::U8, DType::I8] };
    let sizes = |fact: &Fact| fact.sizes().ok_or_else(|| error!(Unsupported, "quantised weights need a fixed shape"));
    let mut shape = sizes(operands.typed(0, types)?)?;
    let fits = layout.block.len() == shape.len() && !layout.block.contains(&0) && layout.channel_axis < shape.len();
    ensure!(fits, InvalidInput, "weights {} cannot be cut into blocks of {}", Dims(&shape), Dims(&layout.block));
    if let Some(last) = shape.last_mut().filter(|_| layout.has_nibbles) {
        *last *= 2;
    }
    let blocks: usize = layout.block_counts(&shape).iter().product();
    let scales = operands.typed(1, &[DType::F32])?;
    for (name, parameter) in [("scales", Some(scales)), ("zero points", operands.optional(2, &[DType::F32])?)] {
        let count = parameter.map(sizes).transpose()?.map_or(blocks, |sizes| sizes.iter().product());
        ensure!(count == blocks, InvalidInput, "weights {} take {blocks} {name}, not {count}", Dims(&shape));
    }
    Ok(output(DType::F32, Some(shape.into_iter().map(Dim::from).collect_small())))
}

pub fn quantize_dynamic(operands: &mut Operands, axis: usize) -> Result<Fact> {
    let x = operands.typed(0, &[DType::F32])?;
    if operands.has(1) {
        let parts = operands.ranked(1, &[DType::I32], 1)?[0];
        let shape = x.shape.as_deref().unwrap_or_default();
        let size = shape[axis_of(shape, axis as isize)?];
        let divides = size.size().zip(parts.size()).is_none_or(|(size, parts)| size.is_multiple_of(parts));
        ensure!(divides, InvalidInput, "an axis of {size} cannot be cut into {parts} equal parts");
    }
    Ok(output(DType::F32, x.shape.clone()))
}
