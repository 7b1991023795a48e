//! Weight packing: the order in which the microkernel reads the right operand B of a GEMM.
//!
//! B is cut into panels of columns, a panel into blocks along K, and a block into strips as wide as the microkernel's
//! tile. Each strip is row-major, and the last is padded with zeros to whole vectors.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;
use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use crate::cpu::ops::matrix::Matrix;
use crate::tensor::Encoding;

/// The columns in a panel. Threads split a GEMM that has few rows by its panels.
const PANEL_WIDTH: usize = 64;
/// The rows of B in a block, which stays in the L2 cache while a band of A goes by.
pub const K_BLOCK: usize = 512;

/// Returns the columns in each panel but the last of a `[k, n]` matrix. A matrix no larger than a block is not cut.
pub fn panel_width(k: usize, n: usize) -> usize {
    if k * n <= K_BLOCK * PANEL_WIDTH && n <= 8 * PANEL_WIDTH { n } else { n.min(PANEL_WIDTH) }
}

/// Splits `0..len` into ranges of `size`.
pub fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size.max(1)).map(move |first| first..len.min(first + size))
}

/// The packed layout for one instruction set. A strip is `vectors * lanes` columns wide.
#[derive(Clone, Copy)]
pub struct PackedLayout {
    pub lanes: usize,
    pub vectors: usize,
}

impl PackedLayout {
    /// Returns the vectors in a row of the microkernel's tile. Six rows of accumulators take three quarters of the
    /// registers, of which AVX-512 and NEON have 32 and the others 16.
    pub const fn vectors_for<I: Isa>() -> usize {
        if size_of::<I::F32>() == 64 || cfg!(target_arch = "aarch64") { 4 } else { 2 }
    }

    pub fn of_this_processor() -> Self {
        struct Detect;

        impl SimdOp for Detect {
            type Output = PackedLayout;

            fn eval<I: Isa>(self, isa: I) -> PackedLayout {
                PackedLayout { lanes: isa.f32().len(), vectors: PackedLayout::vectors_for::<I>() }
            }
        }

        Detect.dispatch()
    }

    /// Returns how many elements a matrix of this shape has once it is packed.
    pub fn len(self, [k, n]: [usize; 2]) -> usize {
        k * n.next_multiple_of(self.lanes)
    }

    /// Packs a panel, or some blocks of one, into the start of `out`.
    pub fn pack<T: Pod>(self, panel: Matrix<T>, mut out: &mut [T]) {
        for rows in pieces(panel.shape[0], K_BLOCK) {
            for columns in pieces(panel.shape[1], self.vectors * self.lanes) {
                let source = panel.slice(0, rows.clone()).slice(1, columns);
                let strip;
                (strip, out) = out.split_at_mut(self.len(source.shape));
                let width = strip.len() / rows.len();
                if source.shape[1] < width {
                    strip.fill(T::zeroed());
                }
                source.copy_to(strip, width);
            }
        }
    }

    /// Undoes the packing of a whole matrix, and writes it row-major.
    pub fn unpack<T: Pod>(self, mut packed: &[T], [k, n]: [usize; 2], out: &mut [T]) {
        for panel in pieces(n, panel_width(k, n)) {
            for rows in pieces(k, K_BLOCK) {
                for columns in pieces(panel.len(), self.vectors * self.lanes) {
                    let strip;
                    (strip, packed) = packed.split_at(self.len([rows.len(), columns.len()]));
                    for (row, values) in rows.clone().zip(strip.chunks(strip.len() / rows.len())) {
                        out[row * n + panel.start + columns.start..][..columns.len()]
                            .copy_from_slice(&values[..columns.len()]);
                    }
                }
            }
        }
    }

    /// Packs a panel of an encoded constant, and decodes it a block at a time.
    pub fn pack_encoded(self, panel: Matrix<f16>, encoding: Encoding, out: &mut [f32]) {
        let [k, n] = panel.shape;
        let mut bits = vec![f16::ZERO; self.len([k.min(K_BLOCK), n])];
        for (rows, out) in pieces(k, K_BLOCK).zip(out[..self.len(panel.shape)].chunks_mut(bits.len())) {
            self.pack(panel.slice(0, rows), &mut bits);
            encoding.decode(&bits[..out.len()], out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unpacking_gives_back_what_was_packed() {
        for layout in [PackedLayout { lanes: 8, vectors: 2 }, PackedLayout { lanes: 16, vectors: 4 }] {
            for [k, n] in [[1, 4], [7, 333], [600, 70], [1030, 129]] {
                let values: Vec<_> = (0..k * n).map(|index| index as f32).collect();
                let mut packed = vec![0.0; layout.len([k, n])];
                for columns in pieces(n, panel_width(k, n)) {
                    let out = &mut packed[columns.start * k..];
                    layout.pack(Matrix::dense(&values, [k, n]).slice(1, columns), out);
                }
                let mut unpacked = vec![0.0; k * n];
                layout.unpack(&packed, [k, n], &mut unpacked);
                assert!(unpacked == values, "{k}x{n}");
            }
        }
    }
}
