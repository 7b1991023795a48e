//! Shares one device's memory budget among its models: who holds how much, who waits, and who is asked to release.
//!
//! Models whose allocation was refused wait in line. The first of them asks one victim after another to release memory,
//! until its allocation succeeds. Each victim releases on its own thread. A model further back in the line can be a
//! victim too, so no two models wait for each other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::eviction::{EvictionCandidate, choose_victim};
use crate::backend::Release;
use crate::collections::SortedMap;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::process::deadline;
use crate::scheduler::{Notifier, Queue};

/// If a victim takes longer than this to release, the next one is asked too.
const VICTIM_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a waiting model checks whether it still needs the memory.
const RECHECK_PERIOD: Duration = Duration::from_millis(50);

/// A failed allocation itself advances the epoch, though it frees nothing: once as the allocator reports what it holds,
/// and once more as it leaves `allocating`.
const OWN_REPORT: u64 = 1;
const OWN_DEPARTURE: u64 = 1;

#[derive(Default)]
pub struct MemoryArbiter {
    state: Mutex<ArbiterState>,
}

#[derive(Default)]
struct ArbiterState {
    /// By actor.
    holdings: SortedMap<u64, Holding>,
    /// The actors that wait for memory, in order of arrival.
    waiting: VecDeque<u64>,
    /// The number of actors that found no one waiting, and are allocating now.
    allocating: usize,
    /// Counts the events after which a refused allocation may succeed.
    epoch: u64,
}

/// What the arbiter needs to know of a model actor.
pub struct MemoryHolder {
    pub actor: u64,
    /// All versions of one model share this id.
    pub model_id: u64,
    pub is_pinned: bool,
    /// Shows whether the model is busy, and when it was last used.
    pub queue: Arc<Queue>,
    /// Has the actor call [`Registration::requested_release`] soon.
    pub on_eviction: Notifier,
}

/// The memory of one model actor.
struct Holding {
    holder: MemoryHolder,
    weight_bytes: u64,
    working_bytes: u64,
    /// When the weights last came to the device. That counts as a use.
    paged_in: Instant,
    request: Option<ReleaseRequest>,
    /// Each waiting actor sleeps on its own. A change concerns only the first, and waking the rest would slow it down.
    wake: Arc<Condvar>,
}

#[derive(Clone, Copy)]
struct ReleaseRequest {
    release: Release,
    time: Instant,
}

/// An allocation that found no room. There is no use in trying again while `epoch` is the arbiter's count.
struct FailedAllocation {
    error: Error,
    epoch: u64,
}

/// The model actor's side of [`Registration::reserve`].
pub trait Allocator {
    /// Allocates what the model lacks, and then calls [`Registration::report`] once.
    fn allocate(&mut self) -> Result<()>;
    /// Releases memory, and then calls [`Registration::report`].
    fn release(&mut self, release: Release);
    /// Fails if the model has no more use for the memory.
    fn ensure_still_needed(&self) -> Result<()>;
}

/// One actor's entry in an arbiter. The entry must outlive the actor's memory.
pub struct Registration {
    arbiter: Arc<MemoryArbiter>,
    actor: u64,
}

impl MemoryArbiter {
    pub fn register(self: &Arc<Self>, holder: MemoryHolder) -> Registration {
        let actor = holder.actor;
        let paged_in = Instant::now();
        let holding =
            Holding { holder, weight_bytes: 0, working_bytes: 0, paged_in, request: None, wake: Arc::default() };
        self.state.lock().holdings.insert(actor, holding);
        Registration { arbiter: self.clone(), actor }
    }

    /// Asks one model to release memory for a model of another device. Returns whether there is anything to wait for.
    /// No model is disturbed if the pinned weights alone are over `max_weight_bytes`.
    pub fn evict_one(&self, max_weight_bytes: u64) -> bool {
        let mut state = self.state.lock();
        state.pinned_bytes(None) <= max_weight_bytes && state.ask_next_victim(None)
    }

    /// Applies `change`, and has the first waiting actor try again.
    fn update(&self, change: impl FnOnce(&mut ArbiterState)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.epoch += 1;
        if let Some(first) = state.waiting.front().and_then(|actor| state.holdings.get(actor)) {
            first.wake.notify_one();
        }
    }
}

/// Updates the arbiter when dropped, also in an unwind.
struct UpdateOnDrop<'a>(&'a MemoryArbiter, &'a dyn Fn(&mut ArbiterState));

impl Drop for UpdateOnDrop<'_> {
    fn drop(&mut self) {
        self.0.update(self.1);
    }
}

impl Registration {
    /// Records what the model holds now. With `has_released`, this answers any request to release.
    pub fn report(&self, weight_bytes: u64, working_bytes: u64, has_released: bool) {
        self.arbiter.update(|state| {
            let Some(holding) = state.holdings.get_mut(&self.actor) else { return };
            if weight_bytes > holding.weight_bytes {
                holding.paged_in = Instant::now();
            }
            holding.weight_bytes = weight_bytes;
            holding.working_bytes = working_bytes;
            if has_released {
                holding.request = None;
            }
        });
    }

    /// What another model has asked this one to release.
    pub fn requested_release(&self) -> Option<Release> {
        let state = self.arbiter.state.lock();
        Some(state.holdings.get(&self.actor)?.request?.release)
    }

