//! Infers the type, dims and channels of each input from the layers that read it. An `Input` layer need state nothing.
//!
//! A pass propagates every blob's dims, either as a number or as an input's dims plus an offset. A layer that expects
//! certain dims yields a guess about the input. For example, `Input` → `ExpandDims` → `Convolution` requires that the
//! input has 2 dims. The inputs with the most confident guesses are fixed, and the pass repeats.

use super::expression;
use super::layer::{InputSpec, spatial_axes};
use super::layers::{self, Lowering};
use super::param_file::{BlobId, LayerLine, ParamFile};
use super::params::{AUTO, SHAPE_HINTS};

/// The longest chain of inputs whose dims depend on one another. The limit keeps the work linear.
const MAX_PASSES: usize = 6;
/// The layers that only move elements, and so also work on integer indices.
const DATA_MOVEMENT: &[&str] = &[
    "Concat",
    "Crop",
    "ExpandDims",
    "Flatten",
    "Flip",
    "Noop",
    "Permute",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Tile",
];

/// The reasons to expect certain dims, from the weakest to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Confidence {
    /// The layer needs some number of dims, and most blobs are images.
    Fallback,
    /// The layer most often gets these dims.
    Usual,
    /// The `Input` layer states these dims.
    Declared,
    /// The layer accepts no other dims.
    Required,
}

/// A guess at the dims of an input.
#[derive(Clone, Copy)]
struct Guess {
    confidence: Confidence,
    dims: usize,
}

#[derive(Clone, Copy)]
enum BlobDims {
    Known(i64),
    /// The dims of `input`, plus `offset`.
    Relative {
        input: BlobId,
        offset: i64,
    },
    Unknown,
}

/// Returns a spec for every blob, by its index. Only the specs of `Input` and `MemoryData` layers are used.
pub fn infer_inputs(net: &ParamFile) -> Vec<InputSpec> {
    let mut specs = vec![InputSpec::default(); net.blobs.len()];
    for line in net.lines.iter().rev() {
        let moves_indices = DATA_MOVEMENT.contains(&line.kind) && line.tops.iter().any(|&top| specs[top].is_indices);
        let top_channels = line.tops.iter().find_map(|&top| specs[top].channels).filter(|_| keeps_shape(line));
        let data_inputs = if line.kind == "Concat" { usize::MAX } else { 1 };
        for &bottom in line.bottoms.iter().take(data_inputs) {
            let spec = &mut specs[bottom];
            spec.is_indices |= moves_indices || line.kind == "Embed";
            spec.channels = spec.channels.or(top_channels).or_else(|| channels(line));
        }
    }
    for pass in 1..=MAX_PASSES {
        let guesses = InferencePass::run(net, &specs);
        let Some(highest) = guesses.iter().flatten().map(|guess| guess.confidence).max() else { break };
        for (spec, guess) in specs.iter_mut().zip(guesses) {
            if let Some(guess) = guess {
                spec.dims = (guess.confidence == highest || pass == MAX_PASSES).then_some(guess.dims);
            }
        }
    }
    specs
}

/// Returns true if a layer's outputs always have the shape of its one input.
fn keeps_shape(line: &LayerLine) -> bool {
    let copies = matches!(line.kind, "BinaryOp" | "Noop" | "Split") && line.bottoms.len() == 1;
    copies || matches!(layers::find(line.kind), Some(Lowering::Map(_)))
}

/// The number of input channels that a convolution's weights imply.
fn channels(line: &LayerLine) -> Option<usize> {
    let int = |id, default| line.params.int(id, default).ok();
    let axes = spatial_axes(line.kind)?;
    let width = int(1, 0).filter(|_| line.kind.contains("onvolution"))?;
    let kernel = [width, int(11, width)?, int(21, width)?];
    let groups = if line.kind.contains("DepthWise") { int(7, 1)? } else { 1 };
    let mut divisors = kernel.into_iter().take(axes as usize).chain(int(0, 0));
    let channels = divisors.try_fold(int(6, 0)? * groups, i64::checked_div)?;
    usize::try_from(channels).ok().filter(|&channels| channels > 0)
}

