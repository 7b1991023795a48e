//! Attention over packed sequences. Each band of queries is multiplied only with the keys that its ranges span.

use std::ops::Range;

use super::attention::{Scores, band_rows, score_stride};
use super::call::OpCall;
use super::gemm::{BandReader, CachedMultiplier};
use super::matrix::{Matrix, MatrixBatch};
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::tensor::Layout;

/// Consecutive queries, and all the keys that any of them sees.
struct Band {
    queries: Range<usize>,
    keys: Range<usize>,
}

pub fn attention(call: &OpCall, scale: f32) -> Result<CpuValue> {
    const HEADS_FIRST: [usize; 3] = [1, 0, 2];
    let cx = call.cx;
    let q = call.input(0)?.permute(&HEADS_FIRST);
    let k = call.input(1)?.permute(&HEADS_FIRST);
    let v = call.input(2)?.permute(&HEADS_FIRST);
    let shape = [call.shape[1], call.shape[0], call.shape[2]];
    let [heads, query_count, width] = shape;
    let depth = q.shape()[2];
    let group_size = heads / k.shape()[0];
    let ranges = key_ranges(MatrixBatch::new(call.input(3)?)?.get(0), k.shape()[1]);
    let bands = bands(&ranges);
    let bias = call.optional(4).map(|bias| Ok(MatrixBatch::<f32>::new(bias)?.get(0))).transpose()?;
    let q = MatrixBatch::<f32>::new(&q)?;
    let k = MatrixBatch::new(&k)?;
    let v = MatrixBatch::new(&v)?;

    let mut out = cx.allocate::<f32>(&shape)?;
    let mut jobs = Vec::with_capacity(heads * bands.len());
    for (head, mut rest) in out.chunks_mut(query_count * width).enumerate() {
        for band in &bands {
            jobs.extend(rest.split_off_mut(..band.queries.len() * width).map(|out| (head, band, out)));
        }
    }
    let most_rows = bands.iter().map(|band| band.queries.len()).max().unwrap_or(0);
    let most_scores = bands.iter().map(|band| band.queries.len() * score_stride(band.keys.len())).max().unwrap_or(0);
    cx.parallel_for(jobs.into_iter(), &|jobs| {
        let mut scores = cx.allocate::<f32>(&[most_scores])?;
        let mut q = BandReader::new(cx, &q, [most_rows, depth]);
        let mut multipliers = None;
        for (head, band, out) in jobs {
            let keys = band.keys.len();
            let rows = band.queries.len();
            let (_, by_keys, by_values) = match &mut multipliers {
                Some(current @ (_, _, _)) if current.0 == keys => current,
                other => other.insert((
                    keys,
                    CachedMultiplier::new(cx, rows, [depth, keys])?,
                    CachedMultiplier::new(cx, rows, [keys, width])?,
                )),
            };
            let stride = score_stride(keys);
            let scores = &mut scores[..rows * stride];
            let own_keys = k.get(head / group_size).slice(0, band.keys.clone());
            by_keys.multiply(q.get(head, band.queries.clone())?, own_keys.transposed(), scores, stride)?;
            for (query, scores) in band.queries.clone().zip(scores.chunks_exact_mut(stride)) {
                let scores = &mut scores[..keys];
                if let Some(bias) = bias {
                    add_bias(scores, bias.slice(0, head..head + 1), band.keys.start as isize - query as isize, scale);
                }
                let seen = &ranges[query];
                scores[..seen.start - band.keys.start].fill(f32::NEG_INFINITY);
                scores[seen.end - band.keys.start..].fill(f32::NEG_INFINITY);
            }
            let values = v.get(head / group_size).slice(0, band.keys.clone());
            Scores { scores, keys, stride, scale, mask: None, zero_masked_rows: true }.weigh(by_values, values, out)?;
        }
        Ok(())
    })?;
    Ok(CpuValue::new(out, Layout::dense(&shape)).permute(&HEADS_FIRST))
}

fn key_ranges(ranges: Matrix<i32>, key_count: usize) -> Vec<Range<usize>> {
    let bound = |query: usize, side: usize| {
        (ranges.data[query * ranges.strides[0] + side * ranges.strides[1]] as u32 as usize).min(key_count)
    };
    (0..ranges.shape[0]).map(|query| bound(query, 0).min(bound(query, 1))..bound(query, 1)).collect()
}

/// No band spans two sequences, which show as neighbouring queries with no key in common.
fn bands(ranges: &[Range<usize>]) -> Vec<Band> {
    let mut bands = Vec::new();
    let mut first = 0;
    for sequence in ranges.chunk_by(|earlier, later| later.start < earlier.end) {
        let longest = sequence.iter().map(Range::len).max().unwrap_or(0);
        for part in sequence.chunks(band_rows(sequence.len(), longest)) {
            let start = part.iter().map(|range| range.start).min().unwrap_or(0);
            let end = part.iter().map(|range| range.end).max().unwrap_or(0);
            bands.push(Band { queries: first..first + part.len(), keys: start..end });
            first += part.len();
        }
    }
    bands
}

/// `bias` is one head's row, and `distance` is that from the query to the first of the keys. The scores are not scaled
/// yet.
fn add_bias(scores: &mut [f32], bias: Matrix<f32>, distance: isize, scale: f32) {
    let radius = bias.shape[1] as isize / 2;
    let factor = scale.recip();
    for (distance, score) in (distance..).zip(scores) {
        *score += factor * bias.data[(distance.clamp(-radius, radius) + radius) as usize * bias.strides[1]];
    }
}
