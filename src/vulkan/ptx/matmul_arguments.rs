//! What a PTX matmul is specialised for, the arguments that it gets at run time, and the tile that a workgroup takes.

use bytemuck::{CheckedBitPattern, NoUninit};

use super::activation::{Formula, Logistic};
use super::divisor::Divisor;
use super::memory::{Element, Parameters, ROW_BYTES};
use super::ring::StageRing;
use super::values::{Address, Float, Int};

/// The shape of a workgroup's tile.
#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct WgmmaTile {
    /// The one or two warpgroups that multiply. They divide the rows between them.
    pub consumers: u32,
    /// A multiple of 64 for each consumer.
    pub m: u32,
    /// A multiple of 32, up to 256.
    pub n: u32,
    /// The number of steps whose operands shared memory holds at once.
    pub stages: u32,
    /// The most workgroups that may divide one tile's K among themselves (split-K).
    pub max_splits: u32,
}

#[derive(Clone, Copy, Debug, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct MatmulDesc {
    pub tile: WgmmaTile,
    pub activation: Formula,
    /// The channels to skip at the start of the first horizontal tap, and at the end of the last: see `plan::Gemm`.
    pub skipped_channels: [u32; 2],
    /// Set if every access is a whole, aligned vector. That needs channels and columns that fill them.
    pub whole_vectors: bool,
    pub saturates: bool,
    pub element: Element,
    pub operands: Operands,
}

/// A thread's adjacent columns in a matmul of codes. Each table after the weights is padded to a multiple of this.
pub const RUN: u32 = 8;

/// What a matmul multiplies.
#[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Operands {
    Floats,
    /// Unsigned 8-bit activations, and signed 8-bit weights.
    Codes,
    /// The same, where the weights have zero points.
    CodesWithZeroPoints,
}

impl Operands {
    /// The adjacent columns of the result that one thread has.
    pub fn lane_columns(self, element: Element) -> u32 {
        if self == Self::Floats { element.vector_width() } else { RUN }
    }
}

impl MatmulDesc {
    /// A stage holds the tile of `a`, and then that of `b`. In f32, the corrections of `b` follow.
    pub(super) fn ring(&self) -> StageRing {
        let WgmmaTile { m, n, stages, .. } = self.tile;
        let correction_rows = if self.splits_f32() { n } else { 0 };
        StageRing { stages, stage_bytes: (m + n + correction_rows) * ROW_BYTES }
    }

    pub(super) fn splits_f32(&self) -> bool {
        (self.operands, self.element) == (Operands::Floats, Element::F32)
    }

    /// The size of one element of `a`.
    pub(super) fn operand_bytes(&self) -> u32 {
        if self.operands == Operands::Floats { self.element.bytes() } else { 1 }
    }
}

// The bits of `Arguments::flags`.
pub const HAS_BIAS: u32 = 1;
pub const HAS_RESIDUAL: u32 = 2;
pub const CLIPS: u32 = 4;
pub const RESULT_ALIGNED: u32 = 8;
pub const BIAS_BY_BATCH: u32 = 16;
/// These four are for integers, as in `integer_sums.glsl`.
pub const SCALES_BY_ROW: u32 = 16;
pub const ROUNDS_BEFORE_RESIDUAL: u32 = 32;
pub const RESIDUAL_HAS_CODES: u32 = 64;
pub const RESULT_HAS_CODES: u32 = 128;
/// Set for a convolution that is not 1×1 with stride 1. It is a flag because compiling PTX takes so long.
pub const IMPLICIT_GEMM: u32 = 256;
/// Set if the activation is `Arguments::logistic`.
pub const LOGISTIC: u32 = 512;

/// The arguments up to the strides are those of `matmul.glsl`, which explains them.
pub struct Arguments {
    pub first_workgroup: Int,
    pub flags: Int,
    pub result: Address,
    pub a: Address,
    pub b: Address,
    pub bias: Address,
    pub residual: Address,
    pub alpha: Float,
    pub beta: Float,
    pub m: Int,
    pub n: Int,
    pub channels: Int,
    pub a_strides: Strides,
    pub b_strides: Strides,
    pub result_strides: Strides,
    pub residual_strides: Strides,
    /// The items of work, each a split of a tile, and the workgroups that take them in turn.
    pub items: Int,
    pub workgroups: Int,
    /// 1 if neighbouring tiles lie along M, and 0 if along N. The larger operand is then read from memory only once.
    pub counts_rows_first: Int,
    pub partial_sums: Address,
    /// The word of the header that counts the finished splits of the first tile.
    pub first_tile_counter: Int,
    /// The vectors and the steps in all of K.
    pub k_vectors: Int,
    pub steps: Int,
    /// The steps that each split takes. The last may take fewer, but not none.
    pub split_steps: Int,
    pub splits: Divisor,
    pub batch_tiles: Divisor,
    /// The tiles along the axis that is counted first.
    pub line_tiles: Divisor,
    pub logistic: Logistic<Float>,
    /// The remaining arguments are for convolutions. The vertical axis comes first.
    pub window: [WindowArguments; 2],
    pub kernel_width: Divisor,
    pub channel_vectors: Divisor,
}

