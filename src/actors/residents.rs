//! Who holds a device's memory, and the line of models that wait for some.
//!
//! The back end keeps the budget, and refuses what is over it. The model at the head of the line then asks one other
//! after another to let go, which each does on its own thread, until its allocation succeeds. A model further back can
//! be asked too, so no two wait for each other.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::hosted::Hosted;
use super::policy::{Holder, evict};
use crate::backend::Release;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::process::deadline;

/// A model that takes longer to let go is no longer the only one asked.
const PATIENCE: Duration = Duration::from_secs(2);
/// How often a waiter looks whether it is still wanted.
const GLANCE: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Residents {
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By the serial number of their actor.
    lodgers: HashMap<u64, Lodger>,
    line: VecDeque<u64>,
    /// How many are allocating without having joined the line.
    passing: usize,
    /// Counts the times that memory changed hands.
    changes: u64,
}

struct Lodger {
    model: Arc<Hosted>,
    /// When it last got memory.
    since: Instant,
    weight_bytes: u64,
    working_bytes: u64,
    asked: Option<(Release, Instant)>,
    /// What it sleeps on in the line. A change concerns the head alone, and waking a long line would slow it down.
    wake: Arc<Condvar>,
    /// Has its actor call [`Lease::asked`] soon.
    nudge: Box<dyn Fn() + Send>,
}

impl Lodger {
    /// The versions of one model take turns during a swap, pinned or not.
    fn is_pinned_for(&self, other: Option<&Hosted>) -> bool {
        self.model.options.pinned && other.is_none_or(|other| !Arc::ptr_eq(&self.model.meters, &other.meters))
    }
}

/// A model actor, as it looks for room.
pub trait Occupant {
    /// Takes what it lacks, and reports what it then holds.
    fn allocate(&mut self) -> Result<()>;
    /// Lets go, and reports what it then holds.
    fn release(&mut self, what: Release);
    /// Fails if it has no more use for the room.
    fn persist(&self) -> Result<()>;
}

/// One actor's entry. It must outlive the actor's memory.
pub struct Lease {
    residents: Arc<Residents>,
    serial: u64,
}

impl Residents {
    pub fn lease(self: &Arc<Self>, serial: u64, model: Arc<Hosted>, nudge: impl Fn() + Send + 'static) -> Lease {
        let since = Instant::now();
        let nudge = Box::new(nudge);
        let lodger =
            Lodger { model, since, weight_bytes: 0, working_bytes: 0, asked: None, wake: Arc::default(), nudge };
        self.state.lock().lodgers.insert(serial, lodger);
        Lease { residents: self.clone(), serial }
    }

    /// Asks a model to let go for one of another device, and says whether there is anything to wait for. No model is
    /// disturbed if the pinned weights alone are over `most_weights`.
    pub fn evict_one(&self, most_weights: u64) -> bool {
        let mut state = self.state.lock();
        state.pinned_bytes(None) <= most_weights && state.ask_another(None, None)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.changes += 1;
        if let Some(head) = state.line.front().and_then(|head| state.lodgers.get(head)) {
            head.wake.notify_one();
        }
    }
}

/// Runs when dropped, also by an unwind.
struct Finally<'a, F: Fn(&mut State)>(&'a Residents, F);

impl<F: Fn(&mut State)> Drop for Finally<'_, F> {
    fn drop(&mut self) {
        self.0.change(&self.1);
    }
}

impl Lease {
    /// What the model holds now. With `released`, that answers any request to let go.
    pub fn report(&self, weight_bytes: u64, working_bytes: u64, released: bool) {
        self.residents.change(|state| {
            let Some(lodger) = state.lodgers.get_mut(&self.serial) else { return };
            if weight_bytes > lodger.weight_bytes {
                lodger.since = Instant::now();
            }
            lodger.weight_bytes = weight_bytes;
            lodger.working_bytes = working_bytes;
            lodger.asked.take_if(|_| released);
        });
    }

    /// What another model has asked this one to give up.
    pub fn asked(&self) -> Option<Release> {
        Some(self.residents.state.lock().lodgers.get(&self.serial)?.asked?.0)
    }

