//! Computes consecutive elementwise operators on `F32` in one pass. The values between them exist only a block at a
//! time.

use super::call::OpCall;
use super::elementwise::with_arithmetic;
use super::unary::apply;
use crate::collections::CollectSmall;
use crate::cpu::loops::{BlockReader, GRAIN, StridedRun, order_of_least_broadcast};
use crate::cpu::value::CpuValue;
use crate::error::{Result, bail, error};
use crate::graph::{Binary, Op, Unary};
use crate::tensor::Layout;

/// The most operators in one chain.
pub const MAX_CHAIN_LENGTH: usize = 8;
/// Each operator brings itself, and at most two inputs.
const MAX_TERMS: usize = 3 * MAX_CHAIN_LENGTH;
/// A block of this many elements for every term fits in the L1 cache.
const BLOCK: usize = 512;

/// One operator of a chain.
pub struct ChainLink<'a> {
    pub op: &'a Op,
    pub call: OpCall<'a>,
    /// For each input that an earlier link computes, that link's index. Such an input of `call` is a placeholder.
    pub sources: [Option<usize>; 2],
}

/// The operands of a function are indices of earlier terms.
enum Term {
    Input(CpuValue),
    Unary(Unary, usize),
    Binary(Binary, usize, usize),
}

/// Computes the output of the last link, which all others lead to.
pub fn compute_chain(links: &[ChainLink]) -> Result<CpuValue> {
    let OpCall { cx, shape, .. } = links[links.len() - 1].call;
    let terms = terms(links, shape)?;
    let mut inputs = Vec::new();
    for term in &terms {
        if let Term::Input(input) = term {
            inputs.push(input);
        }
    }
    let order = order_of_least_broadcast(&inputs.iter().map(|input| &input.layout).collect_small::<Vec<_>>());
    let layouts: Vec<_> = inputs.iter().map(|input| Layout::coalesce(&[&input.layout.permute(&order)])).collect_small();
    let mut out = cx.allocate::<f32>(shape)?;
    let block_len = BLOCK.min(out.len());
    cx.parallel_for(out.chunks_mut(GRAIN).enumerate(), &|jobs| {
        let mut scratch = cx.allocate::<f32>(&[terms.len() - 1, block_len])?;
        let mut readers = Vec::new();
        for (job, out) in jobs {
            readers.clear();
            for (input, layout) in inputs.iter().zip(&layouts) {
                readers.push(BlockReader::new(input.buffer()?, &layout[0], job * GRAIN));
            }
            for block in out.chunks_mut(BLOCK) {
                compute_block(&terms, &mut readers, &mut scratch, block);
            }
        }
        Ok(())
    })?;
    Ok(CpuValue::new(out, Layout::dense_in(shape, &order)))
}

/// A link whose result is smaller than `shape` is computed here, on its own, so that a broadcast does not repeat its
/// work.
fn terms(links: &[ChainLink], shape: &[usize]) -> Result<Vec<Term>> {
    let mut terms = Vec::new();
    // For each link, its value if it is small, and otherwise the index of its term.
    let mut values: Vec<Option<CpuValue>> = vec![None; links.len()];
    let mut indices = vec![None; links.len()];
    for (index, link) in links.iter().enumerate() {
        let mut inputs = link.call.inputs.to_vec();
        for (input, source) in inputs.iter_mut().zip(link.sources) {
            if let Some(source) = source {
                input.clone_from(&values[source]);
            }
        }
        if link.call.shape != shape {
            values[index] = super::compute(link.op, &OpCall { inputs: &inputs, ..link.call })?.pop();
            continue;
        }
        let mut operands = Vec::new();
        for (input, source) in inputs.iter().zip(link.sources) {
            if let Some(input) = input {
                operands.push(terms.len());
                terms.push(Term::Input(input.broadcast(shape)?));
            } else {
                operands.push(
                    source.and_then(|source| indices[source]).ok_or_else(|| error!(Internal, "an input is missing"))?,
                );
            }
        }
        indices[index] = Some(terms.len());
        terms.push(match (link.op, &operands[..]) {
            (&Op::Unary(function), &[x]) => Term::Unary(function, x),
            (&Op::Binary(function), &[a, b]) => Term::Binary(function, a, b),
            _ => bail!(Internal, "{} cannot be part of a chain", link.op.name()),
        });
    }
    Ok(terms)
}

/// Fills `out` with the next elements of the last term. `readers` has an entry for each input, and `scratch` has a
/// block for each earlier term.
fn compute_block(terms: &[Term], readers: &mut [BlockReader], scratch: &mut [f32], out: &mut [f32]) {
    let mut computed: [(&[f32], StridedRun); MAX_TERMS] = Default::default();
    let mut next_reader = 0;
    let blocks = scratch.chunks_mut(out.len()).take(terms.len() - 1).chain([out]);
    for (index, block) in blocks.enumerate() {
        match terms[index] {
            Term::Input(_) => {
                computed[index] = readers[next_reader].read(block);
                next_reader += 1;
                continue;
            }
            Term::Unary(function, x) => {
                let (source, run) = computed[x];
                run.copy(source, block);
                apply(function, block);
            }
            Term::Binary(function, a, b) => {
                let runs = [computed[a].1, computed[b].1];
                with_arithmetic(function, [computed[a].0, computed[b].0], &mut |kernel| kernel.fill(block, runs));
            }
        }
        computed[index] = (block, StridedRun::DENSE);
    }
}
