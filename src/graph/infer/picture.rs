//! The shape rule of `ResizePicture`, which resizes and crops images.

use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Dim, Fact, ResizeFilter};
use crate::tensor::Dims;

pub fn resize(operands: &mut Operands, filter: ResizeFilter) -> Result<Fact> {
    let from = operands.ranked(0, &[filter.dtype()], 4)?;
    let sizes = height_and_width(operands, 1)?;
    let starts = height_and_width(operands, 2)?;
    let counts = height_and_width(operands, 3)?;
    let shape = vec![from[0], counts[0], counts[1], from[3]];
    for side in 0..2 {
        let from_nothing = from[1 + side].size() == Some(0) && sizes[side].size() > Some(0);
        ensure!(!from_nothing, InvalidInput, "cannot resize {} to {}", Dims(&from), Dims(&shape));
        if let (Some(size), Some(start), Some(count)) = (sizes[side].size(), starts[side].size(), counts[side].size()) {
            let fits = start.saturating_add(count) <= size;
            ensure!(fits, InvalidInput, "a crop of {count} pixels from {start} on does not fit a side of {size}");
        }
    }
    Ok(output(filter.dtype(), Some(shape)))
}

fn height_and_width(operands: &mut Operands, index: usize) -> Result<Vec<Dim>> {
    operands.conform(index, INDEX, &[Dim::Fixed(2)])?;
    let entries = operands.list(index)?.unwrap_or_else(|| operands.fresh(2));
    entries.into_iter().map(|entry| operands.size(entry)).collect_small()
}
