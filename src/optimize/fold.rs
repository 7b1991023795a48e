//! Computes operators on constants, within allowances of memory and work that grow only with the model's own weights.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::hash_map::{Entry, HashMap};
use std::ops::Range;

use crate::graph::{Evaluator, Fact, Graph, Op};
use crate::tensor::Tensor;

/// One result may be this large, or else [`WIDENING`] times its inputs.
const SMALL_BYTES: usize = 4 << 20;
/// Enough to turn bytes into floats.
const WIDENING: usize = 4;
/// Bytes by which the constants may grow in any model, on top of what its graph has to spare.
const ROOM: usize = 64 << 20;
/// The last of the room is for results of this size at most, on which fusions and shapes depend.
const RESERVED: (usize, usize) = (4 << 20, 64 << 10);
/// Elements read, written or multiplied: so many for any model, and so many more for each byte of its weights.
const WORK: (usize, usize) = (1 << 28, 32);

/// Where a tensor's elements lie.
type Place = Range<*const u8>;

pub struct Folder<'a> {
    evaluate: Evaluator<'a>,
    /// The most bytes of constants, once the outermost graph has set it, and how many there are.
    limit: OnceCell<usize>,
    held: Cell<usize>,
    /// How many values share each constant.
    holders: RefCell<HashMap<Place, usize>>,
    work: Cell<usize>,
}

impl<'a> Folder<'a> {
    pub fn new(evaluate: Evaluator<'a>) -> Self {
        let (limit, held, holders) = Default::default();
        Self { evaluate, limit, held, holders, work: WORK.0.into() }
    }

    /// Sets the allowances, if `graph` is the first: any later one is a branch of it.
    pub fn admit(&self, graph: &Graph) {
        self.limit.get_or_init(|| {
            let bytes = graph.weight_bytes();
            self.work.update(|work| work.saturating_add(bytes.saturating_mul(WORK.1)));
            // A branch keeps its weights while a copy of it is optimised.
            for node in graph.nodes() {
                if let Op::If { then, otherwise } = &node.op {
                    then.weights().into_iter().chain(otherwise.weights()).for_each(|weight| self.hold(weight));
                }
            }
            graph.load_headroom_bytes().saturating_add(bytes + ROOM)
        });
    }

    /// Counts a value that has become this constant.
    pub fn hold(&self, constant: &Tensor) {
        let bytes = constant.as_bytes();
        let mut holders = self.holders.borrow_mut();
        *holders.entry(bytes.as_ptr_range()).or_insert_with(|| {
            self.held.update(|held| held + bytes.len());
            0
        }) += 1;
    }

    /// Takes back the memory of a constant once its last value has been dropped.
    pub fn release(&self, constant: &Tensor) {
        if let Entry::Occupied(mut holders) = self.holders.borrow_mut().entry(constant.as_bytes().as_ptr_range()) {
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                holders.remove();
                self.held.update(|held| held - constant.as_bytes().len());
            }
        }
    }

    /// `None` if the results, which `outputs` describe, cost too much. Also if `op` fails: a run will report that.
    pub fn fold(&self, op: &Op, inputs: &[Option<Tensor>], outputs: &[&Fact]) -> Option<Vec<Tensor>> {
        let mut written = 0_usize;
        let mut bytes = 0_usize;
        for output in outputs {
            let count: usize = output.sizes()?.iter().product();
            written = written.checked_add(count)?;
            bytes = bytes.checked_add(count * output.dtype.size())?;
        }
        let given: usize = inputs.iter().flatten().map(|input| input.as_bytes().len()).sum();
        let room = self.limit.get()?.saturating_sub(self.held.get() + if bytes > RESERVED.1 { RESERVED.0 } else { 0 });
        let shares_its_input = matches!(op, Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze);
        if bytes > SMALL_BYTES.max(given.saturating_mul(WIDENING)).min(room) && !shares_its_input {
            return None;
        }
        self.work.set(self.work.get().checked_sub(work(op, inputs, written)?)?);
        (self.evaluate)(op, inputs).ok()
    }
}

/// A rough upper bound on the steps that `op` takes to write so many elements.
fn work(op: &Op, inputs: &[Option<Tensor>], written: usize) -> Option<usize> {
    let read: usize = inputs.iter().flatten().map(Tensor::len).sum();
    match op {
        Op::If { .. } | Op::Random { seed: None } => None,
        Op::Reshape { .. } | Op::Squeeze | Op::Unsqueeze => Some(1),
        Op::Slice | Op::Gather { .. } => Some(written),
        Op::MatMul { .. } => written.checked_mul(*inputs.first()?.as_ref()?.shape().last()?)?.checked_add(read),
        Op::Pool { kernel, .. } => kernel.iter().try_fold(written, |work, &size| work.checked_mul(size)),
        Op::Conv { .. } | Op::ConvTranspose { .. } | Op::Resize(_) | Op::Attention { .. } | Op::Recurrent(_) => {
            written.checked_mul(read)
        }
        Op::ResizePicture(_) => written.checked_mul(read),
        _ => written.checked_add(read),
    }
}
