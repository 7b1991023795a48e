//! Hopper's asynchronous matrix instruction, which a warpgroup of four warps issues together. It multiplies 64 rows of
//! A by N rows of B along 32 bytes of K, and keeps the 32-bit sums in registers.

use super::memory::ROW_BYTES;
use super::module::emit;
use super::values::{Address, Float, Int, List, Register, compute};

pub const WARPGROUP_THREADS: u32 = 128;
pub const WGMMA_M: u32 = 64;
/// The extent along K in f16 elements, and in bytes.
pub const WGMMA_K: u32 = 16;
pub const WGMMA_K_BYTES: u32 = 32;

/// One thread's sums of a 64 × N product. It has two rows, and two adjacent columns of every eight.
pub struct Accumulator(Vec<Float>);

/// Tells `wgmma` where an operand lies in shared memory, and that it has the layout of `tile.rs`.
#[derive(Clone, Copy)]
pub struct MatrixDescriptor {
    lower_word: Int,
}

impl MatrixDescriptor {
    /// For an operand whose rows run along K.
    pub fn new(tile: Int) -> Self {
        Self::transposed(tile, 16)
    }

    /// For an operand whose rows run along N. The tile of its next 64 columns lies `tile_bytes` further on.
    pub fn transposed(tile: Int, tile_bytes: u32) -> Self {
        // All distances count 16 bytes.
        Self { lower_word: (tile >> 4 & 0x3fff) + (tile_bytes >> 4 << 16) }
    }

    pub fn plus(self, bytes: impl Into<Int>) -> Self {
        Self { lower_word: self.lower_word + (bytes.into() >> 4) }
    }

    fn operand(self) -> Address {
        const SWIZZLE_128_BYTES: u32 = 1 << 30;
        let upper_word = Int::variable(SWIZZLE_128_BYTES | (8 * ROW_BYTES) >> 4);
        compute!("mov.b64", format!("{{{}, {upper_word}}}", self.lower_word))
    }
}

impl Accumulator {
    pub fn zeros(columns: u32) -> Self {
        Self((0..columns / 2).map(|_| Float::variable(0.0)).collect())
    }

    /// For sums that are set before they are used.
    pub fn undefined(columns: u32) -> Self {
        Self((0..columns / 2).map(|_| Float::fresh()).collect())
    }

    /// The position of this thread's upper row in its warpgroup's 64. The lower row is eight further on.
    pub fn upper_row() -> Int {
        Int::thread() % WARPGROUP_THREADS / 32 * 16 + Int::thread() % 32 / 4
    }

    /// The position of this thread among the four that share its rows.
    pub fn thread_in_row() -> Int {
        Int::thread() % 4
    }

    pub fn all(&self) -> &[Float] {
        &self.0
    }

    /// The sums of the upper row (0) or the lower (1). If B's rows are in `RowOrder::ByLane`, each eight are adjacent
    /// columns, and start at column `8 * thread_in_row` of the next 32.
    pub fn row(&self, row: u32) -> Vec<Float> {
        self.0.chunks(2).skip(row as usize).step_by(2).flatten().copied().collect()
    }

    /// Starts to add A × Bᵀ in f16 to the sums. Unless it `accumulates`, the product replaces them.
    pub fn multiply(&self, a: MatrixDescriptor, b: MatrixDescriptor, accumulates: bool) {
        emit!(
            "{}, {}, {}, {}, 1, 1, 0, 0",
            self.instruction(16, "f16"),
            a.operand(),
            b.operand(),
            u8::from(accumulates)
        );
    }

    /// Starts to add A × B in f16, where A is a fragment in registers.
    pub fn multiply_fragment(&self, a: &[Int], transposed_b: MatrixDescriptor) {
        emit!("{}, {{{}}}, {}, 1, 1, 1, 1", self.instruction(16, "f16"), List(a), transposed_b.operand());
    }

    /// Like [`Self::multiply`] in bf16, where A is a fragment in registers.
    pub fn multiply_bf16(&self, a: &[Int], b: MatrixDescriptor, accumulates: bool) {
        emit!("{}, {{{}}}, {}, {}, 1, 1, 0", self.instruction(16, "bf16"), List(a), b.operand(), u8::from(accumulates));
    }

    /// Starts to add A × Bᵀ for f32 operands, whose lowest 13 bits are ignored.
    pub fn multiply_tf32(&self, a: MatrixDescriptor, b: MatrixDescriptor) {
        emit!("{}, {}, {}, 1, 1, 1", self.instruction(8, "tf32"), a.operand(), b.operand());
    }

    /// Starts to add A × Bᵀ for unsigned bytes in A and signed bytes in B. The registers then hold the bits of integers.
    pub fn multiply_codes(&self, a: MatrixDescriptor, b: MatrixDescriptor) {
        emit!("{}, {}, {}, 1", self.typed_instruction(32, "s32.u8.s8"), a.operand(), b.operand());
    }

    fn instruction(&self, k: u32, operands: &str) -> String {
        self.typed_instruction(k, &format!("f32.{operands}.{operands}"))
    }

    fn typed_instruction(&self, k: u32, types: &str) -> String {
        let n = 2 * self.0.len();
        format!("wgmma.mma_async.sync.aligned.m64n{n}k{k}.{types} {{{}}}", List(&self.0))
    }
}

/// The number of this thread's warpgroup.
pub fn warpgroup() -> Int {
    (Int::thread() / WARPGROUP_THREADS).warp_uniform()
}

/// Makes a group of the products that `body` starts. Their registers must not be touched until it has been awaited.
pub fn start_products(body: impl FnOnce()) {
    emit!("wgmma.fence.sync.aligned");
    body();
    emit!("wgmma.commit_group.sync.aligned");
}

/// Waits for this warpgroup's products, but for its newest `pending` groups.
pub fn await_products(pending: u32) {
    emit!("wgmma.wait_group.sync.aligned {pending}");
}
