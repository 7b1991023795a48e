//! Computes a single operator outside any run, for constant folding and for planning.

use super::checked::CheckedOp;
use super::context::OpContext;
use super::executor::NodeState;
use super::memory::WorkingMemory;
use super::ops;
use super::thread_pool::CpuPool;
use super::value::CpuValue;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::Op;
use crate::tensor::{DType, Tensor};

impl CpuPool {
    /// Computes one operator.
    ///
    /// The outputs are allocated on the calling thread. An allocator keeps freed memory apart for each thread, so a
    /// load that folded its constants on one worker after another would take more memory for every core.
    pub fn evaluate(&self, op: &Op, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        let memory = WorkingMemory::plain();
        let cx = OpContext::new(self, &memory);
        let inputs = inputs.iter().map(|input| input.clone().map(CpuValue::from)).collect_small();
        let mut checked = CheckedOp::new(cx, op, inputs)?;
        // A constant that is only rearranged stays encoded.
        let (bits, encoding) = ops::as_bits(op, &checked.inputs).unzip();
        checked.inputs = bits.unwrap_or(checked.inputs);
        let kernel_cx = if checked.is_parallel { cx.with_workers() } else { cx };
        let outputs = NodeState::default().compute(kernel_cx, checked)?;
        let to_tensor = |value: CpuValue| match encoding {
            Some(encoding) if value.dtype == DType::F16 => value.to_tensor(cx)?.encoded_as(encoding),
            _ => value.dequantized(cx)?.to_tensor(cx),
        };
        outputs.into_iter().map(to_tensor).collect_small()
    }
}
