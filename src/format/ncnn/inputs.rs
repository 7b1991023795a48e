//! Works out the type, dims and channels of each input from the layers that read it, as an `Input` need state nothing.
//!
//! A pass follows every blob's dims, as a number or as those of an input plus a number. A layer that expects some dims
//! of such a blob leaves a clue about the input. The inputs with the strongest clues are settled, and the pass repeats.

use super::expression;
use super::layers::{self, Lowering};
use super::params::{AUTO, Params, SHAPE_HINTS};
use super::text::{Blob, Line, Net};

/// Inputs may settle one another only in a chain this long, which keeps the work linear.
const MAX_PASSES: usize = 6;
/// These move elements without looking at them.
const MOVERS: &[&str] = &[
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

/// What is expected of a blob that no layer computes.
#[derive(Clone, Default)]
pub struct Form {
    /// `None` if any number will do.
    pub dims: Option<usize>,
    /// The size of its outermost axis, if weights fix it.
    pub channels: Option<usize>,
    /// It holds the `I32` indices of an `Embed`.
    pub indices: bool,
}

/// Why a blob should have some dims, from the weakest reason to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Clue {
    /// The layer needs to know them, and most blobs are images.
    Guess,
    /// They are what the layer is most often given.
    Usual,
    /// The `Input` states a size.
    Declared,
    /// The layer takes no others.
    Required,
}

#[derive(Clone, Copy)]
enum Dims {
    Known(i64),
    /// Those of an input, and so many more.
    Of(Blob, i64),
    Unknown,
}

/// The form of every blob, by its index. Only those of `Input` and `MemoryData` layers mean anything.
pub fn forms(net: &Net) -> Vec<Form> {
    let mut forms = vec![Form::default(); net.blobs.len()];
    for line in net.lines.iter().rev() {
        let indices = MOVERS.contains(&line.kind) && line.tops.iter().any(|&top| forms[top].indices);
        let shared = line.tops.iter().find_map(|&top| forms[top].channels).filter(|_| keeps_shape(line));
        for &bottom in line.bottoms.iter().take(if line.kind == "Concat" { usize::MAX } else { 1 }) {
            forms[bottom].indices |= indices || line.kind == "Embed";
            forms[bottom].channels = forms[bottom].channels.or(shared).or_else(|| channels(line));
        }
    }
    for pass in 1..=MAX_PASSES {
        let clues = Pass::run(net, &forms);
        let Some(strongest) = clues.iter().flatten().map(|&(clue, _)| clue).max() else { break };
        for (form, (clue, dims)) in forms.iter_mut().zip(clues).filter_map(|(form, clue)| Some((form, clue?))) {
            form.dims = (clue == strongest || pass == MAX_PASSES).then_some(dims);
        }
    }
    forms
}

/// Whether a layer's outputs have the shape of its one input, whatever that is.
fn keeps_shape(line: &Line) -> bool {
    let copies = matches!(line.kind, "BinaryOp" | "Noop" | "Split") && line.bottoms.len() == 1;
    copies || matches!(layers::find(line.kind), Some(Lowering::Map(_)))
}

/// The channels that a convolution's weights are for.
fn channels(line: &Line) -> Option<usize> {
    let int = |id, default| line.params.int(id, default).ok();
    let axes = spatial_axes(line.kind)?;
    let width = int(1, 0).filter(|_| line.kind.contains("onvolution"))?;
    let kernel = [width, int(11, width)?, int(21, width)?];
    let groups = if line.kind.contains("DepthWise") { int(7, 1)? } else { 1 };
    let mut divisors = kernel.into_iter().take(axes as usize).chain(int(0, 0));
    usize::try_from(divisors.try_fold(int(6, 0)? * groups, i64::checked_div)?).ok().filter(|&channels| channels > 0)
}

/// How many axes a convolution or a pool slides over.
pub fn spatial_axes(kind: &str) -> Option<i64> {
    let slides = ["Convolution", "Deconvolution", "Pooling"].iter().any(|family| kind.starts_with(family));
    slides.then_some(2 - i64::from(kind.ends_with("1D")) + i64::from(kind.ends_with("3D")))
}

struct Pass {
    dims: Vec<Dims>,
    /// The best clue to the dims of each input that is not settled.
    clues: Vec<Option<(Clue, usize)>>,
}

impl Pass {
    fn run(net: &Net, forms: &[Form]) -> Vec<Option<(Clue, usize)>> {
        let mut pass = Self { dims: vec![Dims::Unknown; forms.len()], clues: vec![None; forms.len()] };
        for line in &net.lines {
            let settled = forms[line.tops[0]].dims.map(|dims| Dims::Known(dims as i64));
            let dims = match line.kind {
                "Input" => settled.unwrap_or(Dims::Of(line.tops[0], 0)),
                _ => pass.follow(line),
            };
            line.tops.iter().for_each(|&top| pass.dims[top] = dims);
            let hinted = line.params.ints(SHAPE_HINTS).ok().and_then(|hints| hints.first().copied());
            let declared = stated_dims(&line.params, 0).filter(|_| line.kind == "Input").or(hinted);
            pass.expect(&line.tops[..1], Clue::Declared, declared.unwrap_or(0));
        }
        pass.clues
    }

