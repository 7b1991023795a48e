//! The f32 GEMM microkernel: accumulates a tile of the output in SIMD registers, and stores it through the epilogue.
//!
//! A is read in place. Most layers have too few columns to repay packing it.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, SimdOp};

use super::packing::PackedLayout;
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::ops::epilogue::Epilogue;
use crate::cpu::ops::matrix::Matrix;
use crate::cpu::simd::{clamped, store_partial};

/// The rows in a full tile.
pub const TILE_ROWS: usize = 6;
/// The steps along K in one iteration of the inner loop.
const K_UNROLL: usize = 4;
const LINE_ELEMENTS: usize = CACHE_LINE / size_of::<f32>();

/// Where the result of a GEMM goes.
pub struct GemmOutput<'a, T> {
    /// The output, from its first element on.
    pub out: &'a mut [T],
    pub columns: usize,
    /// Elements from one row of `out` to the next.
    pub stride: usize,
    /// The microkernel applies all of this but `function`, which is left to the caller.
    pub epilogue: Epilogue<'a, T>,
    /// Elements from one row of the residual to the next.
    pub residual_stride: usize,
}

/// Adds the contribution of one packed block of B to the output.
pub struct Microkernel<'a> {
    /// The matching columns of A. Each row is contiguous.
    pub a: Matrix<'a, f32>,
    pub strips: &'a [f32],
    /// The next block, which is prefetched meanwhile.
    pub next: &'a [f32],
    pub output: GemmOutput<'a, f32>,
    /// The first block along K adds the bias and the residual. The others add what is in the output already.
    pub is_first: bool,
}

impl SimdOp for Microkernel<'_> {
    type Output = ();

    #[inline(always)]
    fn eval<I: Isa>(self, isa: I) {
        if const { PackedLayout::vectors_for::<I>() == 4 } { self.run::<I, 4>(isa) } else { self.run::<I, 2>(isa) }
    }
}

