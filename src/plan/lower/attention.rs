//! Attention: one flash attention kernel for the usual head sizes, and matmul, softmax and matmul for the rest.

use super::matmul::{GemmEpilogue, swap_last_axes};
use crate::error::{Result, ensure};
use crate::graph::{Binary, PadMode};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Kernel, Storage, View};
use crate::tensor::{DType, Layout, Tensor, broadcast_shapes};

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
        // Keys and values that are the same along the last of three batch axes belong to a group of query heads.
        let is_shared = |view: &View| view.shape().iter().nth_back(2).is_none_or(|&size| size == 1);
        let head_axes = match batch.len() {
            0 | 1 => 0,
            3.. if is_shared(keys) && is_shared(values) => 2,
            _ => 1,
        };
        let heads: usize = batch[batch.len() - head_axes..].iter().product();
        let outer = batch.iter().product::<usize>() / heads;

        let queries = self.broadcast(queries, &[batch, &[query_count, head_dim]].concat())?;
        let keys = self.broadcast(keys, &[batch, &[key_count, head_dim]].concat())?;
        let values = self.broadcast(values, &[batch, &[key_count, value_dim]].concat())?;
        let mut inputs = vec![Some(self.aligned_rows(&queries, &[outer, heads, query_count, head_dim])?)];
        let (kv_heads, keys_and_values) = match [&keys, &values].map(|view| self.distinct_heads(view, outer, heads)) {
            [Some(keys), Some(values)] if keys.shape()[1] == values.shape()[1] => (keys.shape()[1], [keys, values]),
            _ => (heads, [keys, values]),
        };
        for view in &keys_and_values {
            let [rows, columns] = last_two_sizes(view);
            inputs.push(Some(self.aligned_rows(view, &[outer, kv_heads, rows, columns])?));
        }
        let mask = mask.map(|mask| self.attention_mask(mask, batch, [outer, heads, query_count, key_count]));
        let mask = mask.transpose()?;
        let kernel = match &mask {
            Some(mask) if mask.shape()[0] < outer => Kernel::WindowAttention { scale, zero_masked_rows },
            _ => Kernel::Attention { scale, zero_masked_rows },
        };
        inputs.push(mask);

        // The result is stored with heads inside positions, so the usual transpose and reshape that follow cost
        // nothing.
        let result =
            self.activation(self.config.storage, &[outer, query_count, heads, value_dim], &[0, 1, 2, 3], false)?;
        self.emit(kernel, result.clone(), inputs)?;
        self.reshape(&result.permute(&[0, 2, 1, 3]), shape)
    }

    /// Heads that are no whole number of vectors are padded with zeros.
    pub(super) fn varlen_attention(
        &mut self,
        operands: [&View; 3],
        ranges: &View,
        bias: Option<&View>,
        scale: f32,
    ) -> Result<View> {
        let limit = self.config.max_head_dim;
        let mut inputs = Vec::new();
        for operand in operands {
            let [rows, heads, size] = operand.sizes();
            let padded_size = size.next_multiple_of(self.config.vector_width);
            ensure!(padded_size <= limit, Unsupported, "its heads of {size} are over this GPU's limit of {limit}");
            let mut operand = operand.clone();
            if padded_size > size {
                operand =
                    self.pad(&operand, PadMode::Constant, &[(0, 0), (0, 0), (0, (padded_size - size) as i64)], None)?;
            }
            inputs.push(Some(self.aligned_rows(&operand.permute(&[1, 0, 2]), &[1, heads, rows, padded_size])?));
        }
        inputs.push(bias.map(|bias| self.dense_in(Storage::F32, bias)).transpose()?);
        inputs.push(Some(self.dense_in(Storage::I32, ranges)?));

        let [query_count, heads, _] = operands[0].sizes();
        let value_dim = operands[2].shape()[2];
        let shape = [1, query_count, heads, value_dim.next_multiple_of(self.config.vector_width)];
        let result = self.activation(self.config.storage, &shape, &[0, 1, 2, 3], false)?;
        self.emit(Kernel::VarlenAttention { scale }, result.clone(), inputs)?;
        Ok(self.reshape(&result, &shape[1..])?.slice(2, 0, value_dim))
    }

    /// Returns `view` as a dense tensor in `storage` and in device memory.
    fn dense_in(&mut self, storage: Storage, view: &View) -> Result<View> {
        let layout = Layout::dense(view.shape());
        let is_usable = view.storage == storage && view.layout == layout && !self.plan.is_uploaded(view);
        if is_usable { Ok(view.clone()) } else { self.relayout(view, layout, storage) }
    }

    /// If each head of `view` is repeated for a group of query heads, returns the heads as `[outer, kv_heads, rows,
    /// columns]`, without those repeats. `view` must have `outer * heads` matrices.
    fn distinct_heads(&self, view: &View, outer: usize, heads: usize) -> Option<View> {
        let &[.., rows, columns] = view.shape() else { return None };
        let source = self.before_reshaping(view);
        let (group, _) = source.layout.axes().rev().find(|&(size, stride)| size > 1 && stride == 0)?;
        if !heads.is_multiple_of(group) {
            return None;
        }
        let grouped = source.layout.reshape(&[outer, heads / group, group, rows, columns])?;
        (grouped.strides[2] == 0).then(|| source.with(grouped.permute(&[0, 1, 3, 4])))
    }

    /// Returns `mask`, broadcast to the `batch` axes, under `shape`. If it repeats after a few windows, as in a Swin
    /// transformer, the first axis has only those.
    fn attention_mask(&mut self, mask: &View, batch: &[usize], shape: [usize; 4]) -> Result<View> {
        let [outer, heads, query_count, key_count] = shape;
        let mask = self.in_device_memory(mask)?;
        let mask = self.broadcast(&mask, &[batch, &[query_count, key_count]].concat())?;
        let source = self.before_reshaping(&mask);
        let repeats = source.layout.axes().find(|&(size, _)| size > 1).filter(|&(_, stride)| stride == 0);
        let mask = if let Some(layout) = source.layout.reshape(&shape) {
            source.with(layout)
        } else if let Some((repeats, _)) = repeats.filter(|&(repeats, _)| outer.is_multiple_of(repeats))
            && let Some(windows) = source.layout.reshape(&[repeats, outer / repeats, heads, query_count, key_count])
        {
            source.with(windows.permute(&[1, 2, 3, 4]))
        } else {
            self.reshape(&mask, &shape)?
        };
        self.with_aligned_constant_rows(mask)
    }

    /// If `mask` is a whole constant, has its rows padded for wide loads when the weights are packed.
    fn with_aligned_constant_rows(&mut self, mask: View) -> Result<View> {
        let mut distinct = mask.clone();
        for (size, &stride) in distinct.layout.shape.iter_mut().zip(&mask.layout.strides) {
            *size = if stride == 0 { 1 } else { *size };
        }
        if distinct.shape()[3] == 1 || self.plan.whole_constant(&distinct).is_none() {
            return Ok(mask);
        }
        let aligned = self.aligned_rows_in(mask.storage, &distinct, distinct.shape())?;
        self.broadcast(&aligned, mask.shape())
    }

    /// If `view` is the dense copy that a reshape has made, returns the source of that copy, and otherwise `view`.
    /// Either has the elements of `view` in the same order.
    fn before_reshaping(&self, view: &View) -> View {
        let is_all_of = |copy: &View| {
            [copy, view].iter().all(|view| view.layout.is_dense() && view.layout.offset == 0)
                && copy.layout.len() == view.layout.len()
        };
        let copy = self.plan.only_writer(view).filter(|step| step.kernel.is_copy() && is_all_of(&step.result));
        let source = copy.and_then(|step| step.inputs[0].as_ref());
        source.filter(|source| source.storage == view.storage && !self.plan.is_uploaded(source)).unwrap_or(view).clone()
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
