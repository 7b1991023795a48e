//! Operators that rearrange, join, pad or make elements.

use vkserve::testing::graph::PadMode;

use super::Inputs;
use super::array::{Array, Number, broadcast, with};

pub fn reshape(x: &Array, sizes: &[i64], allow_zero: bool) -> Array {
    let size = |(axis, &size): (usize, &i64)| {
        if size == 0 && !allow_zero { x.shape[axis] } else { size.unsigned_abs() as usize }
    };
    let mut shape: Vec<_> = sizes.iter().enumerate().map(size).collect();
    if let Some(open) = sizes.iter().position(|&size| size == -1) {
        shape[open] = x.values.len() / shape.iter().product::<usize>();
    }
    x.reshaped(&shape)
}

pub fn squeeze(x: &Array, axes: Option<Vec<i64>>) -> Array {
    let goes = |axis| axes.as_ref().map_or(x.shape[axis] == 1, |axes| axes.iter().any(|&named| x.axis(named) == axis));
    x.reshaped(&(0..x.rank()).filter(|&axis| !goes(axis)).map(|axis| x.shape[axis]).collect::<Vec<_>>())
}

pub fn unsqueeze(x: &Array, axes: &[i64]) -> Array {
    let rank = (x.rank() + axes.len()) as i64;
    let mut sizes = x.shape.iter();
    let size = |axis| if axes.contains(&axis) || axes.contains(&(axis - rank)) { 1 } else { *sizes.next().unwrap() };
    x.reshaped(&(0..rank).map(size).collect::<Vec<_>>())
}

pub fn transpose(x: &Array, order: &[usize]) -> Array {
    let place = |axis| order.iter().position(|&from| from == axis).unwrap();
    let shape: Vec<_> = order.iter().map(|&axis| x.shape[axis]).collect();
    x.rearranged(&shape, |at| (0..x.rank()).map(|axis| at[place(axis)]).collect())
}

pub fn expand(x: &Array, sizes: &[i64]) -> Array {
    let sizes: Vec<_> = sizes.iter().map(|&size| size as usize).collect();
    x.rearranged(&broadcast(&x.shape, &sizes), <[usize]>::to_vec)
}

/// Position `i` of `axis` holds what `sources[i]` held, or else `filler`.
fn pick(x: &Array, axis: usize, sources: &[Option<usize>], filler: Number) -> Array {
    Array::from_fn(x.dtype, &with(&x.shape, axis, sources.len()), |at| {
        sources[at[axis]].map_or(filler, |source| x.at(&with(at, axis, source)))
    })
}

pub fn slice(inputs: &Inputs) -> Array {
    let mut x = inputs[0].clone();
    let ends = inputs[2].integers();
    for (entry, start) in inputs[1].integers().into_iter().enumerate() {
        let axis = x.axis(inputs.integers(3).map_or(entry as i64, |axes| axes[entry]));
        let size = x.shape[axis] as i64;
        let step = inputs.integers(4).map_or(1, |steps| steps[entry]);
        let [start, end] = [start, ends[entry]].map(|index| if index < 0 { index + size } else { index });
        let sources: Vec<_> = if step > 0 {
            (start.max(0)..end.min(size)).collect()
        } else {
            (end.max(-1) + 1..=start.max(0).min(size - 1)).rev().collect()
        };
        let sources = sources.into_iter().step_by(step.unsigned_abs() as usize).map(|source| Some(source as usize));
        x = pick(&x, axis, &sources.collect::<Vec<_>>(), 0.into());
    }
    x
}

pub fn concat(inputs: &Inputs, axis: usize) -> Array {
    let parts = inputs.0.iter().flatten();
    let sources: Vec<_> = parts.flat_map(|part| (0..part.shape[axis]).map(move |along| (part, along))).collect();
    Array::from_fn(inputs[0].dtype, &with(&inputs[0].shape, axis, sources.len()), |at| {
        let (part, along) = sources[at[axis]];
        part.at(&with(at, axis, along))
    })
}

pub fn pad(inputs: &Inputs, mode: PadMode) -> Array {
    let mut x = inputs[0].clone();
    let pads = inputs[1].integers();
    let filler = inputs.get(2).map_or(0.into(), |filler| filler.values[0]).cast(x.dtype);
    for (entry, axis) in inputs.integers(3).unwrap_or((0..x.rank() as i64).collect()).into_iter().enumerate() {
        let axis = x.axis(axis);
        let before = pads[entry];
        let after = pads[pads.len() / 2 + entry];
        let first = -before.min(0);
        let last = x.shape[axis] as i64 - 1 + after.min(0);
        let source = |mut at: i64| {
            while !(first..=last).contains(&at) {
                let edge = at.min(last).max(first);
                at = match mode {
                    PadMode::Constant => return None,
                    PadMode::Reflect if first < last => 2 * edge - at,
                    PadMode::Edge | PadMode::Reflect => edge,
                    PadMode::Wrap => at + (edge - at).signum() * (last - first + 1),
                };
            }
            Some(at as usize)
        };
        x = pick(&x, axis, &(-before..x.shape[axis] as i64 + after).map(source).collect::<Vec<_>>(), filler);
    }
    x
}

pub fn range(inputs: &Inputs) -> Array {
    let [start, limit, step] = [0, 1, 2].map(|index| inputs[index].floats()[0]);
    let dtype = inputs[0].dtype;
    let count = ((limit - start) / step).ceil() as usize;
    Array::from_fn(dtype, &[count], |at| Number::Float(start + at[0] as f64 * step).cast(dtype))
}
