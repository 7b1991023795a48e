//! The weights of an engine's parked models. Over the host budget, those that were parked first are spilled to disk.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::collections::SortedMap;
use crate::options::EngineOptions;
use crate::process::log_once;
use crate::weights::{PackedModel, SpillFile};

pub struct ParkedWeights {
    budget: u64,
    pub spill: Arc<SpillFile>,
    in_memory: Mutex<InMemory>,
    /// Held across writes to disk, which `in_memory` never is.
    inserting: Mutex<()>,
}

#[derive(Default)]
struct InMemory {
    /// In the order of parking, each with its bytes.
    models: SortedMap<u64, (PackedModel, u64)>,
    last_key: u64,
    bytes: u64,
}

/// Keeps a parked model's weights counted, until the model is resident again or is unloaded.
pub struct ParkedEntry {
    parked: Arc<ParkedWeights>,
    key: u64,
}

impl ParkedWeights {
    pub fn new(options: &EngineOptions) -> Arc<Self> {
        Arc::new(Self {
            budget: options.host_budget.unwrap_or(u64::MAX),
            spill: SpillFile::new(options.cache_dir.clone().unwrap_or_else(std::env::temp_dir)),
            in_memory: Mutex::default(),
            inserting: Mutex::default(),
        })
    }

    pub fn bytes_in_memory(&self) -> u64 {
        self.in_memory.lock().bytes
    }

    /// Adds a model, after spilling as many as it takes to stay within the budget.
    pub fn insert(self: &Arc<Self>, model: PackedModel) -> ParkedEntry {
        // Without this lock, two threads would each make room for one model by spilling the same one.
        let _inserting = self.inserting.lock();
        if model.host_bytes() > self.budget {
            self.try_spill(&model);
        }
        let bytes = model.host_bytes();
        while let Some((key, oldest)) = self.next_to_spill(bytes)
            && self.try_spill(&oldest)
        {
            self.remove(key);
        }
        let mut in_memory = self.in_memory.lock();
        in_memory.last_key += 1;
        in_memory.bytes += bytes;
        let key = in_memory.last_key;
        in_memory.models.insert(key, (model, bytes));
        ParkedEntry { parked: self.clone(), key }
    }

    /// The model that was parked first, if the budget has no room for `bytes` more.
    fn next_to_spill(&self, bytes: u64) -> Option<(u64, PackedModel)> {
        let in_memory = self.in_memory.lock();
        let (&key, (oldest, _)) = in_memory.models.iter().next()?;
        (in_memory.bytes.saturating_add(bytes) > self.budget).then(|| (key, oldest.clone()))
    }

    /// Returns the model, so that it is dropped outside the lock.
    fn remove(&self, key: u64) -> Option<PackedModel> {
        let mut in_memory = self.in_memory.lock();
        let (model, bytes) = in_memory.models.remove(&key)?;
        in_memory.bytes -= bytes;
        Some(model)
    }

    fn try_spill(&self, model: &PackedModel) -> bool {
        let spilled = model.spill(&self.spill);
        if let Err(error) = &spilled {
            log_once!(key: error.kind(), warn, "parked weights stay in memory, over the host budget: {error}");
        }
        spilled.is_ok()
    }
}

impl Drop for ParkedEntry {
    fn drop(&mut self) {
        self.parked.remove(self.key);
    }
}
