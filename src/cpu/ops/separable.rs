//! A depthwise convolution together with the layers around it, so that the images between them never exist in full.
//!
//! Those are the largest of a mobile network, and writing and reading them can take longer than computing them.

use super::conv::{Layer, weights};
use super::depthwise;
use super::image::span;
use super::left::Left;
use super::product::Deferred;
use crate::cpu::value::Value;
use crate::error::{Result, error};
use crate::graph::Op;

/// Elements of an image for each thread that stay in a second-level cache anyway, and of weights that leave it room.
const CACHED: usize = 128 << 10;
const SMALL_WEIGHTS: usize = 32 << 10;
/// Pixels in a line that make a product worth starting.
const NARROWEST: usize = 24;
/// A thread computes again some lines of its neighbour's. Its own must fill so many windows.
const FEWEST_WINDOWS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Dense,
    Grouped,
    Other,
}

/// Whether these operators, each of which alone reads the one before, may be one block.
pub fn is_block<'a>(ops: impl Iterator<Item = &'a Op> + Clone) -> bool {
    let kind = |op: &Op| match op {
        Op::Conv { groups: 1, .. } => Kind::Dense,
        Op::Conv { .. } => Kind::Grouped,
        _ => Kind::Other,
    };
    let blocks: [&[Kind]; 3] =
        [&[Kind::Dense, Kind::Grouped], &[Kind::Grouped, Kind::Dense], &[Kind::Dense, Kind::Grouped, Kind::Dense]];
    blocks.iter().any(|block| ops.clone().map(kind).eq(block.iter().copied()))
}

/// The last output of a block of f32 layers, of which only the last may have a residual. Of the first input of each
/// but the first, only the shape is read.
pub fn compute(layers: &[Layer]) -> Result<Value> {
    for cut in 1..layers.len() {
        if !joins(&layers[cut - 1], &layers[cut])? {
            let mut inputs = layers[cut].call.inputs.to_vec();
            let mut rest = layers[cut..].to_vec();
            inputs[0] = Some(compute(&layers[..cut])?);
            rest[0].call.inputs = &inputs;
            return compute(&rest);
        }
    }
    match layers {
        [] => Err(error!(Internal, "a block has no layers")),
        [layer] => layer.compute(),
        [first, rest @ ..] if first.is_depthwise() => finish(None, first, rest.first()),
        [first, second, rest @ ..] => first.with_epilogue(|epilogue| {
            let product = first.product()?;
            let right = &weights(&first.call, 1)?;
            first.with_windows(|left| finish(Some(&Deferred { product, left, right, epilogue }), second, rest.first()))
        }),
    }
}

fn finish(source: Option<&dyn Left<f32>>, depthwise: &Layer, pointwise: Option<&Layer>) -> Result<Value> {
    depthwise::with(depthwise, source, |pixels| match pointwise {
        Some(layer) => layer.with_epilogue(|epilogue| layer.multiply(pixels, epilogue)),
        None => pixels.compute(depthwise),
    })
}

/// Whether `reader` should compute the output of `layer` as it needs it.
fn joins(layer: &Layer, reader: &Layer) -> Result<bool> {
    let cx = layer.call.cx;
    if layer.is_depthwise() {
        // Threads that shared a band by its columns would each compute it.
        return Ok(reader.is_pointwise() && reader.product()?.tiling(cx).span.is_none());
    }
    let &[images, channels, height, width] = &layer.layout.shape[..] else { return Ok(false) };
    let is_cheap = layer.call.packed.is_constant(1) && layer.call.input(1)?.len() <= SMALL_WEIGHTS;
    let is_large = layer.layout.len() / cx.threads() > CACHED && width >= NARROWEST;
    let is_tall = images * height / cx.threads() / FEWEST_WINDOWS >= span(&reader.slides[1]);
    let fits = reader.is_depthwise() && reader.layout.shape[1] == channels && !layer.is_winograd();
    Ok(fits && is_cheap && is_large && is_tall)
}
