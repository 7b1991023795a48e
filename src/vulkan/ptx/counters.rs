//! A PTX kernel's side of the counters that replace barriers. `vulkan/counters.rs` describes the protocol.

use super::memory::{Parameters, ThreadGroup, load_element};
use super::module::emit;
use super::values::{Address, Int, Predicate, compute, do_while, when};
use crate::vulkan::header::{
    COUNTER_LINES, FAILED, LEVEL_COUNTERS, LEVEL_SHIFT, LINE_WORDS, MAX_POLLS, SIGNALS, WAITS,
};

pub struct Counters {
    /// The start of the upload region.
    pub header: Address,
    code: Int,
}

impl Counters {
    /// These parameters come before a kernel's own.
    pub fn read(parameters: &mut Parameters) -> Self {
        let header = parameters.address();
        let [code, _padding] = parameters.ints();
        Self { header, code }
    }

    /// Waits for the level before, and returns whether it has finished. Until it has, a kernel may read only weights,
    /// and write nothing. The `waiters` synchronise, and their first thread polls.
    pub fn await_inputs(&self, waiters: &ThreadGroup) -> Predicate {
        let level = self.code >> LEVEL_SHIFT;
        let previous = self.counter(level - 1);
        let waits = self.code.has_bits(WAITS);
        let is_poller = (Int::thread() % waiters.threads).eq(0) & !self.code.eq(0);
        let remaining = load_element(previous, 4, is_poller & !waits);
        when(is_poller & waits, || {
            let polls = Int::variable(0);
            do_while(|| {
                emit!("ld.relaxed.gpu.global.u32 {remaining}, [{previous}]");
                polls.set(polls + 1);
                remaining.gt_signed(0) & polls.lt(MAX_POLLS)
            });
            // Acquiring empties the L1 cache. In the loop, that would slow down the kernel that is being waited for.
            emit!("fence.acquire.gpu");
        });
        let has_failed = !remaining.eq(0);
        emit!("@{has_failed} red.relaxed.gpu.global.or.b32 [{}], {FAILED}", self.counter(level));
        !waiters.any(has_failed)
    }

    /// Tells the next level that this workgroup has written all its results. The `writers` include its first thread.
    pub fn signal_done(&self, writers: &ThreadGroup) {
        when(self.code.has_bits(SIGNALS), || {
            let own = self.counter(self.code >> LEVEL_SHIFT);
            writers.synchronise();
            emit!("@{} red.release.gpu.global.add.s32 [{own}], -1", Int::thread().eq(0));
        });
    }

    /// Counts this workgroup at `word` of the header, and returns how many came before it. The last of `total` sees the
    /// writes of all others, and leaves the word at 0. Only one thread may call this, after a barrier.
    pub fn arrive(&self, word: Int, total: Int) -> Int {
        compute!("atom.acq_rel.gpu.global.inc.u32", format!("[{}]", self.header.at(word, 4)), total - 1)
    }

    fn counter(&self, level: Int) -> Address {
        self.header.at(level % COUNTER_LINES * LINE_WORDS + level / COUNTER_LINES + LEVEL_COUNTERS, 4)
    }
}
