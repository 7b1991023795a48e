//! Lets plain loops use the widest vectors of the processor that they run on, and has helpers for vector code.

use rten_simd::ops::{BitOps, NumOps};
use rten_simd::{Isa, Simd, SimdOp};

use super::memory::CACHE_LINE;

/// Compiles `body` for each instruction set and runs the widest that this processor has, so that plain loops are
/// auto-vectorised for it. Only inlined code benefits, so mark the closure `#[inline(always)]`.
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    struct Body<F>(F);

    impl<R, F: FnOnce() -> R> SimdOp for Body<F> {
        type Output = R;

        #[inline(always)]
        fn eval<I: Isa>(self, _: I) -> R {
            self.0()
        }
    }

    Body(body).dispatch()
}

/// Yields where each vector of a row of `len` elements starts. The last may overlap the one before it, so `len` must be
/// at least `lanes`.
#[inline(always)]
pub fn vector_starts(len: usize, lanes: usize) -> impl Iterator<Item = usize> {
    (0..len.div_ceil(lanes)).map(move |vector| (vector * lanes).min(len - lanes))
}

#[inline(always)]
pub fn load_vectors<I: Isa, const N: usize>(isa: I, values: &[f32]) -> [I::F32; N] {
    let ops = isa.f32();
    let mut vectors = [ops.zero(); N];
    for (index, vector) in vectors.iter_mut().enumerate() {
        *vector = ops.load(&values[index * ops.len()..]);
    }
    vectors
}

#[inline(always)]
pub fn store_vectors<I: Isa, const N: usize>(isa: I, vectors: [I::F32; N], out: &mut [f32]) {
    let ops = isa.f32();
    for (index, &vector) in vectors.iter().enumerate() {
        ops.store(vector, &mut out[index * ops.len()..]);
    }
}

/// Loads a slice that is no longer than a vector, with `filler` in the remaining lanes.
#[inline(always)]
pub fn load_partial<I: Isa>(isa: I, values: &[f32], filler: f32) -> I::F32 {
    let ops = isa.f32();
    if values.is_empty() {
        // An empty slice may point at no page, which makes a masked load take hundreds of cycles.
        return ops.splat(filler);
    }
    let (vector, mask) = ops.load_pad(values);
    ops.select(vector, ops.splat(filler), mask)
}

/// Stores the first lanes of `vector` in a slice that is shorter than a vector.
#[inline(always)]
pub fn store_partial<I: Isa>(isa: I, vector: I::F32, out: &mut [f32]) {
    let spilled = vector.to_array();
    let mut at = 0;
    // The lanes are copied in pieces of fixed sizes: a call or a mask would take several times as long.
    for piece in [8, 4, 2, 1] {
        if piece < isa.f32().len() && out.len() & piece != 0 {
            out[at..][..piece].copy_from_slice(&spilled.as_ref()[at..][..piece]);
            at += piece;
        }
    }
}

/// Asks for `values` to be brought into the cache.
pub fn prefetch(values: &[f32]) {
    struct Prefetch<'a>(&'a [f32]);

    impl SimdOp for Prefetch<'_> {
        type Output = ();

        #[inline(always)]
        fn eval<I: Isa>(self, isa: I) {
            for line in self.0.chunks(CACHE_LINE / size_of::<f32>()) {
                isa.f32().prefetch(line.as_ptr());
            }
        }
    }

    Prefetch(values).dispatch();
}

/// Does for a vector what [`Number::clamped`](crate::cpu::number::Number::clamped) does for one element.
#[inline(always)]
pub fn clamped<I: Isa>(isa: I, x: I::F32, (low, high): (f32, f32)) -> I::F32 {
    let ops = isa.f32();
    let low = ops.splat(low);
    let high = ops.splat(high);
    if ops.len() > 4 {
        // AVX passes NaN through if it is the second operand. The portable `min` and `max` drop it.
        return ops.min(high, ops.max(low, x));
    }
    let raised = ops.select(low, x, ops.lt(x, low));
    ops.select(high, raised, ops.lt(high, raised))
}
