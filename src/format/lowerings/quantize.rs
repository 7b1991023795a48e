//! Quantised weights and activations.

use crate::collections::CollectSmall;
use crate::error::{Result, error};
use crate::format::builder::Builder;
use crate::graph::{Op, Quantization, Unary, ValueId};
use crate::tensor::{CodeLayout, DType};

impl Builder<'_> {
    /// The sizes of `x`, if all are known.
    pub fn known_sizes(&self, x: ValueId) -> Option<Vec<usize>> {
        self.dims(x)?.iter().map(|dim| dim.size()).collect_small()
    }

    /// The weights `(codes - zeros) * scales`, which stay quantised where a kernel can read them so.
    pub fn dequantize(
        &self,
        codes: ValueId,
        scales: ValueId,
        zeros: Option<ValueId>,
        layout: CodeLayout,
    ) -> Result<ValueId> {
        let zeros = zeros.map(|zeros| self.cast(zeros, DType::F32)).transpose()?;
        self.apply_optional(Op::Dequantize(layout), &[Some(codes), Some(scales), zeros])
    }

    /// Like [`Self::dequantize`], where `count` scales each serve an equal share of the channels along `channel_axis`.
    pub fn dequantize_channels(
        &self,
        codes: ValueId,
        scales: ValueId,
        zeros: Option<ValueId>,
        channel_axis: usize,
        count: usize,
    ) -> Result<ValueId> {
        let sizes =
            self.known_sizes(codes).ok_or_else(|| error!(Unsupported, "quantised weights need a fixed shape"))?;
        let share = |(axis, size): (usize, usize)| if axis == channel_axis { size / count.max(1) } else { size }.max(1);
        let block = sizes.into_iter().enumerate().map(share).collect_small();
        self.dequantize(codes, scales, zeros, CodeLayout { block, channel_axis, has_nibbles: false })
    }

    pub fn quantize(&self, quantization: Quantization, x: ValueId) -> Result<ValueId> {
        self.unary(Unary::Quantize(quantization), x)
    }
}
