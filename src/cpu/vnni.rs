//! Integer matmul tiles on processors with VNNI, whose instructions add four products of bytes to each 32-bit lane.
//!
//! Without those instructions, exact integer arithmetic is no faster than floats, and the float kernels run instead.

#![allow(unsafe_code)]
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code, unused_variables))]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
use bytemuck::cast;

use crate::tensor::PanelLine;

pub const TILE_ROWS: usize = 6;
pub const TILE_PANELS: usize = 4;

/// The sums of a tile, by row and by panel.
pub type TileSums = [[PanelLine; TILE_PANELS]; TILE_ROWS];

/// The instruction itself. It takes sums, unsigned bytes and signed bytes, and adds four products to each sum.
pub trait AddProducts: Fn(PanelLine, PanelLine, PanelLine) -> PanelLine + Copy {}

impl<F: Fn(PanelLine, PanelLine, PanelLine) -> PanelLine + Copy> AddProducts for F {}

/// Code that is compiled for each kind of VNNI. Only inlined code benefits, so mark `run` as `#[inline(always)]`.
pub trait VnniKernel {
    type Output;

    fn run(self, add_products: impl AddProducts) -> Self::Output;
}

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
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("avxvnni"),
            is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni"),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let found = [false; 2];
        (0..2).filter(|&kind| found[kind]).map(|kind| Self { has_512_bits: kind == 1 }).collect()
    }

    pub fn run<K: VnniKernel>(self, kernel: K) -> K::Output {
        #[cfg(target_arch = "x86_64")]
        if self.has_512_bits {
            // SAFETY: this value is made only once the features that the function enables have been detected.
            unsafe { run_512(kernel) }
        } else {
            // SAFETY: as above.
            unsafe { run_256(kernel) }
        }
        #[cfg(not(target_arch = "x86_64"))]
        unreachable!("only x86-64 has VNNI")
    }

    /// Multiplies up to a tile's `rows` of unsigned bytes, all of one length, by `panels` of signed bytes.
    pub fn multiply(self, rows: &[&[u8]], panels: &[&[PanelLine]], sums: &mut TileSums) {
        if self.has_512_bits {
            self.run(Tile::<TILE_PANELS> { rows, panels, sums });
        } else {
            // With 16 registers of half a line each, the sums fit for only one panel at a time.
            self.run(Tile::<1> { rows, panels, sums });
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512vnni")]
fn run_512<K: VnniKernel>(kernel: K) -> K::Output {
    kernel.run(|sums, unsigned, signed| cast(_mm512_dpbusd_epi32(cast(sums), cast(unsigned), cast(signed))))
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,fma,avxvnni")]
fn run_256<K: VnniKernel>(kernel: K) -> K::Output {
    kernel.run(|sums, unsigned, signed| {
        let [sums, unsigned, signed]: [[__m256i; 2]; 3] = cast([sums, unsigned, signed]);
        cast([
            _mm256_dpbusd_avx_epi32(sums[0], unsigned[0], signed[0]),
            _mm256_dpbusd_avx_epi32(sums[1], unsigned[1], signed[1]),
        ])
    })
}

/// Asks for the line that lies `ahead` lines after `line` to be brought into the cache. There need not be one.
#[inline(always)]
pub fn prefetch_line<T>(line: &T, ahead: usize) {
    let address = std::ptr::from_ref(line).cast::<PanelLine>().wrapping_add(ahead);
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address is harmless.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
}

/// The arguments of [`Vnni::multiply`]. The sums of up to `MAX_WIDTH` panels are in registers at once.
struct Tile<'a, const MAX_WIDTH: usize> {
    rows: &'a [&'a [u8]],
    panels: &'a [&'a [PanelLine]],
    sums: &'a mut TileSums,
}

impl<const MAX_WIDTH: usize> VnniKernel for Tile<'_, MAX_WIDTH> {
    type Output = ();

    #[inline(always)]
    fn run(self, add: impl AddProducts) {
        let Self { rows, panels, sums } = self;
        let mut first = 0;
        while first < panels.len() {
            first += match MAX_WIDTH.min(panels.len() - first) {
                TILE_PANELS => all_rows::<TILE_PANELS>(add, rows, panels, first, sums),
                2 | 3 => all_rows::<2>(add, rows, panels, first, sums),
                _ => all_rows::<1>(add, rows, panels, first, sums),
            };
        }
    }
}

/// Computes `WIDTH` panels from `first` on, and returns `WIDTH`.
#[inline(always)]
fn all_rows<const WIDTH: usize>(
    add: impl AddProducts,
    mut rows: &[&[u8]],
    panels: &[&[PanelLine]],
    first: usize,
    mut sums: &mut [[PanelLine; TILE_PANELS]],
) -> usize {
    while !rows.is_empty() {
        let done = match rows.len() {
            TILE_ROWS => tile::<TILE_ROWS, WIDTH>(add, rows, panels, first, sums),
            3 | 5 => tile::<3, WIDTH>(add, rows, panels, first, sums),
            2 | 4 => tile::<2, WIDTH>(add, rows, panels, first, sums),
            _ => tile::<1, WIDTH>(add, rows, panels, first, sums),
        };
        rows = &rows[done..];
        sums = &mut sums[done..];
    }
    WIDTH
}

/// Computes the first `HEIGHT` rows, and returns `HEIGHT`.
#[inline(always)]
fn tile<const HEIGHT: usize, const WIDTH: usize>(
    add: impl AddProducts,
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

    let mut sums = [[PanelLine::splat(0); WIDTH]; HEIGHT];
    for word in 0..words {
        for row in 0..HEIGHT {
            let bytes = PanelLine::splat(i32::from_le_bytes(a[row][word]));
            for panel in 0..WIDTH {
                sums[row][panel] = add(sums[row][panel], bytes, b[panel][word]);
            }
        }
    }
    for row in 0..HEIGHT {
        for panel in 0..WIDTH {
            out[row][first + panel] = sums[row][panel];
        }
    }
    if depth > 4 * words {
        for (row, out) in rows.iter().zip(out).take(HEIGHT) {
            let bytes = row[4 * words..].iter().rev().fold(0, |word, &byte| word << 8 | i32::from(byte));
            for (panel, sum) in panels.iter().zip(out).skip(first).take(WIDTH) {
                *sum = add(*sum, PanelLine::splat(bytes), panel[words]);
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
