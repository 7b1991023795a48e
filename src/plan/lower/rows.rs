//! Operators that work along some axes: reductions, cumulative sums, softmax and the norms.

use super::channel_blocks::are_spatial_axes;
use crate::collections::CollectSmall;
use crate::error::Result;
use crate::graph::Reduction;
use crate::plan::axes::{coalesce, too_many_axes};
use crate::plan::node_builder::NodeBuilder;
use crate::plan::{Kernel, Storage, View};
use crate::tensor::{DType, Layout};

/// The number of axes, besides the row itself, that a row kernel takes.
const OUTER_RANK: usize = 3;

/// A reduction over several axes with this many elements takes two steps. In one step, too few threads would share the
/// reads.
const TWO_STEP_LENGTH: usize = 1024;

impl NodeBuilder<'_> {
    /// Reduced axes are kept, with size 1.
    pub(super) fn reduce(&mut self, x: &View, kind: Reduction, dtype: DType, axes: &[usize]) -> Result<View> {
        let kernel = Kernel::Reduce(kind, dtype);
        let reduced: Vec<_> =
            x.layout.order().into_iter().filter(|axis| axes.contains(axis) && x.shape()[*axis] > 1).collect_small();
        // For these kinds, reducing twice gives the right result, and both steps share one pipeline.
        let can_split = x.storage.is_float() && matches!(kind, Reduction::Mean | Reduction::Min | Reduction::Max);
        let x = match reduced[..] {
            [outermost, _, ..]
                if can_split && reduced.iter().map(|&axis| x.shape()[axis]).product::<usize>() >= TWO_STEP_LENGTH =>
            {
                self.emit_row_kernel(kernel.clone(), &[outermost], &[Some(x)])?
            }
            _ => x.clone(),
        };
        self.emit_row_kernel(kernel, axes, &[Some(&x)])
    }

    /// The `parameters` are the scale and the bias.
    pub(super) fn normalize(
        &mut self,
        x: &View,
        parameters @ [scale, bias]: [Option<&View>; 2],
        axes: &[usize],
        epsilon: f32,
        center: bool,
        is_non_affine: bool,
    ) -> Result<View> {
        let shape = x.shape();
        // The size of a parameter along one of the axes of `x`.
        let size_along = |parameter: &View, axis: usize| {
            (axis + parameter.layout.rank()).checked_sub(shape.len()).map_or(1, |axis| parameter.shape()[axis])
        };
        let is_by_channel =
            |parameter: &&View| parameter.layout.len() == shape[1] && size_along(parameter, 1) == shape[1];
        if center
            && are_spatial_axes(axes, shape.len())
            && let Some(rows) = self.pixel_rows(x)
            && parameters.iter().flatten().all(is_by_channel)
        {
            return self.group_norm(rows, 1, parameters, epsilon, shape);
        }

        let scale_is_weight = scale.is_some_and(|scale| {
            self.plan.weight_of(scale).is_some_and(|weight| weight.len == scale.layout.len())
                && axes.iter().all(|&axis| size_along(scale, axis) == shape[axis])
        });
        let kernel = Kernel::Normalize { epsilon, center, scale_is_weight, is_non_affine };
        self.emit_row_kernel(kernel, axes, &[Some(x), scale, bias])
    }

    /// Emits `kernel` along `axes` of the first input, to whose shape the others broadcast. Reduced axes are kept, with
    /// size 1.
    pub(super) fn emit_row_kernel(&mut self, kernel: Kernel, axes: &[usize], inputs: &[Option<&View>]) -> Result<View> {
        let present: Vec<_> = inputs.iter().flatten().collect_small();
        let shape = present[0].shape();
        let mut views = Vec::new();
        for view in &present {
            let view = self.in_device_memory(view)?;
            views.push(self.broadcast(&view, shape)?);
        }
        let (row_axes, outer_axes): (Vec<_>, Vec<_>) =
            views[0].layout.order().into_iter().partition(|axis| axes.contains(axis));
        let (reduces, storage) = match kernel {
            Kernel::ArgExtreme { .. } => (true, Storage::I32),
            Kernel::Reduce(Reduction::Sum | Reduction::Product, dtype) => (true, Storage::of(dtype)?.writable()),
            Kernel::Reduce(..) => (true, self.storage_for_copies(&[&views[0]])),
            Kernel::CumSum { dtype, .. } => (false, Storage::of(dtype)?.writable()),
            Kernel::Normalize { .. } => (false, self.config.storage),
            _ => (false, self.float_storage(&views[..1])),
        };
        let result_size = |(axis, &size): (usize, &usize)| if reduces && axes.contains(&axis) { 1 } else { size };
        let result_shape: Vec<_> = shape.iter().enumerate().map(result_size).collect_small();

        // The operands are used as they are if their strides allow. Otherwise they are copied so that the row is
        // contiguous.
        let mut result = self.activation_like(storage, &result_shape, &views[0])?;
        let mut operands = as_rows(&result, &views, &outer_axes, &row_axes);
        if operands.is_none() {
            let order = [&outer_axes[..], &row_axes].concat();
            for view in &mut views {
                *view = self.relayout(view, Layout::dense_in(shape, &order), view.storage.writable())?;
            }
            result = self.activation(storage, &result_shape, &order, false)?;
            operands = as_rows(&result, &views, &outer_axes, &row_axes);
        }
        let mut operands = operands.ok_or_else(too_many_axes)?;
        let mut written = operands.remove(0);
        if reduces {
            written.layout.shape[OUTER_RANK] = 1;
        }
        let mut operands = operands.into_iter();
        self.emit(kernel, written, inputs.iter().map(|input| input.and_then(|_| operands.next())).collect_small())?;
        Ok(result)
    }
}

/// Returns the result and the inputs as `[a, b, c, row]`, if their strides allow.
fn as_rows(result: &View, inputs: &[View], outer_axes: &[usize], row_axes: &[usize]) -> Option<Vec<View>> {
    let result = result.with(result.layout.broadcast(inputs[0].shape())?);
    let views: Vec<_> = [&result].into_iter().chain(inputs).collect_small();
    let outer = coalesce(&views, outer_axes);
    let inner = coalesce(&views, row_axes);
    let missing = OUTER_RANK.checked_sub(outer[0].layout.rank()).filter(|_| inner[0].layout.rank() <= 1)?;
    let join = |(outer, inner): (View, View)| {
        let (row_size, row_stride) = inner.layout.axes().next().unwrap_or((1, 1));
        let shape = [&[1; OUTER_RANK][..missing], &outer.layout.shape, &[row_size]].concat();
        let strides = [&[0; OUTER_RANK][..missing], &outer.layout.strides, &[row_stride]].concat();
        outer.with(Layout { shape, strides, offset: outer.layout.offset })
    };
    Some(outer.into_iter().zip(inner).map(join).collect_small())
}
