//! Chooses the algorithm for a convolution: the depthwise kernel, Winograd, or im2col with GEMM.

use super::layer::{ConvLayer, gemm_weights, is_depthwise};
use super::{depthwise, winograd};
use crate::collections::CollectSmall;
use crate::cpu::codes::zero_code;
use crate::cpu::ops::call::OpCall;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::gemm::{IntegerGemm, integer_weights};
use crate::cpu::ops::matrix::{GemmElement, with_gemm_element};
use crate::cpu::ops::weight_cache::WeightCache;
use crate::cpu::value::CpuValue;
use crate::error::Result;
use crate::graph::Window;
use crate::tensor::WeightRole;

pub fn compute(layer: &ConvLayer) -> Result<CpuValue> {
    let weights = integer_weights(layer.call.input(1)?, WeightRole::Rows);
    if let (Some((codes, samples)), Some(weights)) = (layer.call.input(0)?.codes(), weights) {
        let m = layer.gemm_shape()?.m;
        let paddings: Vec<_> = samples.iter().copied().map(zero_code).collect_small();
        return layer.with_epilogue(&|epilogue| {
            layer.with_im2col_of(&codes, &paddings, &|lhs| {
                IntegerGemm { m, lhs, samples, weights, epilogue }.run(layer.call.cx, layer.layout.clone())
            })
        });
    }
    if layer.is_depthwise() {
        return depthwise::with_output(layer, None, &|depthwise| depthwise.compute(layer));
    }
    if let Some(side) = winograd_side(layer) {
        return layer.with_epilogue(
            &|epilogue| match winograd::conv(&layer.call, side, layer.window_axes, epilogue)? {
                Some(out) => Ok(CpuValue::new(out, layer.layout.clone())),
                None => {
                    // An empty cache prevents the node from keeping a second form of its weights.
                    let call = OpCall { weight_cache: &WeightCache::default(), ..layer.call };
                    by_im2col(&ConvLayer { call, ..layer.clone() }, epilogue)
                }
            },
        );
    }
    with_gemm_element!(layer.call.input(0)?.dtype, T => {
        layer.with_epilogue::<T>(&|epilogue| by_im2col(layer, epilogue))
    })
}

fn by_im2col<T: GemmElement>(layer: &ConvLayer, epilogue: &Epilogue<T>) -> Result<CpuValue> {
    layer.with_im2col(&|im2col| layer.multiply(im2col, epilogue))
}

/// Returns the side of a tile of points, if the layer uses Winograd's algorithm.
pub fn winograd_side(layer: &ConvLayer) -> Option<usize> {
    let weight = layer.call.optional(1).filter(|_| layer.call.weight_cache.is_constant(1))?;
    winograd::tile_side(weight, layer.window, layer.groups)
}

/// Packs the weights in the form that [`compute`] will need.
pub fn pack(call: &OpCall, window: &Window, groups: usize) -> Result<()> {
    let weight = call.input(1)?;
    if is_depthwise(weight, groups) {
        depthwise::filters(call).map(drop)
    } else if let Some(side) = winograd::tile_side(weight, window, groups) {
        winograd::weights(call, side).map(drop)
    } else {
        gemm_weights(call, groups).map(drop)
    }
}

/// Returns roughly the most memory that [`pack`] takes. The weights are rearranged before they are packed.
pub fn packing_bytes(weight: &CpuValue, window: &Window, groups: usize) -> usize {
    let copies = winograd::tile_side(weight, window, groups).map_or(2, |side| (2 * side * side).div_ceil(9));
    copies * weight.len() * weight.dtype.size()
}
