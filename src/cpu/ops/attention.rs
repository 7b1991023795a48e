//! Scaled dot-product attention in f32, fused so that the scores exist for only a band of queries at a time.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::call::OpCall;
use super::gemm::{BandReader, CachedMultiplier, MAX_BAND_ROWS, TILE_ROWS};
use super::matrix::{Matrix, MatrixBatch};
use super::softmax::{exponentiate, maximum, scale_row};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::load_partial;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Layout;

/// A band's scores should have about this many elements, so that they stay in the L2 cache beside the keys and values.
const BAND_SCORES: usize = 48 << 10;
const MIN_BAND_ROWS: usize = 4 * TILE_ROWS;

pub fn attention(call: &OpCall, scale: f32, zero_masked_rows: bool) -> Result<CpuValue> {
    let cx = call.cx;
    let rank = call.shape.len();
    let batch = &call.shape[..rank - 2];
    let queries = call.shape[rank - 2];
    let width = call.shape[rank - 1];
    let batched = |value: &CpuValue| value.broadcast(&[batch, &value.shape()[value.rank() - 2..]].concat());
    let q = batched(call.input(0)?)?;
    let k = batched(call.input(1)?)?;
    let v = batched(call.input(2)?)?;
    let keys = k.shape()[rank - 2];
    let mask = call.optional(3).map(|mask| mask.broadcast(&[batch, &[queries, keys]].concat())).transpose()?;
    let q = MatrixBatch::<f32>::new(&q)?;
    let k = MatrixBatch::new(&k)?;
    let v = MatrixBatch::new(&v)?;
    let mask = mask.as_ref().map(MatrixBatch::<f32>::new).transpose()?;

    let mut out = cx.allocate::<f32>(call.shape)?;
    let band = band_rows(queries, keys);
    let stride = score_stride(keys);
    let jobs = out.chunks_mut(queries * width).enumerate().flat_map(|(head, out)| {
        out.chunks_mut(band * width).enumerate().map(move |(index, out)| (head, index * band, out))
    });
    cx.parallel_for(jobs, &|jobs| {
        let depth = q.get(0).shape[1];
        let mut by_keys = CachedMultiplier::new(cx, queries, [depth, keys])?;
        let mut by_values = CachedMultiplier::new(cx, queries, [keys, width])?;
        let mut scores = cx.allocate::<f32>(&[band, stride])?;
        let mut q = BandReader::new(cx, &q, [band, depth]);
        for (head, first, out) in jobs {
            let rows = first..first + out.len() / width;
            let scores = &mut scores[..rows.len() * stride];
            by_keys.multiply(q.get(head, rows.clone())?, k.get(head).transposed(), scores, stride)?;
            let mask = mask.as_ref().map(|mask| mask.get(head).slice(0, rows.clone()));
            Scores { scores, keys, stride, scale, mask, zero_masked_rows }.weigh(&mut by_values, v.get(head), out)?;
        }
        Ok(())
    })?;
    Ok(CpuValue::new(out, Layout::dense(call.shape)))
}

/// The number of queries in each of the equal bands that `queries` are cut into.
pub(super) fn band_rows(queries: usize, keys: usize) -> usize {
    let tallest = (BAND_SCORES / keys.max(1)).clamp(MIN_BAND_ROWS, MAX_BAND_ROWS);
    queries.div_ceil(queries.div_ceil(tallest)).next_multiple_of(TILE_ROWS).min(queries)
}

pub(super) fn score_stride(keys: usize) -> usize {
    keys.max(1).next_multiple_of(CACHE_LINE / size_of::<f32>())
}

/// The dot products of a band of queries with the keys.
pub(super) struct Scores<'a> {
    pub scores: &'a mut [f32],
    pub keys: usize,
    /// The distance between rows of scores, which is whole vectors.
    pub stride: usize,
    pub scale: f32,
    pub mask: Option<Matrix<'a, f32>>,
    pub zero_masked_rows: bool,
}