pub struct WindowArguments {
    pub input: Int,
    pub stride: Int,
    pub dilation: Int,
    pub before: Int,
    pub output: Divisor,
}

pub struct Strides {
    pub row: Int,
    pub batch: Int,
}

impl Strides {
    fn read(parameters: &mut Parameters) -> Self {
        Self { row: parameters.int(), batch: parameters.int() }
    }

    pub fn offset(&self, batch: Int, row: Int) -> Int {
        batch * self.batch + row * self.row
    }
}

impl Arguments {
    pub fn read(parameters: &mut Parameters) -> Self {
        Self {
            first_workgroup: parameters.int(),
            flags: parameters.int(),
            result: parameters.address(),
            a: parameters.address(),
            b: parameters.address(),
            bias: parameters.address(),
            residual: parameters.address(),
            alpha: parameters.float(),
            beta: parameters.float(),
            m: parameters.int(),
            n: parameters.int(),
            channels: parameters.int(),
            a_strides: Strides::read(parameters),
            b_strides: Strides::read(parameters),
            result_strides: Strides::read(parameters),
            residual_strides: Strides::read(parameters),
            items: parameters.int(),
            workgroups: parameters.int(),
            counts_rows_first: parameters.int(),
            partial_sums: parameters.address(),
            first_tile_counter: parameters.int(),
            k_vectors: parameters.int(),
            steps: parameters.int(),
            split_steps: parameters.int(),
            splits: Divisor::read(parameters),
            batch_tiles: Divisor::read(parameters),
            line_tiles: Divisor::read(parameters),
            logistic: Logistic::read(parameters),
            window: [(); 2].map(|()| {
                let [input, stride, dilation, before] = parameters.ints();
                WindowArguments { input, stride, dilation, before, output: Divisor::read(parameters) }
            }),
            kernel_width: Divisor::read(parameters),
            channel_vectors: Divisor::read(parameters),
        }
    }

    /// A row of `a` in the same image as `row` of the result.
    pub fn input_row(&self, row: Int) -> Int {
        let [vertical, horizontal] = &self.window;
        let (image, _) = vertical.output.quotient_and_rest(horizontal.output.quotient_and_rest(row).0);
        Int::select(self.flags.has_bits(IMPLICIT_GEMM), image * vertical.input * horizontal.input, row)
    }

    /// The elements along K, without any padding.
    pub fn depth(&self) -> Int {
        let (taps, _) = self.channel_vectors.quotient_and_rest(self.k_vectors);
        Int::select(self.flags.has_bits(IMPLICIT_GEMM), taps, 1) * self.channels
    }
}

/// One split of one tile.
pub struct WorkItem {
    /// The tile's number among those of all batches.
    pub tile: Int,
    pub split: Int,
    pub batch: Int,
    pub first_row: Int,
    pub first_column: Int,
    pub first_step: Int,
    pub steps: Int,
}

impl WorkItem {
    pub fn locate(desc: &MatmulDesc, arguments: &Arguments, number: Int) -> Self {
        let shape = &desc.tile;
        let (tile, split) = match shape.max_splits {
            1 => (number, Int::Literal(0)),
            _ => arguments.splits.quotient_and_rest(number),
        };
        let (batch, in_batch) = match desc.operands {
            Operands::Floats => arguments.batch_tiles.quotient_and_rest(tile),
            _ => (Int::Literal(0), tile),
        };
        let (line, in_line) = arguments.line_tiles.quotient_and_rest(in_batch);
        let counts_rows_first = arguments.counts_rows_first.eq(1);
        let first_step = split * arguments.split_steps;
        Self {
            tile,
            split,
            batch,
            first_row: Int::select(counts_rows_first, in_line, line) * shape.m,
            first_column: Int::select(counts_rows_first, line, in_line) * shape.n,
            first_step,
            steps: (arguments.steps - first_step).min(arguments.split_steps),
        }
    }
}
