//! Constant folding, within limits on memory and work that grow only with the model's own weights.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use super::fold_quantized::fold_quantized;
use crate::graph::{Evaluator, Fact, Graph, Op};
use crate::tensor::Tensor;

/// One result may be this large, or else [`MAX_GROWTH`] times its inputs.
const SMALL_RESULT_BYTES: usize = 4 << 20;
/// This factor is enough to turn bytes into floats.
const MAX_GROWTH: usize = 4;
/// The constants of any model may grow by this many bytes, on top of its graph's headroom.
const ALLOWANCE_BYTES: usize = 64 << 20;
/// The last bytes of the allowance are kept for tiny results, on which fusions and shapes depend.
const RESERVED_BYTES: usize = 4 << 20;
const TINY_RESULT_BYTES: usize = 64 << 10;
/// Any model may read, write or multiply this many elements, and more for each byte of its weights.
const BASE_WORK: usize = 1 << 28;
const WORK_PER_WEIGHT_BYTE: usize = 32;

/// Where a tensor's elements lie.
type AddressRange = Range<*const u8>;

pub struct ConstantFolder<'a> {
    evaluate: Evaluator<'a>,
    /// The limit on `held_bytes`, once the outermost graph has set it.
    limit: OnceCell<usize>,
    /// The size of the constants that are alive.
    held_bytes: Cell<usize>,
    /// How many values share each constant.
    holders: RefCell<HashMap<AddressRange, usize>>,
    /// The work that folding may still do.
    work: Cell<usize>,
    /// For each constant that is alive, the last quantised constant that was made of it. Layers that share their codes,
    /// as in ALBERT, each dequantise and scale them, and so get one result.
    last_quantized: RefCell<HashMap<AddressRange, QuantizedFold>>,
}

struct QuantizedFold {
    /// The operator as it prints.
    op: String,
    inputs: Vec<Option<Tensor>>,
    result: Tensor,
}

impl<'a> ConstantFolder<'a> {
    pub fn new(evaluate: Evaluator<'a>) -> Self {
        Self {
            evaluate,
            limit: OnceCell::new(),
            held_bytes: Cell::new(0),
            holders: RefCell::default(),
            work: Cell::new(BASE_WORK),
            last_quantized: RefCell::default(),
        }
    }

    /// Sets the limits if `graph` is the first graph. Any later graph is one of its branches.
    pub fn set_limits(&self, graph: &Graph) {
        self.limit.get_or_init(|| {
            let bytes = graph.weight_bytes();
            self.work.update(|work| work.saturating_add(bytes.saturating_mul(WORK_PER_WEIGHT_BYTE)));
            // A branch keeps its weights while a copy of it is optimised.
            for node in graph.nodes() {
                for weight in node.op.subgraphs().flat_map(|subgraph| subgraph.weights()) {
                    self.hold(weight);
                }
            }
            graph.load_headroom_bytes().saturating_add(bytes + ALLOWANCE_BYTES)
        });
    }

    /// Counts a value that has become this constant.
    pub fn hold(&self, constant: &Tensor) {
        let bytes = constant.as_bytes();
        let mut holders = self.holders.borrow_mut();
        let count = holders.entry(bytes.as_ptr_range()).or_default();
        if *count == 0 {
            self.held_bytes.update(|held| held + bytes.len());
        }
        *count += 1;
    }

    /// Takes back the memory of a constant once its last value has been dropped.
    pub fn release(&self, constant: &Tensor) {
        if let Entry::Occupied(mut holders) = self.holders.borrow_mut().entry(constant.as_bytes().as_ptr_range()) {
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                self.last_quantized.borrow_mut().remove(&holders.remove_entry().0);
                self.held_bytes.update(|held_bytes| held_bytes - constant.as_bytes().len());
            }
        }
    }

    /// Computes `op`. Returns `None` if the results, which `outputs` describe, cost too much, or if `op` fails. A run
    /// will report such a failure.
    pub fn fold(&self, op: &Op, inputs: &[Option<Tensor>], outputs: &[&Fact]) -> Option<Vec<Tensor>> {
        let mut written = 0_usize;
        let mut bytes = 0_usize;
        for output in outputs {
            let count: usize = output.sizes()?.iter().product();
            written = written.checked_add(count)?;
            bytes = bytes.checked_add(count * output.dtype.size())?;
        }
        let given: usize = inputs.iter().flatten().map(|input| input.as_bytes().len().max(input.len())).sum();
        let reserved = if bytes > TINY_RESULT_BYTES { RESERVED_BYTES } else { 0 };
        let room = self.limit.get()?.saturating_sub(self.held_bytes.get() + reserved);
        let shares_its_input = matches!(op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze);
        let reads_quantized = inputs.iter().flatten().any(|input| input.quantized().is_some());
        if matches!(op, Op::Dequantize(_)) || reads_quantized {
            let shape = outputs.first()?.sizes()?;
            let folded = if shares_its_input || matches!(op, Op::Transpose { .. }) {
                fold_quantized(op, inputs, shape)
            } else {
                self.make_quantized(op, inputs, shape, room)
            };
            if let Some(folded) = folded {
                return Some(vec![folded]);
            }
        }
        if bytes > SMALL_RESULT_BYTES.max(given.saturating_mul(MAX_GROWTH)).min(room) && !shares_its_input {
            return None;
        }
        self.work.set(self.work.get().checked_sub(work(op, inputs, written)?)?);
        (self.evaluate)(op, inputs).ok()
    }

    /// Returns the result of `op` as a quantised constant, if it has been made before or fits in `room`.
    fn make_quantized(&self, op: &Op, inputs: &[Option<Tensor>], shape: Vec<usize>, room: usize) -> Option<Tensor> {
        let source = inputs.first()?.as_ref()?.as_bytes().as_ptr_range();
        let printed = format!("{op:?}");
        let mut last_quantized = self.last_quantized.borrow_mut();
        if let Some(last) = last_quantized.get(&source).filter(|last| last.op == printed && last.inputs == inputs) {
            return Some(last.result.clone());
        }
        self.work.set(self.work.get().checked_sub(shape.iter().product())?);
        let result = fold_quantized(op, inputs, shape).filter(|result| result.as_bytes().len() <= room)?;
        last_quantized.insert(source, QuantizedFold { op: printed, inputs: inputs.to_vec(), result: result.clone() });
        Some(result)
    }
}

/// Returns a rough upper bound on the work that `op` does to write `written` elements.
fn work(op: &Op, inputs: &[Option<Tensor>], written: usize) -> Option<usize> {
    let read: usize = inputs.iter().flatten().map(Tensor::len).sum();
    match op {
        Op::If { .. } | Op::Loop { .. } | Op::Random { seed: None } => None,
        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => Some(1),
        Op::Slice | Op::Gather { .. } => Some(written),
        Op::MatMul { .. } => written.checked_mul(*inputs.first()?.as_ref()?.shape().last()?)?.checked_add(read),
        Op::Pool { kernel, .. } => kernel.iter().try_fold(written, |work, &size| work.checked_mul(size)),
        Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Resize(_) | Op::Attention { .. } | Op::Recurrent(_) => {
            written.checked_mul(read)
        }
        Op::ResizePicture(_) | Op::VarlenAttention { .. } => written.checked_mul(read),
        _ => written.checked_add(read),
    }
}
