//! The operator set that every format lowers to.
//!
//! Each variant lists its inputs in order; `?` marks one that may be absent. Unless a variant says otherwise it has one
//! output of its first input's type, a negative axis counts from the end, and the meaning is that of the newest ONNX
//! operator of the same name. Indices and parameters are `I64` or `I32`.
//!
//! Floats are computed as `F32` or `F64`. A value that its file declares as f16 is computed as `F32`, and its node's
//! [`precision`](super::Node::precision) lets a back end hold it in 16 bits. Only [`Op::Cast`] reads or writes `F16`.
//! `Softmax`, `Normalize` and the operators from `MatMul` to `Recurrent` take floats, and `MatMul` and `Conv` also take
//! `I32`. They take an activation only in `F32`.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::attributes::*;
use super::ir::Graph;
use super::picture::ResizeFilter;
use super::quantization::Quantization;
use crate::tensor::{CodeLayout, DType, WeightRole};

#[derive(Clone, Debug)]
pub enum Op {
    /// `x`.
    Unary(Unary),
    /// `a, b` of one type, broadcast.
    Binary(Binary),
    /// `condition, a, b`, broadcast. The output has the type of `a`.
    Select,
    /// `x`. Floats truncate towards zero, and integers wrap.
    Cast(DType),
    /// `codes, scales, zeros?`. The `F32` weights `(code - zero) * scale`. The codes are bytes, and the others are `F32`
    /// of any shape, with an element for each block. The optimiser folds this to a constant that stays quantised.
    Dequantize(CodeLayout),
    /// `x, requests?`. [`Unary::Quantize`] over the range of `x`, as ONNX's `DynamicQuantizeLinear` chooses it.
    /// `requests` is an `I32` vector, and cuts `axis` into as many equal parts as it has elements. Parts with the same
    /// number then share a range of their own.
    QuantizeDynamic { axis: usize },

    /// `x`. Gives the whole shape of `x`, as an `I64` vector.
    Shape,
    /// `x, shape`. One size may be -1. A size of 0 copies the input's, unless `allow_zero`.
    Reshape { allow_zero: bool },
    /// `x, axes?`. Without `axes`, drops every axis of size 1.
    Squeeze,
    /// `x, axes`.
    Unsqueeze,
    /// `x`. Axis `i` of the output is axis `order[i]` of the input.
    Transpose { order: Vec<usize> },
    /// `x, shape`, broadcast against each other.
    Expand,
    /// `x, starts, ends, axes?, steps?`.
    Slice,
    /// Any number of inputs.
    Concat { axis: isize },
    /// `x, pads, value?, axes?`. All the leading pads, then all the trailing ones; a negative pad crops.
    Pad(PadMode),
    /// `start, limit, step`, all scalars.
    Range,
    /// `shape`. `F32` drawn evenly from between 0 and 1, both left out. The numbers are new in every run, unless there
    /// is a `seed`.
    Random { seed: Option<u64> },

    /// `x, indices`. Here and below a negative index counts from the end, and one out of range is an error.
    Gather { axis: isize },
    /// `x, indices`.
    GatherElements { axis: isize },
    /// `x, indices`.
    GatherNd { batch_axes: usize },
    /// `x, indices, updates`. `combine` merges the old element with its update; without it the update replaces it.
    ScatterElements { axis: isize, combine: Option<Binary> },
    /// `x, indices, updates`.
    ScatterNd { combine: Option<Binary> },

    /// `x, axes?`. Without `axes` every axis is reduced; with an empty list none is.
    Reduce { kind: Reduction, keep_axes: bool },
    /// `x`. The `I64` index of the largest or smallest element, the first of equals unless `last`. The axis is kept.
    ArgExtreme { axis: isize, largest: bool, last: bool },
    /// `x, axis`.
    CumSum { exclusive: bool, reverse: bool },
    /// `x`. Over the one axis.
    Softmax { axis: isize, log: bool },
    /// `x, scale?, bias?`. `(x - mean) / sqrt(variance + epsilon) * scale + bias` with the statistics taken over `axes`:
    /// layer, instance and group norm. Unless `center`, the mean counts as 0 (RMS norm). `scale` and `bias` broadcast
    /// to the shape of `x`.
    Normalize { axes: Vec<isize>, epsilon: f32, center: bool },

