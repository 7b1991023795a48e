//! The shape rules of operators that rearrange, join, pad or generate elements.

use super::operands::*;
use crate::collections::{CollectSmall, sort};
use crate::error::{Result, bail, ensure, error};
use crate::graph::geometry::spread_pads;
use crate::graph::{Dim, Fact, PadMode, resolve_axes};
use crate::tensor::{DType, Dims};

pub fn shape(operands: &mut Operands) -> Result<Fact> {
    let x = operands.get(0)?;
    let rank = x.rank().map_or_else(|| operands.symbols.fresh(), Dim::from);
    Ok(tracked(DType::I64, Some(vec![rank]), x.shape.clone()))
}

pub fn reshape(operands: &mut Operands, allow_zero: bool) -> Result<Fact> {
    let x = operands.get(0)?;
    let Some(entries) = operands.list(1)? else { return Ok(output(x.dtype, None)) };
    let from = x.shape.as_deref();
    let refusal = || {
        let from = from.map_or("a tensor".into(), |from| Dims(from).to_string());
        error!(InvalidInput, "cannot reshape {from} to {}", Dims(&entries))
    };
    let mut shape = Vec::with_capacity(entries.len());
    let mut open = Vec::new();
    for (axis, &entry) in entries.iter().enumerate() {
        let size = match (entry, from) {
            (Dim::Fixed(..=-2), _) => return Err(refusal()),
            (Dim::Fixed(-1), _) if entries[..axis].contains(&entry) => return Err(refusal()),
            _ if !entry.is_size() => None,
            (Dim::Fixed(1..), _) => Some(entry),
            _ if allow_zero => Some(entry),
            (_, None) => None,
            (Dim::Fixed(_), Some(from)) => Some(*from.get(axis).ok_or_else(refusal)?),
            // A symbol that turns out to be 0 copies a size instead. It is trusted if that fails, or if the tensor is
            // then empty: at worst, an axis of a tensor without elements is misjudged.
            (Dim::Symbol(symbol), Some(from)) => {
                (axis >= from.len() || operands.symbols.is_empty_with(symbol, from)).then_some(entry)
            }
        };
        open.extend(size.is_none().then_some(axis));
        shape.push(size.unwrap_or(ONE));
    }

    // The element count decides the size of one open axis. Until then, each open axis holds 1.
    let rest = from.and_then(|from| operands.symbols.ratio(from, &shape));
    if let (Some(count), Some(sizes)) = (length(x), values(&shape)) {
        let product = sizes.iter().try_fold(1_usize, |product, &size| product.checked_mul(size as usize));
        let fits = match product {
            Some(product) if open.is_empty() => product == count,
            Some(0) => count == 0 && !entries.contains(&Dim::Fixed(-1)),
            Some(product) => count.is_multiple_of(product),
            None => false,
        };
        if !fits {
            return Err(refusal());
        }
    }
    for &axis in &open {
        shape[axis] = rest.filter(|_| open.len() == 1).unwrap_or_else(|| operands.symbols.fresh());
    }
    Ok(tracked(x.dtype, Some(shape), elements(x)))
}

pub fn squeeze(operands: &mut Operands) -> Result<Fact> {
    let x = operands.get(0)?;
    let entries = if operands.has(1) { operands.list(1)? } else { None };
    let shape = match (&x.shape, entries) {
        (Some(from), Some(entries)) => Some(if let Some(axes) = values(&entries) {
            let axes = resolve_axes(axes, from.len())?;
            if let Some(axis) = axes.iter().find(|&&axis| !may_equal(from[axis], ONE)) {
                bail!(InvalidInput, "cannot squeeze axis {axis} of {}", Dims(from));
            }
            (0..from.len()).filter(|axis| !axes.contains(axis)).map(|axis| from[axis]).collect_small()
        } else {
            ensure!(
                entries.len() <= from.len(),
                InvalidInput,
                "cannot squeeze {} axes of {}",
                entries.len(),
                Dims(from)
            );
            operands.fresh(from.len() - entries.len())
        }),
        (Some(from), None) if !operands.has(1) && length(x).is_some() => {
            Some(from.iter().copied().filter(|&dim| dim != ONE).collect_small())
        }
        _ => None,
    };
    Ok(tracked(x.dtype, shape, elements(x)))
}

pub fn unsqueeze(operands: &mut Operands) -> Result<Fact> {
    let x = operands.get(0)?;
    let (Some(entries), Some(from)) = (operands.list(1)?, &x.shape) else { return Ok(output(x.dtype, None)) };
    let rank = from.len() + entries.len();
    let Some(axes) = values(&entries) else { return Ok(output(x.dtype, Some(operands.fresh(rank)))) };
    let mut axes = resolve_axes(axes, rank)?;
    sort(&mut axes);
    let mut shape = from.clone();
    for axis in axes {
        shape.insert(axis, ONE);
    }
    Ok(tracked(x.dtype, Some(shape), elements(x)))
}

pub fn transpose(operands: &mut Operands, order: &[usize]) -> Result<Fact> {
    let is_order = order.len() <= MAX_RANK && (0..order.len()).all(|axis| order.contains(&axis));
    ensure!(is_order, InvalidInput, "{} is not an order of axes", Dims(order));
    let from = operands.ranked(0, ANY, order.len())?;
    Ok(output(operands.get(0)?.dtype, Some(order.iter().map(|&axis| from[axis]).collect_small())))
}

