//! A ring of stages in shared memory, which a producer warpgroup fills and consumer warpgroups empty.
//!
//! Each stage has three `mbarrier` objects, which lie after the last stage. One completes a phase when the stage is
//! full, and one when every consumer warp has released it. The third is for a producer that adds to a stage once it is
//! full.

use super::module::emit;
use super::tile::shared_start;
use super::values::{Address, Int, Predicate, compute, do_while, when};
use super::wgmma::WARPGROUP_THREADS;

const BARRIER_BYTES: u32 = 8;
const STAGE_BARRIER_BYTES: u32 = 3 * BARRIER_BYTES;
/// One try waits for up to a few microseconds. After this many the kernel faults, since only a defect can take so long.
const MAX_TRIES: u32 = 1 << 24;

#[derive(Clone, Copy)]
pub struct StageRing {
    pub stages: u32,
    pub stage_bytes: u32,
}

/// A thread's position in a ring.
pub struct RingCursor {
    ring: StageRing,
    start: Int,
    stage: Int,
    /// The parity of the number of times that the cursor has gone round.
    phase: Int,
}

impl StageRing {
    pub fn shared_bytes(self) -> u32 {
        self.stages * (self.stage_bytes + STAGE_BARRIER_BYTES)
    }

    /// Some thread must call this for each stage, and a barrier must follow.
    pub fn initialise(self, stage: Int, consumer_warps: u32) {
        let cursor = self.at(stage);
        // Every producer thread arrives for its own copies, and one more arrival announces the bulk copies.
        emit!("mbarrier.init.shared::cta.b64 [{}], {}", cursor.full_barrier(), WARPGROUP_THREADS + 1);
        emit!("mbarrier.init.shared::cta.b64 [{}], {consumer_warps}", cursor.empty_barrier());
        emit!("mbarrier.init.shared::cta.b64 [{}], {WARPGROUP_THREADS}", cursor.amended_barrier());
        emit!("fence.proxy.async.shared::cta");
    }

    pub fn at(self, stage: impl Into<Int>) -> RingCursor {
        RingCursor { ring: self, start: shared_start(), stage: Int::variable(stage), phase: Int::variable(0) }
    }
}

impl RingCursor {
    /// The distance of the stage from the start of shared memory.
    pub fn offset(&self) -> Int {
        self.stage * self.ring.stage_bytes
    }

    pub fn advance(&self) {
        let is_last = self.stage.eq(self.ring.stages - 1);
        self.stage.set(Int::select(is_last, 0, self.stage + 1));
        self.phase.set(Int::select(is_last, self.phase ^ 1, self.phase));
    }

    /// Returns at once in the first round.
    pub fn await_empty(&self) {
        await_phase(self.empty_barrier(), self.phase ^ 1);
    }

    /// One thread announces the `bytes` of all the stage's bulk copies.
    pub fn expect_bulk_copies(&self, bytes: u32, is_announcer: Predicate) {
        emit!("@{is_announcer} mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {bytes}", self.full_barrier());
    }

    /// Starts copying `bytes` to `offset` within the stage.
    pub fn bulk_copy(&self, offset: Int, source: Address, bytes: u32) {
        let place = self.start + self.offset() + offset;
        let opcode = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes";
        emit!("{opcode} [{place}], [{source}], {bytes}, [{}]", self.full_barrier());
    }

    /// Makes this thread arrive once the `cp.async` copies that it has started are complete.
    pub fn arrive_after_copies(&self) {
        emit!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [{}]", self.full_barrier());
    }

    /// Makes this thread arrive, after it has written its part of the stage with ordinary stores.
    pub fn arrive_after_stores(&self) {
        publish_stores(self.full_barrier());
    }

    /// Every producer thread calls this after it has added its part to a full stage.
    pub fn arrive_after_amending(&self) {
        publish_stores(self.amended_barrier());
    }

    pub fn await_amended(&self) {
        await_phase(self.amended_barrier(), self.phase);
    }

    /// Waits until `wgmma` can read the stage. A proxy fence here would cost a small matmul 5%. The arrivals follow
    /// the copies' completion, and Hopper needs no more.
    pub fn await_full(&self) {
        await_phase(self.full_barrier(), self.phase);
    }

    /// The barrier through which this stage is [`release`]d.
    pub fn empty_barrier(&self) -> Int {
        self.full_barrier() + BARRIER_BYTES
    }

    fn amended_barrier(&self) -> Int {
        self.full_barrier() + 2 * BARRIER_BYTES
    }

    fn full_barrier(&self) -> Int {
        self.start + self.ring.stages * self.ring.stage_bytes + self.stage * STAGE_BARRIER_BYTES
    }
}

/// Gives a stage back to the producer. One lane of each consumer warp must do so.
pub fn release(empty_barrier: Int, is_releaser: Predicate) {
    emit!("@{is_releaser} mbarrier.arrive.shared::cta.b64 _, [{empty_barrier}]");
}

fn publish_stores(barrier: Int) {
    emit!("fence.proxy.async.shared::cta");
    emit!("mbarrier.arrive.shared::cta.b64 _, [{barrier}]");
}

fn await_phase(barrier: Int, parity: Int) {
    let is_complete =
        || -> Predicate { compute!("mbarrier.try_wait.parity.shared::cta.b64", format!("[{barrier}]"), parity) };
    when(!is_complete(), || {
        let tries = Int::variable(0);
        do_while(|| {
            tries.set(tries + 1);
            // A `trap` would make the assembler serialise the products in flight. A store to null ends the kernel too.
            emit!("@{} st.global.u32 [{}], 0", tries.eq(MAX_TRIES), Address::null());
            !is_complete()
        });
    });
}
