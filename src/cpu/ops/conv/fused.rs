//! Fuses a depthwise convolution with the convolutions around it (a depthwise-separable or inverted residual block).
//!
//! The images between those layers then never exist in full. They are the largest of a mobile network, and writing and
//! reading them can take longer than computing them.

use super::layer::{ConvLayer, gemm_weights};
use super::{depthwise, dispatch};
use crate::cpu::ops::gemm::{LazyGemm, Lhs};
use crate::cpu::ops::sliding_window::dilated_size;
use crate::cpu::value::CpuValue;
use crate::error::{Result, error};
use crate::graph::Op;

/// An image of up to this many elements for each thread stays in the L2 cache without fusion.
const L2_IMAGE_ELEMENTS: usize = 128 << 10;
/// Larger weights would push the fused layers' lines out of the L2 cache.
const MAX_FUSED_WEIGHTS: usize = 32 << 10;
/// A line needs this many pixels to be worth a GEMM of its own.
const MIN_LINE_PIXELS: usize = 24;
/// A thread recomputes some of its neighbour's lines, so its own lines must fill at least this many windows.
const MIN_WINDOWS_PER_THREAD: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum ConvKind {
    Dense,
    Grouped,
    Other,
}

/// Returns true if these operators, each of which is the only reader of the one before, may be fused.
pub fn is_fusable<'a>(ops: impl Iterator<Item = &'a Op>) -> bool {
    let kind = |op: &Op| match op {
        Op::Conv { groups: 1, .. } => ConvKind::Dense,
        Op::Conv { .. } => ConvKind::Grouped,
        _ => ConvKind::Other,
    };
    let mut kinds = ops.map(kind);
    use ConvKind::{Dense, Grouped};
    matches!(
        [kinds.next(), kinds.next(), kinds.next(), kinds.next()],
        [Some(Dense), Some(Grouped), None | Some(Dense), None] | [Some(Grouped), Some(Dense), None, None]
    )
}

/// Computes the last output of a block of f32 layers. Only the last layer may have a residual. The image input of each
/// layer but the first is a placeholder, of which only the shape is read.
pub fn compute_fused(layers: &[ConvLayer]) -> Result<CpuValue> {
    for cut in 1..layers.len() {
        if !should_fuse(&layers[cut - 1], &layers[cut])? {
            return compute_from(compute_fused(&layers[..cut])?, &layers[cut..]);
        }
    }
    match layers {
        [] => Err(error!(Internal, "a block has no layers")),
        [layer] => dispatch::compute(layer),
        [first, rest @ ..] if first.is_depthwise() => compute_from_depthwise(None, first, rest.first()),
        [first, second, rest @ ..] => first.with_epilogue(&|epilogue| {
            let shape = first.gemm_shape()?;
            let rhs = &gemm_weights(&first.call, 1)?;
            first.with_im2col(&|lhs| {
                compute_from_depthwise(Some(&LazyGemm { shape, lhs, rhs, epilogue }), second, rest.first())
            })
        }),
    }
}

/// Computes a block whose first layer has a placeholder for `input`.
pub fn compute_from(input: CpuValue, layers: &[ConvLayer]) -> Result<CpuValue> {
    let mut inputs = layers[0].call.inputs.to_vec();
    let mut layers = layers.to_vec();
    inputs[0] = Some(input);
    layers[0].call.inputs = &inputs;
    compute_fused(&layers)
}

fn compute_from_depthwise(
    source: Option<&dyn Lhs<f32>>,
    depthwise: &ConvLayer,
    pointwise: Option<&ConvLayer>,
) -> Result<CpuValue> {
    depthwise::with_output(depthwise, source, &|pixels| match pointwise {
        Some(layer) => layer.with_epilogue(&|epilogue| layer.multiply(pixels, epilogue)),
        None => pixels.compute(depthwise),
    })
}

/// Returns true if `reader` should compute the output of `layer` on demand.
fn should_fuse(layer: &ConvLayer, reader: &ConvLayer) -> Result<bool> {
    let cx = layer.call.cx;
    if layer.is_depthwise() {
        return reader.takes_lazy_input();
    }
    let &[images, channels, height, width] = &layer.layout.shape[..] else { return Ok(false) };
    let is_cheap = layer.call.weight_cache.is_constant(1) && layer.call.input(1)?.len() <= MAX_FUSED_WEIGHTS;
    let is_large = layer.layout.len() / cx.threads() > L2_IMAGE_ELEMENTS && width >= MIN_LINE_PIXELS;
    let is_tall = images * height / cx.threads() / MIN_WINDOWS_PER_THREAD >= dilated_size(&reader.window_axes[1]);
    let fits = reader.is_depthwise() && reader.layout.shape[1] == channels && dispatch::winograd_side(layer).is_none();
    Ok(fits && is_cheap && is_large && is_tall)
}
