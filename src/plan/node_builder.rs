//! Declares the buffers and emits the steps of one node, in that node's precision.

use std::sync::Arc;

use super::builder::{BufferSource, PlanBuilder};
use super::config::PlanConfig;
use super::execution_plan::Region;
use super::quantized_rows::CODE_VECTOR_WIDTH;
use super::step::{Kernel, Step};
use super::view::{Storage, View};
use super::weight::Weight;
use crate::collections::CollectSmall;
use crate::error::{Result, ensure};
use crate::graph::ValueId;
use crate::tensor::{Dims, Layout, Tensor, element_count};

/// Kernels count a buffer's bytes in 31 bits.
const ADDRESSABLE_BYTES: usize = i32::MAX as usize;
/// In an f16 model, a constant of up to this many elements stays f32 unless a matmul reads it. Such a constant costs
/// little memory, and may be a mask whose values f16 cannot hold.
const SMALL_CONSTANT: usize = 1 << 16;

/// The node, or the graph output, for which steps are being emitted.
pub struct NodeContext {
    /// Names the node in messages and profiles.
    pub label: Arc<str>,
    /// The model's configuration, adjusted to the node's precision.
    pub config: PlanConfig,
}

/// Adds one node's buffers and steps to a plan. `relayout` and the files of `lower` add further methods.
pub struct NodeBuilder<'a> {
    pub plan: &'a mut PlanBuilder,
    pub config: PlanConfig,
    label: &'a Arc<str>,
}

impl<'a> NodeBuilder<'a> {
    pub fn new(plan: &'a mut PlanBuilder, node: &'a NodeContext) -> Self {
        Self { plan, config: node.config, label: &node.label }
    }

