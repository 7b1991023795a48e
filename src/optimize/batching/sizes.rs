//! Repeats shape inference, for analyses that know some of the inputs' sizes to be equal.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::{Contents, Dim, Fact, Graph, Op, Symbols, infer, resolve_axis};

pub const ONE: Dim = Dim::Fixed(1);
/// The most elements in a tensor that is taken for shape arithmetic.
pub const MAX_SHAPE_ELEMENTS: usize = 64;

/// Returns the facts of the inputs of `graph`. `known` gives the size of an input's dynamic axis, or else the axis gets
/// a new symbol.
pub fn input_facts(graph: &Graph, symbols: &mut Symbols, known: &dyn Fn(usize, usize) -> Option<Dim>) -> Vec<Fact> {
    let mut facts: Vec<_> = graph.inputs().iter().map(|port| graph.fact(port.value).clone()).collect_small();
    for (input, fact) in facts.iter_mut().enumerate() {
        for (axis, dim) in fact.shape.as_deref_mut().unwrap_or_default().iter_mut().enumerate() {
            if dim.size().is_none() {
                *dim = known(input, axis).unwrap_or_else(|| symbols.fresh());
            }
        }
    }
    facts
}

/// Like [`infer`], but also knows that `table[:length]` broadcasts with `length` to `length`. That is how a transformer
/// adds its position embeddings.
pub fn outputs(op: &Op, inputs: &[Option<&Fact>], symbols: &mut Symbols) -> Result<Vec<Fact>> {
    let mut outputs = infer(op, inputs, symbols)?;
    if matches!(op, Op::Slice)
        && let Some((axis, length)) = prefix_of_table(inputs)
        && let Some(dim) = outputs[0].shape.as_mut().and_then(|shape| shape.get_mut(axis))
    {
        *dim = symbols.capped(length);
    }
    Ok(outputs)
}

/// Returns the axis and the end of a slice that takes the start of one fixed axis.
fn prefix_of_table(inputs: &[Option<&Fact>]) -> Option<(usize, u32)> {
    let only = |index: usize, default: i64| match inputs.get(index).copied().flatten() {
        Some(fact) => entries(fact).filter(|entries| entries.len() == 1).map(|entries| entries[0]),
        None => Some(Dim::Fixed(default)),
    };
    let (Dim::Fixed(0), end @ Dim::Symbol(length), Dim::Fixed(axis), ONE) =
        (only(1, 0)?, only(2, 0)?, only(3, 0)?, only(4, 1)?)
    else {
        return None;
    };
    let shape = inputs[0]?.shape.as_ref()?;
    let axis = resolve_axis(axis, shape.len()).ok()?;
    (end.is_size() && shape[axis].size() > Some(0)).then_some((axis, length))
}

/// The elements of a short integer tensor, if anything is known of them.
pub fn entries(fact: &Fact) -> Option<Vec<Dim>> {
    match &fact.contents {
        Contents::Dims(dims) => Some(dims.clone()),
        Contents::Constant(tensor) if tensor.len() <= MAX_SHAPE_ELEMENTS && !fact.dtype.is_float() => {
            Some(tensor.to_i64s().ok()?.into_iter().map(Dim::Fixed).collect_small())
        }
        _ => None,
    }
}

/// Returns the elements of a short integer tensor, if all of them are known.
pub fn integers(fact: &Fact) -> Option<Vec<i64>> {
    entries(fact)?.into_iter().map(Dim::value).collect_small()
}
