//! A kernel's parameters, its loads and stores of global memory, and its conversions to and from f16.

use bytemuck::{CheckedBitPattern, NoUninit};

use super::module::emit;
use super::values::{Address, Float, Int, List, Predicate, Register, compute, when};

/// A vector is the widest access.
pub const VECTOR_BYTES: u32 = 16;
/// The f16 elements in a vector.
pub const VECTOR_WIDTH: u32 = Element::F16.vector_width();
/// A row of a tile in shared memory.
pub const ROW_VECTORS: u32 = 8;
pub const ROW_BYTES: u32 = ROW_VECTORS * VECTOR_BYTES;

/// The type of a matmul's floats. Its number is its size.
#[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(u8)]
pub enum Element {
    F16 = 2,
    F32 = 4,
}

impl Element {
    pub(super) const fn bytes(self) -> u32 {
        self as u32
    }

    pub const fn vector_width(self) -> u32 {
        VECTOR_BYTES / self.bytes()
    }

    pub(super) fn unpack(self, vector: [Int; 4]) -> Vec<Float> {
        match self {
            Self::F16 => vector.map(unpack_f16).concat(),
            Self::F32 => vector.map(Float::from_bits).to_vec(),
        }
    }

    pub(super) fn pack(self, values: &[Float]) -> [Int; 4] {
        std::array::from_fn(|word| match self {
            Self::F16 => pack_f16(values[2 * word], values[2 * word + 1]),
            Self::F32 => values[word].to_bits(),
        })
    }
}

/// Reads a kernel's parameters in order.
#[derive(Default)]
pub struct Parameters {
    offset: u32,
}

impl Parameters {
    pub fn int(&mut self) -> Int {
        self.read("ld.param.b32", 4)
    }

    pub fn float(&mut self) -> Float {
        self.read("ld.param.b32", 4)
    }

    pub fn address(&mut self) -> Address {
        self.read("ld.param.b64", 8)
    }

    pub fn ints<const N: usize>(&mut self) -> [Int; N] {
        [(); N].map(|()| self.int())
    }

    fn read<T: Register>(&mut self, opcode: &str, bytes: u32) -> T {
        let offset = self.offset;
        self.offset += bytes;
        compute!(opcode, format!("[parameters + {offset}]"))
    }
}

/// Loads 16 bytes, or gives zeros where they are not `wanted`.
pub fn load_vector(address: Address, wanted: Predicate) -> [Int; 4] {
    let words = [0; 4].map(Int::variable);
    emit!("@{wanted} ld.global.v4.b32 {{{}}}, [{address}]", List(&words));
    words
}

/// Like [`load_vector`], for 8 bytes.
pub fn load_pair(address: Address, wanted: Predicate) -> [Int; 2] {
    let words = [0; 2].map(Int::variable);
    emit!("@{wanted} ld.global.v2.b32 {{{}}}, [{address}]", List(&words));
    words
}

/// Loads an element of 2 or 4 `bytes`, or gives zero where it is not `wanted`.
pub fn load_element(address: Address, bytes: u32, wanted: Predicate) -> Int {
    let word = Int::variable(0);
    emit!("@{wanted} ld.global.u{} {word}, [{address}]", 8 * bytes);
    word
}

pub fn store_vector(address: Address, words: [Int; 4], wanted: Predicate) {
    emit!("@{wanted} st.global.v4.b32 [{address}], {{{}}}", List(&words));
}

/// Whole warps that wait for each other at one of the workgroup's named barriers.
pub struct ThreadGroup {
    /// Barrier 0 is that of the whole workgroup.
    pub barrier: Int,
    pub threads: u32,
}

impl ThreadGroup {
    pub fn synchronise(&self) {
        emit!("bar.sync {}, {}", self.barrier, self.threads);
    }

    /// Synchronises, and returns whether `condition` holds in any of the threads.
    pub fn any(&self, condition: Predicate) -> Predicate {
        compute!("bar.red.or.pred", self.barrier, self.threads, condition)
    }
}

pub fn unpack_f16(pair: Int) -> [Float; 2] {
    let [low, high] = [(); 2].map(|()| Float::fresh());
    emit!("mov.b32 {{%low, %high}}, {pair}");
    emit!("cvt.f32.f16 {low}, %low");
    emit!("cvt.f32.f16 {high}, %high");
    [low, high]
}

pub fn pack_f16(low: Float, high: Float) -> Int {
    compute!("cvt.rn.f16x2.f32", high, low)
}

/// Clamps the finite `values` of one row to the range of f16, in place. If that changes one and the row `exists`, sets
/// the saturation flag at the start of `header`.
pub fn saturate(values: &[Float], exists: Predicate, header: Address) {
    const LARGEST: f32 = 65504.0;
    /// The smallest value that rounds to infinity.
    const OVERFLOW: f32 = 65520.0;
    let mut largest = Float::Literal(0.0);
    for value in values {
        largest = largest.max(value.abs());
    }
    when(exists & !largest.lt(OVERFLOW), || {
        for &value in values {
            // The added multiple is too small to change an f16 value, unless it is infinite or NaN.
            value.set(value.mul_add(f32::MIN_POSITIVE, value.max(-LARGEST).min(LARGEST)));
        }
        emit!("@{} st.global.u32 [{header}], 1", largest.lt(f32::INFINITY));
    });
}
