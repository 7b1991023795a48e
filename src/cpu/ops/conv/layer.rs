//! One call of a convolution with its geometry resolved, and the operands of that convolution as matrices.

use super::im2col::Im2col;
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::fusion::{EpilogueKernel, KernelOutput, with_epilogue};
use crate::cpu::ops::gemm::{GemmShape, Lhs, Rhs};
use crate::cpu::ops::matrix::{GemmElement, MatrixBatch};
use crate::cpu::ops::sliding_window::{WindowedImage, channels_last, window_axes};
use crate::cpu::value::CpuValue;
use crate::error::{Result, bail};
use crate::graph::{Op, Unary, Window, WindowAxis};
use crate::tensor::{DType, Layout, WeightRole};

type Im2colKernel<'a, T> = &'a dyn Fn(&dyn Lhs<T>) -> Result<CpuValue>;

#[derive(Clone)]
pub struct ConvLayer<'a> {
    pub call: OpCall<'a>,
    pub window: &'a Window,
    pub window_axes: [WindowAxis; 3],
    pub groups: usize,
    pub activation: Option<Unary>,
    /// The channels-last layout of the output, before a residual has broadcast it.
    pub layout: Layout,
}

impl<'a> ConvLayer<'a> {
    pub fn new(op: &'a Op, call: OpCall<'a>) -> Result<Self> {
        let &Op::Conv { ref window, groups, activation } = op else { bail!(Internal, "{} is no Conv", op.name()) };
        let x = call.input(0)?;
        let weight = call.input(1)?;
        let spatial_rank = x.rank() - 2;
        let slide = |axis: usize| window.slide(axis, x.shape()[axis + 2], weight.shape()[axis + 2], false);
        let window_axes = window_axes(spatial_rank, &slide)?;
        let mut shape = vec![x.shape()[0], weight.shape()[0]];
        shape.extend(window_axes[3 - spatial_rank..].iter().map(|along| along.output));
        let layout = Layout::dense_in(&shape, &Layout::channels_last(shape.len()));
        Ok(Self { call, window, window_axes, groups, activation, layout })
    }

    pub fn is_depthwise(&self) -> bool {
        self.call.optional(1).is_some_and(|weight| is_depthwise(weight, self.groups))
    }

    pub fn is_pointwise(&self) -> bool {
        self.window_axes.iter().all(|along| (along.kernel, along.stride, along.before, along.after) == (1, 1, 0, 0))
    }

    /// Returns true if the layer should compute its input a band of pixels at a time. Threads that split a band by its
    /// columns would each compute the whole band.
    pub fn takes_lazy_input(&self) -> Result<bool> {
        Ok(self.is_pointwise() && self.gemm_shape()?.partition(self.call.cx).span.is_none())
    }

    /// Returns the shape of the GEMM, in which M counts output pixels, K taps times channels, and N filters.
    pub fn gemm_shape(&self) -> Result<GemmShape> {
        let filters = self.layout.shape[1];
        let m = self.layout.len() / filters;
        let k = self.call.input(1)?.shape()[1..].iter().product();
        Ok(GemmShape { batches: 1, groups: self.groups, m, k, n: filters / self.groups })
    }

    pub fn with_epilogue<T: GemmElement>(&self, kernel: EpilogueKernel<T>) -> Result<CpuValue> {
        let shape = &self.layout.shape;
        let order = &Layout::channels_last(self.layout.rank());
        let output = KernelOutput { shape, order, columns: shape[1], takes_residual: !self.is_depthwise() };
        with_epilogue(&self.call, &output, self.activation, kernel)
    }

    /// Calls `kernel` with the im2col matrix of the input. For a pointwise convolution that is the input itself.
    pub fn with_im2col<T: GemmElement>(&self, kernel: Im2colKernel<T>) -> Result<CpuValue> {
        self.with_im2col_of(self.call.input(0)?, &[T::default()], kernel)
    }

    /// Like [`Self::with_im2col`], for the image `x`. See [`Im2col::paddings`].
    pub fn with_im2col_of<T: GemmElement>(
        &self,
        x: &CpuValue,
        paddings: &[T],
        kernel: Im2colKernel<T>,
    ) -> Result<CpuValue> {
        let x = channels_last(self.call.cx, x)?;
        if self.is_pointwise() {
            return kernel(&MatrixBatch::new(&pixels_by_group(&self.call, &x, self.groups)?)?);
        }
        let image = WindowedImage::new(&x, self.window_axes)?;
        kernel(&Im2col { image, groups: self.groups, rows: self.gemm_shape()?.m, paddings })
    }

    /// Multiplies an im2col matrix by the weights.
    pub fn multiply<T: GemmElement>(&self, im2col: &dyn Lhs<T>, epilogue: &Epilogue<T>) -> Result<CpuValue> {
        let weights = gemm_weights(&self.call, self.groups)?;
        let out = self.gemm_shape()?.run(self.call.cx, im2col, &weights, epilogue)?;
        Ok(CpuValue::new(out, self.layout.clone()))
    }
}

/// Returns true if each of several groups has one input channel, and the depthwise kernel takes the type.
pub fn is_depthwise(weight: &CpuValue, groups: usize) -> bool {
    weight.dtype == DType::F32 && groups > 1 && weight.shape()[1] == 1
}

/// Returns the weights as `[groups, taps * channels, filters]`, with channels and filters counted within a group.
pub fn gemm_weights(call: &OpCall, groups: usize) -> Result<Rhs> {
    if let Some(weights) = call.input(1)?.quantized_weights(WeightRole::Rows).filter(|_| groups == 1) {
        return Ok(Rhs::Quantized { matrix: weights.clone(), first_row: 0 });
    }
    call.weight_cache.weights(call.cx, 1, 0, &|| {
        let matrices = weights_by_group(call, groups)?.permute(&[0, 2, 1]);
        if matrices.dtype == DType::F32 { Ok(matrices) } else { matrices.dense(call.cx) }
    })
}

/// Returns the weights as `[groups, axis 0 within a group, taps * axis 1]`.
pub fn weights_by_group(call: &OpCall, groups: usize) -> Result<CpuValue> {
    let weight = call.input(1)?;
    let shape = [groups, weight.shape()[0] / groups, weight.shape()[1..].iter().product()];
    weight.permute(&Layout::channels_last(weight.rank())).reshape(call.cx, &shape)
}

/// Returns the image `x` as `[groups, pixels, channels of a group]`.
pub fn pixels_by_group(call: &OpCall, x: &CpuValue, groups: usize) -> Result<CpuValue> {
    let pixels = x.shape()[0] * x.shape()[2..].iter().product::<usize>();
    let shape = [pixels, groups, x.shape()[1] / groups];
    Ok(x.permute(&Layout::channels_last(x.rank())).reshape(call.cx, &shape)?.permute(&[1, 0, 2]))
}
