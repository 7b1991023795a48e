//! The shape rules of slice, gather and scatter.

use super::elementwise::{compares, operand_types};
use super::operands::*;
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};
use crate::graph::geometry::sliced_axes;
use crate::graph::{Binary, Dim, Fact, SliceRange};
use crate::tensor::Dims;

pub fn slice(operands: &mut Operands) -> Result<Fact> {
    let x = operands.get(0)?;
    let starts = operands.list(1)?;
    let ends = operands.list(2)?;
    let axes = operands.axes(3)?;
    let steps = if operands.has(4) { operands.list(4)? } else { starts.as_ref().map(|list| vec![ONE; list.len()]) };
    let (Some(from), Some(starts), Some(ends), Some(axes), Some(steps)) = (&x.shape, starts, ends, axes, steps) else {
        return Ok(output(x.dtype, x.rank().map(|rank| operands.fresh(rank))));
    };
    let mut shape = from.clone();
    let mut picked = None;
    for (index, axis) in sliced_axes(from.len(), axes, [starts.len(), ends.len(), steps.len()])?.into_iter().enumerate()
    {
        shape[axis] = match (from[axis], starts[index], ends[index], steps[index]) {
            (Dim::Fixed(size), Dim::Fixed(start), Dim::Fixed(end), Dim::Fixed(step)) => {
                let SliceRange { start, count, step } = SliceRange::new(size as usize, start, end, step)?;
                let positions = (0..count as i64).map(|index| (start as i64 + index * step) as usize);
                picked = vector_elements(x).and_then(|all| positions.map(|at| all.get(at).copied()).collect_small());
                count.into()
            }
            (.., Dim::Fixed(0)) => bail!(InvalidInput, "a slice's step is 0"),
            (size, Dim::Fixed(0), end, ONE) if end == size || end == Dim::Fixed(i64::MAX) => size,
            _ => operands.symbols.fresh(),
        };
    }
    Ok(tracked(x.dtype, Some(shape), picked))
}

pub fn gather(operands: &mut Operands, axis: isize) -> Result<Fact> {
    let x = operands.get(0)?;
    let indices = operands.typed(1, INDEX)?;
    let (Some(from), Some(picks)) = (&x.shape, &indices.shape) else { return Ok(output(x.dtype, None)) };
    let axis = axis_of(from, axis)?;
    check_reachable(&from[axis..=axis], indices)?;
    let pick = |all: &[Dim], index: Dim| {
        let index = index.value()?;
        all.get(usize::try_from(if index < 0 { index + all.len() as i64 } else { index }).ok()?).copied()
    };
    let picked =
        vector_elements(x).and_then(|all| elements(indices)?.into_iter().map(|at| pick(&all, at)).collect_small());
    Ok(tracked(x.dtype, Some([&from[..axis], picks, &from[axis + 1..]].concat()), picked))
}

pub fn gather_elements(operands: &mut Operands, axis: isize) -> Result<Fact> {
    let x = operands.get(0)?;
    let indices = operands.typed(1, INDEX)?;
    let Some(rank) = x.rank().or(indices.rank()) else { return Ok(output(x.dtype, None)) };
    let from = operands.ranked(0, ANY, rank)?;
    let shape = operands.ranked(1, INDEX, rank)?;
    let axis = axis_of(&from, axis)?;
    check_reachable(&from[axis..=axis], indices)?;
    let overhangs =
        |place: usize| shape[place].size().zip(from[place].size()).is_some_and(|(picks, size)| picks > size);
    let fits = (0..rank).all(|place| place == axis || !overhangs(place));
    ensure!(fits, InvalidInput, "indices of shape {} reach outside {}", Dims(&shape), Dims(&from));
    Ok(output(x.dtype, Some(shape)))
}

pub fn gather_nd(operands: &mut Operands, batch_axes: usize) -> Result<Fact> {
    let x = operands.get(0)?;
    let indices = operands.typed(1, INDEX)?;
    let (Some(from), Some(picks)) = (&x.shape, &indices.shape) else { return Ok(output(x.dtype, None)) };
    let mismatch = || {
        error!(InvalidInput, "indices of shape {} do not fit {} with {batch_axes} batch axes", Dims(picks), Dims(from))
    };
    let (depth, leading) = picks.split_last().ok_or_else(mismatch)?;
    let (batch, indexed) = from.split_at_checked(batch_axes).ok_or_else(mismatch)?;
    if leading.len() < batch_axes || !batch.iter().zip(leading).all(|(&a, &b)| may_equal(a, b)) {
        return Err(mismatch());
    }
    let Some(depth) = depth.size() else { return Ok(output(x.dtype, None)) };
    let (indexed, trailing) = indexed.split_at_checked(depth).filter(|_| depth > 0).ok_or_else(mismatch)?;
    check_reachable(indexed, indices)?;
    Ok(output(x.dtype, Some([leading, trailing].concat())))
}

/// `picked` is what the matching gather would give, which is the shape that the updates must have.
pub fn scatter(operands: &mut Operands, picked: &Fact, combine: Option<Binary>) -> Result<Fact> {
    let x = operands.typed(0, combine.map_or(ANY, operand_types))?;
    ensure!(!combine.is_some_and(compares), InvalidInput, "a comparison cannot combine updates");
    operands.typed(2, &[x.dtype])?;
    if let Some(shape) = &picked.shape {
        operands.conform(2, ANY, shape)?;
    }
    Ok(output(x.dtype, x.shape.clone()))
}

/// Refuses indices into an empty axis: none is valid, and there is nothing to clamp them to.
fn check_reachable(indexed: &[Dim], indices: &Fact) -> Result<()> {
    let is_unreachable = indexed.contains(&Dim::Fixed(0)) && length(indices).is_some_and(|count| count > 0);
    ensure!(!is_unreachable, InvalidInput, "an index is out of range for an empty axis");
    Ok(())
}

fn vector_elements(fact: &Fact) -> Option<Vec<Dim>> {
    if fact.rank() == Some(1) { elements(fact) } else { None }
}
