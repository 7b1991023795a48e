//! Computes consecutive elementwise operators on `F32` in one pass. The values between them exist only a block at a
//! time.

use super::call::OpCall;
use super::elementwise::with_arithmetic;
use super::gemm::{Lhs, RowReader};
use super::quantize::add_codes;
use super::unary::apply;
use crate::collections::CollectSmall;
use crate::cpu::codes::encode;
use crate::cpu::context::OpContext;
use crate::cpu::loops::{BlockReader, GRAIN, StridedRun, order_of_least_broadcast};
use crate::cpu::memory::PooledBuffer;
use crate::cpu::value::CpuValue;
use crate::cpu::vnni::Vnni;
use crate::error::{Result, bail, error};
use crate::graph::{Binary, Op, Quantization, Unary};
use crate::tensor::Layout;

/// Computes one operator on its own. A chain does so for the links that are smaller than its result.
type ComputeOp = fn(&Op, &OpCall) -> Result<Vec<CpuValue>>;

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

/// The output of a chain's last link, which all others lead to. It is computed when it is asked for.
pub struct Chain {
    terms: Vec<Term>,
    /// The inputs, each with its axes in the order of the output's memory.
    inputs: Vec<CpuValue>,
    pub layout: Layout,
}

impl Chain {
    pub fn new(links: &[ChainLink], compute: ComputeOp) -> Result<Self> {
        let shape = links[links.len() - 1].call.shape;
        let terms = terms(links, shape, compute)?;
        let mut inputs = Vec::new();
        for term in &terms {
            if let Term::Input(input) = term {
                inputs.push(input.clone());
            }
        }
        let order = order_of_least_broadcast(&inputs.iter().map(|input| &input.layout).collect_small::<Vec<_>>());
        for input in &mut inputs {
            input.layout = Layout::coalesce(&[&input.layout.permute(&order)]).swap_remove(0);
        }
        Ok(Self { terms, inputs, layout: Layout::dense_in(shape, &order) })
    }

    pub fn compute(&self, cx: OpContext) -> Result<CpuValue> {
        if let Some(&Term::Unary(Unary::Quantize(quantization), _)) = self.terms.last()
            && Vnni::fastest().is_some()
        {
            return self.compute_codes(cx, quantization);
        }
        let mut out = cx.allocate::<f32>(&self.layout.shape)?;
        cx.parallel_for(out.chunks_mut(GRAIN).enumerate(), &|jobs| {
            let mut scratch = self.scratch(cx)?;
            for (job, out) in jobs {
                self.fill(job * GRAIN, &mut scratch, out)?;
            }
            Ok(())
        })?;
        Ok(CpuValue::new(out, self.layout.clone()))
    }

    /// Computes a chain that ends with `quantization`, which reads the term before it.
    fn compute_codes(&self, cx: OpContext, quantization: Quantization) -> Result<CpuValue> {
        let terms = &self.terms[..self.terms.len() - 1];
        if let [Term::Input(_), Term::Input(_), Term::Binary(Binary::Add, ..)] = terms
            && let Some(sum) = add_codes(cx, [&self.inputs[0], &self.inputs[1]], quantization, &self.layout)?
        {
            return Ok(sum);
        }
        let mut out = cx.allocate::<u8>(&self.layout.shape)?;
        cx.parallel_for(out.chunks_mut(GRAIN).enumerate(), &|jobs| {
            let mut scratch = self.scratch(cx)?;
            let mut values = [0.0; BLOCK];
            for (job, out) in jobs {
                let mut readers = self.readers(job * GRAIN)?;
                for codes in out.chunks_mut(BLOCK) {
                    let values = &mut values[..codes.len()];
                    if let [Term::Input(_)] = terms {
                        let (source, run) = readers[0].read(&mut scratch[..codes.len()]);
                        run.copy(source, values);
                    } else {
                        compute_block(terms, &mut readers, &mut scratch, values);
                    }
                    encode(quantization, values, codes);
                }
            }
            Ok(())
        })?;
        Ok(CpuValue::of_codes(CpuValue::new(out, self.layout.clone()), vec![quantization]))
    }

    fn scratch(&self, cx: OpContext) -> Result<PooledBuffer<f32>> {
        cx.allocate(&[self.terms.len() - 1, BLOCK.min(self.layout.len())])
    }

    /// Returns a reader of each input, from element `first` of the output's memory on.
    fn readers(&self, first: usize) -> Result<Vec<BlockReader<'_>>> {
        self.inputs.iter().map(|input| BlockReader::new(input, first)).collect_small()
    }

    /// Computes the elements from `first` on, in the order of the output's memory.
    fn fill(&self, first: usize, scratch: &mut [f32], out: &mut [f32]) -> Result<()> {
        let mut readers = self.readers(first)?;
        for block in out.chunks_mut(BLOCK) {
            compute_block(&self.terms, &mut readers, scratch, block);
        }
        Ok(())
    }
}

/// The output's memory as one matrix, with rows of any one length.
impl Lhs<f32> for Chain {
    fn row_reader<'a>(&'a self, cx: OpContext<'a>) -> Result<RowReader<'a, f32>> {
        let mut scratch = self.scratch(cx)?;
        Ok(Box::new(move |_, rows, out| self.fill(rows.start * (out.len() / rows.len()), &mut scratch, out)))
    }
}

/// A link whose result is smaller than `shape` is computed here, on its own, so that a broadcast does not repeat its
/// work.
fn terms(links: &[ChainLink], shape: &[usize], compute: ComputeOp) -> Result<Vec<Term>> {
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
            values[index] = compute(link.op, &OpCall { inputs: &inputs, ..link.call })?.pop();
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
