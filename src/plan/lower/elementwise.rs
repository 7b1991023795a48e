//! Elementwise operators and casts.

use crate::collections::CollectSmall;
use crate::error::Result;
use crate::plan::axes::{merge_axes, too_many_axes};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Kernel, Storage, View};
use crate::tensor::{DType, broadcast_shapes};

impl NodeBuilder<'_> {
    /// Applies `function` to `inputs`, broadcast to one shape. The result is laid out like the largest input.
    pub fn elementwise(&mut self, function: ElementwiseOp, dtype: DType, inputs: &[&View]) -> Result<View> {
        let shape = inputs.iter().try_fold(Vec::new(), |shape, input| broadcast_shapes(&shape, input.shape()))?;
        let mut inputs = inputs.iter().map(|input| self.broadcast(input, &shape)).collect_small::<Result<Vec<_>>>()?;
        let storage = if dtype == DType::F32 { self.float_storage(&inputs) } else { Storage::of(dtype)?.writable() };
        let largest = inputs.iter().rev().max_by_key(|view| view.layout.distinct_len()).unwrap_or(&inputs[0]);
        let result = self.activation_like(storage, &shape, largest)?;

        let order = result.layout.order();
        let merge =
            |inputs: &[View]| merge_axes(&[&result].into_iter().chain(inputs).collect_small::<Vec<_>>(), &order);
        if merge(&inputs).is_none() {
            for input in &mut inputs {
                *input = self.relayout(input, result.layout.clone(), input.storage.writable())?;
            }
        }
        self.emit_strided(Kernel::Elementwise(function, dtype), merge(&inputs).ok_or_else(too_many_axes)?)?;
        Ok(result)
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
