//! LayerNorm, InstanceNorm, GroupNorm and RMSNorm in f32.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::axis_rows::AxisRows;
use super::call::OpCall;
use super::elementwise::binary;
use super::normalize_columns::ColumnNorm;
use super::reduce::ReductionLayout;
use crate::collections::CollectSmall;
use crate::cpu::simd::{load_partial, store_partial};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, resolve_axes};
use crate::tensor::Layout;

/// The most elements that are summed in f32. Longer rows add such sums in f64.
const SUMMED_AT_ONCE: usize = 4096;
/// Each pass takes this many rows before the next pass starts, so that the latencies of short rows overlap.
const ROWS_AT_ONCE: usize = 8;
/// Fewer columns would not fill a vector, and are transposed into rows.
const MIN_COLUMNS: usize = 16;

pub fn normalize(call: &OpCall, axes: &[isize], epsilon: f32, center: bool) -> Result<CpuValue> {
    let cx = call.cx;
    let shape = call.shape;
    let axes = resolve_axes(axes.iter().map(|&axis| axis as i64), shape.len())?;
    let input = ReductionLayout::new(cx, call.input(0)?, &axes)?;
    let by_columns = input.inner >= MIN_COLUMNS;
    let rows = (!by_columns).then(|| AxisRows::new(cx, &input.value, &axes)).transpose()?;
    let order = rows.as_ref().map_or(&input.order, |rows| &rows.order);
    let term = |index| call.optional(index).map(|term| term.broadcast(shape)).transpose();
    let terms = [term(1)?, term(2)?];

    // A scale and a bias are applied in the same pass if they vary only along a row, as in LayerNorm, or only from
    // column to column, as in InstanceNorm.
    let may_vary = |axis: usize| axes.contains(&axis) != by_columns || shape[axis] == 1;
    let fits = |term: &CpuValue| (0..shape.len()).all(|axis| may_vary(axis) || term.layout.strides[axis] == 0);
    let fused = terms.iter().flatten().all(fits);
    let term_shape: Vec<_> = (0..shape.len()).map(|axis| if may_vary(axis) { shape[axis] } else { 1 }).collect_small();
    let arrange = |term: &Option<CpuValue>| {
        let distinct = |term: &CpuValue| term.view(Layout { shape: term_shape.clone(), ..term.layout.clone() });
        term.as_ref().filter(|_| fused).map(|term| distinct(term).dense_in(cx, order)).transpose()
    };
    let scale = arrange(&terms[0])?;
    let bias = arrange(&terms[1])?;
    let scale = scale.as_ref().map(CpuValue::span).transpose()?;
    let bias = bias.as_ref().map(CpuValue::span).transpose()?;

    let mut out = match &rows {
        Some(rows) => rows.map_blocks(cx, &|block, out| {
            RowNorm { rows: block, len: rows.len, epsilon, center, scale, bias, out }.dispatch();
        })?,
        None => ColumnNorm { input: &input, epsilon, center, terms: [scale, bias] }.compute(cx)?,
    };
    for (function, term) in [Binary::Mul, Binary::Add].into_iter().zip(&terms) {
        if let Some(term) = term.as_ref().filter(|_| !fused) {
            out = binary(cx, function, &out, term, shape)?;
        }
    }
    Ok(out)
}

struct RowNorm<'a> {
    rows: &'a [f32],
    len: usize,
    epsilon: f32,
    center: bool,
    scale: Option<&'a [f32]>,
    bias: Option<&'a [f32]>,
    out: &'a mut [f32],
}

impl SimdOp for RowNorm<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        let ops = isa.f32();
        let Self { len, scale, bias, .. } = self;
        let whole = len / ops.len() * ops.len();
        for (rows, out) in self.rows.chunks(ROWS_AT_ONCE * len).zip(self.out.chunks_mut(ROWS_AT_ONCE * len)) {
            let mut means = [0.0; ROWS_AT_ONCE];
            let mut factors = [0.0; ROWS_AT_ONCE];
            if self.center {
                for (mean, row) in means.iter_mut().zip(rows.chunks(len)) {
                    *mean = moment::<I, false>(isa, row, 0.0);
                }
            }
            for (index, row) in rows.chunks(len).enumerate() {
                factors[index] = moment::<I, true>(isa, row, means[index]);
            }
            for factor in &mut factors {
                *factor = (*factor + self.epsilon).sqrt().recip();
            }
            for (index, (row, out)) in rows.chunks(len).zip(out.chunks_mut(len)).enumerate() {
                let mean = ops.splat(means[index]);
                let factor = ops.splat(factors[index]);
                for at in (0..whole).step_by(ops.len()) {
                    let mut y = ops.mul(ops.sub(ops.load(&row[at..]), mean), factor);
                    if let Some(scale) = scale {
                        y = ops.mul(y, ops.load(&scale[at..]));
                    }
                    if let Some(bias) = bias {
                        y = ops.add(y, ops.load(&bias[at..]));
                    }
                    ops.store(y, &mut out[at..]);
                }
                if whole < len {
                    let y = ops.mul(ops.sub(load_partial(isa, &row[whole..], 0.0), mean), factor);
                    let y = ops.mul(y, load_partial(isa, scale.map_or(&[], |scale| &scale[whole..]), 1.0));
                    let y = ops.add(y, load_partial(isa, bias.map_or(&[], |bias| &bias[whole..]), 0.0));
                    store_partial(isa, y, &mut out[whole..]);
                }
            }
        }
    }
}

/// Returns the mean of the deviations of `row` from `origin`, or of their squares.
#[inline(always)]
fn moment<I: Isa, const SQUARED: bool>(isa: I, row: &[f32], origin: f32) -> f32 {
    let ops = isa.f32();
    let mut total = 0.0;
    for block in row.chunks(SUMMED_AT_ONCE) {
        let mut sums = [ops.zero(); 2];
        let mut pairs = block.chunks_exact(2 * ops.len());
        for pair in &mut pairs {
            sums[0] = add_deviation::<I, SQUARED>(isa, sums[0], ops.load(pair), origin);
            sums[1] = add_deviation::<I, SQUARED>(isa, sums[1], ops.load(&pair[ops.len()..]), origin);
        }
        for part in pairs.remainder().chunks(ops.len()) {
            sums[0] = add_deviation::<I, SQUARED>(isa, sums[0], load_partial(isa, part, origin), origin);
        }
        total += f64::from(ops.sum(ops.add(sums[0], sums[1])));
    }
    (total / row.len() as f64) as f32
}

#[inline(always)]
fn add_deviation<I: Isa, const SQUARED: bool>(isa: I, sum: I::F32, x: I::F32, origin: f32) -> I::F32 {
    let ops = isa.f32();
    let deviation = ops.sub(x, ops.splat(origin));
    if SQUARED { ops.mul_add(deviation, deviation, sum) } else { ops.add(sum, deviation) }
}
