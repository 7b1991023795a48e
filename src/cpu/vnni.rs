//! Integer matmul tiles on processors with VNNI, whose instructions add four products of bytes to each 32-bit lane.
//!
//! Without those instructions, exact integer arithmetic is no faster than floats, and the float kernels run instead.

#![allow(unsafe_code)]
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_variables))]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::sync::LazyLock;

use bytemuck::Pod;

use crate::tensor::PanelLine;

pub const TILE_ROWS: usize = 6;
pub const TILE_PANELS: usize = 4;

/// The sums of a tile, by row and by panel.
pub type TileSums = [[PanelLine; TILE_PANELS]; TILE_ROWS];

/// Proves that the processor has one kind of VNNI.
#[derive(Clone, Copy, Debug)]
pub struct Vnni {
    has_512_bits: bool,
}

impl Vnni {
    pub fn fastest() -> Option<Self> {
        static FASTEST: LazyLock<Option<Vnni>> = LazyLock::new(|| Vnni::all().pop());
        *FASTEST
    }

    /// Lists the kinds that this processor has, the fastest last.
    fn all() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let found = [
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("avxvnni"),
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni"),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let found = [false; 2];
        (0..2).filter(|&kind| found[kind]).map(|kind| Self { has_512_bits: kind == 1 }).collect()
    }

