//! The order in which the kernel reads the right side of a product.
//!
//! A matrix is cut into panels of columns, a panel into blocks of rows, and a block into strips as wide as the kernel's
//! tile. Each strip is row-major, and the last is padded with zeros to whole vectors.

use std::ops::Range;

use bytemuck::Pod;
use half::f16;
use rten_simd::ops::BitOps;
use rten_simd::{Isa, SimdOp};

use super::matrix::Matrix;
use crate::tensor::Encoding;

/// Columns in a panel. Threads share a product that has few rows by its panels.
const PANEL: usize = 64;
/// Rows in a block, which stays in the second-level cache while a band of the left side goes by.
pub const BLOCK: usize = 512;

/// Columns in each panel but the last of a `[depth, columns]` matrix. One that is no larger than a block is not cut.
pub fn panel_width(depth: usize, columns: usize) -> usize {
    if depth * columns <= BLOCK * PANEL && columns <= 8 * PANEL { columns } else { columns.min(PANEL) }
}

/// `0..len` in pieces of `size`.
pub fn pieces(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size.max(1)).map(move |first| first..len.min(first + size))
}

/// The width of a strip.
#[derive(Clone, Copy)]
pub struct Strips {
    pub lanes: usize,
    pub vectors: usize,
}

impl Strips {
    /// Six rows of sums take three quarters of the registers, of which AVX-512 and NEON have 32 and the others 16.
    #[inline(always)]
    pub fn of(isa: impl Isa) -> Self {
        let lanes = isa.f32().len();
        Self { lanes, vectors: if lanes == 16 || cfg!(target_arch = "aarch64") { 4 } else { 2 } }
    }

    pub fn of_this_processor() -> Self {
        struct Ask;

        impl SimdOp for Ask {
            type Output = Strips;

            fn eval<I: Isa>(self, isa: I) -> Strips {
                Strips::of(isa)
            }
        }

        Ask.dispatch()
    }

    /// How many elements a matrix of this shape has once it is packed.
    pub fn len(self, [depth, columns]: [usize; 2]) -> usize {
        depth * columns.next_multiple_of(self.lanes)
    }

    /// Packs a panel, or some blocks of one, into the start of `out`.
    pub fn pack<T: Pod>(self, panel: Matrix<T>, mut out: &mut [T]) {
        for rows in pieces(panel.shape[0], BLOCK) {
            for columns in pieces(panel.shape[1], self.vectors * self.lanes) {
                let source = panel.narrow(0, rows.clone()).narrow(1, columns);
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

    /// The same for the bits of an encoded panel, which it decodes a block at a time.
    pub fn pack_encoded(self, panel: Matrix<f16>, encoding: Encoding, out: &mut [f32]) {
        let [depth, columns] = panel.shape;
        let mut bits = vec![f16::ZERO; self.len([depth.min(BLOCK), columns])];
        for (rows, out) in pieces(depth, BLOCK).zip(out[..self.len(panel.shape)].chunks_mut(bits.len())) {
            self.pack(panel.narrow(0, rows), &mut bits);
            encoding.decode(&bits[..out.len()], out);
        }
    }
}
