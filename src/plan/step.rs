//! One kernel launch, and the views that it reads and writes.

use std::sync::Arc;

use crate::error::{Result, bail};
use crate::graph::{Binary, Cell, Pooling, Reduction, Unary, WindowAxis};
use crate::tensor::{DType, Encoding, Layout, Tensor};

/// How a device holds elements. Kernels read `BF16` and `U8`, but never write them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    F32,
    F16,
    BF16,
    I32,
    U8,
    I64,
}

impl Storage {
    /// The storage that holds `dtype` as a kernel's input, with no rounding.
    pub fn of(dtype: DType) -> Result<Self> {
        Ok(match dtype {
            DType::F32 => Self::F32,
            DType::F16 => Self::F16,
            DType::I64 => Self::I64,
            DType::I32 | DType::I8 => Self::I32,
            DType::U8 | DType::Bool => Self::U8,
            DType::F64 => bail!(Unsupported, "there is no GPU kernel for f64"),
        })
    }

    /// The storage that holds `constant` as it is.
    pub fn of_constant(constant: &Tensor) -> Result<Self> {
        constant.encoding().map_or_else(|| Self::of(constant.dtype()), |encoding| Ok(encoding.into()))
    }

    /// The storage in which a kernel can write what this holds.
    pub fn writable(self) -> Self {
        match self {
            Self::U8 => Self::I32,
            Self::BF16 => Self::F32,
            other => other,
        }
    }

    /// The type that kernels make of an element.
    pub fn computed_as(self) -> DType {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => DType::F32,
            Self::I32 | Self::U8 => DType::I32,
            Self::I64 => DType::I64,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    pub fn size(self) -> usize {
        match self {
            Self::I64 => 8,
            Self::F32 | Self::I32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 => 1,
        }
    }
}

impl From<Encoding> for Storage {
    fn from(encoding: Encoding) -> Self {
        match encoding {
            Encoding::F16 => Self::F16,
            Encoding::BF16 => Self::BF16,
        }
    }
}

/// A tensor on the device.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// An index into the plan's buffers.
    pub buffer: usize,
    pub storage: Storage,
    pub layout: Layout,
}

impl View {
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// The same buffer seen through `layout`.
    pub fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub fn permute(&self, order: &[usize]) -> Self {
        self.with(self.layout.permute(order))
    }

    pub fn slice(&self, axis: usize, start: usize, count: usize) -> Self {
        self.with(self.layout.slice(axis, start, count, 1))
    }
}

#[derive(Clone, Debug)]
pub struct Step {
    /// The node that this is part of, for messages.
    pub label: Arc<str>,
    pub kernel: Kernel,
    pub result: View,
    /// Every element that the kernel's result may depend on lies in one of these.
    pub inputs: Vec<Option<View>>,
    /// One word, in which the kernel reports bad data.
    pub faults: Option<View>,
    /// All earlier steps must finish before this one starts.
    pub barrier: bool,
}

/// Each kernel's operands are given here result first. In a "row" operand the last axis is contiguous, each row starts
/// on a chunk's boundary, and the storage is that of the node's [`PlanConfig`](super::Capabilities).
#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    /// All operands have one shape, of at most [`Kernel::strided_rank`] axes. The graph gives the result this type.
    Pointwise(Function, DType),
    /// Dense `F32` `result`, `I64` `seed []`.
    Random,
    /// `result [...], x [..., size], indices [...]`.
    Gather,
    /// `result [...], x [..., size], indices [..., taps], weights [..., taps]`, with the taps contiguous.
    /// An integer `x` holds bytes: the weights are then in fixed point, and the result is rounded and clipped to bytes.
    Resample,
    /// `result, x, scale?, bias?`, all `[a, b, c, row]`. A `whole_scale` is all of a weight, whatever the request.
    /// It `is_bare` if it has no bias, and its scale changes nothing.
    Normalize { epsilon: f32, center: bool, whole_scale: bool, is_bare: bool },
    /// `result, x`, both `[a, b, c, row]`.
    Softmax { log: bool, zero_masked_rows: bool },
    /// `result [a, b, c, 1], x [a, b, c, row]`.
    Reduce(Reduction, DType),
    /// The same, giving indices.
    ArgExtreme { largest: bool, last: bool },
    /// `result, x`, both `[a, b, c, row]`.
    RunningSum { exclusive: bool, reverse: bool, dtype: DType },
    /// Dense `result [places]`, `places [count]`, all in range. Raises `result[places[i]]` to `i`.
    Claim,
    /// Dense `F32` `result [passes, n, h, 4]` and `before [1, n, h, 4]`, `of_input [steps * n, gates * h]`,
    /// `weights [1, gates, h, depth]` stored as `[depth, h, 4]`, dense `F32` `bias [1, 2 * gates * h]?`, `lengths [n]?`,
    /// dense `F32` `peepholes [1, 3 * h]?`. `recurrent.comp` says what a unit's four numbers are.
    Recurrent(Passes),
    /// `result [batch, m, n]`, rows `a [batch, pixels, k]`, rows `b [batch, n, taps, k]` with no gap between taps,
    /// `F32` `bias [batch, n]?`, rows `residual [batch, m, n]?`. Without a window, `pixels` is `m` and there is one tap.
    /// In a product of `F32` rows, a `b` that is a weight may have 16 bits.
    Gemm(Gemm),
    /// Rows `result [pixels, c]`, rows `x [n, h, w, c]`, and for a convolution rows `weights [taps, c]`,
    /// `F32` `bias [c]?`, rows `residual [pixels, c]?`.
    Window { kind: WindowKind, window: [WindowAxis; 2] },
    /// Dense `result [b, lq, h, dv]`, rows `q [b, h, lq, d]`, `k [b, h, lk, d]` and `v [b, h, lk, dv]`,
    /// `mask [b, h, lq, lk]?`.
    Attention { scale: f32, zero_masked_rows: bool },
}

impl Kernel {
    /// How many axes fit in the arguments of a strided kernel with so many operands, the result among them.
    pub fn strided_rank(operands: usize) -> usize {
        match operands {
            ..=2 => 8,
            3 => 5,
            _ => 4,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    pub window: Option<[WindowAxis; 2]>,
    /// The window's taps go backwards from each position.
    pub reversed: bool,
    /// How many channels at the start of the first tap across, and at the end of the last, lie outside the window.
    pub skipped_channels: [usize; 2],
    /// No weight fixes `k`, so another request may bring any.
    pub depth_varies: bool,
    /// `b` is stored as [`MmaLayout`](super::Blocks), whatever its view says.
    pub in_blocks: bool,
    /// What the rows of `a` go through first.
    pub norm: Option<Norm>,
    pub activation: Option<Unary>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub epsilon: f32,
    pub center: bool,
}

/// Some of the products that carry one direction of a recurrent layer through time: one a step, or two for a GRU that
/// resets its state before the product.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Passes {
    pub cell: Cell,
    pub activations: [Option<Unary>; 3],
    pub clip: f32,
    /// Time runs from the last step to the first, and the result is filled from its end.
    pub backwards: bool,
    /// How many passes came before these.
    pub first: usize,
}

impl Passes {
    /// One workgroup can hold a state of this many units, and so take several passes with no barrier between.
    pub const NARROW: usize = 128;
    /// The largest state that fits any device's shared memory.
    pub const WIDEST: usize = 2048;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Copy,
    Cast,
    Unary(Unary),
    Binary(Binary),
    Select,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WindowKind {
    Depthwise { activation: Option<Unary> },
    Pool(Pooling),
}
