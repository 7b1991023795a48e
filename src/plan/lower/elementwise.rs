//! Elementwise operators and casts.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::Op;
use crate::plan::axes::{merge_axes, too_many_axes};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Expression, Kernel, Storage, View};
use crate::tensor::{DType, broadcast_shapes};

impl NodeBuilder<'_> {
    /// Applies `function` to `inputs`, broadcast to one shape. The result is laid out like the largest input.
    pub fn elementwise(&mut self, function: ElementwiseOp, dtype: DType, inputs: &[&View]) -> Result<View> {
        let shape = inputs.iter().try_fold(Vec::new(), |shape, input| broadcast_shapes(&shape, input.shape()))?;
        let inputs = inputs.iter().map(|input| self.broadcast(input, &shape)).collect_small::<Result<Vec<_>>>()?;
        let storage = if dtype == DType::F32 { self.float_storage(&inputs) } else { Storage::of(dtype)?.writable() };
        let largest = inputs.iter().rev().max_by_key(|view| view.layout.distinct_len()).unwrap_or(&inputs[0]);
        let result = self.activation_like(storage, &shape, largest)?;
        self.emit_expression(Expression::single(function, dtype, inputs.len()), &inputs, &result)?;
        Ok(result)
    }

    /// Computes `expression` of `inputs`, which broadcast to `result`. While the operands have too many axes, the
    /// largest input that is laid out unlike the result is copied to the result's layout.
    pub fn emit_expression(&mut self, expression: Expression, inputs: &[View], result: &View) -> Result<()> {
        let order = result.layout.order();
        let mut operands = vec![result.clone()];
        for input in inputs {
            operands.push(self.broadcast(input, result.shape())?);
        }
        loop {
            let views: Vec<_> = operands.iter().collect_small();
            if let Some(merged) = merge_axes(&views, &order, expression.parameter_words()) {
                return self.emit_strided(Kernel::Elementwise(expression), merged);
            }
            let unlike = operands.iter_mut().filter(|input| input.layout != result.layout);
            let input = unlike.max_by_key(|input| input.layout.distinct_len()).ok_or_else(too_many_axes)?;
            *input = self.relayout(input, result.layout.clone(), input.storage.writable())?;
        }
    }

    /// A cast that changes no value is free, since kernels read any storage.
    pub(super) fn cast(&mut self, x: &View, from: DType, to: DType) -> Result<View> {
        let keeps_values = match to {
            DType::F32 => from.is_float(),
            DType::F16 => x.storage == Storage::F16,
            DType::F64 => false,
            DType::I64 => !from.is_float(),
            DType::I32 => !from.is_float() && x.storage != Storage::I64,
            DType::I8 | DType::U8 | DType::Bool => from == to || from == DType::Bool,
        };
        if keeps_values { Ok(x.clone()) } else { self.elementwise(ElementwiseOp::Cast, to, &[x]) }
    }
}

/// The function of an elementwise operator.
pub fn elementwise_function(op: &Op) -> Option<ElementwiseOp> {
    match *op {
        Op::Unary(function) => Some(ElementwiseOp::Unary(function)),
        Op::Binary(function) => Some(ElementwiseOp::Binary(function)),
        Op::Select => Some(ElementwiseOp::Select),
        Op::Cast(_) => Some(ElementwiseOp::Cast),
        _ => None,
    }
}