impl Microkernel<'_> {
    /// `STRIP` is the width of the strips in vectors: 2 or 4.
    #[inline(always)]
    fn run<I: Isa, const STRIP: usize>(mut self, isa: I) {
        self.next = &self.next[..self.next.len().min(self.strips.len())];
        let mut row = 0;
        while row < self.a.shape[0] {
            row += match self.a.shape[0] - row {
                // Tiles of three or four rows keep the multipliers busy, and tiles of one or two would not.
                6 | 9 | 10 | 12.. => self.rows::<I, TILE_ROWS, STRIP>(isa, row),
                4 | 5 | 7 | 8 | 11 => self.rows::<I, 4, STRIP>(isa, row),
                3 => self.rows::<I, 3, STRIP>(isa, row),
                _ => self.rows::<I, 1, STRIP>(isa, row),
            };
        }
    }

    /// Computes all the columns of `HEIGHT` rows, and returns `HEIGHT`.
    #[inline(always)]
    fn rows<I: Isa, const HEIGHT: usize, const STRIP: usize>(&mut self, isa: I, row: usize) -> usize {
        let lanes = isa.f32().len();
        let columns = self.output.columns;
        let mut column = 0;
        let mut a = [self.a.row(row); HEIGHT];
        for (offset, a) in a.iter_mut().enumerate() {
            *a = self.a.row(row + offset);
        }
        while column < columns {
            let vectors = (columns - column).div_ceil(lanes).min(STRIP);
            if vectors == 1 {
                self.tile::<I, HEIGHT, 1>(isa, &a, row, column);
            } else if vectors == 2 {
                self.tile::<I, HEIGHT, 2>(isa, &a, row, column);
            } else if const { STRIP > 2 } {
                // The constant condition keeps these tiles from being compiled where they cannot occur.
                if vectors == 3 {
                    self.tile::<I, HEIGHT, 3>(isa, &a, row, column);
                } else {
                    self.tile::<I, HEIGHT, 4>(isa, &a, row, column);
                }
            }
            column += STRIP * lanes;
        }
        HEIGHT
    }

    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "the indices are into each row's chunks, not into the rows")]
    fn tile<I: Isa, const HEIGHT: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        a: &[&[f32]; HEIGHT],
        row: usize,
        column: usize,
    ) {
        let ops = isa.f32();
        let k = self.a.shape[1];
        let width = VECTORS * ops.len();
        let strip = &self.strips[column * k..][..width * k];
        let iterations = k / K_UNROLL;
        let lines = width.div_ceil(2 * LINE_ELEMENTS);
        let pitch = self.prefetch_pitch();
        // Once the next block has been prefetched, a tile prefetches its own strip, which costs nothing.
        let mut ahead = if self.next.is_empty() { strip } else { self.next }.as_ptr();
        self.next = self.next.get(iterations * lines * pitch..).unwrap_or_default();

        let mut sums = [[ops.zero(); VECTORS]; HEIGHT];
        let mut chunks: [&[[f32; K_UNROLL]]; HEIGHT] = [&[]; HEIGHT];
        for (chunks, a) in chunks.iter_mut().zip(a) {
            *chunks = &a.as_chunks().0[..iterations];
        }
        let mut rest = strip;
        for iteration in 0..iterations {
            for _ in 0..lines {
                ops.prefetch(ahead);
                ahead = ahead.wrapping_add(pitch);
            }
            for term in 0..K_UNROLL {
                // This check also keeps the compiler from interleaving the terms, for which registers are too few.
                let b;
                (b, rest) = rest.split_at(width);
                add_term(
                    isa,
                    &mut sums,
                    #[inline(always)]
                    |row| chunks[row][iteration][term],
                    b,
                );
            }
        }
        for term in iterations * K_UNROLL..k {
            add_term(
                isa,
                &mut sums,
                #[inline(always)]
                |row| a[row][term],
                &strip[term * width..],
            );
        }
        // The two calls are separate so that the usual case has a constant width.
        if column + width <= self.output.columns {
            self.store(isa, sums, [row, column], width);
        } else {
            self.store(isa, sums, [row, column], self.output.columns - column);
        }
    }

    /// Returns how far each prefetch moves on. A tall band spreads the next block over all its tiles, since a burst of
    /// misses would hold up the loads of this block.
    #[inline(always)]
    fn prefetch_pitch(&self) -> usize {
        match self.a.shape[0] / TILE_ROWS {
            0..11 => LINE_ELEMENTS,
            11..16 => LINE_ELEMENTS * 3 / 4,
            _ => LINE_ELEMENTS / 2,
        }
    }

    #[inline(always)]
    fn store<I: Isa, const HEIGHT: usize, const VECTORS: usize>(
        &mut self,
        isa: I,
        mut sums: [[I::F32; VECTORS]; HEIGHT],
        [row, column]: [usize; 2],
        width: usize,
    ) {
        let GemmOutput { stride, epilogue, residual_stride, .. } = self.output;
        let out = &mut self.output.out[row * stride + column..][..(HEIGHT - 1) * stride + width];
        if self.is_first {
            let bias = load_row::<I, VECTORS>(isa, &epilogue.bias[column..][..width]);
            for sums in &mut sums {
                add_row(isa, sums, bias);
            }
        }
        let terms = match epilogue.residual {
            _ if !self.is_first => Some((&*out, stride)),
            residual => residual.map(|all| (&all[row * residual_stride + column..], residual_stride)),
        };
        if let Some((terms, stride)) = terms {
            for (row, sums) in sums.iter_mut().enumerate() {
                add_row(isa, sums, load_row(isa, &terms[row * stride..][..width]));
            }
        }
        for (row, sums) in sums.iter().enumerate() {
            store_row(isa, sums, epilogue.bounds, &mut out[row * stride..][..width]);
        }
    }
}

#[inline(always)]
fn add_term<I: Isa, const HEIGHT: usize, const VECTORS: usize>(
    isa: I,
    sums: &mut [[I::F32; VECTORS]; HEIGHT],
    a: impl Fn(usize) -> f32,
    b: &[f32],
) {
    let ops = isa.f32();
    let mut vectors = [ops.zero(); VECTORS];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = ops.load(&b[index * ops.len()..]);
    }
    for (row, sums) in sums.iter_mut().enumerate() {
        let a = ops.splat(a(row));
        for (sum, b) in sums.iter_mut().zip(vectors) {
            *sum = ops.mul_add(a, b, *sum);
        }
    }
}

