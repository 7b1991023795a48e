//! One kernel launch of a plan, and the operands that each kind of kernel takes.

use std::sync::Arc;

use super::expression::Expression;
use super::mma_layout::PanelOrder;
use super::quantized_rows::QuantizedRows;
use super::view::{Storage, View};
use crate::graph::{Cell, PoolKind, Quantization, Reduction, Unary, WindowAxis};
use crate::tensor::DType;

#[derive(Clone, Debug)]
pub struct Step {
    /// The name of the node that this step belongs to, for messages and profiles.
    pub label: Arc<str>,
    pub kernel: Kernel,
    pub result: View,
    /// Every element that the kernel's result may depend on lies in one of these.
    pub inputs: Vec<Option<View>>,
    /// One word in which the kernel reports bad data, if it can meet any.
    pub error_word: Option<View>,
    /// All earlier steps must finish before this one starts.
    pub barrier: bool,
}

impl Step {
    /// Operand 0 is the result, and the inputs follow.
    pub fn operand(&self, index: usize) -> Option<&View> {
        index.checked_sub(1).map_or(Some(&self.result), |input| self.inputs.get(input)?.as_ref())
    }
}

/// The kinds of kernel. Each variant lists its operands, the result first, and `?` marks an optional one.
///
/// In an operand marked "rows" (aligned rows), the last axis is contiguous, each row starts at a multiple of the vector
/// width, and the storage is that of the node's [`PlanConfig`](super::PlanConfig).
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// All operands have one shape, whose axes fit in an [`AxisTable`](super::AxisTable).
    Elementwise(Expression),
    /// Dense `F32` `result`, `I64` `seed []`.
    Random,
    /// `result [...], x [..., size], indices [...]`.
    Gather,
    /// Rows `result [count, width]`, `I32` `table [words of a row, rows]`, `indices [count]`.
    GatherQuantized(QuantizedRows),
    /// Dense `I32` `result [samples, chunks, 2]`, dense `x [samples, 1, len]`. `float_range.glsl` describes the two words.
    DynamicRange,
    /// `result`, `x [samples, rows, len]` with contiguous rows, and for a dynamic scale the result of `DynamicRange` and
    /// `I32` `requests [samples]?`. A result of floats is dense. A `U8` result holds aligned rows of codes, and then for
    /// a dynamic scale two words for each row: its `F32` scale, and the code of 0. With one sample, the input of
    /// `DynamicRange` may take the place of its result.
    Quantize(Option<Quantization>),
    /// `result [...], x [..., size], indices [..., taps], weights [..., taps]`, with the taps contiguous.
    /// An integer `x` holds bytes: the weights are then in fixed point, and the result is rounded and clipped to bytes.
    Resample,
    /// Rows `result [n, height, width, c]`, rows `x [n, h, w, c]`, dense `I32` `taps [height + width, taps, 2]`. A tap
    /// is a position in `x`, and the bits of its `F32` weight.
    Resize,
    /// `result, x, scale?, bias?`, all `[a, b, c, row]`.
    Normalize {
        epsilon: f32,
        center: bool,
        /// The scale is a whole weight that spans the row, so every request has rows of the same length.
        scale_is_weight: bool,
        /// There is no bias, and the scale is absent or all ones.
        is_non_affine: bool,
    },
    /// `result, x`, both `[a, b, c, row]`.
    Softmax { log: bool, zero_masked_rows: bool },
    /// `result [a, b, c, 1], x [a, b, c, row]`.
    Reduce(Reduction, DType),
    /// ArgMin or ArgMax: `I32` `result [a, b, c, 1]`, `x [a, b, c, row]`.
    ArgExtreme { largest: bool, last: bool },
    /// `result, x`, both `[a, b, c, row]`.
    CumSum { exclusive: bool, reverse: bool, dtype: DType },
    /// Dense `result [size]`, `targets [count]`, all in range. Sets `result[targets[i]]` to at least `i`.
    ScatterLastWriter,
    /// Dense `F32` `result [passes, n, h, 4]` and `previous_state [1, n, h, 4]`, `input_gates [steps * n, gates * h]`,
    /// `weights [1, gates, h, k]` stored as `[k, h, 4]`, dense `F32` `bias [1, 2 * gates * h]?`, `lengths [n]?`, dense
    /// `F32` `peepholes [1, 3 * h]?`. `recurrent.comp` describes the four numbers of a unit's state. `I32` weights
    /// are quantised, in [`CodeOrder::ByUnit`](super::CodeOrder::ByUnit).
    Recurrent(RecurrentPasses),
    /// A matmul, or a convolution as implicit GEMM: `result [batch, m, n]`, rows `a [batch, pixels, k]`, rows
    /// `b [batch, n, taps, k]` with no gap between taps, `F32` `bias [batch, n]?`, rows `residual [batch, m, n]?`.
    /// Without a window, `pixels` is `m` and there is one tap. If `a` is `F32`, a `b` that is a weight may have 16
    /// bits.
    Gemm(Gemm),
    /// Rows `result [pixels, c]`, rows `x [n, h, w, c]`, and for a convolution rows `weights [taps, c]`,
    /// `F32` `bias [c]?`, rows `residual [pixels, c]?`.
    DepthwiseOrPool { kind: WindowKind, window: [WindowAxis; 2] },
    /// Each of these kernels lists its own operands.
    Channels(ChannelKernel),
    /// Flash attention: dense `result [b, lq, h, dv]`, rows `q [b, h, lq, d]`, `k [b, kv_heads, lk, d]` and
    /// `v [b, kv_heads, lk, dv]`, `mask [b, h, lq, lk]?`. `kv_heads` divides `h`, and query head `i` reads head
    /// `i / (h / kv_heads)` of the keys and values.
    Attention { scale: f32, zero_masked_rows: bool },
    /// As `Attention`, with a `mask [windows, h, lq, lk]` of which batch `i` reads window `i % windows`.
    WindowAttention { scale: f32, zero_masked_rows: bool },
    /// As `Attention` with one batch, a dense `F32` `bias [h, 2r + 1]?` in place of the mask, and then dense `I32`
    /// `ranges [lq, 2]`. [`Op::VarlenAttention`](crate::graph::Op::VarlenAttention) describes those two.
    VarlenAttention { scale: f32 },
}

