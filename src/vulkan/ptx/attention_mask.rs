//! Loads the mask, or bias, that a PTX attention kernel adds to its scores.

use super::memory::{VECTOR_WIDTH, load_element, load_vector, unpack_f16};
use super::values::{Address, Float, Int, Predicate, Register, when};
use super::wgmma::Accumulator;
use bytemuck::{CheckedBitPattern, NoUninit};

#[derive(Clone, Copy, Debug, PartialEq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum MaskStorage {
    Absent,
    F32,
    F16,
    BF16,
}

/// The mask of one thread's two queries.
pub struct MaskRows {
    pub storage: MaskStorage,
    pub starts: [Address; 2],
    pub key_stride: Int,
    pub key_count: Int,
    /// Set if the keys are contiguous, and every row starts at a multiple of eight elements.
    pub is_aligned: Predicate,
}

impl MaskStorage {
    pub fn bytes(self) -> u32 {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// The one or two elements of `word`.
    fn decode(self, word: Int) -> Vec<Float> {
        match self {
            Self::F16 => unpack_f16(word).into(),
            Self::BF16 => [word * 0x1_0000, word & 0xffff_0000].map(Float::from_bits).into(),
            Self::F32 | Self::Absent => vec![Float::from_bits(word)],
        }
    }
}

impl MaskRows {
    /// Loads each row's terms for the `keys` keys from `first_key` on, in the order of [`Accumulator::row`]. Those of
    /// keys past the end are 0.
    pub fn load(&self, first_key: Int, keys: u32) -> [Vec<Float>; 2] {
        let terms = [(); 2].map(|()| (0..keys / 4).map(|_| Float::fresh()).collect::<Vec<_>>());
        let own_key = first_key + Accumulator::thread_in_row() * VECTOR_WIDTH;
        let keys_left = self.key_count - own_key;
        let bytes = self.storage.bytes();
        let has_whole_vectors = self.is_aligned & (self.key_count % VECTOR_WIDTH).eq(0);
        let for_each_vector = |load: &dyn Fn(Address, u32) -> Vec<Float>| {
            for (start, terms) in self.starts.iter().zip(&terms) {
                let start = start.at(own_key * self.key_stride, bytes);
                for (distance, terms) in (0..).step_by(32).zip(terms.chunks(VECTOR_WIDTH as usize)) {
                    terms.iter().zip(load(start, distance)).for_each(|(term, loaded)| term.set(loaded));
                }
            }
        };
        when(has_whole_vectors, || {
            for_each_vector(&|start, distance| {
                let load = |part| load_vector(start.plus(distance * bytes + 16 * part), keys_left.gt_signed(distance));
                (0..bytes / 2).flat_map(load).flat_map(|word| self.storage.decode(word)).collect()
            });
        });
        when(!has_whole_vectors, || {
            for_each_vector(&|start, distance| {
                let load = |key| load_element(start.at(self.key_stride, key * bytes), bytes, keys_left.gt_signed(key));
                (distance..distance + VECTOR_WIDTH).map(|key| self.storage.decode(load(key))[0]).collect()
            });
        });
        terms
    }
}