#[inline(always)]
fn add_row<I: Isa, const VECTORS: usize>(isa: I, sums: &mut [I::F32; VECTORS], terms: [I::F32; VECTORS]) {
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = isa.f32().add(*sum, term);
    }
}

/// The last vector may overhang `row`.
#[inline(always)]
fn load_row<I: Isa, const VECTORS: usize>(isa: I, row: &[f32]) -> [I::F32; VECTORS] {
    let ops = isa.f32();
    let (whole, last) = row.split_at((VECTORS - 1) * ops.len());
    let mut vectors = [ops.zero(); VECTORS];
    for (index, vector) in vectors[..VECTORS - 1].iter_mut().enumerate() {
        *vector = ops.load(&whole[index * ops.len()..]);
    }
    vectors[VECTORS - 1] = if last.len() == ops.len() { ops.load(last) } else { ops.load_pad(last).0 };
    vectors
}

/// The last vector may overhang `row`.
#[inline(always)]
fn store_row<I: Isa, const VECTORS: usize>(isa: I, sums: &[I::F32; VECTORS], bounds: (f32, f32), row: &mut [f32]) {
    let ops = isa.f32();
    let (whole, last) = row.split_at_mut((VECTORS - 1) * ops.len());
    let sum = clamped(isa, sums[VECTORS - 1], bounds);
    for (index, &sum) in sums[..VECTORS - 1].iter().enumerate() {
        ops.store(clamped(isa, sum, bounds), &mut whole[index * ops.len()..]);
    }
    if last.len() == ops.len() {
        return ops.store(sum, last);
    }
    store_partial(isa, sum, last);
}

#[cfg(test)]
mod tests {
    use rten_simd::isa::GenericIsa;

    use super::*;
    use crate::graph::Unary;

    /// A processor uses only some of the tiles, so the portable vectors try them all.
    #[test]
    fn every_tile_is_exact_passes_nan_and_writes_only_its_own_columns() {
        let numbers = |len: usize, step: usize| Vec::from_iter((0..len).map(|at| (at * step % 11) as f32 - 5.0));
        let shapes = (1..=15).flat_map(|rows| (1..=21).map(move |columns| (rows, 1 + (rows + columns) % 9, columns)));
        for ((rows, k, columns), vectors) in shapes.flat_map(|shape| [(shape, 2), (shape, 4)]) {
            let mut a = numbers(rows * k, 3);
            let b = numbers(k * columns, 7);
            let stride = columns + 2;
            let bias = numbers(columns, 5);
            let residual = numbers(rows * columns, 4);
            a[rows / 2 * k] = if rows % 2 == 0 { f32::NAN } else { 1.0 };
            let strips = PackedLayout { lanes: 4, vectors };
            let mut packed = vec![f32::NAN; strips.len([k, columns])];
            strips.pack(Matrix::dense(&b, [k, columns]), &mut packed);
            let epilogue = Epilogue::new(&bias, Some(&residual), Some(Unary::Clip { min: -20.0, max: 30.0 }));
            for is_first in [true, false] {
                let mut out = numbers(rows * stride, 2);
                let mut expected = out.clone();
                for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns)) {
                    let sum: f32 = (0..k).map(|term| a[row * k + term] * b[term * columns + column]).sum();
                    let slot = &mut expected[row * stride + column];
                    let added = if is_first { bias[column] + residual[row * columns + column] } else { *slot };
                    *slot = (sum + added).clamp(-20.0, 30.0);
                }
                let output = GemmOutput { out: &mut out, columns, stride, epilogue, residual_stride: columns };
                let block =
                    Microkernel { a: Matrix::dense(&a, [rows, k]), strips: &packed, next: &b, output, is_first };
                let isa = GenericIsa::new();
                if vectors == 4 {
                    block.run::<_, 4>(isa)
                } else {
                    block.run::<_, 2>(isa)
                }
                let same = out.iter().zip(&expected).all(|(x, y)| x == y || x.is_nan() && y.is_nan());
                assert!(same, "{rows}x{k}x{columns} in {vectors} vectors: {out:?} is not {expected:?}");
            }
        }
    }
}
