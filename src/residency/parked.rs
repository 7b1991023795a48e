//! The weights of an engine's parked models. Over the host budget, those that were parked first are spilled to disk.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::backend::{Diagnostics, FaultSite};
use crate::collections::SortedMap;
use crate::options::EngineOptions;
use crate::process::log_once;
use crate::weights::{PackedModel, SpillFile};

pub struct ParkedWeights {
    budget: u64,
    pub spill: Arc<SpillFile>,
    /// Never held across a write to disk.
    in_memory: Mutex<InMemory>,
    diagnostics: Arc<Diagnostics>,
}

#[derive(Default)]
struct InMemory {
    /// In the order of parking.
    models: SortedMap<u64, ParkedModel>,
    last_key: u64,
    /// The bytes of the models that are not being spilled.
    bytes: u64,
}

struct ParkedModel {
    weights: PackedModel,
    bytes: u64,
    /// Set while a thread writes the model to disk, so that no other thread picks it too.
    is_spilling: bool,
}

/// Keeps a parked model's weights counted, until the model is resident again or is unloaded.
pub struct ParkedEntry {
    parked: Arc<ParkedWeights>,
    key: u64,
}

impl ParkedWeights {
    pub fn new(options: &EngineOptions, diagnostics: Arc<Diagnostics>) -> Arc<Self> {
        Arc::new(Self {
            budget: options.host_budget.unwrap_or(u64::MAX),
            spill: SpillFile::new(options.cache_dir.clone().unwrap_or_else(std::env::temp_dir)),
            in_memory: Mutex::default(),
            diagnostics,
        })
    }

    pub fn bytes_in_memory(&self) -> u64 {
        self.in_memory.lock().bytes
    }

    /// Adds a model, and spills as many as it takes to stay within the budget.
    pub fn insert(self: &Arc<Self>, weights: PackedModel) -> ParkedEntry {
        if weights.host_bytes() > self.budget {
            self.try_spill(&weights);
        }
        let bytes = weights.host_bytes();
        let mut in_memory = self.in_memory.lock();
        in_memory.last_key += 1;
        in_memory.bytes += bytes;
        let key = in_memory.last_key;
        in_memory.models.insert(key, ParkedModel { weights, bytes, is_spilling: false });
        let victims: Vec<_> = std::iter::from_fn(|| in_memory.begin_spill(self.budget)).collect();
        drop(in_memory);

        for (victim, weights) in victims {
            if self.try_spill(&weights) {
                self.remove(victim);
            } else {
                self.in_memory.lock().cancel_spill(victim);
            }
        }
        ParkedEntry { parked: self.clone(), key }
    }

    /// Returns the model, so that it is dropped outside the lock.
    fn remove(&self, key: u64) -> Option<ParkedModel> {
        let mut in_memory = self.in_memory.lock();
        let model = in_memory.models.remove(&key)?;
        if !model.is_spilling {
            in_memory.bytes -= model.bytes;
        }
        Some(model)
    }

    fn try_spill(&self, model: &PackedModel) -> bool {
        let spilled = self.diagnostics.faults.check(FaultSite::Disk).and_then(|()| model.spill(&self.spill));
        if let Err(error) = &spilled {
            log_once!(key: error.kind(), warn, "parked weights stay in memory, over the host budget: {error}");
        }
        spilled.is_ok()
    }
}

impl InMemory {
    /// Picks the model that was parked first, if the others are over the `budget` with it.
    fn begin_spill(&mut self, budget: u64) -> Option<(u64, PackedModel)> {
        if self.bytes <= budget {
            return None;
        }
        let (&key, _) = self.models.iter().find(|(_, model)| !model.is_spilling)?;
        let model = self.models.get_mut(&key)?;
        model.is_spilling = true;
        self.bytes -= model.bytes;
        Some((key, model.weights.clone()))
    }

    fn cancel_spill(&mut self, key: u64) {
        if let Some(model) = self.models.get_mut(&key) {
            model.is_spilling = false;
            self.bytes += model.bytes;
        }
    }
}

impl Drop for ParkedEntry {
    fn drop(&mut self) {
        self.parked.remove(self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::backend::Fault;
    use crate::graph::Graph;
    use crate::{ErrorKind, Tensor};

    const BYTES: u64 = 1 << 16;

    fn weights() -> PackedModel {
        let mut graph = Graph::default();
        graph.add_constant(Tensor::vector(vec![1.0_f32; BYTES as usize / 4]));
        PackedModel::of_constants(Arc::new(graph)).unwrap()
    }

    fn with_room_for_one(fault: Fault) -> Arc<ParkedWeights> {
        let options = EngineOptions { host_budget: Some(BYTES), cache_dir: None, ..EngineOptions::default() };
        let parked = ParkedWeights::new(&options, Arc::default());
        parked.diagnostics.faults.inject(FaultSite::Disk, 0, fault);
        parked
    }

    #[test]
    fn a_write_that_hangs_holds_up_no_other_model() {
        let parked = with_room_for_one(Fault::Hang(Duration::from_secs(3600)));
        let _first = parked.insert(weights());
        let second = weights();
        std::thread::spawn({
            let parked = parked.clone();
            let second = second.clone();
            move || parked.insert(second)
        });
        while parked.diagnostics.faults.pending() > 0 {
            std::thread::yield_now();
        }
        let _third = parked.insert(weights());
        assert_eq!((parked.bytes_in_memory(), second.host_bytes()), (BYTES, 0));
    }

    #[test]
    fn a_model_that_could_not_be_spilled_stays_counted_and_goes_next_time() {
        let parked = with_room_for_one(Fault::Fail(ErrorKind::Io));
        let entries = [(); 2].map(|()| parked.insert(weights()));
        assert_eq!((parked.bytes_in_memory(), parked.spill.bytes()), (2 * BYTES, 0));
        let kept = weights();
        let third = parked.insert(kept.clone());
        assert_eq!((parked.bytes_in_memory(), kept.host_bytes()), (BYTES, BYTES));
        drop((entries, third));
        assert_eq!(parked.bytes_in_memory(), 0);
    }
}
