//! Operators that work along some axes: reductions, running sums, softmax and the norms.

use crate::error::Result;
use crate::graph::Reduction;
use crate::plan::builder::{Builder, coalesce, too_many_axes};
use crate::plan::{Kernel, Storage, View};
use crate::tensor::{DType, Layout};

/// How many axes may count the rows.
const ROW_AXES: usize = 3;

/// A reduction this long over an image is done a side at a time. In one step, few threads would each have much to read.
const LONG: usize = 1024;

impl Builder {
    /// Reduced axes stay, with size 1.
    pub(super) fn reduce(&mut self, x: &View, kind: Reduction, dtype: DType, axes: &[usize]) -> Result<View> {
        let kernel = Kernel::Reduce(kind, dtype);
        let long: Vec<_> =
            x.layout.order().into_iter().filter(|axis| axes.contains(axis) && x.shape()[*axis] > 1).collect();
        // A mean of means is the mean, and with these the second step takes the pipeline of the first.
        let splits = x.storage.is_float() && matches!(kind, Reduction::Mean | Reduction::Min | Reduction::Max);
        let x = match long[..] {
            [outermost, _, ..] if splits && long.iter().map(|&axis| x.shape()[axis]).product::<usize>() >= LONG => {
                self.along(kernel.clone(), &[outermost], &[Some(x)])?
            }
            _ => x.clone(),
        };
        self.along(kernel, axes, &[Some(&x)])
    }

    /// Runs `kernel` along `axes` of the first input. The others broadcast to it. Reduced axes stay, with size 1.
    pub(super) fn along(&mut self, kernel: Kernel, axes: &[usize], inputs: &[Option<&View>]) -> Result<View> {
        let present: Vec<_> = inputs.iter().flatten().collect();
        let shape = present[0].shape();
        let mut views = Vec::new();
        for view in &present {
            let view = self.resident(view)?;
            views.push(self.spread(&view, shape)?);
        }
        let (along, across): (Vec<_>, Vec<_>) =
            views[0].layout.order().into_iter().partition(|axis| axes.contains(axis));
        let (reduces, storage) = match kernel {
            Kernel::ArgExtreme { .. } => (true, Storage::I32),
            Kernel::Reduce(Reduction::Sum | Reduction::Product, dtype) => (true, Storage::of(dtype)?.writable()),
            Kernel::Reduce(..) => (true, self.storage_for_copies(&[&views[0]])),
            Kernel::RunningSum { dtype, .. } => (false, Storage::of(dtype)?.writable()),
            Kernel::Normalize { .. } => (false, self.capabilities.storage),
            _ => (false, self.float_storage(&views[..1])),
        };
        let result_size = |(axis, &size): (usize, &usize)| if reduces && axes.contains(&axis) { 1 } else { size };
        let result_shape: Vec<_> = shape.iter().enumerate().map(result_size).collect();

        // In place if the strides allow, else after copying the axes together.
        let mut result = self.activation_like(storage, &result_shape, &views[0])?;
        let mut operands = as_rows(&result, &views, &across, &along);
        if operands.is_none() {
            let order = [&across[..], &along].concat();
            for view in &mut views {
                *view = self.arrange(view, Layout::dense_in(shape, &order), view.storage.writable())?;
            }
            result = self.activation(storage, &result_shape, &order, false)?;
            operands = as_rows(&result, &views, &across, &along);
        }
        let mut operands = operands.ok_or_else(too_many_axes)?;
        let mut written = operands.remove(0);
        if reduces {
            written.layout.shape[ROW_AXES] = 1;
        }
        let mut operands = operands.into_iter();
        self.emit(kernel, written, inputs.iter().map(|input| input.and_then(|_| operands.next())).collect())?;
        Ok(result)
    }
}

/// The result and the inputs as `[a, b, c, row]`, if their strides allow.
fn as_rows(result: &View, inputs: &[View], across: &[usize], along: &[usize]) -> Option<Vec<View>> {
    let result = result.with(result.layout.broadcast(inputs[0].shape())?);
    let views: Vec<_> = [&result].into_iter().chain(inputs).collect();
    let outer = coalesce(&views, across);
    let inner = coalesce(&views, along);
    let missing = ROW_AXES.checked_sub(outer[0].layout.rank()).filter(|_| inner[0].layout.rank() <= 1)?;
    let join = |(outer, inner): (View, View)| {
        let row = inner.layout.axes().next().unwrap_or((1, 1));
        let (shape, strides) = std::iter::repeat_n((1, 0), missing).chain(outer.layout.axes()).chain([row]).unzip();
        outer.with(Layout { shape, strides, offset: outer.layout.offset })
    };
    Some(outer.into_iter().zip(inner).map(join).collect())
}
