//! Prepares an operator for its kernel: checks the inputs against the shape rule, and decides whether to run in
//! parallel.

use super::context::OpContext;
use super::ops::{self, Chain, ChainLink, ConvLayer, OpCall, WeightCache};
use super::value::CpuValue;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::{Fact, Op, Symbols, infer};
use crate::tensor::{DType, Tensor};

/// An operator whose inputs have passed its shape rule.
pub struct CheckedOp<'a> {
    pub op: &'a Op,
    pub inputs: Vec<Option<CpuValue>>,
    /// The shape of the first output, unless it depends on data.
    shape: Vec<usize>,
    /// The outputs, if none of them has an element. No kernel runs then.
    empty_outputs: Option<Vec<CpuValue>>,
    /// True if the operator is large enough to run on the workers.
    pub is_parallel: bool,
    /// See [`ChainLink::sources`].
    pub sources: [Option<usize>; 2],
}

impl<'a> CheckedOp<'a> {
    pub fn new(cx: OpContext, op: &'a Op, mut inputs: Vec<Option<CpuValue>>) -> Result<Self> {
        cx.cpu_pool.ensure_running()?;
        cx.checkpoint()?;
        for index in 0..inputs.len() {
            if let Some(input) = inputs[index].as_ref().filter(|input| input.code_buffer().is_some())
                && !ops::reads_codes(op, &inputs, index)
            {
                inputs[index] = Some(input.dequantized(cx)?);
            }
        }
        let describe = |(index, input): (usize, &Option<CpuValue>)| match input {
            Some(value) if op.is_parameter(index) => Ok(Some(Fact::of_constant(value.to_tensor(cx)?))),
            _ => Ok(input.as_ref().map(|value| Fact::of_shape(value.dtype, value.shape()))),
        };
        let facts = inputs.iter().enumerate().map(describe).collect_small::<Result<Vec<_>>>()?;
        let mut checked =
            Self { op, inputs, shape: Vec::new(), empty_outputs: None, is_parallel: false, sources: [None; 2] };
        if op.has_subgraphs() {
            // The shape rule would describe all that might run. A subgraph that does run checks its own nodes.
            let single = checked.inputs.first().and_then(Option::as_ref).is_some_and(|value| value.len() == 1);
            ensure!(single, InvalidInput, "the condition is not a single element");
            return Ok(checked);
        }
        let outputs = infer(op, &facts.iter().map(Option::as_ref).collect_small::<Vec<_>>(), &mut Symbols::default())?;
        let sized: Option<Vec<_>> = outputs.iter().map(|fact| Some((fact.dtype, fact.sizes()?))).collect_small();
        match sized {
            Some(mut sized) if !sized.is_empty() => {
                for (dtype, shape) in &sized {
                    cx.memory.check_tensor_size(*dtype, shape)?;
                }
                if sized.iter().all(|(_, shape)| shape.contains(&0)) {
                    let empty = |(dtype, shape): (DType, Vec<usize>)| Ok(Tensor::from_bytes(dtype, shape, &[])?.into());
                    checked.empty_outputs = Some(sized.into_iter().map(empty).collect_small::<Result<_>>()?);
                    return Ok(checked);
                }
                checked.shape = sized.swap_remove(0).1;
            }
            _ => {
                let expected = matches!(op, Op::NonZero | Op::NonMaxSuppression { .. });
                ensure!(expected, Unsupported, "the shape of the output does not follow from the inputs");
            }
        }
        checked.is_parallel = cx.cpu_pool.is_worth_parallelizing(ops::cost(op, &checked.inputs, &checked.shape));
        Ok(checked)
    }

    /// Returns whether this operator can be fused into its reader.
    pub fn is_deferrable(&self) -> bool {
        let input = |index: usize| self.inputs.get(index).and_then(Option::as_ref);
        let has_residual = matches!(self.op, Op::Conv { .. }) && input(3).is_some();
        // The fused kernels would multiply in floats what is faster in integers.
        let reads_floats = input(0).is_some_and(|x| x.dtype == DType::F32 && x.code_buffer().is_none());
        self.empty_outputs.is_none() && !has_residual && reads_floats && self.op.result_quantization().is_none()
    }

    /// Returns an `F32` value that has the output's shape but no memory.
    pub fn placeholder(&self) -> Result<CpuValue> {
        let shape = self.empty_outputs.as_ref().map_or(&self.shape[..], |outputs| outputs[0].shape());
        CpuValue::from(Tensor::scalar(0.0_f32)).broadcast(shape)
    }

    /// Computes the operator, together with the `earlier` operators that are fused into it.
    pub fn compute(
        &self,
        cx: OpContext,
        weight_cache: &WeightCache,
        earlier: &[(&Self, &WeightCache)],
    ) -> Result<Vec<CpuValue>> {
        if let Some(outputs) = &self.empty_outputs {
            return Ok(outputs.clone());
        }
        let compute = |cx: OpContext| {
            if earlier.is_empty() {
                return ops::compute(self.op, &self.call(cx, weight_cache));
            }
            Ok(vec![Self::compute_fused(cx, &[earlier, &[(self, weight_cache)]].concat())?])
        };
        if self.is_parallel && cx.is_serial() { cx.on_worker(compute) } else { compute(cx) }
    }

    /// Computes a block of convolutions, a chain, or a convolution with the chain or the concatenation that it reads.
    fn compute_fused(cx: OpContext, block: &[(&Self, &WeightCache)]) -> Result<CpuValue> {
        let mut links = Vec::new();
        let mut layers = Vec::new();
        for &(step, weight_cache) in block {
            let call = step.call(cx, weight_cache);
            match step.op {
                Op::Conv { .. } => layers.push(ConvLayer::new(step.op, call)?),
                op => links.push(ChainLink { op, call, sources: step.sources }),
            }
        }
        let Some(first) = links.first() else { return ops::compute_fused(&layers) };
        match layers.pop() {
            None => Chain::new(&links, ops::compute)?.compute(cx),
            Some(layer) if first.op.is_elementwise() => ops::conv_of_chain(&Chain::new(&links, ops::compute)?, layer),
            Some(layer) => ops::conv_of_concat(&first.call, layer),
        }
    }

    fn call<'b>(&'b self, cx: OpContext<'b>, weight_cache: &'b WeightCache) -> OpCall<'b> {
        OpCall { cx, inputs: &self.inputs, shape: &self.shape, weight_cache }
    }
}