    fn expect(&mut self, blobs: &[Blob], clue: Clue, dims: i64) {
        for &blob in blobs {
            if let Dims::Of(input, more) = self.dims[blob]
                && (1..=4).contains(&dims)
                && let own @ 1..=4 = dims - more
                && self.clues[input].is_none_or(|(best, _)| clue > best)
            {
                self.clues[input] = Some((clue, own as usize));
            }
        }
    }

    /// Notes what `line` expects of its inputs, and gives the dims of its outputs. A malformed parameter counts as
    /// absent here, and is reported by the lowering.
    fn follow(&mut self, line: &Line) -> Dims {
        use Clue::*;
        use Dims::{Known, Of, Unknown};
        let Line { kind, bottoms: all, params, .. } = line;
        let (first, others) = all.split_at(all.len().min(1));
        let own = first.first().map_or(Unknown, |&blob| self.dims[blob]);
        let int = |id, default| params.int(id, default).unwrap_or(default);
        let flag = |id| int(id, 0) != 0;
        let list = |id| params.ints(id).unwrap_or_default();
        let plus = |count: i64| match own {
            Known(dims) => Known((dims + count).max(1)),
            Of(input, more) => Of(input, more + count),
            Unknown => Unknown,
        };
        // The most dims that any input is known to have, or 0.
        let sibling =
            all.iter().map(|&blob| if let Known(dims) = self.dims[blob] { dims } else { 0 }).max().unwrap_or(0);
        let joined =
            all.iter().map(|&blob| self.dims[blob]).find(|dims| !matches!(dims, Known(_))).unwrap_or(Known(sibling));

        let axes = spatial_axes(kind).unwrap_or(0);
        if keeps_shape(line) {
            return own;
        }
        // The blobs that a clue is for, the clue, and the dims of the outputs.
        let (blobs, clue, dims, result) = match *kind {
            "MemoryData" => return Known(stated_dims(params, 0).unwrap_or(1)),
            "Flatten" => return Known(1),
            "Reshape" => {
                let text = params.text(6).ok().flatten();
                if text.is_some() || flag(12) || [0, 1, 2, 11].iter().any(|&id| int(id, AUTO) == 0) {
                    self.expect(all, Guess, 3);
                }
                let listed = text.map(|text| expression::length(text) as i64).or(stated_dims(params, AUTO));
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
                all.iter()
                    .zip(terms.split(','))
                    .for_each(|(&blob, term)| self.expect(&[blob], Required, term.len() as i64));
                return Known(result.len().max(1) as i64);
            }
            "InnerProduct" => (first, Usual, 1, if let Known(3..) = own { Known(1) } else { own }),
            "StatisticsPooling" => (first, Guess, 3, Known(1)),
            "Interp" => (&all[..], Guess, 3, if let Known(1) = own { Known(3) } else { own }),
            "Diag" => (first, Guess, 2, if let Known(dims) = own { Known(3 - dims) } else { Unknown }),
            "Scale" => {
                self.expect(others, Usual, 1);
                (first, Guess, 3, own)
            }
            "LayerNorm" | "RMSNorm" => (first, Guess, 2, own),
            "Permute" => (first, if int(0, 0) >= 6 { Required } else { Guess }, 3 + i64::from(int(0, 0) >= 6), own),
            "ExpandDims" => (first, Guess, 3 - list(3).len().min(2) as i64, plus(list(3).len() as i64)),
            "Squeeze" => (first, Guess, 3, if list(3).is_empty() { Unknown } else { plus(-(list(3).len() as i64)) }),
            "Reduction" if flag(4) => (first, Guess, 3, own),
            "Reduction" => (first, Guess, 3, if int(1, 1) != 0 { Known(1) } else { plus(-(list(3).len() as i64)) }),
            "Tile" => {
                (first, Guess, 3, if let Known(dims) = own { Known(dims.max(list(2).len() as i64)) } else { own })
            }
            "Concat" | "CopyTo" | "Eltwise" | "GridSample" if sibling > 0 => {
                (&all[..], Required, sibling, Known(sibling))
            }
            "BinaryOp" | "MatMul" if sibling > 1 => (&all[..], Usual, sibling, joined),
            "BinaryOp" | "MatMul" => (&all[..], Guess, 3, joined),
            _ if layers::find(kind).is_none() => return Unknown,
            _ => (&all[..], Guess, 3, own),
        };
        self.expect(blobs, clue, dims);
        result
    }
}

/// How many of the sizes w, h, c and d a layer states, where `absent` or less stands for none.
pub fn stated_dims(params: &Params, absent: i64) -> Option<i64> {
    let stated = |id: &u8| params.int(*id, absent).is_ok_and(|size| size > absent);
    [0, 1, 2, 11].iter().rposition(stated).map(|index| index as i64 + 1)
}
