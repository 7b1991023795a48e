//! Products of f32 operands on the tensor cores. These multiply in TF32, which keeps 11 bits of an operand's 24:
//!
//! ```text
//! a * b ≈ tf32(a) * tf32(b) + rest(a) * b + a * rest(b), where rest(x) = x - tf32(x)
//! ```
//!
//! The two corrections are so small that bf16 is precise enough for them. Each operand becomes a pair of bf16 numbers
//! in one word, so a single bf16 product gives both corrections. A product's relative error is about 1e-6.
//!
//! The tensor cores round their sums toward zero, which would add up over a long K. So each step's sums start at zero,
//! and ordinary additions gather them.

use super::matmul_arguments::MatmulDesc;
use super::memory::{ROW_BYTES, VECTOR_BYTES};
use super::module::emit;
use super::ring::{RingCursor, release};
use super::tile::{shared_start, swizzled};
use super::values::{Float, Int, List, Register, compute, do_while, when};
use super::wgmma::{Accumulator, MatrixDescriptor, WARPGROUP_THREADS, WGMMA_K_BYTES, await_products, start_products};

/// One producer thread's part in adding the weights' corrections to each stage. It follows a few stages behind the
/// copies.
pub struct WeightCorrector<'a> {
    desc: &'a MatmulDesc,
    cursor: RingCursor,
    /// The stages whose copies have been started, but which have no corrections yet.
    backlog: Int,
}

impl<'a> WeightCorrector<'a> {
    pub fn new(desc: &'a MatmulDesc) -> Self {
        Self { desc, cursor: desc.ring().at(0), backlog: Int::variable(0) }
    }

    /// The producer calls this after it has started the copies of a stage.
    pub fn follow(&self) {
        self.backlog.set(self.backlog + 1);
        when(self.backlog.eq(self.desc.tile.stages - 1), || self.correct_stage());
    }

    pub fn finish(&self) {
        do_while(|| {
            self.correct_stage();
            !self.backlog.eq(0)
        });
    }

    fn correct_stage(&self) {
        let Self { desc, cursor, backlog } = self;
        let tile_bytes = desc.tile.n * ROW_BYTES;
        let own_vector = Int::thread() % WARPGROUP_THREADS * VECTOR_BYTES;
        let start = shared_start() + cursor.offset() + desc.tile.m * ROW_BYTES + own_vector;
        cursor.await_full();
        let load = |offset: u32| {
            let values = [(); 4].map(|()| Float::fresh());
            emit!("ld.shared.v4.b32 {{{}}}, [{start} + {offset}]", List(&values));
            (offset, values)
        };
        let vectors: Vec<_> = (0..tile_bytes).step_by((WARPGROUP_THREADS * VECTOR_BYTES) as usize).map(load).collect();
        for (offset, values) in vectors {
            let words = values.map(split).map(|(value, rest)| pack_bf16(value, rest));
            emit!("st.shared.v4.b32 [{start} + {}], {{{}}}", tile_bytes + offset, List(&words));
        }
        cursor.arrive_after_amending();
        cursor.advance();
        backlog.set(*backlog - 1);
    }
}

/// Adds the product of the stage at `cursor` to a consumer's `sums`, and releases the stage.
pub fn multiply_stage(desc: &MatmulDesc, cursor: &RingCursor, first_row: Int, sums: &Accumulator) {
    let stage = shared_start() + cursor.offset();
    let [a, b, corrections] = [first_row, desc.tile.m.into(), (desc.tile.m + desc.tile.n).into()]
        .map(|row| MatrixDescriptor::new(stage + row * ROW_BYTES));
    let lane = Int::thread() % 32;
    let row = first_row + Int::thread() % WARPGROUP_THREADS / 32 * 16 + lane % 16;
    let offsets = (0..ROW_BYTES).step_by(WGMMA_K_BYTES as usize);
    cursor.await_amended();
    let fragment = |offset: u32| {
        let values = [(); 4].map(|()| Float::fresh());
        let place = stage + swizzled(row, lane / 16 + offset / VECTOR_BYTES);
        emit!("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{{}}}, [{place}]", List(&values));
        values.map(split).map(|(value, rest)| pack_bf16(rest, value))
    };
    let fragments: Vec<_> = offsets.clone().map(fragment).collect();
    let step_sums = Accumulator::undefined(desc.tile.n);
    start_products(|| {
        for (offset, fragment) in offsets.clone().zip(&fragments) {
            step_sums.multiply_bf16(fragment, corrections.plus(offset), offset > 0);
        }
        offsets.for_each(|offset| step_sums.multiply_tf32(a.plus(offset), b.plus(offset)));
    });
    await_products(0);
    release(cursor.empty_barrier(), lane.eq(0));
    for (&sum, &term) in sums.all().iter().zip(step_sums.all()) {
        sum.set(sum + term);
    }
}

/// Returns `x`, and what TF32 leaves of it. Both are finite, so that only the main product passes on an infinity or a
/// NaN.
fn split(x: Float) -> (Float, Float) {
    const LARGEST_BF16: f32 = f32::from_bits(0x7f7f_0000);
    const TF32_BITS: u32 = 0xffff_e000;
    let finite: Float = compute!("min.xorsign.abs.f32", x, Float::Literal(LARGEST_BF16));
    (finite, finite - Float::from_bits(finite.to_bits() & TF32_BITS))
}

fn pack_bf16(low: Float, high: Float) -> Int {
    compute!("cvt.rn.bf16x2.f32", high, low)
}
