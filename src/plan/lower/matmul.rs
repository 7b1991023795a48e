//! Matmul (GEMM), and the fused epilogue that it shares with convolutions.

use super::quantized::QuantizedWeights;
use crate::error::Result;
use crate::graph::{Binary, Unary};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{ElementwiseOp, Gemm, Kernel, MmaLayout, PanelOrder, PlanConfig, Region, Storage, View, Weight};
use crate::tensor::{DType, Layout, broadcast_shapes};

/// The operations that are applied to the sums, in this order, before they are stored.
#[derive(Clone, Copy)]
pub struct GemmEpilogue<'a> {
    pub bias: Option<&'a View>,
    pub residual: Option<&'a View>,
    pub activation: Option<Unary>,
    /// The shape of the final result. Broadcasting with the residual can make it larger than that of the sums.
    pub shape: &'a [usize],
}

impl<'a> GemmEpilogue<'a> {
    /// Stores sums of `shape` unchanged.
    pub fn none(shape: &'a [usize]) -> Self {
        Self { bias: None, residual: None, activation: None, shape }
    }
}

impl NodeBuilder<'_> {
    /// Multiplies `a [..., m, k]` by `b [..., k, n]`. As in NumPy, either may be a vector, and batch axes broadcast.
    pub(super) fn matmul(&mut self, a: &View, b: &View, epilogue: &GemmEpilogue) -> Result<View> {
        let a_is_vector = a.layout.rank() == 1;
        let b_is_vector = b.layout.rank() == 1;
        let k = a.shape()[a.layout.rank() - 1];
        let a = if a_is_vector { self.reshape(a, &[1, k])? } else { a.clone() };
        // The kernels read `b` as `[n, k]`.
        let b = if b_is_vector { self.reshape(b, &[1, k])? } else { swap_last_axes(b) };
        let (a_batch, m) = batch_and_rows(&a);
        let (b_batch, n) = batch_and_rows(&b);
        let batch = broadcast_shapes(a_batch, b_batch)?;
        let matrices = [&batch[..], &[m, n]].concat();
        let mut shape = batch.clone();
        shape.extend((!a_is_vector).then_some(m));
        shape.extend((!b_is_vector).then_some(n));
        if shape != epilogue.shape || (b_is_vector && epilogue.bias.is_some()) {
            let sums = self.matmul(&a, &swap_last_axes(&b), &GemmEpilogue::none(&matrices))?;
            let sums = self.reshape(&sums, &shape)?;
            return self.unfused_epilogue(sums, epilogue);
        }

        // If the whole batch shares one `b`, the batch is folded into M.
        let shares_b = b_batch.iter().all(|&size| size == 1);
        let batch_size: usize = batch.iter().product();
        let gemm_count = if shares_b { 1 } else { batch_size };
        let gemm_m = if shares_b { batch_size * m } else { m };
        let result_shape = [gemm_count, gemm_m, n];

        let a = self.batched_rows(self.config.storage, &a, &batch, &[gemm_count, gemm_m, k])?;
        let b_batch = if shares_b { b_batch } else { &batch };
        let b = self.batched_rows(self.gemm_b_storage(&b), &b, b_batch, &[gemm_count, n, 1, k])?;

        let (weights, b) = self.pack_in_panels(b, epilogue.activation)?;
        let is_small = gemm_m.saturating_mul(n) <= self.config.max_fused_norm_outputs;
        let fused =
            if shares_b && weights == Some(PanelOrder::Fragments) && is_small { self.fusable_norm(&a) } else { None };
        let (norm, norm_input) = fused.unzip();
        let k_varies = self.plan.weight_of(&a).is_none() && self.plan.weight_of(&b).is_none();
        let gemm = Gemm { k_varies, weights, norm, ..Gemm::with_activation(epilogue.activation) };
        self.emit_matmul(gemm, [norm_input.unwrap_or(a), b], &matrices, result_shape, epilogue)
    }

    /// Multiplies `a [..., k]` by quantised weights `[k, n]`, which the kernel decodes as it loads them.
    pub(super) fn quantized_matmul(&mut self, a: &View, b: &QuantizedWeights, epilogue: &GemmEpilogue) -> Result<View> {
        let format = &b.rows.format;
        let shape = [&a.shape()[..a.layout.rank() - 1], &[format.rows]].concat();
        if shape != epilogue.shape {
            let sums = self.quantized_matmul(a, b, &GemmEpilogue::none(&shape))?;
            return self.unfused_epilogue(sums, epilogue);
        }
        let m = a.layout.len() / format.depth;
        let a = self.aligned_rows(a, &[1, m, format.depth])?;
        let gemm = Gemm { quantized: Some(b.rows), ..Gemm::with_activation(epilogue.activation) };
        self.emit_matmul(gemm, [a, b.words.clone()], &shape, [1, m, format.rows], epilogue)
    }

    /// `matrices` is the shape of the result with N as its last axis, and `result_shape` that with only three axes.
    fn emit_matmul(
        &mut self,
        gemm: Gemm,
        [a, b]: [View; 2],
        matrices: &[usize],
        result_shape: [usize; 3],
        epilogue: &GemmEpilogue,
    ) -> Result<View> {
        let bias = epilogue.bias.map(|bias| self.bias(bias, &[1, result_shape[2]])).transpose()?;
        let residual = epilogue.residual.map(|residual| {
            let residual = self.broadcast(residual, epilogue.shape)?;
            let residual = self.reshape(&residual, matrices)?;
            self.aligned_rows(&residual, &result_shape)
        });
        let inputs = vec![Some(a), Some(b), bias, residual.transpose()?];
        let result = self.reserve(Region::Arena, self.config.storage, self.padded_rows(&result_shape))?;
        self.emit(Kernel::Gemm(gemm), result.clone(), inputs)?;
        self.reshape(&result, epilogue.shape)
    }

    /// Repacks a matmul's `b` in the order that a tensor-core kernel reads. Returns `b` as it is if the device has no
    /// such kernel, if `b` is not a whole weight, or if the packed form would be mostly padding.
    pub(super) fn pack_in_panels(&mut self, b: View, activation: Option<Unary>) -> Result<(Option<PanelOrder>, View)> {
        /// This many elements of padding are acceptable however small the weight is.
        const FREE_PADDING: usize = 1 << 16;
        let PlanConfig { storage, prefers_wgmma, mma_weights, .. } = self.config;
        let has_ptx = |function: Unary| function.is_activation() || matches!(function, Unary::Quantize(_));
        let suits_wgmma = prefers_wgmma && b.storage == storage && activation.is_none_or(has_ptx);
        let Some(weight) = self.plan.weight_of(&b).filter(|_| suits_wgmma || mma_weights) else { return Ok((None, b)) };
        let order = if suits_wgmma { PanelOrder::Swizzled(storage) } else { PanelOrder::Fragments };
        let [batches, n, taps, channels] = b.sizes();
        let layout = MmaLayout { batches, n, k: taps * channels.next_multiple_of(self.config.vector_width), order };
        let rows = self.padded_rows(b.shape());
        let is_row_major = b.layout.axes().zip(&rows.strides).all(|((size, stride), &row)| size == 1 || stride == row);
        let max_elements = (FREE_PADDING + 4 * rows.span()).min(self.max_buffer_bytes() / b.storage.size());
        if !is_row_major || weight.len != rows.span() || layout.elements() > max_elements {
            return Ok((None, b));
        }
        Ok((Some(order), self.weight(Weight { mma_layout: Some(layout), ..weight.clone() }, rows)?))
    }

    /// Broadcasts the matrices of `view` to `batch`, and returns them as aligned rows of `shape`.
    fn batched_rows(&mut self, storage: Storage, view: &View, batch: &[usize], shape: &[usize]) -> Result<View> {
        let full = [batch, &view.shape()[view.layout.rank() - 2..]].concat();
        let repeats = full.iter().product::<usize>() > view.layout.len();
        // Repeating may take a copy, and no kernel writes bf16.
        let storage = if repeats { storage.writable() } else { storage };
        let view = if repeats { self.aligned_rows_in(storage, view, view.shape())? } else { view.clone() };
        let view = self.broadcast(&view, &full)?;
        self.aligned_rows_in(storage, &view, shape)
    }

    /// Returns `bias` under `shape`, as dense `F32` in device memory.
    pub(super) fn bias(&mut self, bias: &View, shape: &[usize]) -> Result<View> {
        let bias = if bias.storage == Storage::F32 && bias.layout.is_dense() {
            self.in_device_memory(bias)?
        } else {
            self.relayout(bias, Layout::dense(bias.shape()), Storage::F32)?
        };
        self.reshape(&bias, shape)
    }

    /// Applies `epilogue` in elementwise steps, for the rare cases that the kernels cannot fuse.
    pub(super) fn unfused_epilogue(&mut self, mut result: View, epilogue: &GemmEpilogue) -> Result<View> {
        for addend in [epilogue.bias, epilogue.residual].into_iter().flatten() {
            result = self.elementwise(ElementwiseOp::Binary(Binary::Add), DType::F32, &[&result, addend])?;
        }
        match epilogue.activation {
            Some(function) => self.elementwise(ElementwiseOp::Unary(function), DType::F32, &[&result]),
            None => Ok(result),
        }
    }
}

pub fn swap_last_axes(view: &View) -> View {
    let rank = view.layout.rank();
    let mut order: Vec<_> = (0..rank).collect();
    order.swap(rank - 2, rank - 1);
    view.permute(&order)
}

/// The batch axes of a stack of matrices, and the number of rows of each.
fn batch_and_rows(view: &View) -> (&[usize], usize) {
    let batch_rank = view.layout.rank() - 2;
    (&view.shape()[..batch_rank], view.shape()[batch_rank])
}