struct InferencePass {
    dims: Vec<BlobDims>,
    /// The most confident guess for each input whose dims are not yet fixed.
    guesses: Vec<Option<Guess>>,
}

impl InferencePass {
    fn run(net: &ParamFile, specs: &[InputSpec]) -> Vec<Option<Guess>> {
        let mut pass = Self { dims: vec![BlobDims::Unknown; specs.len()], guesses: vec![None; specs.len()] };
        for line in &net.lines {
            let first_top = line.tops[0];
            let dims = match (line.kind, specs[first_top].dims) {
                ("Input", Some(dims)) => BlobDims::Known(dims as i64),
                ("Input", None) => BlobDims::Relative { input: first_top, offset: 0 },
                _ => pass.propagate(line),
            };
            for &top in &line.tops {
                pass.dims[top] = dims;
            }
            let hinted = line.params.ints(SHAPE_HINTS).ok().and_then(|hints| hints.first().copied());
            let declared = line.params.stated_dims(0).filter(|_| line.kind == "Input").or(hinted);
            pass.expect(&[first_top], Confidence::Declared, declared.unwrap_or(0));
        }
        pass.guesses
    }

    /// Records that `blobs` should have `dims`, as a guess about the inputs that they derive from.
    fn expect(&mut self, blobs: &[BlobId], confidence: Confidence, dims: i64) {
        for &blob in blobs {
            if let BlobDims::Relative { input, offset } = self.dims[blob]
                && (1..=4).contains(&dims)
                && let input_dims @ 1..=4 = dims - offset
                && self.guesses[input].is_none_or(|best| confidence > best.confidence)
            {
                self.guesses[input] = Some(Guess { confidence, dims: input_dims as usize });
            }
        }
    }

