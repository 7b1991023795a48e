//! The sequences that are open on one replica: their limit, and how they end when the replica does.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::id::next_id;
use crate::error::{Error, error};
use crate::process::deadline;
use crate::scheduler::{Deadlines, Refusal, Timer};

pub trait OpenSequence: Send + Sync {
    /// Frees the sequence's state, and answers its steps and all later ones with `reason`.
    fn end(&self, reason: Error);
}

#[derive(Default)]
pub struct OpenSequences {
    table: Mutex<Table>,
    state_bytes: AtomicU64,
}

#[derive(Default)]
struct Table {
    open: HashMap<u64, Weak<dyn OpenSequence>>,
    /// Set once no further sequence may open.
    refusal: Option<Refusal>,
    draining: Option<Draining>,
}

struct Draining {
    on_drained: Box<dyn FnOnce() + Send>,
    _timer: Timer,
}

/// Counts as an open sequence until it is dropped.
pub struct SequenceLease {
    sequences: Arc<OpenSequences>,
    id: u64,
    state_bytes: u64,
}

impl OpenSequences {
    pub fn len(&self) -> usize {
        self.table.lock().open.len()
    }

    pub fn state_bytes(&self) -> u64 {
        self.state_bytes.load(Ordering::Relaxed)
    }

    pub fn open(
        self: &Arc<Self>,
        sequence: Weak<dyn OpenSequence>,
        limit: usize,
        model_name: &str,
    ) -> Result<SequenceLease, Refusal> {
        let mut table = self.table.lock();
        if let Some(refusal) = &table.refusal {
            return Err(refusal.clone());
        }
        if table.open.len() >= limit {
            let full = error!(Overloaded, "model \"{model_name}\" has its limit of {limit} open sequences");
            return Err(Refusal::Error(full));
        }
        let id = next_id();
        table.open.insert(id, sequence);
        Ok(SequenceLease { sequences: self.clone(), id, state_bytes: 0 })
    }

    /// Turns new sequences away, and calls `on_drained` once the open ones have ended. Any that are left after `timeout`
    /// are ended then.
    pub fn retire(self: &Arc<Self>, deadlines: &Deadlines, timeout: Duration, on_drained: Box<dyn FnOnce() + Send>) {
        let mut table = self.table.lock();
        table.refusal.get_or_insert(Refusal::Retired);
        if table.open.is_empty() {
            drop(table);
            return on_drained();
        }
        let sequences = self.clone();
        let late =
            error!(SequenceLost, "the sequence was still open {timeout:?} after its model's version was retired");
        let _timer = deadlines.set(deadline(Instant::now(), timeout), Box::new(move || sequences.end_all(&late)));
        table.draining = Some(Draining { on_drained, _timer });
    }

    /// Ends every open sequence with `reason`, and refuses later ones with it.
    pub fn close(&self, reason: &Error) {
        self.table.lock().refusal.get_or_insert(Refusal::Error(reason.clone()));
        self.end_all(reason);
    }

    fn end_all(&self, reason: &Error) {
        let open: Vec<_> = self.table.lock().open.values().filter_map(Weak::upgrade).collect();
        for sequence in open {
            sequence.end(reason.clone());
        }
    }
}

impl SequenceLease {
    pub fn set_state_bytes(&mut self, bytes: u64) {
        let earlier = std::mem::replace(&mut self.state_bytes, bytes);
        self.sequences.state_bytes.fetch_add(bytes.wrapping_sub(earlier), Ordering::Relaxed);
    }
}

impl Drop for SequenceLease {
    fn drop(&mut self) {
        self.set_state_bytes(0);
        let mut table = self.sequences.table.lock();
        table.open.remove(&self.id);
        let draining = if table.open.is_empty() { table.draining.take() } else { None };
        drop(table);
        if let Some(Draining { on_drained, .. }) = draining {
            on_drained();
        }
    }
}
