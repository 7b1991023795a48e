//! Tracks which of the scales of a `Resize` are 1, where the others are computed from a request's size.

use super::roles::{BatchRole, NodeView, ProvenValue};
use super::sizes::MAX_SHAPE_ELEMENTS;
use crate::collections::CollectSmall;
use crate::graph::{Fact, Op};
use crate::tensor::DType;

/// Says for each element of the output whether it is certainly 1. The list is empty unless the output is a short vector
/// of floats.
pub fn ones(view: &NodeView) -> Vec<bool> {
    let Some(length) = length(view.output) else { return Vec::new() };
    match (view.op, view.input(1).and_then(ones_of), view.input(2).and_then(ones_of)) {
        (Op::Select, Some(a), Some(b)) if !a.is_empty() && !b.is_empty() => {
            (0..length).map(|index| a[index % a.len()] && b[index % b.len()]).collect_small()
        }
        (Op::Concat { .. }, ..) => {
            let parts: Option<Vec<_>> = view.operands().map(|(_, part)| ones_of(part)).collect_small();
            parts.unwrap_or_default().concat()
        }
        _ => Vec::new(),
    }
}

/// Gives the output of a `Resize` the sizes of the axes that it leaves alone.
pub fn keep_sizes(inputs: &[Option<&ProvenValue>], output: &mut Fact) {
    let [Some(x), Some(ProvenValue { role: BatchRole::Invariant { ones, .. }, .. }), ..] = inputs else { return };
    let axes = output.shape.iter_mut().flatten().zip(x.fact.shape.iter().flatten());
    for ((new, old), _) in axes.zip(ones).filter(|(_, is_one)| **is_one) {
        *new = *old;
    }
}

fn ones_of(value: &ProvenValue) -> Option<Vec<bool>> {
    let length = length(&value.fact)?;
    Some(match (value.fact.constant(), &value.role) {
        (Some(tensor), _) => tensor.as_slice::<f32>().ok()?.iter().map(|&scale| scale == 1.0).collect_small(),
        (None, BatchRole::Invariant { ones, .. }) if ones.len() == length => ones.clone(),
        _ => vec![false; length],
    })
}

fn length(fact: &Fact) -> Option<usize> {
    let sizes = fact.sizes().filter(|sizes| fact.dtype == DType::F32 && sizes.len() <= 1)?;
    Some(sizes.iter().product()).filter(|&length| length <= MAX_SHAPE_ELEMENTS)
}