    /// `a, b, bias?, residual?`. `activation(a @ b + bias + residual)`, with NumPy's rules for `@`. `bias` is a vector
    /// as long as the last axis of `a @ b`. `residual` and `a @ b` broadcast against each other.
    MatMul { activation: Option<Unary> },
    /// `x [N,C,...], weight [M,C/groups,...], bias [M]?, residual?`, over one to three spatial axes, with the same
    /// epilogue as `MatMul`.
    Conv { window: Window, groups: usize, activation: Option<Unary> },
    /// `x [N,C,...], weight [C,M/groups,...], bias [M]?`. The padding crops the output, after `output_padding` has been
    /// added at the end of each axis; a negative pad adds positions that hold only the bias. `Same` padding gives
    /// `size * stride` positions.
    ConvTranspose { window: Window, groups: usize, output_padding: Vec<usize> },
    /// `x [N,C,...]`, over one to three spatial axes.
    Pool { kind: PoolKind, kernel: Vec<usize>, window: Window, ceil: bool },
    /// `x, scales?, sizes?`, exactly one of the two, with an entry for every axis.
    Resize(Resampling),
    /// `x [N,H,W,C], sizes, starts, counts`, where each list is a height and a width. Resizes to `sizes`, and keeps
    /// `counts` pixels from `starts` on. `x` is `U8` for Pillow's filters, and `F32` for OpenCV's.
    ResizePicture(ResizeFilter),
    /// `q [...,Lq,D], k [...,Lk,D], v [...,Lk,Dv], mask?`. `softmax(scale * q @ kᵀ + mask) @ v`, where the leading axes
    /// of all four broadcast against each other, and the last two of the `F32` mask broadcast to `[Lq,Lk]`. A row whose
    /// scores are all -∞ is NaN, or 0 if `zero_masked_rows`.
    Attention { scale: f32, zero_masked_rows: bool },
    /// `q [Lq,H,D], k [Lk,Hkv,D], v [Lk,Hkv,Dv], ranges [Lq,2], bias [H,2R+1]?`, in `F32`, gives `[Lq,H,Dv]`. Attention
    /// over packed sequences: query `i` sees the keys from `ranges[i,0]` to below `ranges[i,1]`, and gives 0 if there are
    /// none. That also expresses causal and sliding-window attention. The ranges are `I32`, and neither of their columns
    /// may decrease. Key `j` adds `bias[head, clamp(j - i, -R, R) + R]` to its scaled score. `Hkv` divides `H`.
    #[cfg_attr(not(any(feature = "testing", feature = "text")), expect(dead_code))]
    VarlenAttention { scale: f32 },
    /// `x [T,N,I], w, r, bias?, lengths?, h0?, c0?, peepholes?` in ONNX's gate order and shapes. The outputs are
    /// `y [T,directions,N,H]`, the last `h`, and for an LSTM the last `c`.
    Recurrent(Recurrence),

    /// `x, k`. The outputs are the values, sorted, and their `I64` indices.
    TopK { axis: isize, largest: bool },
    /// `x`. The `I64` indices of its non-zero elements, `[rank, count]`.
    NonZero,
    /// `boxes, scores, max_per_class?, iou_threshold?, score_threshold?`. Gives `I64` `[count, 3]`.
    NonMaxSuppression { centered_boxes: bool },
    /// `condition, captures...`. Runs one branch; each takes all the captures as its inputs, in order.
    If { then: Arc<Graph>, otherwise: Arc<Graph> },
    /// `count, condition, states..., captures...`, of which the first two are scalars. Runs `body` up to `count` times,
    /// while the condition holds. The body takes the same inputs, with the step's number in place of `count`. It gives
    /// the next condition, the next states, and any further values. The outputs are the last states, and then each
    /// further value with the steps on a new first axis. A state keeps its type and rank.
    Loop { body: Arc<Graph>, states: usize },
}

/// A run fails if one of its loops has not ended after this many steps.
pub const MAX_LOOP_STEPS: i64 = 1_000_000;

impl Op {
    /// Returns true if the contents of `input` decide the output's shape or the axis to work along, so that the shape
    /// rule needs them. `NonZero`, `NonMaxSuppression`, `If` and `Loop` have no such input: their shapes are found by
    /// running them.
    pub fn is_parameter(&self, input: usize) -> bool {
        match self {
            Self::Range | Self::Random { .. } => true,
            Self::Pad(_) => input == 1 || input == 3,
            Self::Reshape { .. }
            | Self::Squeeze
            | Self::Unsqueeze
            | Self::Expand
            | Self::Slice
            | Self::Reduce { .. }
            | Self::CumSum { .. }
            | Self::Resize(_)
            | Self::ResizePicture(_)
            | Self::TopK { .. } => input > 0,
            _ => false,
        }
    }

