//! Matrix products, and the epilogue that they share with convolutions.

use crate::error::Result;
use crate::graph::{Binary, Unary};
use crate::plan::builder::Builder;
use crate::plan::{Function, Gemm, Kernel, MmaLayout, Region, Storage, View, Weight};
use crate::tensor::{DType, Layout, broadcast_shapes};

#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    pub bias: Option<&'a View>,
    pub residual: Option<&'a View>,
    pub activation: Option<Unary>,
    /// Of the final result: larger than the product's, if the residual is.
    pub shape: &'a [usize],
}

impl<'a> Epilogue<'a> {
    /// Nothing but a product of `shape`.
    pub fn none(shape: &'a [usize]) -> Self {
        Self { bias: None, residual: None, activation: None, shape }
    }
}

impl Builder {
    pub(super) fn matmul(&mut self, a: &View, b: &View, epilogue: &Epilogue) -> Result<View> {
        let a_rank = a.layout.rank();
        let b_rank = b.layout.rank();
        let depth = a.shape()[a_rank - 1];
        let a = if a_rank == 1 { self.reshape(a, &[1, depth])? } else { a.clone() };
        let b = if b_rank == 1 { self.reshape(b, &[1, depth])? } else { swap_last_axes(b) };
        let (a_batch, rows) = split_matrix(&a);
        let (b_batch, columns) = split_matrix(&b);
        let batch = broadcast_shapes(a_batch, b_batch)?;
        let full = [&batch[..], &[rows, columns]].concat();
        let kept = [(a_rank > 1).then_some(rows), (b_rank > 1).then_some(columns)];
        let shape: Vec<_> = batch.iter().copied().chain(kept.into_iter().flatten()).collect();
        if shape != epilogue.shape || (b_rank == 1 && epilogue.bias.is_some()) {
            let product = self.matmul(&a, &swap_last_axes(&b), &Epilogue::none(&full))?;
            let product = self.reshape(&product, &shape)?;
            return self.epilogue_apart(product, epilogue);
        }

        // With one right-hand matrix, the whole batch is rows of one product.
        let count: usize = batch.iter().product();
        let shared = b_batch.iter().all(|&size| size == 1);
        let flat = if shared { [1, count * rows, columns] } else { [count, rows, columns] };
        let a = self.batched_rows(self.capabilities.storage, &a, &batch, &[flat[0], flat[1], depth])?;
        let b_storage = self.factor_storage(&b);
        let b =
            self.batched_rows(b_storage, &b, if shared { b_batch } else { &batch }, &[flat[0], columns, 1, depth])?;
        let bias = epilogue.bias.map(|bias| self.bias(bias, &[1, columns])).transpose()?;
        let residual = epilogue.residual.map(|residual| {
            let residual = self.spread(residual, &shape)?;
            let residual = self.reshape(&residual, &full)?;
            self.rows(&residual, &flat)
        });
        let depth_varies = self.recipe(&a).is_none() && self.recipe(&b).is_none();
        let (b, in_blocks) = self.for_product(b)?;
        let activation = epilogue.activation;
        let is_small =
            shared && in_blocks && flat[1].saturating_mul(columns) <= self.capabilities.max_fused_norm_outputs;
        let (norm, before) = self.rows_before_norm(&a).filter(|_| is_small).unzip();
        let product =
            Gemm { window: None, reversed: false, skipped_channels: [0; 2], depth_varies, in_blocks, norm, activation };
        let inputs = vec![before.or(Some(a)), Some(b), bias, residual.transpose()?];
        let result = self.reserve(Region::Arena, self.capabilities.storage, self.padded_rows(&flat))?;
        self.emit(Kernel::Gemm(product), result.clone(), inputs)?;
        self.reshape(&result, &shape)
    }

    /// A product's `b`, and whether it is now in blocks: a whole weight is, unless that would be mostly zeros.
    pub(super) fn for_product(&mut self, b: View) -> Result<(View, bool)> {
        /// So many zeros are no burden.
        const FEW: usize = 1 << 16;
        let [batches, columns, taps, channels] = [0, 1, 2, 3].map(|axis| b.shape()[axis]);
        let blocks =
            MmaLayout { batches, columns, depth: taps * channels.next_multiple_of(self.capabilities.vector_width) };
        let plain = self.padded_rows(b.shape());
        let is_plain = b.layout.axes().zip(&plain.strides).all(|((size, stride), &plain)| size == 1 || stride == plain);
        let most = (FEW + 4 * plain.span()).min(self.largest_buffer() / b.storage.size());
        match self.recipe(&b) {
            Some(weight)
                if self.capabilities.mma_weights
                    && is_plain
                    && weight.len == plain.span()
                    && blocks.elements() <= most =>
            {
                Ok((self.weight(Weight { blocks: Some(blocks), ..weight.clone() }, plain)?, true))
            }
            _ => Ok((b, false)),
        }
    }

    /// The matrices of `view`, repeated to fill `batch`, as a row operand of `shape`.
    fn batched_rows(&mut self, storage: Storage, view: &View, batch: &[usize], shape: &[usize]) -> Result<View> {
        let full = [batch, &view.shape()[view.layout.rank() - 2..]].concat();
        let repeats = full.iter().product::<usize>() > view.layout.len();
        // Repeating may take a copy, and no kernel writes bf16.
        let storage = if repeats { storage.writable() } else { storage };
        let view = if repeats { self.rows_in(storage, view, view.shape())? } else { view.clone() };
        let view = self.spread(&view, &full)?;
        self.rows_in(storage, &view, shape)
    }

    /// A vector as a kernel's bias of `shape`.
    pub(super) fn bias(&mut self, bias: &View, shape: &[usize]) -> Result<View> {
        let bias = match bias.storage == Storage::F32 && bias.layout.is_dense() {
            true => self.resident(bias)?,
            false => self.arrange(bias, Layout::dense(bias.shape()), Storage::F32)?,
        };
        self.reshape(&bias, shape)
    }

    /// The epilogue in steps of its own, for the rare product that broadcasts.
    pub(super) fn epilogue_apart(&mut self, mut result: View, epilogue: &Epilogue) -> Result<View> {
        for addend in [epilogue.bias, epilogue.residual].into_iter().flatten() {
            result = self.pointwise(Function::Binary(Binary::Add), DType::F32, &[&result, addend])?;
        }
        match epilogue.activation {
            Some(function) => self.pointwise(Function::Unary(function), DType::F32, &[&result]),
            None => Ok(result),
        }
    }
}

pub fn swap_last_axes(view: &View) -> View {
    let rank = view.layout.rank();
    view.permute(&(0..rank - 2).chain([rank - 1, rank - 2]).collect::<Vec<_>>())
}

/// The batch axes and the number of rows.
fn split_matrix(view: &View) -> (&[usize], usize) {
    let batch = view.layout.rank() - 2;
    (&view.shape()[..batch], view.shape()[batch])
}
