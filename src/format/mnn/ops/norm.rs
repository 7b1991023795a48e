//! Normalisations.

use super::Lowering::{Image, One};
use super::Rows;
use crate::error::{Result, ensure, error};
use crate::format::builder::END;
use crate::format::mnn::layout::Layout;
use crate::format::mnn::node::{Node, positive};
use crate::graph::{Op, Reduction, Unary, ValueId, resolve_axes};

pub const OPERATORS: Rows = &[
    ("LRN", Image(local_response)),
    ("LayerNorm", One(layer_norm)),
    ("Normalize", Image(unit_length)),
    ("Softmax", One(softmax)),
];

fn softmax(n: &Node) -> Result<ValueId> {
    let x = n.input(0)?;
    let axis = n.params.int(0, 0)?;
    let along = |axis: i64, x| n.apply(Op::Softmax { axis: axis as isize, log: false }, &[x]);
    // The converter flattens the input of an early ONNX softmax, and restores its shape afterwards.
    let row = |x| n.dims(x)?.pop();
    match n.before_reshape(x).filter(|&source| axis == -1 && row(x).is_some() && row(source) == row(x)) {
        Some(source) => n.reshape_to(along(-1, source)?, &[n.shape(x)?]),
        None => along(axis, x),
    }
}

fn layer_norm(n: &Node) -> Result<ValueId> {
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
        n.apply(Op::Normalize { axes: axes.iter().map(|&axis| axis as isize).collect(), epsilon, center }, &inputs)
    };
    if groups > 1 {
        let grouped = n.reshape_to(x, &[n.dim(x, 0)?, n.value([groups]), n.div(n.count(x, 1, END)?, groups)?])?;
        return n.reshape_to(normalize(grouped, &[2])?, &[n.shape(x)?]);
    }
    let is_packed = n.layout() == Layout::Nc4hw4 || n.operator.layout == Layout::Nc4hw4;
    let mut axes = resolve_axes(if is_packed { vec![1] } else { n.params.ints(0)? }, n.rank(x)?)?;
    axes.sort_unstable();
    normalize(x, &axes)
}

/// Shapes `vector` so that it runs over `axes` of `x`, which ascend.
fn spread(n: &Node, vector: ValueId, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    if let [axis] = *axes {
        return n.along(vector, x, axis as i64);
    }
    let size = |axis| if axes.contains(&axis) { n.dim(x, axis as i64) } else { Ok(n.value([1])) };
    let first = *axes.first().ok_or_else(|| error!(InvalidModel, "it has no axes"))?;
    n.reshape_to(vector, &(first..n.rank(x)?).map(size).collect::<Result<Vec<_>>>()?)
}

fn local_response(n: &Node, x: ValueId) -> Result<ValueId> {
    ensure!(n.params.int(0, 0)? == 0, Unsupported, "only normalising across channels is supported");
    let numbers = [n.params.float(2, 0.0)?, n.params.float(3, 0.0)?, n.params.float(4, 1.0)?];
    n.local_response_norm(x, positive(n.params.int(1, 0)?, "the window's size")?, numbers)
}

fn unit_length(n: &Node, x: ValueId) -> Result<ValueId> {
    let axes = if n.params.int(0, 0)? == 0 { vec![1] } else { (1..n.rank(x)? as i64).collect() };
    let squares = n.add(n.reduce(Reduction::Sum, n.mul(x, x)?, axes, true)?, n.params.float(2, 0.0)?)?;
    let factors = n.floats(3, &[], 0)?.ok_or_else(|| error!(InvalidModel, "it has no factors"))?;
    n.mul(n.div(x, n.unary(Unary::Sqrt, squares)?)?, n.along(factors, x, 1)?)
}