    /// Returns true if `input` is a parameter, or decides which branch runs or how often a body does.
    pub fn is_control(&self, input: usize) -> bool {
        self.is_parameter(input) || matches!((self, input), (Self::If { .. }, 0) | (Self::Loop { .. }, 0 | 1))
    }

    /// Returns true if equal inputs may give another output in another run. That output must not be folded or shared.
    pub fn is_nondeterministic(&self) -> bool {
        matches!(self, Self::Random { seed: None })
            || self.subgraphs().any(|graph| graph.any_node(&|node| node.op.is_nondeterministic()))
    }

    /// The branches of an `If`, or the body of a `Loop`.
    pub fn subgraphs(&self) -> impl Iterator<Item = &Arc<Graph>> {
        let graphs = match self {
            Self::If { then, otherwise } => [Some(then), Some(otherwise)],
            Self::Loop { body, .. } => [Some(body), None],
            _ => [None, None],
        };
        graphs.into_iter().flatten()
    }

    pub fn subgraphs_mut(&mut self) -> Vec<&mut Arc<Graph>> {
        match self {
            Self::If { then, otherwise } => vec![then, otherwise],
            Self::Loop { body, .. } => vec![body],
            _ => Vec::new(),
        }
    }

    pub fn has_subgraphs(&self) -> bool {
        self.subgraphs().next().is_some()
    }

    /// The index of the first input that the subgraphs capture. The captures are the last inputs of each subgraph.
    pub fn first_capture(&self) -> usize {
        if let Self::Loop { states, .. } = self { 2 + states } else { 1 }
    }

    /// Returns true if each element of the output depends only on the inputs' elements at its position.
    pub fn is_elementwise(&self) -> bool {
        matches!(self, Self::Unary(_) | Self::Binary(_) | Self::Select | Self::Cast(_))
    }

    /// Returns true if the operator only picks or rearranges the elements of its inputs.
    pub fn is_data_movement(&self) -> bool {
        use Op::*;
        matches!(self, Reshape { .. } | Squeeze | Unsqueeze | Transpose { .. } | Expand | Slice | Concat { .. })
            || matches!(self, Gather { .. } | GatherElements { .. } | GatherNd { .. })
    }

    /// Returns true if the operator multiplies matrices.
    pub fn is_gemm(&self) -> bool {
        use Op::*;
        matches!(self, MatMul { .. } | Conv { .. } | ConvTranspose { .. } | Attention { .. } | Recurrent(_))
            || matches!(self, VarlenAttention { .. })
    }

    /// Returns how kernels read input `index`, if that may be a quantised constant.
    pub fn weight_role(&self, index: usize) -> Option<WeightRole> {
        match (self, index) {
            (Self::MatMul { .. }, 1) => Some(WeightRole::Columns),
            (Self::Conv { groups: 1, .. }, 1) | (Self::Gather { axis: 0 }, 0) => Some(WeightRole::Rows),
            (Self::Recurrent(_), 1 | 2) => Some(WeightRole::Gates),
            _ => None,
        }
    }

    /// Returns the quantisation of the operator's result, if it ends with a fixed one.
    pub fn result_quantization(&self) -> Option<Quantization> {
        match *self {
            Self::Unary(Unary::Quantize(quantization))
            | Self::MatMul { activation: Some(Unary::Quantize(quantization)) }
            | Self::Conv { activation: Some(Unary::Quantize(quantization)), .. } => Some(quantization),
            _ => None,
        }
    }

    /// The name that `inspect` and error messages show.
    pub fn name(&self) -> String {
        let described = match self {
            Self::Unary(function) => format!("{function:?}"),
            Self::Binary(function) => format!("{function:?}"),
            Self::Reduce { kind, .. } => format!("Reduce{kind:?}"),
            Self::Pool { kind: PoolKind::Max, .. } => "MaxPool".into(),
            Self::Pool { .. } => "AveragePool".into(),
            Self::Recurrent(recurrence) => format!("{:?}", recurrence.cell),
            Self::If { .. } => "If".into(),
            Self::Loop { .. } => "Loop".into(),
            other => format!("{other:?}"),
        };
        let end = described.find(|letter: char| !letter.is_ascii_alphanumeric()).unwrap_or(described.len());
        described[..end].to_owned()
    }
}

/// The seed for one run of an [`Op::Random`] that has none of its own.
pub fn fresh_seed() -> u64 {
    RandomState::new().hash_one(())
}