impl Kernel {
    /// Returns whether the kernel reads indices from memory, and uses them without checking their range.
    pub fn trusts_indices(&self) -> bool {
        matches!(self, Self::Resample | Self::Resize | Self::ScatterLastWriter)
    }

    pub fn is_copy(&self) -> bool {
        matches!(self, Self::Elementwise(expression) if expression.is_copy())
    }

    /// The push constants that a strided kernel takes for itself, out of those that could hold its axes.
    pub fn parameter_words(&self) -> usize {
        match self {
            Self::Elementwise(expression) => expression.parameter_words(),
            // These are the size and the stride of the indexed axis.
            Self::Gather => 2,
            _ => 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    /// The vertical and horizontal axes of a convolution's window, or `None` for a plain matmul.
    pub window: Option<[WindowAxis; 2]>,
    /// The window's taps run backwards from each position, as in a transposed convolution.
    pub reversed: bool,
    /// The channels at the start of the first horizontal tap, and at the end of the last, that lie outside the window.
    /// Only a first layer that merges neighbouring pixels has any.
    pub skipped_channels: [usize; 2],
    /// Neither operand is a weight, so K may differ from request to request.
    pub k_varies: bool,
    /// Set if `b` is stored in panels, whatever its view says.
    pub weights: Option<PanelOrder>,
    /// Set if `b` is quantised. Its view is then of `I32` words.
    pub quantized: Option<QuantizedRows>,
    pub integers: Option<IntegerGemm>,
    /// A norm that the kernel applies to the rows of `a` first.
    pub norm: Option<FusedNorm>,
    pub activation: Option<Unary>,
}

impl Gemm {
    /// A plain matmul of floats, with a K that is the same in every request.
    pub fn with_activation(activation: Option<Unary>) -> Self {
        Self {
            window: None,
            reversed: false,
            skipped_channels: [0; 2],
            k_varies: false,
            weights: None,
            quantized: None,
            integers: None,
            norm: None,
            activation,
        }
    }
}

/// Describes a matmul whose `a` holds `U8` codes, and whose sums are integers. It has one batch.
///
/// The residual and the result may be codes too. Such a result's view includes the padding of its rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct IntegerGemm {
    /// If this is `None`, a fifth input is the table of scales that [`Kernel::Quantize`] has put after the codes.
    pub input: Option<Quantization>,
    /// Applied between the bias and the residual. There is no activation then.
    pub before_residual: Option<Quantization>,
    /// Set if the residual holds codes.
    pub residual: Option<Quantization>,
    /// Applied after the activation.
    pub result: Option<Quantization>,
    /// The storage of a residual or a result that holds floats.
    pub float_storage: Storage,
}

/// The kernels that reduce or scale each channel of an image. Their first input is rows `x [n, pixels, c]`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChannelKernel {
    /// `F32` `result [n, 2 * chunks, c]`: each chunk's means, and its sums of squared deviations.
    Moments,
    /// `F32` `result [n, 2, c]`, `x`, the result of `Moments`. Each channel gets the moments of its whole group.
    GroupMoments { group_size: usize },
    /// Rows `result [n, pixels, c]`, `x`, the channels' moments, `F32` `scale [c]?`, `F32` `bias [c]?`.
    InstanceNorm { epsilon: f32, activation: Option<Unary> },
    /// `F32` `result [n, blocks * chunks, hidden]`, `x`, rows `weights [hidden, c]`. An image's rows of the result add
    /// up to the weights times its channels' means.
    Squeeze,
    /// Rows `result [n, pixels, c]`, `x`, the result of `Squeeze`, `F32` `bias [hidden]?`, rows `weights [c, hidden]`,
    /// `F32` `bias [c]?`. The activations are those of the hidden layer and of the gates.
    Excite { activations: [Option<Unary>; 2] },
}

impl ChannelKernel {
    /// The channels that one workgroup takes.
    pub const BLOCK: usize = 32;
    /// The largest hidden layer that any device's workgroup can hold.
    pub const MAX_HIDDEN: usize = 512;
    /// The pixels that a workgroup of 256 threads loads at once. Shorter chunks would finish no sooner.
    pub const MIN_CHUNK: usize = 256;
}

/// A LayerNorm, or without `center` an RMSNorm, that has no scale or bias.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct FusedNorm {
    pub epsilon: f32,
    pub center: bool,
}

/// Consecutive passes of one direction of a recurrent layer. A pass is one multiplication of the state by its weights.
/// A time step takes one pass, or two in a GRU that resets its state before multiplying.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentPasses {
    pub cell: Cell,
    pub activations: [Option<Unary>; 3],
    pub clip: f32,
    /// Time runs from the last step to the first, and the result is filled from its end.
    pub backwards: bool,
    /// The number of passes before these.
    pub first: usize,
}

impl RecurrentPasses {
    /// One workgroup can hold a state of this many units, and can then run several passes in one dispatch.
    pub const MAX_WORKGROUP_HIDDEN: usize = 128;
    /// The largest state that fits any device's shared memory.
    pub const MAX_HIDDEN: usize = 2048;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WindowKind {
    Depthwise { activation: Option<Unary> },
    Pool(PoolKind),
}
