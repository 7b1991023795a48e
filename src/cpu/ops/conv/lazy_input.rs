//! Lets a pointwise convolution compute its own input, a band of pixels at a time, where that input is a concatenation
//! of channels or an elementwise result such as a squeeze-and-excite product. The input then never exists in full.

use super::fused::compute_from;
use super::layer::{ConvLayer, pixels_by_group};
use crate::cpu::context::OpContext;
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::chain::Chain;
use crate::cpu::ops::gemm::{Lhs, RowReader};
use crate::cpu::ops::matrix::MatrixBatch;
use crate::cpu::ops::movement::concat;
use crate::cpu::ops::sliding_window::channels_last;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::Op;
use crate::tensor::Layout;

/// Returns true if `reader` may compute the output of `op`, of which it is the only reader.
pub fn can_compute_input(reader: &Op, op: &Op) -> bool {
    matches!(reader, Op::Conv { groups: 1, .. }) && matches!(op, Op::Concat { axis: 1 } | Op::Unary(_) | Op::Binary(_))
}

/// The input of `layer` is a placeholder for the output of `chain`.
pub fn conv_of_chain(chain: &Chain, layer: ConvLayer) -> Result<CpuValue> {
    let is_channels_last = chain.layout.permute(&Layout::channels_last(chain.layout.rank())).is_dense();
    if is_channels_last && layer.takes_lazy_input()? {
        return layer.with_epilogue(&|epilogue| layer.multiply(chain, epilogue));
    }
    compute_from(chain.compute(layer.call.cx)?, &[layer])
}

/// The input of `layer` is a placeholder for the inputs of `call`, concatenated along their channels.
pub fn conv_of_concat(call: &OpCall, layer: ConvLayer) -> Result<CpuValue> {
    if !layer.takes_lazy_input()? {
        return compute_from(concat(call, 1)?, &[layer]);
    }
    let mut parts = Concatenation(Vec::new());
    for part in call.inputs.iter().flatten().filter(|part| part.len() > 0) {
        parts.0.push(pixels_by_group(call, &channels_last(call.cx, part)?, 1)?);
    }
    layer.with_epilogue(&|epilogue| layer.multiply(&parts, epilogue))
}

/// Matrices of the shape `[1, pixels, channels]`, side by side.
struct Concatenation(Vec<CpuValue>);

impl Lhs<f32> for Concatenation {
    fn row_reader<'a>(&'a self, _: OpContext<'a>) -> Result<RowReader<'a, f32>> {
        Ok(Box::new(|_, rows, out| {
            let width = out.len() / rows.len();
            let mut column = 0;
            for part in &self.0 {
                let band = MatrixBatch::new(part)?.get(0).slice(0, rows.clone());
                band.copy_to(&mut out[column..], width);
                column += band.shape[1];
            }
            Ok(())
        }))
    }
}