    /// Has `occupant` allocate, `need` bytes in all, at the cost of others if it must. What could not fit in `capacity`
    /// even then is refused before anyone is disturbed.
    pub fn lodge(&self, occupant: &mut dyn Occupant, need: u64, capacity: Option<u64>, limit: Duration) -> Result<()> {
        let residents = &*self.residents;
        let mut state = residents.state.lock();
        let Some(own) = state.lodgers.get(&self.serial) else { return Ok(()) };
        let model = own.model.clone();
        let has_stale = own.working_bytes > 0;
        let pinned = state.pinned_bytes(Some(&model));
        let capacity = capacity.unwrap_or(u64::MAX);
        ensure!(
            need <= capacity.saturating_sub(pinned),
            OutOfMemory,
            "it needs {need} bytes; the memory budget leaves {capacity} to models, and pinned ones hold {pinned} of those"
        );

        let mut refused = None;
        if state.line.is_empty() {
            state.passing += 1;
            let changes = state.changes;
            drop(state);
            let passing = Finally(residents, |state| state.passing -= 1);
            match occupant.allocate() {
                // Its own report and its leaving are two changes.
                Err(error) if error.kind() == ErrorKind::OutOfMemory => refused = Some((error, changes + 2)),
                outcome => return outcome,
            }
            drop(passing);
            state = residents.state.lock();
        }
        state.line.push_back(self.serial);
        drop(state);
        let _in_line = Finally(residents, |state| state.line.retain(|&serial| serial != self.serial));
        self.wait_in_line(occupant, has_stale, refused, limit)
    }

    /// `refused` is the latest refusal, with the count of changes for which it holds. With `has_stale`, the last resort
    /// is the working memory that the model itself kept from earlier runs.
    fn wait_in_line(
        &self,
        occupant: &mut dyn Occupant,
        mut has_stale: bool,
        mut refused: Option<(Error, u64)>,
        limit: Duration,
    ) -> Result<()> {
        let residents = &*self.residents;
        let end = deadline(Instant::now(), limit);
        let mut state = residents.state.lock();
        loop {
            let is_head = state.line.front() == Some(&self.serial);
            let changes = state.changes;
            let Some(own) = state.lodgers.get_mut(&self.serial) else { return Ok(()) };
            let model = own.model.clone();
            let wake = own.wake.clone();
            match (own.asked, &refused) {
                (Some(_), _) if is_head => own.asked = None,
                (Some((what, _)), _) => MutexGuard::unlocked(&mut state, || occupant.release(what)),
                (None, Some((error, seen))) if is_head && *seen == changes => {
                    if state.ask_another(Some(self.serial), Some(&model)) {
                        wake.wait_for(&mut state, GLANCE);
                    } else if std::mem::take(&mut has_stale) {
                        MutexGuard::unlocked(&mut state, || occupant.release(Release::Working));
                    } else {
                        return Err(error.clone());
                    }
                }
                (None, _) if is_head => match MutexGuard::unlocked(&mut state, || occupant.allocate()) {
                    Err(error) if error.kind() == ErrorKind::OutOfMemory => refused = Some((error, changes + 1)),
                    outcome => return outcome,
                },
                (None, _) => drop(wake.wait_for(&mut state, GLANCE)),
            }
            MutexGuard::unlocked(&mut state, || occupant.persist())?;
            ensure!(Instant::now() < end, OutOfMemory, "no other model made room within {limit:?}");
        }
    }
}

impl State {
    fn pinned_bytes(&self, asker: Option<&Hosted>) -> u64 {
        self.lodgers.values().filter(|lodger| lodger.is_pinned_for(asker)).map(|lodger| lodger.weight_bytes).sum()
    }

    /// Asks the next victim, unless one is about to let go. Says whether there is anything to wait for.
    fn ask_another(&mut self, head: Option<u64>, asker: Option<&Hosted>) -> bool {
        let latest = self.lodgers.values().filter_map(|lodger| Some(lodger.asked?.1)).max();
        if latest.is_some_and(|asked| asked.elapsed() < PATIENCE) {
            return true;
        }
        let holds = |lodger: &Lodger| lodger.asked.is_none() && lodger.weight_bytes + lodger.working_bytes > 0;
        let others = self.lodgers.iter().filter(|&(&serial, lodger)| Some(serial) != head && holds(lodger));
        let victim = evict(others.map(|(&serial, lodger)| {
            let Lodger { model, since, weight_bytes, working_bytes, .. } = lodger;
            let (open, last_used) = model.queue.activity();
            let pinned = lodger.is_pinned_for(asker);
            let busy = open > 0;
            let last_used = last_used.max(*since);
            Holder { serial, pinned, busy, last_used, weight_bytes: *weight_bytes, working_bytes: *working_bytes }
        }));
        if let Some((lodger, what)) = victim.and_then(|(serial, what)| Some((self.lodgers.get_mut(&serial)?, what))) {
            lodger.asked = Some((what, Instant::now()));
            lodger.wake.notify_one();
            (lodger.nudge)();
        }
        victim.is_some() || latest.is_some() || self.passing > 0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut lodger = None;
        self.residents.change(|state| lodger = state.lodgers.remove(&self.serial));
    }
}
