//! Bounds the tensors that planning computes on the host from a request's shapes, such as a grid of positions.

use std::cell::Cell;

use crate::cpu::CpuPool;
use crate::error::{Result, ensure};
use crate::graph::{Fact, Op, Symbols, infer};
use crate::tensor::Tensor;

/// One plan may always compute this much, and a model's earlier plans together keep no more.
pub const PRECOMPUTED_BYTES: u64 = 64 << 20;

/// Evaluates the nodes of one plan, all of whose results are alive until the plan is finished.
pub struct Precomputer<'a> {
    cpu_pool: &'a CpuPool,
    limit: u64,
    spent: Cell<u64>,
}

impl<'a> Precomputer<'a> {
    /// The results are held on the host and copied to the device, so the smaller of their budgets is the limit.
    pub fn new(cpu_pool: &'a CpuPool, device_budget: u64) -> Self {
        Self { cpu_pool, limit: device_budget.min(cpu_pool.budget_bytes()).max(PRECOMPUTED_BYTES), spent: Cell::new(0) }
    }

    pub fn evaluate(&self, op: &Op, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        let facts: Vec<_> = inputs.iter().map(|input| input.clone().map(Fact::of_constant)).collect();
        let outputs = infer(op, &facts.iter().map(Option::as_ref).collect::<Vec<_>>(), &mut Symbols::default())?;
        let bytes = |fact: &Fact| Some(fact.sizes()?.iter().product::<usize>() as u64 * fact.dtype.size() as u64);
        let spent = outputs.iter().filter_map(bytes).fold(self.spent.get(), u64::saturating_add);
        let limit = self.limit;
        ensure!(spent <= limit, OutOfMemory, "its plan needs {spent} bytes on the host; the budget allows {limit}");
        self.spent.set(spent);
        self.cpu_pool.evaluate(op, inputs)
    }
}
