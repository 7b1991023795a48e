//! Dequantising weights, and quantising activations over their range.

use vkserve::testing::CodeLayout;

use super::array::{Array, with};

pub fn dequantize(codes: &Array, scales: &Array, zeros: Option<&Array>, layout: &CodeLayout) -> Array {
    let last = codes.rank() - 1;
    let per_byte = if layout.has_nibbles { 2 } else { 1 };
    let shape = with(&codes.shape, last, codes.shape[last] * per_byte);
    let grid = Vec::from_iter(shape.iter().zip(&layout.block).map(|(size, &block)| size.div_ceil(block)));
    let scales = scales.reshaped(&grid);
    let zeros = zeros.map(|zeros| zeros.reshaped(&grid));
    Array::of_floats(&shape, |at| {
        let byte = codes.at(&with(at, last, at[last] / per_byte)).integer();
        let code = if layout.has_nibbles { [byte % 16, byte / 16][at[last] % 2] } else { byte };
        let block = Vec::from_iter(at.iter().zip(&layout.block).map(|(index, block)| index / block));
        (code as f64 - zeros.as_ref().map_or(0.0, |zeros| zeros.float(&block))) * scales.float(&block)
    })
}

pub fn quantize_dynamic(x: &Array, requests: Option<Vec<i64>>, axis: usize) -> Array {
    let request_of = |at: &[usize]| requests.as_ref().map_or(0, |all| all[at[axis] * all.len() / x.shape[axis]]);
    let mut ranges = std::collections::HashMap::new();
    for (position, value) in x.floats().into_iter().enumerate() {
        let (low, high) = ranges.entry(request_of(&x.index_of(position))).or_insert((0.0_f64, 0.0_f64));
        *low = low.min(value);
        *high = high.max(value);
    }
    Array::of_floats(&x.shape, |at| {
        let (low, high) = ranges[&request_of(at)];
        let scale = if low == high { 1.0 } else { (high - low) / 255.0 };
        let zero = (-low / scale).round_ties_even();
        (((x.float(at) / scale).round_ties_even() + zero).clamp(0.0, 255.0) - zero) * scale
    })
}
