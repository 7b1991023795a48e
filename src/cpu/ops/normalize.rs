//! LayerNorm, InstanceNorm, GroupNorm and RMSNorm in f32.

use rten_simd::SimdOp;
use rten_vecmath::{Normalize, NormalizeOptions, Sum, SumSquareSub};

use super::axis_rows::AxisRows;
use super::call::OpCall;
use super::elementwise::binary;
use crate::collections::CollectSmall;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, resolve_axes};
use crate::tensor::Layout;

/// The most elements that are summed in f32. Longer rows add such sums in f64.
const SUMMED_AT_ONCE: usize = 4096;

pub fn normalize(call: &OpCall, axes: &[isize], epsilon: f32, center: bool) -> Result<CpuValue> {
    let cx = call.cx;
    let shape = call.shape;
    let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), shape.len())?;
    let rows = AxisRows::new(cx, call.input(0)?, &axes)?;
    let term = |index| call.optional(index).map(|term| term.broadcast(shape)).transpose();
    let terms = [term(1)?, term(2)?];

    // A scale and a bias that are the same for every row, as in LayerNorm, are applied in the same pass.
    let varies = |term: &CpuValue| (0..shape.len()).any(|axis| !axes.contains(&axis) && term.layout.strides[axis] != 0);
    let fused = !terms.iter().flatten().any(varies);
    let row_shape: Vec<_> =
        (0..shape.len()).map(|axis| if axes.contains(&axis) { shape[axis] } else { 1 }).collect_small();
    let one_row = |term: &Option<CpuValue>| {
        let row = |term: &CpuValue| term.view(Layout { shape: row_shape.clone(), ..term.layout.clone() });
        term.as_ref().filter(|_| fused).map(|term| row(term).dense_in(cx, &rows.order)).transpose()
    };
    let scale = one_row(&terms[0])?;
    let bias = one_row(&terms[1])?;
    let element_scale = scale.as_ref().map(CpuValue::span).transpose()?;
    let element_bias = bias.as_ref().map(CpuValue::span).transpose()?;

    let mut out = rows.rewrite(cx, &|row: &mut [f32]| {
        let mean = if center { mean_of(row, |part| Sum::new(part).dispatch()) } else { 0.0 };
        let variance = mean_of(row, |part| SumSquareSub::new(part, mean).dispatch());
        let scale = (variance + epsilon).sqrt().recip();
        let options = NormalizeOptions { pre_scale_bias: mean, scale, element_scale, bias: 0.0, element_bias };
        Normalize::new_mut(row, options).dispatch();
    })?;
    for (function, term) in [Binary::Mul, Binary::Add].into_iter().zip(&terms) {
        if let Some(term) = term.as_ref().filter(|_| !fused) {
            out = binary(cx, function, &out, term, shape)?;
        }
    }
    Ok(out)
}

fn mean_of(row: &[f32], sum: impl Fn(&[f32]) -> f32) -> f32 {
    (row.chunks(SUMMED_AT_ONCE).map(|part| f64::from(sum(part))).sum::<f64>() / row.len() as f64) as f32
}