pub fn expand(operands: &mut Operands) -> Result<Fact> {
    let x = operands.get(0)?;
    let Some(entries) = operands.list(1)? else { return Ok(output(x.dtype, None)) };
    let target = entries.into_iter().map(|entry| operands.size(entry)).collect_small::<Result<Vec<_>>>()?;
    let fact = output(x.dtype, operands.broadcast(x.shape.as_deref(), Some(&target))?);
    let repeated = match (elements(x), length(&fact)) {
        (Some(elements), Some(count @ ..=MAX_TRACKED)) if elements.len() == 1 => Some(elements.repeat(count)),
        (elements, _) => elements,
    };
    Ok(tracked(x.dtype, fact.shape, repeated))
}

pub fn random(operands: &mut Operands) -> Result<Fact> {
    let sizes = operands.list(0)?.map(|entries| entries.into_iter().map(|entry| operands.size(entry)).collect_small());
    Ok(output(DType::F32, sizes.transpose()?))
}

pub fn concat(operands: &mut Operands, axis: isize) -> Result<Fact> {
    let dtype = operands.get(0)?.dtype;
    let parts = (0..operands.count()).map(|index| operands.typed(index, &[dtype])).collect_small::<Result<Vec<_>>>()?;
    let Some(first) = parts.iter().find_map(|part| part.shape.as_ref()) else { return Ok(output(dtype, None)) };
    let axis = axis_of(first, axis)?;
    let mut shape = first.clone();
    shape[axis] = Dim::Fixed(0);
    for index in 0..parts.len() {
        let part = operands.ranked(index, ANY, first.len())?;
        let mismatch = || error!(InvalidInput, "cannot join {} and {} along axis {axis}", Dims(first), Dims(&part));
        for (place, (dim, &other)) in shape.iter_mut().zip(&part).enumerate() {
            *dim = match (*dim, other) {
                _ if place != axis => unify(*dim, other).ok_or_else(mismatch)?,
                (Dim::Fixed(a), Dim::Fixed(b)) => Dim::Fixed(a.saturating_add(b)),
                (Dim::Fixed(0), only) | (only, Dim::Fixed(0)) => only,
                _ => operands.symbols.fresh(),
            };
        }
    }
    let fact = output(dtype, Some(shape));
    if axis != 0 || length(&fact).is_none_or(|count| count > MAX_TRACKED) {
        return Ok(fact);
    }
    let lists: Option<Vec<_>> = parts.iter().map(|part| operands.entries(part)).collect_small();
    Ok(tracked(dtype, fact.shape, lists.map(|lists| lists.concat())))
}

pub fn pad(operands: &mut Operands, mode: PadMode) -> Result<Fact> {
    let x = operands.get(0)?;
    let pads = operands.list(1)?;
    let axes = operands.axes(3)?;
    if operands.has(2) {
        operands.single(2, &[x.dtype])?;
    }
    let (Some(from), Some(pads), Some(axes)) = (&x.shape, pads, axes) else {
        return Ok(output(x.dtype, x.rank().map(|rank| operands.fresh(rank))));
    };
    let amounts = spread_pads(from.len(), &pads, axes, Dim::Fixed(0))?;
    let padded = from.iter().zip(amounts).map(|(&dim, amounts)| match (dim, amounts) {
        (_, (Dim::Fixed(0), Dim::Fixed(0))) => Ok(dim),
        (Dim::Fixed(size), (Dim::Fixed(before), Dim::Fixed(after))) => {
            let kept = size.saturating_add(before.min(0)).saturating_add(after.min(0));
            let added = before.max(0).saturating_add(after.max(0));
            ensure!(kept >= 0, InvalidInput, "pads of {before} and {after} crop more than an axis of {size}");
            let has_source = kept > 0 || added == 0 || mode == PadMode::Constant;
            ensure!(has_source, InvalidInput, "an empty axis can only be padded with a constant");
            Ok(Dim::Fixed(kept.saturating_add(added)))
        }
        _ => Ok(operands.symbols.fresh()),
    });
    Ok(output(x.dtype, Some(padded.collect_small::<Result<_>>()?)))
}

pub fn range(operands: &mut Operands) -> Result<Fact> {
    let dtype = operands.typed(0, &[DType::F32, DType::F64, DType::I64, DType::I32])?.dtype;
    let inputs = [operands.single(0, &[dtype])?, operands.single(1, &[dtype])?, operands.single(2, &[dtype])?];
    if dtype.is_float() {
        let number = |index: usize| inputs[index].constant()?.iter_f64().next();
        let count = match [number(0), number(1), number(2)] {
            [Some(start), Some(limit), Some(step)] => {
                let distance = if dtype == DType::F32 { f64::from((limit - start) as f32) } else { limit - start };
                let count = (distance / step).ceil();
                ensure!(count.is_finite(), InvalidInput, "the range from {start} to {limit} by {step} has no end");
                Dim::Fixed(count.max(0.0) as i64)
            }
            _ => operands.symbols.fresh(),
        };
        return Ok(output(dtype, Some(vec![count])));
    }
    Ok(match [operands.integer(0)?, operands.integer(1)?, operands.integer(2)?] {
        [_, _, Dim::Fixed(0)] => bail!(InvalidInput, "a range's step is 0"),
        [Dim::Fixed(start), Dim::Fixed(limit), Dim::Fixed(step)] => {
            let distance = if (limit > start) == (step > 0) { limit.abs_diff(start) } else { 0 };
            let count = i64::try_from(distance.div_ceil(step.unsigned_abs())).unwrap_or(i64::MAX);
            let element = |index: i64| Dim::Fixed(start.wrapping_add(index.wrapping_mul(step)));
            let elements = (count <= MAX_TRACKED as i64).then(|| (0..count).map(element).collect_small());
            tracked(dtype, Some(vec![Dim::Fixed(count)]), elements)
        }
        [Dim::Fixed(0), limit, ONE] if limit.is_size() => output(dtype, Some(vec![limit])),
        _ => output(dtype, Some(operands.fresh(1))),
    })
}