    /// Records what `line` expects of its inputs, and returns the dims of its outputs. A malformed parameter counts as
    /// absent here. The lowering reports it later.
    fn propagate(&mut self, line: &LayerLine) -> BlobDims {
        use BlobDims::{Known, Relative, Unknown};
        use Confidence::*;
        let LayerLine { kind, bottoms: all, params, .. } = line;
        let (first, others) = all.split_at(all.len().min(1));
        let own = first.first().map_or(Unknown, |&blob| self.dims[blob]);
        let int = |id, default| params.int(id, default).unwrap_or(default);
        let flag = |id| int(id, 0) != 0;
        let list = |id| params.ints(id).unwrap_or_default();
        let plus = |count: i64| match own {
            Known(dims) => Known((dims + count).max(1)),
            Relative { input, offset } => Relative { input, offset: offset + count },
            Unknown => Unknown,
        };
        // `sibling` is the most dims that any input is known to have, or 0.
        let input_dims = all.iter().map(|&blob| self.dims[blob]);
        let sibling = input_dims.clone().map(|dims| if let Known(dims) = dims { dims } else { 0 }).max().unwrap_or(0);
        let joined = input_dims.clone().find(|dims| !matches!(dims, Known(_))).unwrap_or(Known(sibling));

        let axes = spatial_axes(kind).unwrap_or(0);
        if keeps_shape(line) {
            return own;
        }
        // Each row has the blobs that are constrained, the confidence, their expected dims, and the dims of the
        // outputs.
        let (blobs, confidence, dims, result) = match *kind {
            "MemoryData" => return Known(params.stated_dims(0).unwrap_or(1)),
            "Flatten" => return Known(1),
            "Reshape" => {
                let text = params.text(6).ok().flatten();
                if text.is_some() || flag(12) || [0, 1, 2, 11].iter().any(|&id| int(id, AUTO) == 0) {
                    self.expect(all, Fallback, 3);
                }
                let listed = text.map(|text| expression::length(text) as i64).or(params.stated_dims(AUTO));
                return listed.map_or(Unknown, |listed| Known(listed - i64::from(int(13, 233) != 233)));
            }
            _ if axes > 0 => {
                let global = kind.starts_with("Pooling") && flag(4);
                if let ([weight, bias @ ..], true) = (others, flag(19) || flag(28)) {
                    self.expect(&[*weight], Required, axes + 2);
                    self.expect(bias, Usual, 1);
                }
                // A 1x1 convolution also takes a vector.
                let is_dense = *kind == "Convolution" && int(1, 0) == 1 && int(11, 1) == 1;
                let flat = global || is_dense && matches!(own, Known(1));
                (first, if is_dense { Usual } else { Required }, axes + 1, Known(if flat { 1 } else { axes + 1 }))
            }
            "DeformableConv2D" | "LRN" | "PixelShuffle" | "Reorg" => (&all[..], Required, 3, Known(3)),
            "Fold" => (first, Required, 2, Known(3)),
            "Unfold" => (first, Required, 3, Known(2)),
            "Embed" => (first, Required, 1, Known(2)),
            "GRU" | "LSTM" | "RNN" => (&all[..], Required, 2, Known(2)),
            "Gemm" => (&all[..], Usual, 2, Known(if flag(11) { 3 } else { 2 })),
            "MultiHeadAttention" => {
                let (data, mask) = all.split_at(all.len().saturating_sub(usize::from(flag(5))));
                self.expect(mask, Usual, 2);
                (data, Required, 2, Known(2))
            }
            "RotaryEmbed" | "SDPA" => {
                let (data, tables) = all.split_at(all.len().min(if *kind == "SDPA" { 3 } else { 1 }));
                self.expect(tables, Usual, 2);
                (data, Required, 3, Known(3))
            }
            "Einsum" => {
                let equation = layers::equation(params).unwrap_or_default();
                let (terms, result) = equation.split_once("->").unwrap_or((&equation, ""));
                for (&blob, term) in all.iter().zip(terms.split(',')) {
                    self.expect(&[blob], Required, term.len() as i64);
                }
                return Known(result.len().max(1) as i64);
            }
            "InnerProduct" => (first, Usual, 1, if let Known(3..) = own { Known(1) } else { own }),
            "StatisticsPooling" => (first, Fallback, 3, Known(1)),
            "Interp" => (&all[..], Fallback, 3, if let Known(1) = own { Known(3) } else { own }),
            "Diag" => (first, Fallback, 2, if let Known(dims) = own { Known(3 - dims) } else { Unknown }),
            "Scale" => {
                self.expect(others, Usual, 1);
                (first, Fallback, 3, own)
            }
            "LayerNorm" | "RMSNorm" => (first, Fallback, 2, own),
            "Permute" if int(0, 0) >= 6 => (first, Required, 4, own),
            "Permute" => (first, Fallback, 3, own),
            "ExpandDims" => (first, Fallback, 3 - list(3).len().min(2) as i64, plus(list(3).len() as i64)),
            "Squeeze" if list(3).is_empty() => (first, Fallback, 3, Unknown),
            "Reduction" if flag(4) => (first, Fallback, 3, own),
            "Reduction" if int(1, 1) != 0 => (first, Fallback, 3, Known(1)),
            "Reduction" | "Squeeze" => (first, Fallback, 3, plus(-(list(3).len() as i64))),
            "Tile" => {
                let result = if let Known(dims) = own { Known(dims.max(list(2).len() as i64)) } else { own };
                (first, Fallback, 3, result)
            }
            "Concat" | "CopyTo" | "Eltwise" | "GridSample" if sibling > 0 => {
                (&all[..], Required, sibling, Known(sibling))
            }
            "BinaryOp" | "MatMul" if sibling > 1 => (&all[..], Usual, sibling, joined),
            "BinaryOp" | "MatMul" => (&all[..], Fallback, 3, joined),
            _ if layers::find(kind).is_none() => return Unknown,
            _ => (&all[..], Fallback, 3, own),
        };
        self.expect(blobs, confidence, dims);
        result
    }
}