    /// A builder for steps of the same node whose float results use `storage`.
    pub fn with_storage(&mut self, storage: Storage) -> NodeBuilder<'_> {
        NodeBuilder { plan: self.plan, config: PlanConfig { storage, ..self.config }, label: self.label }
    }

    /// A builder whose rows and vectors are those of 8-bit codes.
    pub fn for_codes(&mut self) -> NodeBuilder<'_> {
        let config = PlanConfig { storage: Storage::U8, vector_width: CODE_VECTOR_WIDTH, ..self.config };
        NodeBuilder { plan: self.plan, config, label: self.label }
    }

    /// Declares a buffer in `region` that is just large enough for `layout`.
    pub fn reserve(&mut self, region: Region, storage: Storage, layout: Layout) -> Result<View> {
        let bytes = self.checked_bytes(storage, &layout)?;
        Ok(self.plan.add_buffer(BufferSource::Region { region, bytes }, storage, layout))
    }

    /// Declares an activation with its axes nested in `order`. If `padded`, its innermost rows are padded to whole
    /// vectors.
    pub fn activation(&mut self, storage: Storage, shape: &[usize], order: &[usize], padded: bool) -> Result<View> {
        element_count(shape)?;
        let layout = if padded { self.padded(shape, order) } else { Layout::dense_in(shape, order) };
        self.reserve(Region::Arena, storage, layout)
    }

    /// Declares an activation that is laid out like `template`, which has the same rank.
    pub fn activation_like(&mut self, storage: Storage, shape: &[usize], template: &View) -> Result<View> {
        let order = template.layout.order();
        let padded = storage.is_float() && order.len() > 1 && self.has_aligned_rows(&template.permute(&order));
        self.activation(storage, shape, &order, padded)
    }

    /// Declares a constant of the graph as a weight, in its original layout.
    pub fn constant(&mut self, source: ValueId, tensor: &Tensor) -> Result<View> {
        let original = Storage::of_constant(tensor)?;
        let may_narrow = original == Storage::F32 && tensor.len() > SMALL_CONSTANT;
        let storage = if may_narrow { self.config.storage } else { original };
        if let Some(view) = self.plan.constants.get(&(source, storage)) {
            return Ok(view.clone());
        }
        let weight = Weight { dtype: tensor.dtype(), ..Weight::new(source, storage, tensor.len(), Vec::new()) };
        let view = self.weight(weight, Layout::dense(tensor.shape()))?;
        self.plan.constants.insert((source, storage), view.clone());
        Ok(view)
    }

    pub fn weight(&mut self, weight: Weight, layout: Layout) -> Result<View> {
        let storage = weight.storage;
        self.checked_bytes(storage, &layout)?;
        Ok(self.plan.add_buffer(BufferSource::Weight(Arc::new(weight)), storage, layout))
    }

    /// Declares a tensor that belongs to this plan alone, and is uploaded with every run.
    pub fn literal(&mut self, tensor: Tensor) -> Result<View> {
        let view = self.reserve(Region::Upload, Storage::of(tensor.dtype())?, Layout::dense(tensor.shape()))?;
        self.plan.literals.push((tensor, view.clone()));
        Ok(view)
    }

    pub fn emit(&mut self, kernel: Kernel, result: View, inputs: Vec<Option<View>>) -> Result<()> {
        let mut error_word = None;
        if can_report_error(&kernel, &inputs) {
            error_word = Some(self.reserve(Region::Download, Storage::I32, Layout::dense(&[]))?);
            self.plan.fallible_steps += 1;
        }
        self.plan.add_step(Step { label: self.label.clone(), kernel, result, inputs, error_word, barrier: false });
        Ok(())
    }

    /// Emits a kernel whose operands are `views`, the result first.
    pub fn emit_strided(&mut self, kernel: Kernel, mut views: Vec<View>) -> Result<()> {
        let result = views.remove(0);
        self.emit(kernel, result, views.into_iter().map(Some).collect_small())
    }

    /// The storage for a float computed from `inputs`. Where the node allows f16, values become f16 only downstream of
    /// a matmul or a large table, so that masks, positions and coordinates keep their range.
    pub fn float_storage<'v>(&self, inputs: impl IntoIterator<Item = &'v View>) -> Storage {
        let has_16_bit_input = inputs.into_iter().any(|input| matches!(input.storage, Storage::F16 | Storage::BF16));
        if has_16_bit_input { self.config.storage } else { Storage::F32 }
    }

    /// A row-major layout with each row padded to whole vectors.
    pub fn padded_rows(&self, shape: &[usize]) -> Layout {
        self.padded(shape, &(0..shape.len()).collect::<Vec<_>>())
    }

    /// Returns whether the last axis of `view` is contiguous, and every row starts on a vector's boundary.
    pub fn has_aligned_rows(&self, view: &View) -> bool {
        let is_aligned = |position: usize| position.is_multiple_of(self.config.vector_width);
        let mut axes = view.layout.axes().rev();
        axes.next().is_some_and(|(size, stride)| size == 1 || stride == 1)
            && axes.all(|(size, stride)| size == 1 || is_aligned(stride))
            && is_aligned(view.layout.offset)
    }

    pub fn max_buffer_bytes(&self) -> usize {
        self.config.buffer_bytes.min(ADDRESSABLE_BYTES)
    }

    /// A layout with its axes nested in `order`, and its innermost rows padded to whole vectors.
    pub fn padded(&self, shape: &[usize], order: &[usize]) -> Layout {
        let mut rounded = shape.to_vec();
        if let Some(&innermost) = order.last() {
            rounded[innermost] = shape[innermost].next_multiple_of(self.config.vector_width);
        }
        Layout { shape: shape.to_vec(), ..Layout::dense_in(&rounded, order) }
    }

    /// The size of a buffer for `layout`. Fails if the device cannot allocate that much at once.
    fn checked_bytes(&self, storage: Storage, layout: &Layout) -> Result<usize> {
        let bytes = layout.span().saturating_mul(storage.size());
        let limit = self.max_buffer_bytes();
        let shape = Dims(&layout.shape);
        ensure!(
            bytes <= limit,
            OutOfMemory,
            "a tensor of shape {shape} takes {bytes} bytes; the device's limit is {limit}"
        );
        Ok(bytes)
    }
}

/// Returns whether a request's data can be wrong in a way that only the kernel sees.
fn can_report_error(kernel: &Kernel, inputs: &[Option<View>]) -> bool {
    match kernel {
        Kernel::Gather | Kernel::GatherQuantized(_) => true,
        // The sequence lengths are a recurrent kernel's only integer input.
        Kernel::Recurrent(_) => inputs.iter().flatten().any(|input| !input.storage.is_float()),
        Kernel::Elementwise(expression) => expression.can_fail(),
        _ => false,
    }
}
