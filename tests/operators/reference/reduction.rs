//! Operators that summarise, rank or filter elements.

use vkserve::DType;
use vkserve::testing::graph::{Binary, Reduction};

use super::Inputs;
use super::array::{Array, Number, each_index, with};
use super::elementwise::combine;

pub fn reduce(x: &Array, axes: Option<Vec<i64>>, kind: Reduction, keep_axes: bool) -> Array {
    let reduced = |axis: &usize| axes.as_ref().is_none_or(|axes| axes.iter().any(|&named| x.axis(named) == *axis));
    let (function, start) = match kind {
        Reduction::Sum | Reduction::Mean => (Binary::Add, 0.0),
        Reduction::Product => (Binary::Mul, 1.0),
        Reduction::Min => (Binary::Min, f64::INFINITY),
        Reduction::Max => (Binary::Max, f64::NEG_INFINITY),
    };
    let wide = if x.dtype.is_float() { DType::F32 } else { DType::I64 };
    let shape: Vec<_> = (0..x.rank()).map(|axis| if reduced(&axis) { 1 } else { x.shape[axis] }).collect();
    let mut out = Array::from_fn(x.dtype, &shape, |_| Number::Float(start).cast(wide));
    each_index(&x.shape, |at| {
        let position = out.position(at);
        out.values[position] = combine(function, out.values[position], x.at(at));
    });
    let count: usize = (0..x.rank()).filter(reduced).map(|axis| x.shape[axis]).product();
    let divisor = Number::from(if kind == Reduction::Mean { count } else { 1 }).cast(wide);
    let kept: Vec<_> = (0..x.rank()).filter(|axis| keep_axes || !reduced(axis)).map(|axis| shape[axis]).collect();
    out.map(x.dtype, |total| combine(Binary::Div, total, divisor).cast(x.dtype)).reshaped(&kept)
}

/// The indices of the `count` largest or smallest elements along `axis`. Of equals the first leads, unless `last`.
pub fn ranks(x: &Array, axis: usize, count: usize, largest: bool, last: bool) -> Array {
    Array::from_fn(DType::I64, &with(&x.shape, axis, count), |at| {
        let mut line: Vec<_> = x.line(at, axis).into_iter().enumerate().collect();
        if last {
            line.reverse();
        }
        line.sort_by(|(_, a), (_, b)| if largest { b.partial_cmp(a) } else { a.partial_cmp(b) }.unwrap());
        line[at[axis]].0.into()
    })
}

pub fn cumulative_sum(x: &Array, axis: usize, exclusive: bool, reverse: bool) -> Array {
    Array::from_fn(x.dtype, &x.shape, |at| {
        let counts = |along: usize| if along == at[axis] { !exclusive } else { (along > at[axis]) == reverse };
        let terms = x.line(at, axis).into_iter().enumerate().filter(|&(along, _)| counts(along));
        terms.fold(Number::Integer(0).cast(x.dtype), |sum, (_, term)| combine(Binary::Add, sum, term).cast(x.dtype))
    })
}

pub fn non_max_suppression(inputs: &Inputs, centered: bool) -> Array {
    let boxes = &inputs[0];
    let scores = &inputs[1];
    let [most, most_overlap, least_score] = [(2, 0.0), (3, 0.0), (4, f64::NEG_INFINITY)]
        .map(|(index, default)| inputs.get(index).map_or(default, |given| given.floats()[0]));
    let edges = |image: usize, index: usize, axis: usize| {
        let [p, q] = [axis, axis + 2].map(|entry| boxes.float(&[image, index, entry]));
        if centered { (p - q / 2.0, p + q / 2.0) } else { (p.min(q), p.max(q)) }
    };
    let shared = |image, a, b| {
        let [x, y] = [0, 1].map(|axis| (edges(image, a, axis), edges(image, b, axis)));
        [x, y].map(|(a, b)| (a.1.min(b.1) - a.0.max(b.0)).max(0.0)).iter().product::<f64>()
    };
    let overlap = |image, a, b| shared(image, a, b) / (shared(image, a, a) + shared(image, b, b) - shared(image, a, b));

    let ranked = ranks(scores, 2, scores.shape[2], true, false);
    let mut selected = Vec::<[usize; 3]>::new();
    each_index(&scores.shape, |at| {
        let image = at[0];
        let class = at[1];
        let index = ranked.at(at).integer() as usize;
        let rivals: Vec<_> = selected.iter().filter(|row| row[..2] == at[..2]).map(|row| row[2]).collect();
        let suppressed = rivals.iter().any(|&rival| overlap(image, rival, index) > most_overlap);
        if !suppressed && (rivals.len() as f64) < most && scores.float(&[image, class, index]) > least_score {
            selected.push([image, class, index]);
        }
    });
    Array::from_fn(DType::I64, &[selected.len(), 3], |at| selected[at[0]][at[1]].into())
}
