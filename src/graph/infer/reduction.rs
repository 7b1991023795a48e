//! The shape rules of operators that reduce, rank or filter elements.

use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::geometry::named_axes;
use crate::graph::{Dim, Fact, Reduction, resolve_axis};
use crate::tensor::{DType, Dims};

pub fn reduce(operands: &mut Operands, kind: Reduction, keep_axes: bool) -> Result<Fact> {
    let x = operands.typed(0, if matches!(kind, Reduction::Min | Reduction::Max) { ANY } else { NUMBER })?;
    let axes = operands.axes(1)?;
    let Some(from) = &x.shape else { return Ok(output(x.dtype, (!keep_axes && !operands.has(1)).then(Vec::new))) };
    let Some(axes) = axes else {
        let dropped = if keep_axes { Some(0) } else { length(operands.get(1)?) };
        ensure!(dropped <= Some(from.len()), InvalidInput, "more axes are named than {} has", Dims(from));
        return Ok(output(x.dtype, dropped.map(|dropped| operands.fresh(from.len() - dropped))));
    };
    let axes = named_axes(from.len(), axes, from.len())?;
    let of_nothing = axes.iter().any(|&axis| from[axis] == Dim::Fixed(0));
    let is_defined = !of_nothing || kind != Reduction::Mean || x.dtype.is_float();
    ensure!(is_defined, InvalidInput, "an empty axis of integers has no mean");
    let kept = |(axis, &dim): (usize, &Dim)| if axes.contains(&axis) { keep_axes.then_some(ONE) } else { Some(dim) };
    let is_element_count = kind == Reduction::Product && x.dtype == DType::I64;
    let product = is_element_count.then(|| operands.symbols.ratio(&elements(x)?, &[])).flatten();
    Ok(tracked(x.dtype, Some(from.iter().enumerate().filter_map(kept).collect_small()), product.map(|dim| vec![dim])))
}

pub fn arg_extreme(operands: &mut Operands, axis: isize) -> Result<Fact> {
    let mut shape = operands.typed(0, NUMBER)?.shape.clone();
    if let Some(shape) = &mut shape {
        let axis = axis_of(shape, axis)?;
        ensure!(shape[axis] != Dim::Fixed(0), InvalidInput, "axis {axis} of {} is empty", Dims(shape));
        shape[axis] = ONE;
    }
    Ok(output(DType::I64, shape))
}

pub fn cumulative_sum(operands: &mut Operands) -> Result<Fact> {
    let x = operands.typed(0, NUMBER)?;
    if let (Dim::Fixed(axis), Some(rank)) = (operands.integer(1)?, x.rank()) {
        resolve_axis(axis, rank)?;
    }
    Ok(output(x.dtype, x.shape.clone()))
}

pub fn top_k(operands: &mut Operands, axis: isize) -> Result<Vec<Fact>> {
    let x = operands.typed(0, NUMBER)?;
    let k = operands.integer(1)?;
    let k = operands.size(k)?;
    let mut shape = x.shape.clone();
    if let Some(shape) = &mut shape {
        let axis = axis_of(shape, axis)?;
        let fits = shape[axis].size().is_none_or(|size| k.size() <= Some(size));
        ensure!(fits, InvalidInput, "axis {axis} of {} has fewer than {k} elements", Dims(shape));
        shape[axis] = k;
    }
    Ok(vec![output(x.dtype, shape.clone()), output(DType::I64, shape)])
}

pub fn non_zero(operands: &mut Operands) -> Result<Fact> {
    let rank = operands.get(0)?.rank().map_or_else(|| operands.symbols.fresh(), Dim::from);
    Ok(output(DType::I64, Some(vec![rank, operands.symbols.fresh()])))
}

pub fn non_max_suppression(operands: &mut Operands) -> Result<Fact> {
    let scores = operands.ranked(1, &[DType::F32], 3)?;
    operands.get(0)?;
    operands.conform(0, &[DType::F32], &[scores[0], scores[2], Dim::Fixed(4)])?;
    for (index, types) in [(2, INDEX), (3, FLOAT), (4, FLOAT)] {
        if operands.has(index) {
            operands.single(index, types)?;
        }
    }
    Ok(output(DType::I64, Some(vec![operands.symbols.fresh(), Dim::Fixed(3)])))
}
