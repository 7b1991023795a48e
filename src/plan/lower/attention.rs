//! Attention: one kernel for the usual head sizes, and its separate steps for the rest.

use super::product::{Epilogue, swap_last_axes};
use crate::error::Result;
use crate::graph::Binary;
use crate::plan::builder::Builder;
use crate::plan::{Function, Kernel, Storage, View};
use crate::tensor::{DType, Tensor, broadcast_shapes};

impl Builder {
    pub(super) fn attention(
        &mut self,
        [queries, keys, values]: [&View; 3],
        mask: Option<&View>,
        scale: f32,
        zero_masked_rows: bool,
        shape: &[usize],
    ) -> Result<View> {
        let matrix = |view: &View| [2, 1].map(|from_end| view.shape()[view.layout.rank() - from_end]);
        let [query_count, depth] = matrix(queries);
        let [key_count, value_depth] = matrix(values);
        let suits = |depth: usize| {
            depth.is_multiple_of(self.capabilities.vector_width) && depth <= self.capabilities.max_head_dim
        };
        if !suits(depth) || !suits(value_depth) {
            let weights = self.attention_weights(queries, keys, mask, scale, zero_masked_rows)?;
            return self.matmul(&weights, values, &Epilogue::none(shape));
        }

        let batch = &shape[..shape.len() - 2];
        let heads = if batch.len() > 1 { batch[batch.len() - 1] } else { 1 };
        let outer = batch.iter().product::<usize>() / heads;
        let mut inputs = Vec::new();
        for view in [queries, keys, values] {
            let [rows, columns] = matrix(view);
            let view = self.spread(view, &[batch, &[rows, columns]].concat())?;
            inputs.push(Some(self.rows(&view, &[outer, heads, rows, columns])?));
        }
        let mask = mask.map(|mask| {
            let mask = self.resident(mask)?;
            let mask = self.spread(&mask, &[batch, &[query_count, key_count]].concat())?;
            self.reshape(&mask, &[outer, heads, query_count, key_count])
        });
        inputs.push(mask.transpose()?);

        // Heads lie inside positions, so the usual transpose and reshape after this are free.
        let result = self.activation(
            self.capabilities.storage,
            &[outer, query_count, heads, value_depth],
            &[0, 1, 2, 3],
            false,
        )?;
        self.emit(Kernel::Attention { scale, zero_masked_rows }, result.clone(), inputs)?;
        self.reshape(&result.permute(&[0, 2, 1, 3]), shape)
    }

    fn attention_weights(
        &mut self,
        queries: &View,
        keys: &View,
        mask: Option<&View>,
        scale: f32,
        zero_masked_rows: bool,
    ) -> Result<View> {
        let scale = self.literal(Tensor::scalar(scale))?;
        let queries = self.pointwise(Function::Binary(Binary::Mul), DType::F32, &[queries, &scale])?;
        let (query_batch, query_matrix) = queries.shape().split_at(queries.layout.rank() - 2);
        let (key_batch, key_matrix) = keys.shape().split_at(keys.layout.rank() - 2);
        let shape = [&broadcast_shapes(query_batch, key_batch)?[..], &[query_matrix[0], key_matrix[0]]].concat();
        let scores = self.matmul(&queries, &swap_last_axes(keys), &Epilogue::none(&shape))?;
        // As in the fused kernel, a mask is added in f32, where a large one neither overflows nor swallows the scores.
        let own = self.capabilities;
        self.capabilities.storage = Storage::F32;
        let scores = self.epilogue_apart(scores, &Epilogue { residual: mask, ..Epilogue::none(&shape) });
        self.capabilities = own;
        let scores = scores?;
        self.along(Kernel::Softmax { log: false, zero_masked_rows }, &[scores.layout.rank() - 1], &[Some(&scores)])
    }
}