impl Scores<'_> {
    /// Writes `softmax(scale * scores + mask) @ values` to `out`.
    pub fn weigh<'v>(
        mut self,
        multiplier: &mut CachedMultiplier<'v>,
        values: Matrix<'v, f32>,
        out: &mut [f32],
    ) -> Result<()> {
        let factors = (&mut self).dispatch();
        let width = values.shape[1];
        let weights = Matrix { data: self.scores, shape: [out.len() / width, self.keys], strides: [self.stride, 1] };
        multiplier.multiply(weights, values, out, width)?;
        ScaleRows { out, width, factors: &factors }.dispatch();
        Ok(())
    }
}

/// Scales and masks the scores, and applies softmax but for its division. Gives the factor that each row lacks.
impl SimdOp for &mut Scores<'_> {
    type Output = [f32; MAX_BAND_ROWS];

    /// Each pass takes all the rows, so that the latencies of short rows overlap.
    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) -> Self::Output {
        let padded = self.keys.next_multiple_of(isa.f32().len());
        let mut maxima = [0.0; MAX_BAND_ROWS];
        for (row, scores) in self.scores.chunks_exact_mut(self.stride).enumerate() {
            let scores = &mut scores[..padded];
            scale_and_mask(isa, scores, self.keys, self.scale, self.mask.map(|mask| mask.slice(0, row..row + 1)));
            maxima[row] = maximum(isa, scores);
        }
        let mut factors = [1.0; MAX_BAND_ROWS];
        for (row, scores) in self.scores.chunks_exact_mut(self.stride).enumerate() {
            let scores = &mut scores[..padded];
            let is_masked = |score: &f32| *score == f32::NEG_INFINITY;
            if (self.zero_masked_rows || self.keys == 0) && is_masked(&maxima[row]) && scores.iter().all(is_masked) {
                scores.fill(0.0);
            } else {
                factors[row] = exponentiate(isa, scores, maxima[row]).recip();
            }
        }
        factors
    }
}

/// `scores` is one row, padded to whole vectors. The padding becomes -∞.
#[inline(always)]
fn scale_and_mask<I: Isa>(isa: I, scores: &mut [f32], keys: usize, mut scale: f32, mask: Option<Matrix<f32>>) {
    let ops = isa.f32();
    let mut terms: &[f32] = &[];
    match mask {
        Some(mask) if mask.has_contiguous_rows() => terms = mask.row(0),
        Some(Matrix { data, strides: [_, stride], .. }) => {
            for (key, score) in scores[..keys].iter_mut().enumerate() {
                *score = *score * scale + data[key * stride];
            }
            scale = 1.0;
        }
        None => {}
    }
    let scale = ops.splat(scale);
    let (whole, last) = scores.split_at_mut(keys / ops.len() * ops.len());
    if terms.is_empty() {
        for part in whole.chunks_exact_mut(ops.len()) {
            ops.store(ops.mul(ops.load(part), scale), part);
        }
    }
    for (part, terms) in whole.chunks_exact_mut(ops.len()).zip(terms.chunks_exact(ops.len())) {
        ops.store(ops.mul_add(ops.load(part), scale, ops.load(terms)), part);
    }
    if !last.is_empty() {
        let (part, inside) = ops.load_pad(&last[..keys - whole.len()]);
        let terms = load_partial(isa, terms.get(whole.len()..).unwrap_or_default(), 0.0);
        ops.store(ops.select(ops.mul_add(part, scale, terms), ops.splat(f32::NEG_INFINITY), inside), last);
    }
}

struct ScaleRows<'a> {
    out: &'a mut [f32],
    width: usize,
    factors: &'a [f32],
}

impl SimdOp for ScaleRows<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        for (row, &factor) in self.out.chunks_exact_mut(self.width).zip(self.factors) {
            scale_row(isa, row, factor);
        }
    }
}