    /// Multiplies up to a tile's `rows` of unsigned bytes, all of one length, by `panels` of signed bytes.
    pub fn multiply(self, rows: &[&[u8]], panels: &[&[PanelLine]], sums: &mut TileSums) {
        #[cfg(target_arch = "x86_64")]
        if self.has_512_bits {
            // SAFETY: this value is made only once the features that the function enables have been detected.
            unsafe { multiply_512(rows, panels, sums) }
        } else {
            // SAFETY: as above.
            unsafe { multiply_256(rows, panels, sums) }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni")]
fn multiply_512(rows: &[&[u8]], panels: &[&[PanelLine]], sums: &mut TileSums) {
    let add = |sums, a, b| _mm512_dpbusd_epi32(sums, _mm512_set1_epi32(a), b);
    match panels.len() {
        TILE_PANELS => all_rows::<_, TILE_PANELS>(add, rows, panels, 0, sums),
        count => {
            for first in (0..count - 1).step_by(2) {
                all_rows::<_, 2>(add, rows, panels, first, sums);
            }
            if count % 2 == 1 {
                all_rows::<_, 1>(add, rows, panels, count - 1, sums);
            }
        }
    }
}

/// With 16 registers of half a line each, a tile's sums fit for only one panel at a time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,avxvnni")]
fn multiply_256(rows: &[&[u8]], panels: &[&[PanelLine]], sums: &mut TileSums) {
    let add = |sums: [__m256i; 2], a, b: [__m256i; 2]| {
        let a = _mm256_set1_epi32(a);
        [_mm256_dpbusd_avx_epi32(sums[0], a, b[0]), _mm256_dpbusd_avx_epi32(sums[1], a, b[1])]
    };
    for first in 0..panels.len() {
        all_rows::<_, 1>(add, rows, panels, first, sums);
    }
}

/// Computes `WIDTH` panels from `first` on. `V` holds a line in registers, and `add` adds one word's products to it.
#[inline(always)]
fn all_rows<V: Pod, const WIDTH: usize>(
    add: impl Fn(V, i32, V) -> V + Copy,
    mut rows: &[&[u8]],
    panels: &[&[PanelLine]],
    first: usize,
    mut sums: &mut [[PanelLine; TILE_PANELS]],
) {
    while !rows.is_empty() {
        let done = match rows.len() {
            TILE_ROWS => tile::<V, TILE_ROWS, WIDTH>(add, rows, panels, first, sums),
            3 | 5 => tile::<V, 3, WIDTH>(add, rows, panels, first, sums),
            2 | 4 => tile::<V, 2, WIDTH>(add, rows, panels, first, sums),
            _ => tile::<V, 1, WIDTH>(add, rows, panels, first, sums),
        };
        rows = &rows[done..];
        sums = &mut sums[done..];
    }
}

/// Computes the first `HEIGHT` rows, and returns `HEIGHT`.
#[inline(always)]
fn tile<V: Pod, const HEIGHT: usize, const WIDTH: usize>(
    add: impl Fn(V, i32, V) -> V,
    rows: &[&[u8]],
    panels: &[&[PanelLine]],
    first: usize,
    out: &mut [[PanelLine; TILE_PANELS]],
) -> usize {
    let depth = rows[0].len();
    let words = depth / 4;
    let mut a: [&[[u8; 4]]; HEIGHT] = [&[]; HEIGHT];
    for row in 0..HEIGHT {
        a[row] = &rows[row].as_chunks().0[..words];
    }
    let mut b: [&[PanelLine]; WIDTH] = [&[]; WIDTH];
    for panel in 0..WIDTH {
        b[panel] = &panels[first + panel][..words];
    }

    let mut sums = [[V::zeroed(); WIDTH]; HEIGHT];
    for word in 0..words {
        for row in 0..HEIGHT {
            let bytes = i32::from_le_bytes(a[row][word]);
            for panel in 0..WIDTH {
                sums[row][panel] = add(sums[row][panel], bytes, bytemuck::cast(b[panel][word]));
            }
        }
    }
    for row in 0..HEIGHT {
        for panel in 0..WIDTH {
            out[row][first + panel] = bytemuck::cast(sums[row][panel]);
        }
    }
    if depth > 4 * words {
        for (row, out) in rows.iter().zip(out).take(HEIGHT) {
            let bytes = row[4 * words..].iter().rev().fold(0, |word, &byte| word << 8 | i32::from(byte));
            for (panel, sum) in panels.iter().zip(out).skip(first).take(WIDTH) {
                *sum = bytemuck::cast(add(bytemuck::cast(*sum), bytes, bytemuck::cast(panel[words])));
            }
        }
    }
    HEIGHT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tensor::PANEL_ROWS;

    #[test]
    fn every_tile_is_exact_with_each_kind_of_vnni_that_this_processor_has() {
        let a = |row: usize, k: usize| (255 - (row * 37 + k * k) % 256) as u8;
        let b = |column: usize, k: usize| (128 + column * 11 + k * 5) as u8 as i8;
        let shapes = (1..=TILE_ROWS).flat_map(|height| (1..=TILE_PANELS).map(move |width| (height, width)));
        for (height, width) in shapes {
            let depth = 3 * height + width - 3;
            let rows = Vec::from_iter((0..height).map(|row| Vec::from_iter((0..depth).map(|k| a(row, k)))));
            let word = |column, word: usize| i32::from_le_bytes([0, 1, 2, 3].map(|k| b(column, 4 * word + k) as u8));
            let line = |panel: usize, at| PanelLine(std::array::from_fn(|lane| word(panel * PANEL_ROWS + lane, at)));
            let panels = Vec::from_iter((0..width).map(|panel| Vec::from_iter((0..6).map(|at| line(panel, at)))));
            for vnni in Vnni::all() {
                let mut sums: TileSums = bytemuck::Zeroable::zeroed();
                let rows = Vec::from_iter(rows.iter().map(Vec::as_slice));
                vnni.multiply(&rows, &Vec::from_iter(panels.iter().map(Vec::as_slice)), &mut sums);
                for (row, column) in (0..height * width * PANEL_ROWS).map(|at| (at % height, at / height)) {
                    let expected: i32 = (0..depth).map(|k| i32::from(a(row, k)) * i32::from(b(column, k))).sum();
                    assert_eq!(sums[row][column / PANEL_ROWS].0[column % PANEL_ROWS], expected, "{vnni:?}");
                }
            }
        }
    }
}
