//! Normalisation (LayerNorm, RMSNorm, LRN, L2) and softmax.

use super::lowering::Lowering::{Image, One};
use super::lowering::OperatorTable;
use crate::collections::{self, CollectSmall};
use crate::error::{Result, ensure, error};
use crate::format::builder::END;
use crate::format::lowerings::norm::Lrn;
use crate::format::mnn::layout::MnnLayout;
use crate::format::mnn::node::{MnnNode, positive};
use crate::graph::{Op, Reduction, ValueId, resolve_axes};

pub const OPERATORS: OperatorTable = &[
    ("LRN", Image(local_response)),
    ("LayerNorm", One(layer_norm)),
    ("Normalize", Image(l2_normalize)),
    ("Softmax", One(softmax)),
];

fn softmax(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.params.int(0, 0)?;
    // The converter flattens the input of an early ONNX softmax, and restores its shape afterwards.
    let row = |x| n.dims(x)?.pop();
    match n.source_of_reshape(x).filter(|&source| axis == -1 && row(x).is_some() && row(source) == row(x)) {
        Some(source) => n.reshape_to(n.softmax(source, -1)?, &[n.shape(x)?]),
        None => n.softmax(x, axis),
    }
}

fn layer_norm(n: &MnnNode) -> Result<ValueId> {
    let x = n.input(0)?;
    let groups = n.params.int(4, 1)?;
    let external = n.params.longs(5)?;
    let epsilon = n.params.float(1, 0.0)?;
    let center = !n.params.flag(6)?;
    let terms = [n.floats(2, &external, 0)?, n.floats(3, &external, 1)?];
    ensure!(terms[0].is_some() == terms[1].is_some(), InvalidModel, "it must have both a scale and a bias, or neither");
    let normalize = |x, axes: &[usize]| {
        let mut inputs = vec![x];
        for term in terms.into_iter().flatten() {
            inputs.push(spread(n, term, x, axes)?);
        }
        let axes: Vec<_> = axes.iter().map(|&axis| axis as isize).collect_small();
        n.apply(Op::Normalize { axes, epsilon, center }, &inputs)
    };
    if groups > 1 {
        let group_size = n.div(n.count_elements(x, 1, END)?, groups)?;
        let grouped = n.reshape_to(x, &[n.dim(x, 0)?, n.literal([groups]), group_size])?;
        return n.reshape_to(normalize(grouped, &[2])?, &[n.shape(x)?]);
    }
    let is_packed = n.layout() == MnnLayout::Nc4hw4 || n.operator.layout == MnnLayout::Nc4hw4;
    let mut axes = resolve_axes(if is_packed { vec![1] } else { n.params.ints(0)? }, n.rank(x)?)?;
    collections::sort(&mut axes);
    normalize(x, &axes)
}

/// Reshapes `vector` to broadcast over `axes` of `x`, which are in ascending order.
fn spread(n: &MnnNode, vector: ValueId, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    if let [axis] = *axes {
        return n.align_to_axis(vector, x, axis as i64);
    }
    let size = |axis| if axes.contains(&axis) { n.dim(x, axis as i64) } else { Ok(n.literal([1])) };
    let first = *axes.first().ok_or_else(|| error!(InvalidModel, "it has no axes"))?;
    n.reshape_to(vector, &(first..n.rank(x)?).map(size).collect_small::<Result<Vec<_>>>()?)
}

fn local_response(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    ensure!(n.params.int(0, 0)? == 0, Unsupported, "only normalising across channels is supported");
    let size = positive(n.params.int(1, 0)?, "the window's size")?;
    let lrn =
        Lrn { size, alpha: n.params.float(2, 0.0)?, beta: n.params.float(3, 0.0)?, bias: n.params.float(4, 1.0)? };
    n.local_response_norm(x, lrn)
}

fn l2_normalize(n: &MnnNode, x: ValueId) -> Result<ValueId> {
    let axes = if n.params.int(0, 0)? == 0 { vec![1] } else { (1..n.rank(x)? as i64).collect_small() };
    let squares = n.reduce(Reduction::Sum, n.mul(x, x)?, axes, true)?;
    let squares = n.add(squares, n.params.float(2, 0.0)?)?;
    let factors = n.floats(3, &[], 0)?.ok_or_else(|| error!(InvalidModel, "it has no factors"))?;
    n.mul(n.div(x, n.sqrt(squares)?)?, n.align_to_axis(factors, x, 1)?)
}
