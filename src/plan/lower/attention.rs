//! Attention: one flash attention kernel for the usual head sizes, and matmul, softmax and matmul for the rest.

use super::matmul::{GemmEpilogue, swap_last_axes};
use crate::error::Result;
use crate::graph::Binary;
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Kernel, Storage, View};
use crate::tensor::{DType, Tensor, broadcast_shapes};

impl NodeBuilder<'_> {
    pub(super) fn attention(
        &mut self,
        [queries, keys, values]: [&View; 3],
        mask: Option<&View>,
        scale: f32,
        zero_masked_rows: bool,
        shape: &[usize],
    ) -> Result<View> {
        let last_two_sizes = |view: &View| [view.shape()[view.layout.rank() - 2], view.shape()[view.layout.rank() - 1]];
        let [query_count, head_dim] = last_two_sizes(queries);
        let [key_count, value_dim] = last_two_sizes(values);
        let is_supported =
            |head_dim: usize| head_dim.is_multiple_of(self.config.vector_width) && head_dim <= self.config.max_head_dim;
        if !is_supported(head_dim) || !is_supported(value_dim) {
            let probabilities = self.attention_probabilities(queries, keys, mask, scale, zero_masked_rows)?;
            return self.matmul(&probabilities, values, &GemmEpilogue::none(shape));
        }

        let batch = &shape[..shape.len() - 2];
        let heads = if batch.len() > 1 { batch[batch.len() - 1] } else { 1 };
        let outer = batch.iter().product::<usize>() / heads;
        let mut inputs = Vec::new();
        for view in [queries, keys, values] {
            let [rows, columns] = last_two_sizes(view);
            let view = self.broadcast(view, &[batch, &[rows, columns]].concat())?;
            inputs.push(Some(self.aligned_rows(&view, &[outer, heads, rows, columns])?));
        }
        let mask = mask.map(|mask| {
            let mask = self.in_device_memory(mask)?;
            let mask = self.broadcast(&mask, &[batch, &[query_count, key_count]].concat())?;
            self.reshape(&mask, &[outer, heads, query_count, key_count])
        });
        inputs.push(mask.transpose()?);

        // The result is stored with heads inside positions, so the usual transpose and reshape that follow cost
        // nothing.
        let result =
            self.activation(self.config.storage, &[outer, query_count, heads, value_dim], &[0, 1, 2, 3], false)?;
        self.emit(Kernel::Attention { scale, zero_masked_rows }, result.clone(), inputs)?;
        self.reshape(&result.permute(&[0, 2, 1, 3]), shape)
    }

    fn attention_probabilities(
        &mut self,
        queries: &View,
        keys: &View,
        mask: Option<&View>,
        scale: f32,
        zero_masked_rows: bool,
    ) -> Result<View> {
        let scale = self.literal(Tensor::scalar(scale))?;
        let queries = self.elementwise(ElementwiseOp::Binary(Binary::Mul), DType::F32, &[queries, &scale])?;
        let (query_batch, query_matrix) = queries.shape().split_at(queries.layout.rank() - 2);
        let (key_batch, key_matrix) = keys.shape().split_at(keys.layout.rank() - 2);
        let shape = [&broadcast_shapes(query_batch, key_batch)?[..], &[query_matrix[0], key_matrix[0]]].concat();
        let scores = self.matmul(&queries, &swap_last_axes(keys), &GemmEpilogue::none(&shape))?;
        // As in the flash attention kernel, the mask is added in f32, where a large one neither overflows nor absorbs
        // the scores.
        let add_mask = GemmEpilogue { residual: mask, ..GemmEpilogue::none(&shape) };
        let scores = self.with_storage(Storage::F32).unfused_epilogue(scores, &add_mask)?;
        self.emit_row_kernel(
            Kernel::Softmax { log: false, zero_masked_rows },
            &[scores.layout.rank() - 1],
            &[Some(&scores)],
        )
    }
}
