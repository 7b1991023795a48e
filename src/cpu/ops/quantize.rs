//! The operators that quantise and dequantise.
//!
//! Where the processor multiplies bytes faster than floats, a quantised activation is held as codes. A few kernels read
//! those, and any other gets the value decoded.

use super::call::OpCall;
use super::gemm::integer_weights;
use crate::collections::CollectSmall;
use crate::cpu::codes::{code_of_steps, encode, value_of};
use crate::cpu::context::OpContext;
use crate::cpu::loops::GRAIN;
use crate::cpu::simd::vectorized;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::{Binary, Op, PoolKind, Quantization, Unary};
use crate::tensor::{CodeLayout, Layout, StoredCodes};

/// Returns true if the kernel of `op` can read the quantised activation in input `index` as codes.
pub fn reads_codes(op: &Op, inputs: &[Option<CpuValue>], index: usize) -> bool {
    let input = |index: usize| inputs.get(index).and_then(Option::as_ref);
    let samples = input(index).and_then(CpuValue::codes).map(|(_, samples)| samples.len());
    match op {
        Op::Shape | Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } => index == 0,
        Op::Unary(Unary::IsNan) | Op::Binary(Binary::Equal | Binary::Less | Binary::LessOrEqual) => false,
        Op::Unary(_) | Op::Binary(_) | Op::Pool { kind: PoolKind::Max, .. } => samples == Some(1),
        Op::MatMul { .. } | Op::Conv { .. } => {
            let weights = input(1).zip(op.weight_role(1)).and_then(|(b, role)| integer_weights(b, role));
            // The samples lie along the first axis, which in a vector would be K.
            let has_rows = samples == Some(1) || input(0).is_some_and(|x| x.rank() > 1);
            index == 0 && samples.is_some() && has_rows && weights.is_some()
        }
        _ => false,
    }
}

pub fn dequantize(call: &OpCall, layout: &CodeLayout) -> Result<CpuValue> {
    let codes = call.input(0)?.to_tensor(call.cx)?;
    let scales = call.input(1)?.to_tensor(call.cx)?;
    let mut out = call.cx.allocate::<f32>(call.shape)?;
    StoredCodes::new(layout, &codes, &scales, call.parameter(2)?.as_ref())?.decode(&mut out);
    Ok(CpuValue::new(out, Layout::dense(call.shape)))
}

pub fn quantize_dynamic(call: &OpCall, axis: usize) -> Result<CpuValue> {
    let cx = call.cx;
    let requests = call.optional(1).map(CpuValue::to_vec::<i32>).transpose()?.unwrap_or(vec![0]);
    let is_one_request = requests.iter().all(|&request| request == requests[0]);
    let requests = if is_one_request { &requests[..1] } else { &requests };
    let mut order = call.input(0)?.layout.order();
    if !is_one_request {
        order.retain(|&other| other != axis);
        order.insert(0, axis);
    }
    let x = call.input(0)?.dense_in(cx, &order)?;
    let values = x.span::<f32>()?;
    let sample_len = values.len() / requests.len();
    let chunks = || {
        let samples = values.chunks(sample_len).enumerate();
        samples.flat_map(|(sample, values)| values.chunks(GRAIN).map(move |chunk| (sample, chunk)))
    };

    let mut ranges = vec![FloatRange::ZERO; requests.len() * sample_len.div_ceil(GRAIN)];
    cx.parallel_for(chunks().zip(&mut ranges), &|jobs| {
        jobs.for_each(|((_, chunk), range)| *range = FloatRange::of(chunk));
        Ok(())
    })?;
    let mut by_request = std::collections::HashMap::new();
    for ((sample, _), &range) in chunks().zip(&ranges) {
        let so_far = by_request.entry(requests[sample]).or_insert(FloatRange::ZERO);
        *so_far = so_far.join(range);
    }
    let samples: Vec<_> = requests.iter().map(|request| by_request[request].quantization()).collect_small();
    encode_samples(cx, values, Layout::dense_in(x.shape(), &order), samples)
}

/// Returns the codes of `x`, which has no gaps in memory.
pub fn to_codes(cx: OpContext, x: &CpuValue, quantization: Quantization) -> Result<CpuValue> {
    encode_samples(cx, x.span()?, Layout { offset: 0, ..x.layout.clone() }, vec![quantization])
}

/// Adds two quantised activations and quantises the sum in one loop, as a residual connection needs. Returns `None`
/// unless both are codes that lie in memory as the sum will, which has `layout`.
pub fn add_codes(cx: OpContext, terms: [&CpuValue; 2], sum: Quantization, layout: &Layout) -> Result<Option<CpuValue>> {
    let [Some((a, &[of_a])), Some((b, &[of_b]))] = terms.map(|term| term.codes().filter(|_| term.layout.is_dense()))
    else {
        return Ok(None);
    };
    let mut out = cx.allocate::<u8>(&layout.shape)?;
    let parts = a.span::<u8>()?.chunks(GRAIN).zip(b.span::<u8>()?.chunks(GRAIN));
    cx.parallel_for(parts.zip(out.chunks_mut(GRAIN)), &|jobs| {
        for ((a, b), out) in jobs {
            vectorized(
                #[inline(always)]
                move || {
                    for ((&a, &b), out) in a.iter().zip(b).zip(out) {
                        *out = code_of_steps(sum, (value_of(of_a, a) + value_of(of_b, b)) / sum.scale);
                    }
                },
            );
        }
        Ok(())
    })?;
    Ok(Some(CpuValue::of_codes(CpuValue::new(out, layout.clone()), vec![sum])))
}

/// Quantises equal parts of `values`, one for each of `samples`.
fn encode_samples(cx: OpContext, values: &[f32], layout: Layout, samples: Vec<Quantization>) -> Result<CpuValue> {
    let sample_len = values.len() / samples.len();
    let mut codes = cx.allocate::<u8>(&layout.shape)?;
    let parts = values.chunks(sample_len).zip(codes.chunks_mut(sample_len)).zip(&samples);
    let jobs = parts.flat_map(|((values, codes), &quantization)| {
        values.chunks(GRAIN).zip(codes.chunks_mut(GRAIN)).map(move |(values, codes)| (quantization, values, codes))
    });
    cx.parallel_for(jobs, &|jobs| {
        jobs.for_each(|(quantization, values, codes)| encode(quantization, values, codes));
        Ok(())
    })?;
    Ok(CpuValue::of_codes(CpuValue::new(codes, layout), samples))
}

/// A range that holds 0, as the bits of its two ends. Floats of one sign compare as their bits do, and NaN is then beyond
/// every number, so it is not lost.
#[derive(Clone, Copy)]
struct FloatRange {
    lowest: u32,
    highest: i32,
}

impl FloatRange {
    const ZERO: Self = Self { lowest: (-0.0_f32).to_bits(), highest: 0 };

    fn of(values: &[f32]) -> Self {
        vectorized(
            #[inline(always)]
            || {
                let mut range = Self::ZERO;
                for value in values {
                    range = range.join(Self { lowest: value.to_bits(), highest: value.to_bits() as i32 });
                }
                range
            },
        )
    }

    #[inline(always)]
    fn join(self, other: Self) -> Self {
        Self { lowest: self.lowest.max(other.lowest), highest: self.highest.max(other.highest) }
    }

    fn quantization(self) -> Quantization {
        Quantization::covering(f32::from_bits(self.lowest), f32::from_bits(self.highest as u32))
    }
}