    /// Has `allocator` allocate, and evicts other models if it must. The model then holds `bytes` in all. A size that
    /// could not fit in `capacity` is refused before any model is disturbed.
    pub fn reserve(&self, allocator: &mut dyn Allocator, bytes: u64, capacity: u64, timeout: Duration) -> Result<()> {
        let arbiter = &*self.arbiter;
        let mut state = arbiter.state.lock();
        let Some(own) = state.holdings.get(&self.actor) else { return Ok(()) };
        let has_working_memory = own.working_bytes > 0;
        let pinned = state.pinned_bytes(Some(own.holder.model_id));
        ensure!(
            bytes <= capacity.saturating_sub(pinned),
            OutOfMemory,
            "it needs {bytes} bytes; the memory budget leaves {capacity} to models, and pinned ones hold {pinned} of those"
        );

        let mut failure = None;
        if state.waiting.is_empty() {
            state.allocating += 1;
            let epoch = state.epoch + OWN_REPORT + OWN_DEPARTURE;
            drop(state);
            let allocating = UpdateOnDrop(arbiter, &|state| state.allocating -= 1);
            match allocator.allocate() {
                Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                    failure = Some(FailedAllocation { error, epoch })
                }
                outcome => return outcome,
            }
            drop(allocating);
            state = arbiter.state.lock();
        }
        state.waiting.push_back(self.actor);
        drop(state);
        let _waiting = UpdateOnDrop(arbiter, &|state| state.waiting.retain(|&actor| actor != self.actor));
        self.wait_for_memory(allocator, has_working_memory, failure, timeout)
    }

    /// Once this actor is first in line, allocates and evicts in turn. The last resort is the working memory that the
    /// model itself has kept from earlier runs.
    fn wait_for_memory(
        &self,
        allocator: &mut dyn Allocator,
        mut has_working_memory: bool,
        mut failure: Option<FailedAllocation>,
        timeout: Duration,
    ) -> Result<()> {
        let end = deadline(Instant::now(), timeout);
        let mut state = self.arbiter.state.lock();
        loop {
            let is_first = state.waiting.front() == Some(&self.actor);
            let epoch = state.epoch;
            let Some(own) = state.holdings.get_mut(&self.actor) else { return Ok(()) };
            let wake = own.wake.clone();
            if let Some(request) = own.request {
                if is_first {
                    // The first in line ignores a request to release, or it would undo its own allocation.
                    own.request = None;
                } else {
                    MutexGuard::unlocked(&mut state, || allocator.release(request.release));
                }
            } else if !is_first {
                wake.wait_for(&mut state, RECHECK_PERIOD);
            } else if let Some(failure) = failure.as_ref().filter(|failure| failure.epoch == epoch) {
                if state.ask_next_victim(Some(self.actor)) {
                    wake.wait_for(&mut state, RECHECK_PERIOD);
                } else if std::mem::take(&mut has_working_memory) {
                    MutexGuard::unlocked(&mut state, || allocator.release(Release::Working));
                } else {
                    return Err(failure.error.clone());
                }
            } else {
                match MutexGuard::unlocked(&mut state, || allocator.allocate()) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                        failure = Some(FailedAllocation { error, epoch: epoch + OWN_REPORT });
                    }
                    outcome => return outcome,
                }
            }
            MutexGuard::unlocked(&mut state, || allocator.ensure_still_needed())?;
            ensure!(Instant::now() < end, OutOfMemory, "no other model made room within {timeout:?}");
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // The holding is dropped outside the lock.
        let mut _holding = None;
        self.arbiter.update(|state| _holding = state.holdings.remove(&self.actor));
    }
}

impl Holding {
    /// Pinning does not hold against another version of the same model, so that a swap always has room.
    fn is_pinned_against(&self, model_id: Option<u64>) -> bool {
        self.holder.is_pinned && Some(self.holder.model_id) != model_id
    }
}

impl ArbiterState {
    /// The weights that the model with `model_id` cannot evict.
    fn pinned_bytes(&self, model_id: Option<u64>) -> u64 {
        let pinned = self.holdings.values().filter(|holding| holding.is_pinned_against(model_id));
        pinned.map(|holding| holding.weight_bytes).sum()
    }

    /// Asks one more model to release memory for `requester`, unless one is about to. Returns whether there is
    /// anything to wait for.
    fn ask_next_victim(&mut self, requester: Option<u64>) -> bool {
        let latest_request = self.holdings.values().filter_map(|holding| Some(holding.request?.time)).max();
        if latest_request.is_some_and(|time| time.elapsed() < VICTIM_TIMEOUT) {
            return true;
        }
        let model_id = requester.and_then(|actor| self.holdings.get(&actor)).map(|holding| holding.holder.model_id);
        let can_ask = |holding: &&Holding| {
            let holds_memory = holding.weight_bytes + holding.working_bytes > 0;
            holds_memory && holding.request.is_none() && Some(holding.holder.actor) != requester
        };
        let candidate = |holding: &Holding| EvictionCandidate {
            actor: holding.holder.actor,
            is_pinned: holding.is_pinned_against(model_id),
            is_busy: holding.holder.queue.unanswered() > 0,
            last_used: holding.holder.queue.last_arrival().max(holding.paged_in),
            weight_bytes: holding.weight_bytes,
            working_bytes: holding.working_bytes,
        };
        if let Some((actor, release)) = choose_victim(self.holdings.values().filter(can_ask).map(candidate))
            && let Some(victim) = self.holdings.get_mut(&actor)
        {
            victim.request = Some(ReleaseRequest { release, time: Instant::now() });
            victim.wake.notify_one();
            (victim.holder.on_eviction)();
            return true;
        }
        latest_request.is_some() || self.allocating > 0
    }
}
