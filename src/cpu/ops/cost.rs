//! A rough cost model, which decides whether an operator is worth running in parallel.

use crate::cpu::value::CpuValue;
use crate::graph::Op;

/// Returns roughly how many multiplications or moves it takes to compute an output of `shape`.
pub fn cost(op: &Op, inputs: &[Option<CpuValue>], shape: &[usize]) -> usize {
    let product = |sizes: &[usize]| sizes.iter().fold(1_usize, |count, &size| count.saturating_mul(size));
    let shape_of = |index: usize| inputs.get(index).and_then(Option::as_ref).map_or(&[][..], CpuValue::shape);
    let trailing = |index: usize| product(shape_of(index).get(1..).unwrap_or_default());
    let from_end = |index: usize, back: usize| shape_of(index).iter().rev().nth(back).copied().unwrap_or(1);
    let outputs = product(shape);
    let operands = inputs.iter().flatten().map(CpuValue::len).max().unwrap_or(0);
    let work = match op {
        Op::Shape | Op::Squeeze | Op::Unsqueeze | Op::Transpose { .. } | Op::Expand => return 0,
        Op::Reshape { .. } if inputs.iter().flatten().take(1).any(|x| x.layout.is_dense()) => return 0,
        Op::Slice | Op::Gather { .. } => return outputs,
        Op::MatMul { .. } => product(&[outputs, from_end(0, 0)]),
        Op::Conv { .. } => product(&[outputs, trailing(1)]),
        Op::ConvTranspose { .. } => product(&[product(shape_of(0)), trailing(1)]).max(outputs),
        Op::Pool { kernel, .. } => product(&[outputs, product(kernel)]),
        Op::ResizePicture(_) => product(&[outputs.max(operands), 4]),
        Op::Attention { .. } => product(&[outputs, from_end(1, 1), 2]),
        // A sequence has some hundreds of keys at most, however many are packed together.
        Op::VarlenAttention { .. } => product(&[outputs, from_end(1, 2).min(512), 2]),
        Op::Recurrent(_) => product(&[outputs, 4, from_end(1, 0).saturating_add(from_end(2, 0))]),
        _ => outputs,
    };
    work.max(operands)
}
